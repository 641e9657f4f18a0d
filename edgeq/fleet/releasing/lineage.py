"""The releases that a new one follows: what its targets should be serving, and the best before."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from edgeq.errors import EdgeqError
from edgeq.fleet.rollouts.rollout import ENDED_BADLY, IN_PLAN, Rollout
from edgeq.fleet.storage.devices import Outline
from edgeq.fleet.storage.folder import Fleet
from edgeq.fleet.storage.ledger import Ledger, apart, covers, model_plan
from edgeq.model.labels import Labels
from edgeq.model.normalisation import Normalisation
from edgeq.ota.plan import Rule, Selector, matches
from edgeq.ota.release import Blob, Release
from edgeq.tasks.usage import Given


@dataclass(frozen=True, eq=False)
class Past:
    rollout: Rollout
    release: Release


@dataclass(frozen=True)
class Lineage:
    source: Past | None = None  # what is not given comes from this one
    served: tuple[Past, ...] = ()  # the source first, unless that was withdrawn
    best: tuple[Past, ...] = ()  # completed, and no longer served
    gated: Past | None = None  # the source, or if that went out with no gate, the last that had one

    @property
    def presumed_best(self) -> str | None:
        """For a release that was not compared here, so that the history goes on through it."""
        completed = [p for p in (*self.best, *self.served) if p.rollout.state == "completed"]
        return completed[0].rollout.release if completed else None


def lineage_of(
    fleet: Fleet, name: str, selector: Selector, devices: Mapping[str, Outline]
) -> Lineage:
    ledger, ours = Ledger(fleet.db), Rule("", selector)
    related = [
        r for r in ledger.rollouts(name, (*IN_PLAN, *ENDED_BADLY)) if not apart(r.rule, ours)
    ]
    if not related:
        return Lineage()
    served = _served(related, ours, devices)
    # One that went to all of these boards, and not to some of them only, speaks for them best.
    source = min(served, key=lambda r: not covers(r.rule, ours), default=related[0])
    first = Past(source, fleet.release(source.release))
    others = _readable(fleet, [rollout for rollout in served if rollout is not source])
    pasts = (first, *others) if served else ()
    named = {past.release.best for past in pasts} - {rollout.release for rollout in served}
    completed = ledger.rollouts(name, ["completed"])
    best = _readable(fleet, [rollout for rollout in completed if rollout.release in named])
    older = [r for r in completed if r.number < source.number and covers(r.rule, source.rule)]
    earlier = [] if first.release.gate else _readable(fleet, older)
    gated = next((past for past in (first, *earlier) if past.release.gate), None)
    return Lineage(first, pasts, tuple(best), gated)


def _served(rollouts: list[Rollout], ours: Rule, devices: Mapping[str, Outline]) -> list[Rollout]:
    """Those in force for any of the targets, the one with the most of them first."""
    in_force = {rule.release for rule in model_plan(rollouts, {}).rules}
    open_to_us, counts = [], Counter[str]()
    left = [each.device for each in devices.values() if matches(ours.selector, each.device)]
    known = bool(left)
    for rollout in (each for each in rollouts if each.release in in_force):
        taken = counts[rollout.release] = sum(map(rollout.rule.targets, left))
        if taken or not known or covers(rollout.rule, ours):
            open_to_us.append(rollout)
        if rollout.state == "completed":
            left = [device for device in left if not rollout.rule.targets(device)]
            if covers(rollout.rule, ours) and not left:
                break
    return sorted(open_to_us, key=lambda rollout: -counts[rollout.release])


def _readable(fleet: Fleet, rollouts: list[Rollout]) -> list[Past]:
    pasts = []
    for rollout in rollouts:
        with suppress(EdgeqError):  # swept, or damaged
            pasts.append(Past(rollout, fleet.release(rollout.release)))
    return pasts


def stored_labels(fleet: Fleet, labels: Blob | None) -> Labels | None:
    if labels is None:
        return None
    return msgspec.json.decode(fleet.files.read(labels.sha256, ", or give --labels"), type=Labels)


def given_by(fleet: Fleet, release: Release) -> Given:
    normalisation = Normalisation.of(release.mean, release.std)
    return Given.by_release(normalisation, stored_labels(fleet, release.labels), release.task)
