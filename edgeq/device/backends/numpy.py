"""edgeq's own arithmetic in NumPy: slow, exact, and available on any machine."""

from typing import TYPE_CHECKING, Any

from edgeq.device.backends.base import Backend

if TYPE_CHECKING:
    from edgeq.preflight.capabilities import BackendProfile
    from edgeq.runtime.runner import Runner


class NumpyBackend(Backend):
    name, rank = "numpy", 40

    def profile(self, tested: bool = True, refresh: bool = False) -> "BackendProfile":
        from edgeq.device.self_test import tested_own
        from edgeq.preflight.profiles import own_profile

        declared = own_profile(self.name, "")
        return tested_own(declared, refresh) if tested else declared

    def open(self, model: bytes, threads: int = 1, **settings: Any) -> "Runner":
        from edgeq.model.reader import read_model
        from edgeq.runtime.numpy_backend import NumpyRunner

        return NumpyRunner(read_model(model))


BACKEND = NumpyBackend()
