"""Moves each active rollout one step, from what the devices have reported."""

import logging
from collections.abc import Iterator, Mapping

from edgeq.fleet.rollouts.rollout import ACTIVE, Rollout
from edgeq.fleet.rollouts.staging import Target, advance
from edgeq.fleet.storage.devices import Outline
from edgeq.fleet.storage.ledger import Ledger
from edgeq.ota.names import printable
from edgeq.ota.plan import ModelPlan, position

log = logging.getLogger(__name__)


def advance_rollouts(
    ledger: Ledger, devices: Mapping[str, Outline], now: float, since: float
) -> None:
    for before in ledger.rollouts(states=ACTIVE):
        plan = ledger.plan(now).models[before.name]
        after = advance(before, targets(before, plan, devices), now, since)
        if after != before:
            ledger.save(after)
            _record(ledger, before, after)


def targets(rollout: Rollout, plan: ModelPlan, devices: Mapping[str, Outline]) -> Iterator[Target]:
    """The devices that the rollout is for: not pinned, and not taken by a newer one."""
    rule, releases = rollout.rule, [each.release for each in plan.rules]
    newer = plan.rules[: releases.index(rule.release)] if rule.release in releases else plan.rules
    for device_id, outline in devices.items():
        device = outline.device
        if device_id in plan.pins or not rule.targets(device):
            continue
        if not (newer and any(each.takes(device) for each in newer)):
            place = position(rule.release, device_id)
            yield Target(place, device_id, outline.reachable, outline.model(rollout.name))


def _record(ledger: Ledger, before: Rollout, after: Rollout) -> None:
    events = []
    for index in range(len(before.stages), len(after.stages)):
        events.append(("stage opened", f"to {100 * after.policy.stages[index]:g}%"))
    if after.state != before.state:
        causes = "".join(f"; {cause.example}" for cause in after.causes[:3])
        events.append((after.state, after.reason + causes if after.reason else ""))
    for action, detail in events:
        ledger.note(action, after.name, f"#{after.number} {detail}".strip())
        log.info("%s %s %s", after.title, action, printable(detail))
    if after.state == "halted":
        ledger.uncover(after)
