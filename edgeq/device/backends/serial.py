"""A microcontroller on a serial port."""

from typing import TYPE_CHECKING, Any

from edgeq.device.backends.base import Backend

if TYPE_CHECKING:
    from edgeq.preflight.capabilities import BackendProfile, Capabilities
    from edgeq.runtime.runner import Runner

_SLOWEST_UPLOAD = 500  # bytes a second


class SerialBackend(Backend):
    name, rank, exclusive, is_device = "serial", 50, True, True
    least_patience = 150.0  # the link has its own deadlines, and a call may include an upload

    def profile(self, tested: bool = True, refresh: bool = False) -> "BackendProfile":
        from edgeq.preflight.capabilities import BackendProfile

        return BackendProfile(self.name, problem="it needs a port")

    def open(self, model: bytes, threads: int = 1, **settings: Any) -> "Runner":
        from edgeq.device.mcu import open_runner

        return open_runner(settings["port"], model)

    def device_capabilities(self, **settings: Any) -> "Capabilities":
        from edgeq.device.mcu import capabilities

        return capabilities(settings["port"])

    def load_seconds(self, model_bytes: int, hang_seconds: float) -> float:
        return max(self.least_patience, hang_seconds) + model_bytes / _SLOWEST_UPLOAD


BACKEND = SerialBackend()
