"""A release on its way in: how far it has come, and which files the store must keep for it."""

import time
from collections.abc import Callable

from edgeq.ota.messages import Attempt, Phase, Reason
from edgeq.quality.gating.verdict import Verdict

_PROGRESS_EVERY = 2.0  # seconds; each change is a message to the server


class Job:
    def __init__(
        self, name: str = "", release: str = "", changed: Callable[[], None] = lambda: None
    ) -> None:
        self.name, self.release, self._changed = name, release, changed
        self.attempt = Attempt(release, "checking")
        self.spread = 0.0  # seconds within which to pick a moment for the first download
        self.files: set[str] = set()
        self.verdict: Verdict | None = None  # the gate's, on the variant that would serve
        self.held_up = False
        self._shown = 0.0

    def enter(self, phase: Phase, progress: float | None = None) -> None:
        self.held_up = False
        if phase != self.attempt.phase or time.monotonic() - self._shown >= _PROGRESS_EVERY:
            self.show(Attempt(self.release, phase, progress=progress and round(progress, 2)))

    def wait(self, reason: Reason) -> None:
        self.held_up = True
        self.show(Attempt(self.release, "waiting", (reason,)))

    def show(self, attempt: Attempt) -> None:
        self.attempt, self._shown = attempt, time.monotonic()
        self._changed()
