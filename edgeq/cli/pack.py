"""`edgeq pack`"""

import tempfile
from pathlib import Path

import click

from edgeq.cli._fleet import fleet_option
from edgeq.cli._sample_options import OUTPUT
from edgeq.files import size_text
from edgeq.fleet.rollouts.operations import pack
from edgeq.fleet.storage.folder import Fleet


@click.command()
@click.argument("name")
@fleet_option
@click.option("--release", type=int, help="Its number. [default: the newest in force]")
@click.option(
    "-o",
    "--output",
    type=OUTPUT,
    help="Where to write it. [default: NAME-NUMBER.edgeq]",
)
def command(name: str, folder: Path, release: int | None, output: Path | None) -> None:
    """Write a deployed release to one file, for `edgeq install` on a board with no network.

    The board verifies and gates it as it would one from the broker. No server need be running.
    """
    beside = output.parent if output else Path()
    with Fleet(folder) as fleet, tempfile.TemporaryDirectory(dir=beside, prefix=".") as scratch:
        partial = Path(scratch, "pack")
        with partial.open("wb") as file:
            rollout = pack(fleet, name, release, file)
        output = partial.replace(output or Path(f"{name}-{rollout.number}.edgeq"))
    click.echo(f"Wrote {rollout.title} to {output} ({size_text(output.stat().st_size)}).")
