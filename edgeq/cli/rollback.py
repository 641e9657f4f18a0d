"""`edgeq rollback`"""

import time
from pathlib import Path

import click

from edgeq.cli._fleet import fleet_option, wait_options
from edgeq.fleet.rollouts.moves import Moves
from edgeq.fleet.rollouts.operations import roll_back
from edgeq.fleet.rollouts.waiting import await_boards
from edgeq.fleet.status.terminal import Screen
from edgeq.fleet.storage.folder import Fleet
from edgeq.fleet.storage.ledger import Ledger


@click.command()
@click.argument("name")
@click.option(
    "--release",
    type=click.IntRange(1),
    help="The one to withdraw. [default: the newest, if no doubt]",
)
@fleet_option
@wait_options
def command(name: str, release: int | None, folder: Path, wait: bool, timeout: float) -> None:
    """Withdraw a release for good. Its boards go back to the completed one before, all at once.

    A board that has served that release switches with no download and no gate. Any other board
    treats it as new.
    """
    with Fleet(folder) as fleet:
        with fleet.db.transaction():
            before = Ledger(fleet.db).plan(time.time())
            withdrawn, news = roll_back(fleet, name, release)
            moves = Moves(fleet, withdrawn, before.models[name])
        done = f"Withdrew {withdrawn.title}" if news else f"{withdrawn.title} was withdrawn already"
        then = (
            f". Going back to {moves.destination}."
            if moves.destination
            else ", and no board has to move."
        )
        click.echo(done + then)
        for warning in moves.warnings:
            click.echo(f"warning: {warning}.")
        if wait and moves.goals:
            with Screen().counter(f"serve {moves.destination}") as show:
                await_boards(fleet, moves.standings, timeout, show)
