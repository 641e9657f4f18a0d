"""edgeq's own compiled kernels."""

from typing import TYPE_CHECKING, Any

from edgeq.codegen.cpu import instruction_set, rivals
from edgeq.device.backends.base import Backend

if TYPE_CHECKING:
    from edgeq.preflight.capabilities import BackendProfile
    from edgeq.runtime.runner import Runner


class NativeBackend(Backend):
    name, rank, threaded = "native", 20, True

    def profile(self, tested: bool = True, refresh: bool = False) -> "BackendProfile":
        from edgeq.device.self_test import tested_own
        from edgeq.preflight.profiles import own_profile

        declared = own_profile(self.name, instruction_set())
        return tested_own(declared, refresh) if tested and not declared.problem else declared

    def open(self, model: bytes, threads: int = 1, **settings: Any) -> "Runner":
        from edgeq.runtime.native.runner import load

        return load(model, threads, isa=settings.get("kernels"))

    def tunings(self) -> list[dict[str, Any]]:
        return [{}, *({"kernels": name} for name in rivals())]


BACKEND = NativeBackend()
