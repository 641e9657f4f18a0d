"""The plan: which release each device should serve. Server and boards read it alike.

It lists no devices, except for pins. Each model name has rules, newest first, and a device follows
the first that takes it. A rule takes the devices that match its selector and whose position, a hash
of release and device id, is under its threshold. Opening a stage only raises that threshold.
"""

import re
import time
from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import NamedTuple

from msgspec import Struct

from edgeq.errors import UsageError
from edgeq.ota.names import Digest, Name

FORMAT = 1
_DAY = 24 * 60
EVERYONE = 1 << 48  # the threshold that every position is under


class Device(NamedTuple):
    """What a device is, as far as the plan cares."""

    id: str
    labels: Mapping[str, str]
    profile: str  # `messages.profile_id` of its capabilities


class Term(Struct, frozen=True, array_like=True):
    label: str
    values: tuple[str, ...]
    negated: bool = False

    def __str__(self) -> str:
        return f"{self.label}{'!=' if self.negated else '='}{'|'.join(self.values)}"


Selector = tuple[Term, ...]  # all of them must hold


class DailyWindow(Struct, frozen=True, array_like=True):
    """Minutes after a board's own midnight. It may run past the next."""

    start: int
    end: int

    @classmethod
    def parse(cls, text: str) -> "DailyWindow":
        clock = r"\s*([01]?\d|2[0-4])(?::([0-5]\d))?\s*"
        if found := re.fullmatch(f"{clock}[-\u2013]{clock}", text):
            start, end = (60 * int(found[k]) + int(found[k + 1] or 0) for k in (1, 3))
            if (end - start) % _DAY and max(start, end) <= _DAY:
                return cls(start % _DAY, end % _DAY)
        raise UsageError(f"{text!r} is no daily window. Write two times, such as 22:00-05:30.")

    def is_open(self, now: float) -> bool:
        local = time.localtime(now)
        return (60 * local.tm_hour + local.tm_min - self.start) % _DAY < (
            self.end - self.start
        ) % _DAY

    def __str__(self) -> str:
        return "-".join(f"{minute // 60:02}:{minute % 60:02}" for minute in (self.start, self.end))


class Removal(Struct, frozen=True, array_like=True):
    """The operator's statement that these devices are to stop serving a model."""

    selector: Selector
    through: int  # the number of the last release that it is about
    serial: int  # counts a name's removals


Removals = dict[str, list[Removal]]  # by name, oldest first


class Rule(Struct, frozen=True, omit_defaults=True):
    release: Digest
    selector: Selector = ()
    threshold: int = EVERYONE
    unable: tuple[str, ...] = ()  # profiles that the check found cannot run the release
    spread: int = 0  # seconds over which the devices that it has just taken start to download
    window: DailyWindow | None = None  # in which they may install it
    removals: int = 0  # the last `Removal.serial` before it. Later ones leave their devices out.

    def targets(self, device: Device) -> bool:
        return device.profile not in self.unable and matches(self.selector, device)

    def takes(self, device: Device) -> bool:
        return self.targets(device) and self.has_reached(device)

    def has_reached(self, device: Device) -> bool:
        return self.threshold == EVERYONE or position(self.release, device.id) < self.threshold


class ModelPlan(Struct, frozen=True, omit_defaults=True):
    rules: tuple[Rule, ...] = ()
    pins: dict[Name, Digest] = {}
    withdrawn: tuple[Digest, ...] = ()  # halted, aborted or rolled back: boards leave one for good
    removals: tuple[Removal, ...] = ()  # as the release key has signed them

    def rules_for(self, device: Device) -> Iterator[Rule]:
        """Those that take it, or will when their last stage opens."""
        removed = max((r.serial for r in self.removals if matches(r.selector, device)), default=0)
        return (rule for rule in self.rules if rule.removals >= removed and rule.targets(device))

    def rule_for(self, device: Device) -> Rule | None:
        if device.id in self.pins:
            return Rule(self.pins[device.id])
        return next((rule for rule in self.rules_for(device) if rule.has_reached(device)), None)

    def release_for(self, device: Device) -> str | None:
        return rule.release if (rule := self.rule_for(device)) else None


class Plan(Struct, frozen=True, omit_defaults=True):
    format: int
    models: dict[Name, ModelPlan] = {}
    trials: tuple[Rule, ...] = ()


def position(release: str, device: str) -> int:
    """Where a device stands in a release's queue. Each release has other canaries."""
    return int.from_bytes(sha256(f"{release}/{device}".encode()).digest()[:6])


def matches(selector: Selector, device: Device) -> bool:
    for term in selector:
        value = device.id if term.label == "id" else device.labels.get(term.label)
        if (value in term.values) == term.negated:
            return False
    return True


def parse_selector(text: str) -> Selector:
    """Read `site=lab|depot,board!=pi3`, or `all`."""
    if text.strip().lower() == "all":
        return ()
    terms = []
    for part in text.split(","):
        found = re.fullmatch(r"\s*([\w.-]+)\s*(!=|==?)([^=]+)", part)
        values = tuple(value.strip() for value in found[3].split("|")) if found else ()
        if not found or not all(values):
            raise UsageError(
                f"{part.strip()[:80]!r} is no selector. Write LABEL=VALUE or LABEL!=VALUE, with "
                "'|' between values and ',' between conditions, such as site=lab,id!=pi-3; or all."
            )
        terms.append(Term(found[1], values, found[2] == "!="))
    return tuple(terms)


def selector_text(selector: Selector) -> str:
    return ",".join(map(str, selector)) or "all"
