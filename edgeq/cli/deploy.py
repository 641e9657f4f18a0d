"""`edgeq deploy`"""

from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from edgeq.cli._fleet import (
    SECONDS,
    fleet_option,
    keys_option,
    print_json,
    selector_option,
    wait_options,
)
from edgeq.cli._limits import SHARE, limit_options
from edgeq.cli._model_options import FILE, json_option
from edgeq.cli._rollouts import examine, follow, policy_of, stage_options
from edgeq.cli._sample_options import data_option
from edgeq.cli._usage_options import usage_options
from edgeq.cli._verdicts import verdict_json
from edgeq.errors import UsageError
from edgeq.fleet.releasing.deployment import Deployment
from edgeq.fleet.rollouts.waiting import require_completed
from edgeq.fleet.security.keys import KeyRing
from edgeq.fleet.security.signing import Signing
from edgeq.fleet.status import terminal as display
from edgeq.fleet.status.values import RolloutStatus
from edgeq.fleet.storage.folder import Fleet
from edgeq.ota.names import valid
from edgeq.ota.plan import parse_selector
from edgeq.quality.gating.verdict import Limits
from edgeq.tasks.usage import Given


@click.command()
@click.argument("models", metavar="MODEL [TPU_MODEL]", type=FILE, nargs=-1, required=True)
@click.option("--name", required=True, help="What apps ask for, such as `people`.")
@fleet_option
@data_option
@usage_options
@selector_option
@stage_options
@click.option(
    "--probation",
    type=SECONDS,
    default="10s",
    show_default=True,
    help="How long a board watches the new release before it counts as good.",
)
@limit_options
@click.option(
    "--shadow", "shadow_share", type=SHARE, help="Also run it on this share of live calls first."
)
@click.option("--shadow-calls", type=click.IntRange(1), help="How many to compare. [default: 200]")
@click.option("--no-gate", is_flag=True, help="Do not compare it with the release it replaces.")
@click.option("--boards-only", is_flag=True, help="Skip the gate here. Boards still run theirs.")
@click.option("--drop-old-samples", is_flag=True, help="Let --data replace the earlier samples.")
@click.option("--reset-limits", is_flag=True, help="Inherit no limits from the served release.")
@click.option("--dry-run", is_flag=True, help="Check it and gate it here, and send nothing.")
@wait_options
@keys_option
@json_option
def command(
    models: tuple[Path, ...], name: str, folder: Path, given: Given, limits: Limits, **o: Any
) -> None:
    """Check a model against the fleet's boards, gate it, sign it, and roll it out in stages.

    It is compared here with what its targets serve and with the name's best release, and each
    board then tests it again. Samples, labels, normalisation and limits carry over. Give a second
    file, compiled for the Edge TPU, and each board takes the best that it can run.
    """
    valid(name, "model name")
    selector = parse_selector(o["selector"])
    policy = policy_of(o, o["probation"])
    if o["no_gate"] and replace(limits, new_interface=False) != Limits():
        raise UsageError("--no-gate would leave the limits unchecked. Give one or the other.")
    screen = display.Screen(quiet=o["as_json"])
    with Fleet(folder) as fleet:
        signing = Signing(fleet, KeyRing.of_operator(fleet.id, o["keys"]))
        if not o["dry_run"]:
            signing.signer("release")  # fail before the work, if the key is away
        deployment, rollout = Deployment(fleet, name, selector, limits), None
        try:
            with deployment.audited(models[0].name, o["dry_run"]):
                examine(deployment, models, given, screen, o, models[0].name)
            if o["dry_run"]:
                return
            with screen.busy("making deltas and signing"):
                rollout, release = deployment.sign(signing, policy, o["probation"])
            screen.show(display.signed(rollout, release))
            if o["wait"]:
                rollout = follow(fleet, rollout, o["timeout"], screen)
                require_completed(rollout)
        finally:
            if o["as_json"] and deployment.groups is not None:
                verdicts = deployment.judgement.verdicts.items()
                status = rollout and RolloutStatus.of(rollout)
                gate = {what: verdict_json(verdict) for what, verdict in verdicts}
                print_json({"targets": deployment.groups, "gate": gate, "rollout": status})
