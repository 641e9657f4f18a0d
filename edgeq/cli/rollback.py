"""`edgeq rollback`"""

import time
from pathlib import Path

import click

from edgeq.cli._fleet import fleet_option, wait_options
from edgeq.fleet.rollouts.operations import roll_back
from edgeq.fleet.rollouts.waiting import await_plan
from edgeq.fleet.status.terminal import Screen
from edgeq.fleet.storage.folder import Fleet
from edgeq.fleet.storage.ledger import Ledger


@click.command()
@click.argument("name")
@click.option("--release", type=int, help="The one to withdraw. [default: the newest in force]")
@fleet_option
@wait_options
def command(name: str, release: int | None, folder: Path, wait: bool, timeout: float) -> None:
    """Go back to a model's previous completed release, on all its boards at once.

    A board that has served that release switches with no download and no gate. Any other board
    treats it as new.
    """
    with Fleet(folder) as fleet:
        with fleet.db.transaction():
            before = Ledger(fleet.db).plan(time.time())
            previous = roll_back(fleet, name, release)
            moves = (
                Ledger(fleet.db).plan(time.time()).models[name].rules != before.models[name].rules
            )
        if not (previous and moves):
            click.echo(f"{name} #{release} is withdrawn, and no board has to move.")
            return
        click.echo(f"Going back to {previous.title}.")
        if wait:
            with Screen().counter(f"serve {previous.title}") as show:
                await_plan(fleet, name, before.models[name], timeout, show)
