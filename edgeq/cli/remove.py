"""`edgeq remove`"""

from pathlib import Path

import click

from edgeq.cli._fleet import fleet_option, keys_option, wait_options
from edgeq.fleet.rollouts.operations import remove
from edgeq.fleet.rollouts.waiting import await_plan
from edgeq.fleet.security.keys import KeyRing
from edgeq.fleet.security.signing import Signing
from edgeq.fleet.status.terminal import Screen
from edgeq.fleet.storage.folder import Fleet
from edgeq.ota.plan import ModelPlan


@click.command()
@click.argument("name")
@fleet_option
@wait_options
@keys_option
def command(name: str, folder: Path, wait: bool, timeout: float, keys: Path | None) -> None:
    """Retire a model: every board stops serving it, and its releases are no longer signed."""
    with Fleet(folder) as fleet:
        remove(fleet, Signing(fleet, KeyRing.of_operator(fleet.id, keys)), name)
        click.echo(f"Removed {name}.")
        if wait:
            with Screen().counter(f"no longer serve {name}") as show:
                await_plan(fleet, name, ModelPlan(), timeout, show)
