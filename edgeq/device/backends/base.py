"""What the rest of edgeq may ask of a backend."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from edgeq.errors import Finding

if TYPE_CHECKING:
    from edgeq.preflight.capabilities import BackendProfile, Capabilities
    from edgeq.runtime.runner import Runner

CPU = "cpu"  # the kind of an ordinary .tflite file


class Backend(ABC):
    name: str
    rank: int  # `auto` tries the lowest first
    threaded = False  # whether `threads` makes a difference

    # An accelerator runs a variant of its own, which its compiler has marked with an operator.
    kind, operator, title = CPU, "", "the CPU"
    typical_board = "pi4"  # the profile to check a variant on, before any board has reported
    label: str | None = None  # of boards, which is "yes" on those that have it
    absent = "unavailable"  # the code of the fault when it is away

    exclusive = False  # one worker owns the device, and holds all of its releases
    standalone: str | None = None  # a file whose `open_model` another Python may run, as the worker
    is_device = False  # it is a device of the fleet itself, which keeps one model and runs it alone
    least_patience = 0.0  # seconds that a call may always take

    @abstractmethod
    def profile(self, tested: bool = True, refresh: bool = False) -> "BackendProfile":
        """What it accepts, or why it is not to be had. Untested, it may be taken on trust."""

    @abstractmethod
    def open(self, model: bytes, threads: int = 1, **settings: Any) -> "Runner":
        """For a model that has passed the check. `settings` are agent.toml's, and a tuning."""

    def smoke_test(self, model: bytes) -> tuple[Finding, ...]:
        """What the check cannot foresee, and only running the model in a child shows."""
        return ()

    def tunings(self) -> list[dict[str, Any]]:
        """Settings that give the same answers at different speeds, the likeliest first."""
        return [{}]

    def hardware(self) -> object:
        """A cheap look at its hardware. When this changes, the board is probed again."""
        return None

    def device_capabilities(self, **settings: Any) -> "Capabilities | None":
        """For one that `is_device`."""
        return None

    def load_seconds(self, model_bytes: int, hang_seconds: float) -> float:
        """The longest that opening a model may take, which may include compiling it."""
        return 30 * hang_seconds
