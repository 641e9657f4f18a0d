"""`edgeq backup`"""

from pathlib import Path

import click

from edgeq.cli._fleet import fleet_option
from edgeq.cli._progress import progress_bar
from edgeq.files import size_text
from edgeq.fleet.backup import back_up
from edgeq.fleet.storage.folder import Fleet


@click.command()
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), required=True)
@fleet_option
def command(output: Path, folder: Path) -> None:
    """Write the fleet folder to one file. The server may be running."""
    with Fleet(folder) as fleet, progress_bar("Copying") as progress:
        back_up(fleet, output, progress)
    click.echo(
        f"Wrote {output} ({size_text(output.stat().st_size)}). It holds the server's login and key."
    )
    click.echo("The root and release keys are not in it: back those up apart.")
