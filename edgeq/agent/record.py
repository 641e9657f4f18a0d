"""What a board remembers about one model name, and what it should do next. There is no I/O here.

install ──► on probation ──► proven ──► `previous`, once the next release is installed
   │             │
   ▼             ▼
refused       reverted        both are remembered, and that release is not tried again
"""

from typing import TYPE_CHECKING, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from edgeq.ota.messages import Attempt, Reason
from edgeq.ota.names import Digest
from edgeq.ota.release import Blob

if TYPE_CHECKING:
    from edgeq.ota.trust import Goal

MOST_DEATHS = 3  # of the agent itself, in one probation
_SERVED_REMEMBERED = 64
_REFUSALS_REMEMBERED = 32


class Installed(Struct, frozen=True):
    manifest: Blob
    prepared: Digest  # a `Prepared` in the store
    files: tuple[Digest, ...]  # all that the store must keep for it
    accuracy: float | None = None
    tested: float = 0  # when `accuracy` was measured, in Unix seconds

    @property
    def release(self) -> str:
        return self.manifest.sha256


class ModelRecord(Struct, frozen=True, omit_defaults=True):
    serving: Installed | None = None
    previous: Installed | None = None  # the last proven release before it
    probation: float | None = None  # seconds for which `serving` must yet prove itself
    deaths: int = 0  # the agent's during this probation, counting its present run
    served: tuple[Digest, ...] = ()  # releases that were proven here
    refusals: tuple[Attempt, ...] = ()
    latest: Digest | None = None  # the release that was last installed or refused

    @property
    def release(self) -> str | None:
        return self.serving.release if self.serving else None

    @property
    def files(self) -> set[str]:
        return {file for each in (self.serving, self.previous) if each for file in each.files}

    def refusal(self, release: str | None) -> Attempt | None:
        return next((attempt for attempt in self.refusals if attempt.release == release), None)

    def switched(self, new: Installed, probation: float) -> "ModelRecord":
        proven = self.previous if self.probation is not None else self.serving
        trusted = new.release in self.served
        return replace(
            self,
            serving=new,
            previous=None if proven and proven.release == new.release else proven,
            probation=None if trusted else probation,
            deaths=0 if trusted else 1,
            latest=new.release,
        )

    def proven(self) -> "ModelRecord":
        assert self.serving
        served = (*self.served, self.serving.release)[-_SERVED_REMEMBERED:]
        return replace(self, probation=None, deaths=0, served=served)

    def refused(self, attempt: Attempt) -> "ModelRecord":
        refusals = (*self.refusals, attempt)[-_REFUSALS_REMEMBERED:]
        return replace(self, refusals=refusals, latest=attempt.release)

    def reverted(self, reason: Reason) -> "ModelRecord":
        assert self.serving
        return self.refused(Attempt(self.serving.release, "reverted", (reason,))).gone_back()

    def gone_back(self) -> "ModelRecord":
        return replace(self, serving=self.previous, previous=None, probation=None, deaths=0)

    def agent_started(self) -> "ModelRecord":
        """A release that takes the whole board down leaves no other trace than this count."""
        if self.probation is None:
            return self
        if self.deaths < MOST_DEATHS:
            return replace(self, deaths=self.deaths + 1)
        text = (
            f"the agent or the board went down {self.deaths} times with this release on probation"
        )
        return self.reverted(Reason("crashed", text))

    def agent_stopped(self) -> "ModelRecord":
        return replace(self, deaths=max(self.deaths - 1, 0))


class Action(NamedTuple):
    do: Literal["nothing", "install", "wait", "swap", "go back", "retire", "refresh", "retest"]
    manifest: Blob | None = None
    reason: str = ""  # for waiting


class Situation(NamedTuple):
    """All that the next step depends on."""

    record: ModelRecord
    goal: "Goal | None"
    retired: bool = False
    stale: bool = False  # what is served is damaged, or was prepared for a board that has changed
    untested: bool = False  # its accuracy is due to be measured again
    resting: bool = False  # from upkeep, which lets a newer release go first
    upkeep_failed: bool = False
    installing: bool = False  # and not held up


def next_step(now: Situation) -> Action:
    record, goal = now.record, now.goal
    serving, previous = record.serving, record.previous
    if now.retired:
        return Action("nothing" if record == ModelRecord() else "retire")
    wanted = goal.release if goal else None
    if wanted and record.refusal(wanted.sha256):
        wanted = None
    if goal and serving and previous and not (wanted and wanted.sha256 == serving.release):
        if serving.release in goal.withdrawn and previous.release not in goal.withdrawn:
            return Action("go back")
        if wanted and wanted.sha256 == previous.release:
            return Action("swap")
    # Mending that has failed once does not interrupt an install that can do without it.
    if serving and now.stale and not now.resting and not (now.installing and now.upkeep_failed):
        return Action("refresh", serving.manifest)
    if goal and wanted and wanted.sha256 != record.release:
        return Action("wait", wanted, goal.blocked) if goal.blocked else Action("install", wanted)
    if serving and now.untested and not now.resting:
        return Action("retest", serving.manifest)
    return Action("nothing")
