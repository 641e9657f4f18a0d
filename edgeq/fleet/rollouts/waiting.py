"""Watching the database until the server has brought something about."""

import time
from collections.abc import Callable, Iterator, Mapping

from edgeq.errors import EdgeqError, Inconclusive
from edgeq.fleet.rollouts.rollout import ACTIVE, Cause, Rollout, Standing, group_causes, outcome
from edgeq.fleet.storage.devices import Outline, load_devices
from edgeq.fleet.storage.folder import Fleet
from edgeq.fleet.storage.ledger import Ledger
from edgeq.fleet.storage.server_lock import server_status
from edgeq.ota.link import LONGEST_PAUSE
from edgeq.ota.names import printable
from edgeq.ota.plan import ModelPlan

NOBODY_FOR = 5.0  # seconds with no server or no target, after which waiting is given up
COMING_BACK = LONGEST_PAUSE + 15  # for a server to find its broker, or boards a new server
_POLL = 0.1


def looks(fleet: Fleet, timeout: float) -> Iterator[None]:
    """Yield at intervals until the time is up. Raises if no server is there to make progress."""
    began = served = time.monotonic()
    patience = NOBODY_FOR
    while (now := time.monotonic()) - began < timeout:
        if (server := server_status(fleet)).running:
            patience = COMING_BACK
        if server.connected:
            served = now
        elif now - served > patience:
            problem = server.problem or "the server is not connected to its broker."
            raise Inconclusive(f"{problem} What you asked for is recorded, and goes on then.")
        yield
        try:
            time.sleep(max(_POLL, 2 * (time.monotonic() - now)))
        except KeyboardInterrupt:
            raise Inconclusive("stopped waiting. That does not stop a rollout.") from None


def follow_rollout(
    fleet: Fleet, rollout: Rollout, timeout: float, show: Callable[[Rollout], object]
) -> Rollout:
    """The rollout once it has ended, or has no target online, or the time is up."""
    ledger, attended = Ledger(fleet.db), time.monotonic()
    for _ in looks(fleet, timeout):
        rollout = ledger.rollout(rollout.name, rollout.number) or rollout
        show(rollout)
        if rollout.state not in ACTIVE:
            break
        if rollout.online != 0 or _boards_may_be_coming(fleet):
            attended = time.monotonic()
        elif time.monotonic() - attended > NOBODY_FOR:
            break
    return rollout


def _boards_may_be_coming(fleet: Fleet) -> bool:
    since = server_status(fleet).since
    return since is None or 0 <= time.time() - since < COMING_BACK


def require_completed(rollout: Rollout) -> None:
    causes = describe_causes(rollout.causes)
    if rollout.state == "halted":
        raise EdgeqError(f"{rollout.title} halted: {rollout.reason}.{causes}")
    if rollout.state in ACTIVE:
        why = "no target is online" if rollout.online == 0 else "the time is up"
        raise Inconclusive(f"{why}, and {rollout.title} is still {rollout.state}.{causes}")
    if rollout.state != "completed":
        raise EdgeqError(f"{rollout.title} was {rollout.state} before it completed.")


def await_plan(
    fleet: Fleet, name: str, before: ModelPlan, timeout: float, show: Callable[[int, int], object]
) -> int:
    """Wait until the online boards whose goal differs from `before` serve it. Returns how many."""
    plan = Ledger(fleet.db).plan(time.time()).models.get(name)
    pending, causes = 0, ""
    for _ in looks(fleet, timeout):
        results = dict(_progress(name, before, plan, load_devices(fleet.db)))
        states = [state for state, _ in results.values()]
        pending = states.count("pending")
        causes = describe_causes(group_causes((id, why) for id, (_, why) in results.items()))
        show(len(states) - pending, len(states))
        if not results:
            raise Inconclusive("no board that this affects is online. They follow when they are.")
        if not pending and "failed" in states:
            raise EdgeqError(f"{states.count('failed')} of {len(states)} boards refused.{causes}")
        if not pending:
            return len(states)
    raise Inconclusive(f"the time is up, and {pending} boards have yet to follow.{causes}")


def _progress(
    name: str, before: ModelPlan, plan: ModelPlan | None, devices: Mapping[str, Outline]
) -> Iterator[tuple[str, Standing]]:
    for device_id, outline in devices.items():
        device, model = outline.device, outline.model(name)
        if not outline.reachable:
            continue
        if plan is None:  # the model was removed
            yield device_id, ("pending" if model.serving else "serving", ())
        elif (goal := plan.release_for(device)) and goal != before.release_for(device):
            yield device_id, outcome(model, goal)


def describe_causes(causes: tuple[Cause, ...]) -> str:
    return "".join(f"\n  {cause.where}: {printable(cause.example)}" for cause in causes)
