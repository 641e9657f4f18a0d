"""Google's Edge TPU, through libedgetpu."""

from typing import TYPE_CHECKING, Any

from edgeq.device.backends import tflite
from edgeq.device.backends.base import Backend
from edgeq.preflight import EDGETPU_OPERATOR
from edgeq.runtime.edgetpu import NoTpu, find_tpus

if TYPE_CHECKING:
    from edgeq.preflight.capabilities import BackendProfile
    from edgeq.runtime.runner import Runner


class EdgeTpuBackend(Backend):
    name, rank = "edgetpu", 10
    kind, operator, typical_board = "edgetpu", EDGETPU_OPERATOR, "coral-usb"
    title, label, absent = "the Edge TPU", "tpu", NoTpu.code
    exclusive, standalone = True, "runtime/edgetpu.py"

    def profile(self, tested: bool = True, refresh: bool = False) -> "BackendProfile":
        from edgeq.preflight.profiles import edgetpu_profile

        return edgetpu_profile(tflite.BACKEND.profile(refresh=refresh) if find_tpus() else None)

    def open(self, model: bytes, threads: int = 1, **settings: Any) -> "Runner":
        from edgeq.runtime.edgetpu_backend import EdgeTpuRunner

        return EdgeTpuRunner(model)

    def hardware(self) -> object:
        return [tpu.problem() for tpu in find_tpus()]

    def load_seconds(self, model_bytes: int, hang_seconds: float) -> float:
        return 3 * hang_seconds


BACKEND = EdgeTpuBackend()
