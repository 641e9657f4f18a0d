"""`edgeq keys`"""

from datetime import UTC, datetime
from pathlib import Path

import click

from edgeq.cli._fleet import fleet_option, keys_option, print_json
from edgeq.cli._model_options import json_option
from edgeq.fleet.rollouts import operations
from edgeq.fleet.security.keys import TUF_ROLES, KeyRing, Role, key_of
from edgeq.fleet.security.signing import Signing
from edgeq.fleet.storage.folder import Fleet


@click.group()
def command() -> None:
    """Show, rotate and renew the fleet's signing keys.

    \b
    root     names the other keys; can be kept offline
    release  signs releases; needed by deploy, remove and test --on
    online   signs the plan; the server holds it and renews what it signs
    """


@command.command()
@fleet_option
@json_option
def show(folder: Path, as_json: bool) -> None:
    """List the keys in force, and when what they signed expires."""
    with Fleet(folder) as fleet:
        signing = Signing(fleet)
        root, expiries = signing.root, signing.expiries
    days = {role: f"{datetime.fromtimestamp(end, UTC):%Y-%m-%d}" for role, end in expiries.items()}
    rows = {role: {"id": key_of(role, root), "expires": days.get(role)} for role in TUF_ROLES}
    if as_json:
        print_json(rows)
        return
    for role in TUF_ROLES:
        ends = f"signed until {days[role]}" if role in days else "renewed daily by the server"
        click.echo(f"{role:8} {key_of(role, root)[:12]}  {ends}")


@command.command()
@click.argument("role", type=click.Choice(list(TUF_ROLES)))
@fleet_option
@keys_option
def rotate(role: Role, folder: Path, keys: Path | None) -> None:
    """Replace a key, even a lost one. Needs the root key. Boards follow by themselves."""
    with Fleet(folder) as fleet:
        operations.rotate(fleet, Signing(fleet, KeyRing.of_operator(fleet.id, keys)), role)
    click.echo(f"Replaced the {role} key." + ("" if role == "online" else " Back up the new one."))


@command.command()
@click.argument("role", type=click.Choice(["release", "root"]), default="release")
@fleet_option
@keys_option
def renew(role: Role, folder: Path, keys: Path | None) -> None:
    """Sign again with the same key, before what it signed expires."""
    with Fleet(folder) as fleet:
        operations.renew(fleet, Signing(fleet, KeyRing.of_operator(fleet.id, keys)), role)
    click.echo(f"Renewed what the {role} key signed.")
