"""`edgeq status`"""

import time
from contextlib import suppress
from pathlib import Path

import click
import msgspec

from edgeq.cli._fleet import fleet_option, print_json
from edgeq.cli._model_options import json_option
from edgeq.fleet.status.gather import fleet_status
from edgeq.fleet.storage.folder import Fleet
from edgeq.ota.plan import parse_selector

_DEVICES_SHOWN = 30


@click.command()
@fleet_option
@click.option(
    "--on",
    "selector",
    metavar="SELECTOR",
    default="all",
    help="Only these boards, such as id=pi-0.",
)
@click.option("--all", "everything", is_flag=True, help="List every device, however many.")
@click.option("--watch", is_flag=True, help="Keep it up to date; with --json, a line each time.")
@json_option
def command(folder: Path, selector: str, everything: bool, watch: bool, as_json: bool) -> None:
    """Show the rollouts, and what each device serves and how well."""
    terms = parse_selector(selector)
    with Fleet(folder) as fleet, suppress(KeyboardInterrupt):
        if as_json and not watch:
            print_json(fleet_status(fleet, terms))
            return
        while as_json:
            click.echo(msgspec.json.encode(fleet_status(fleet, terms)))
            time.sleep(1)

        from edgeq.fleet.status import terminal  # rich is slow to import

        screen, most = terminal.Screen(), None if everything else _DEVICES_SHOWN
        if not watch:
            screen.show(terminal.status(fleet_status(fleet, terms), most))
            return
        with screen.live() as show:
            while True:
                show(terminal.status(fleet_status(fleet, terms), most))
                time.sleep(1)
