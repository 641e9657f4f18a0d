"""How failures become the reasons that `status` shows."""

import errno
from collections.abc import Iterable

from edgeq.agent.worker.protocol import DAMAGED, UNAVAILABLE
from edgeq.errors import EdgeqError, Inconclusive
from edgeq.ota.messages import Reason

MOST_ACCIDENTS = 3  # one death of a child may be the board's doing; this many are the model's

# So that a State stays within one message, whatever a runtime prints.
_LONGEST_TEXT = 500
_MOST_REASONS = 12


class Fault(EdgeqError):
    """A child process failed. The code is "crashed", "hung", "memory", or the child's own."""

    def __init__(self, code: str, text: str) -> None:
        super().__init__(text)
        self.code = code

    @property
    def blameless(self) -> bool:
        """Whether a device is away or a file damaged, which says nothing about the release."""
        return self.code in (*UNAVAILABLE, DAMAGED)


class Refused(EdgeqError):
    """The check or the gate has turned a release down for good."""

    def __init__(self, reasons: Iterable[Reason]) -> None:
        self.reasons = brief(reasons)
        super().__init__("; ".join(reason.text for reason in self.reasons))


class Throttled(Inconclusive):
    """The board was too hot or short of power for its timings to count against a release."""


def reason_for(error: Exception) -> Reason:
    if isinstance(error, OSError):
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return Reason("disk-full", "the disk is full. Free some space on the board.")
        if error.errno == errno.EROFS:
            text = "the disk is read-only, as after errors. Reboot; if it recurs, replace the disk."
            return Reason("read-only", text)
        return Reason("system", str(error)[:_LONGEST_TEXT])
    return Reason(getattr(error, "code", type(error).__name__.lower()), str(error)[:_LONGEST_TEXT])


def brief(reasons: Iterable[Reason]) -> tuple[Reason, ...]:
    kept = [Reason(reason.code[:100], reason.text[:_LONGEST_TEXT]) for reason in reasons]
    if (more := len(kept) - _MOST_REASONS) > 0:
        kept[_MOST_REASONS:] = [Reason("more", f"and {more:,} more")]
    return tuple(kept)
