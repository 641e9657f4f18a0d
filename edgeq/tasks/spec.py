"""A task's name and parameters, as a release and the socket's greeting carry them."""

from dataclasses import dataclass

from edgeq.inputs.framing import Fit

NAMES = ("classes", "detections", "mask", "poses", "values")


@dataclass(frozen=True)
class TaskSpec:
    name: str
    layout: str = ""  # how the outputs hold the answer; each task's file lists its own
    classes: int = 0  # 0 if the model does not show how many
    points: int = 0  # of each pose
    fit: Fit = "stretch"
    pixel_std: float | None = None  # what every model of its family divides pixels by
    sample_rate: int | None = None  # for a model that takes a waveform

    def __str__(self) -> str:
        details = (
            self.layout,
            self.classes and f"{self.classes:,} {'class' if self.classes == 1 else 'classes'}",
            self.points and f"{self.points} points",
            self.fit != "stretch" and self.fit,
            self.sample_rate and f"{self.sample_rate:,} Hz",
        )
        stated = ", ".join(str(detail) for detail in details if detail)
        return f"{self.name} ({stated})" if stated else self.name
