"""`edgeq remove`"""

import sys
from collections.abc import Mapping
from pathlib import Path

import click

from edgeq.cli._fleet import fleet_option, keys_option, selector_option, wait_options
from edgeq.errors import UsageError
from edgeq.fleet.rollouts.operations import remove
from edgeq.fleet.rollouts.rollout import Standing, some
from edgeq.fleet.rollouts.waiting import await_boards
from edgeq.fleet.security.keys import KeyRing
from edgeq.fleet.security.signing import Signing
from edgeq.fleet.status.terminal import Screen
from edgeq.fleet.storage.devices import Outline, load_devices, unknown_labels
from edgeq.fleet.storage.folder import Fleet
from edgeq.ota.names import printable, valid
from edgeq.ota.plan import matches, parse_selector, selector_text


@click.command()
@click.argument("name")
@selector_option
@click.option("--yes", is_flag=True, help="Do not ask first.")
@fleet_option
@wait_options
@keys_option
def command(
    name: str, selector: str, yes: bool, folder: Path, wait: bool, timeout: float, keys: Path | None
) -> None:
    """Retire a model: its boards stop serving it, and delete it."""
    terms, name = parse_selector(selector), valid(name, "model name")

    def standings(devices: Mapping[str, Outline]) -> dict[str, Standing]:
        chosen = {id: each for id, each in devices.items() if matches(terms, each.device)}
        return {
            id: ("pending" if d.model(name).serving else "serving", ()) for id, d in chosen.items()
        }

    with Fleet(folder) as fleet:
        devices = load_devices(fleet.db)
        if warnings := unknown_labels(terms, [each.device for each in devices.values()]):
            if any(term.negated for term in terms):  # a misspelling would take every board
                raise UsageError(printable(warnings[0]))
            click.echo(printable(f"warning: {warnings[0]}"))
        serving = [id for id, (state, _) in standings(devices).items() if state == "pending"]
        if not yes and sys.stdin.isatty():
            boards = some(serving, len(serving)) or "no known board"
            click.confirm(
                f"Apps on {boards} will get no answer from {name}. Remove it?", abort=True
            )
        remove(fleet, Signing(fleet, KeyRing.of_operator(fleet.id, keys)), name, terms)
        click.echo(f"Removed {name}" + (f" from {selector_text(terms)}." if terms else "."))
        if wait:
            with Screen().counter(f"no longer serve {name}") as show:
                await_boards(fleet, standings, timeout, show)
