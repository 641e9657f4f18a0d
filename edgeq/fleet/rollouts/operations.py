"""Steering what has been deployed. Each is one transaction, and leaves a line in the audit log.

Those that take no `Signing` need none of the operator's keys: they choose among signed releases.
"""

import time
from typing import IO

from msgspec.structs import replace

from edgeq.errors import UsageError
from edgeq.fleet.releasing.catalogue import relist
from edgeq.fleet.rollouts.rollout import ACTIVE, IN_PLAN, WITHDRAWN, Rollout
from edgeq.fleet.security.keys import Role
from edgeq.fleet.security.provision import write_shared_config
from edgeq.fleet.security.signing import Signing
from edgeq.fleet.storage.devices import load_record
from edgeq.fleet.storage.folder import Fleet
from edgeq.fleet.storage.ledger import Ledger, apart
from edgeq.ota.names import valid
from edgeq.ota.pack import write_pack


def pause(fleet: Fleet, name: str) -> Rollout:
    with fleet.db.transaction():
        return Ledger(fleet.db).change(_newest(fleet, name, "running"), "paused")


def resume(fleet: Fleet, name: str) -> Rollout:
    with fleet.db.transaction():
        return Ledger(fleet.db).change(_newest(fleet, name, "paused"), "running", "again")


def abort(fleet: Fleet, name: str) -> Rollout:
    ledger = Ledger(fleet.db)
    with fleet.db.transaction():
        aborted = ledger.change(_newest(fleet, name, *ACTIVE), "aborted")
        ledger.uncover(aborted)
    return aborted


def roll_back(fleet: Fleet, name: str, number: int | None = None) -> Rollout | None:
    """Withdraw a release, by default the newest in force, and return the one that its boards go to.

    Returns None if it was withdrawn already.
    """
    ledger = Ledger(fleet.db)
    with fleet.db.transaction():
        rollouts = ledger.current(name)
        if number is not None:
            rollouts = [each for each in rollouts if each.number <= number]
            if not rollouts or rollouts[0].number != number:
                raise UsageError(
                    f"{name} has no release #{number}. `edgeq rollout log` lists them."
                )
            if rollouts[0].state in WITHDRAWN:
                return None
        in_force = [each for each in rollouts if each.state in IN_PLAN]
        earlier = [each for each in in_force[1:] if not apart(each.rule, in_force[0].rule)]
        previous = next((each for each in earlier if each.state == "completed"), None)
        if previous is None or not _is_signed(fleet, previous):
            raise UsageError(
                f"{name} has no earlier completed release to go back to. Deploy the model that "
                "you want, or retire this one with `edgeq remove`."
            )
        between = earlier[: earlier.index(previous)]
        for each in (in_force[0], *(each for each in between if each.state == "superseded")):
            ledger.change(each, "rolled back", f"to #{previous.number}")
    return previous


def remove(fleet: Fleet, signing: Signing, name: str) -> None:
    ledger = Ledger(fleet.db)
    with fleet.db.transaction():
        for rollout in ledger.current(name):
            ledger.save(replace(rollout, state="removed"))
        ledger.unpin(name)
        ledger.note("removed", name)
        relist(fleet, signing)


def pin(fleet: Fleet, name: str, device: str, number: int | None) -> Rollout:
    """Hold a device at a release, by default the one that it serves."""
    ledger = Ledger(fleet.db)
    with fleet.db.transaction():
        rollouts = ledger.current(name)
        record = load_record(fleet.db, valid(device, "device id"))
        if record is None:
            raise UsageError(f"this fleet has no device {device!r}. `edgeq status` lists them.")
        if number is None:
            serving = record.model(name).serving
            number = next(
                (r.number for r in rollouts if serving and r.release == serving.release), 0
            )
            if not number:
                raise UsageError(f"{device} does not serve {name}. Name a release with --release.")
        rollout = _numbered(fleet, rollouts, number)
        ledger.pin(name, device, rollout.release)
        ledger.note("pinned", name, f"{device} to #{number}")
        now = time.time()
        Signing(fleet).publish(ledger.plan(now), now)  # refuses one pin too many
    return rollout


def unpin(fleet: Fleet, name: str, device: str) -> None:
    ledger = Ledger(fleet.db)
    with fleet.db.transaction():
        if not any(each[:2] == (name, device) for each in ledger.pins()):
            raise UsageError(f"{device!r} is not pinned to a release of {name!r}.")
        ledger.unpin(name, device)
        ledger.note("unpinned", name, device)


def pack(fleet: Fleet, name: str, number: int | None, out: IO[bytes]) -> Rollout:
    """Write a release, by default the newest in force, with the bundle that vouches for it."""
    ledger, now = Ledger(fleet.db), time.time()
    with fleet.db.transaction():
        rollouts = ledger.current(name)
        in_force = next((each for each in rollouts if each.state in IN_PLAN), rollouts[0])
        rollout = _numbered(fleet, rollouts, number or in_force.number)
        if rollout.state in WITHDRAWN:
            raise UsageError(f"{rollout.title} was {rollout.state}, so no board would take it.")
        bundle = Signing(fleet).publish(ledger.plan(now), now).bundle
        ledger.note("packed", name, f"#{rollout.number}")
    digests = [rollout.release, *(blob.sha256 for blob in fleet.release(rollout.release).blobs)]
    for digest in digests:
        fleet.files.read(digest)  # damage is better found here than at the end of the journey
    write_pack(out, rollout.release, bundle, {each: fleet.files.path(each) for each in digests})
    return rollout


def rotate(fleet: Fleet, signing: Signing, role: Role) -> None:
    with fleet.db.transaction():
        old = signing.rotate(role)
        Ledger(fleet.db).note("rotated", detail=f"the {role} key")
    signing.discard(role, old)
    write_shared_config(fleet)


def renew(fleet: Fleet, signing: Signing, role: Role) -> None:
    with fleet.db.transaction():
        signing.renew(role)
        Ledger(fleet.db).note("renewed", detail=f"what the {role} key signed")
    write_shared_config(fleet)


def _newest(fleet: Fleet, name: str, *states: str) -> Rollout:
    rollouts = Ledger(fleet.db).current(name)
    if found := next((each for each in rollouts if each.state in states), None):
        return found
    hint = " To undo it, use `edgeq rollback`." if rollouts[0].state == "completed" else ""
    raise UsageError(
        f"no rollout of {name} is {' or '.join(states)}: "
        f"#{rollouts[0].number} is {rollouts[0].state}.{hint}"
    )


def _numbered(fleet: Fleet, rollouts: list[Rollout], number: int) -> Rollout:
    signed = {each.number: each for each in rollouts if _is_signed(fleet, each)}
    if number not in signed:
        raise UsageError(
            f"{rollouts[0].name} has no signed release #{number}. "
            f"It has {', '.join(f'#{each}' for each in signed)}."
        )
    return signed[number]


def _is_signed(fleet: Fleet, rollout: Rollout) -> bool:
    return any(each.manifest.sha256 == rollout.release for each in Signing(fleet).listed())
