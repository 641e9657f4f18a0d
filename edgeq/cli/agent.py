"""`edgeq agent`."""

from pathlib import Path

import click

from edgeq.agent.config import load_config
from edgeq.agent.process import run_agent


@click.command()
@click.option("--config", "path", type=Path, required=True, metavar="FILE", help="agent.toml.")
@click.option("--id", help="This device's id. By default, the board's serial number.")
@click.option("--state-dir", type=Path, metavar="DIR", help="For models, state and the socket.")
def command(path: Path, id: str | None, state_dir: Path | None) -> None:
    """Run the daemon that installs and serves models.

    SIGHUP reads the config again; SIGTERM and Ctrl-C let calls finish and stop.
    """
    run_agent(lambda: load_config(path, id=id, state_dir=state_dir))
