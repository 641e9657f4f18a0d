"""The vendor's interpreter: LiteRT or tflite-runtime."""

from typing import TYPE_CHECKING, Any

from edgeq.device.backends.base import Backend
from edgeq.errors import Finding

if TYPE_CHECKING:
    from edgeq.preflight.capabilities import BackendProfile
    from edgeq.runtime.runner import Runner


class TFLiteBackend(Backend):
    name, rank, threaded = "tflite", 30, True

    def profile(self, tested: bool = True, refresh: bool = False) -> "BackendProfile":
        from edgeq.device.self_test import tested_vendor

        return tested_vendor(refresh)

    def open(self, model: bytes, threads: int = 1, **settings: Any) -> "Runner":
        from edgeq.runtime.tflite import TFLiteRunner

        return TFLiteRunner(model, threads)

    def smoke_test(self, model: bytes) -> tuple[Finding, ...]:
        from edgeq.device.vendor_run import try_on_vendor

        return try_on_vendor(model)


BACKEND = TFLiteBackend()
