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
        details = [
            self.layout,
            f"{self.classes:,} class{'es' * (self.classes > 1)}" * bool(self.classes),
            f"{self.points} points" * bool(self.points),
            self.fit * (self.fit != "stretch"),
            f"{self.sample_rate:,} Hz" if self.sample_rate else "",
        ]
        return f"{self.name} ({', '.join(filter(None, details))})".removesuffix(" ()")
