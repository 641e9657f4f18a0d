"""`edgeq promote`"""

from pathlib import Path
from typing import Any

import click

from edgeq.cli._fleet import fleet_option, wait_options
from edgeq.cli._rollouts import examine, follow, policy_of, stage_options
from edgeq.fleet.releasing.deployment import Deployment
from edgeq.fleet.releasing.lineage import given_by
from edgeq.fleet.rollouts.operations import promotable
from edgeq.fleet.rollouts.rollout import IN_PLAN
from edgeq.fleet.rollouts.waiting import require_completed
from edgeq.fleet.status.terminal import Screen
from edgeq.fleet.storage.folder import Fleet
from edgeq.fleet.storage.ledger import Ledger, covers
from edgeq.ota.plan import Rule, parse_selector, selector_text
from edgeq.quality.gating.verdict import Limits

_AS_DEPLOY = dict.fromkeys(("data", "reset_limits", "drop_old_samples", "boards_only", "as_json"))


@click.command()
@click.argument("name")
@click.option("--release", "number", type=click.IntRange(1), required=True, help="Its number.")
@click.option("--on", "selector", metavar="SELECTOR", required=True, help="Which boards, or all.")
@click.option(
    "--new-interface", is_flag=True, help="Their apps are ready for other inputs or classes."
)
@click.option("--no-gate", is_flag=True, help="Skip the gate here. Boards do as the release says.")
@stage_options
@fleet_option
@wait_options
def command(name: str, number: int, selector: str, folder: Path, **o: Any) -> None:
    """Take a release that has completed its rollout to more boards, in stages.

    It is first gated here against what those boards serve, on their samples.
    """
    terms, screen = parse_selector(selector), Screen()
    with Fleet(folder) as fleet:
        original, ledger = promotable(fleet, name, number, terms), Ledger(fleet.db)
        release, removed = fleet.release(original.release), ledger.removals().get(name, [])
        policy, ours = policy_of(o, release.probation), Rule("", terms)
        own = [
            r for r in ledger.rollouts(name, IN_PLAN) if r.number == number and covers(r.rule, ours)
        ]
        if own and all(removal.serial <= own[0].removals for removal in removed):
            rollout = own[0]
            screen.show(f"{rollout.title} is for {selector_text(rollout.selector)} already.")
        else:
            deployment = Deployment(fleet, name, terms, Limits(new_interface=o["new_interface"]))
            files = [fleet.files.path(variant.model.sha256) for variant in release.variants]
            with deployment.audited(original.title, dry_run=False):
                given = given_by(fleet, release)
                examine(deployment, files, given, screen, o | _AS_DEPLOY, original.title)
            rollout = deployment.promote(original, policy)
            screen.show(f"Promoted {rollout.title} to {selector_text(terms)}.")
        if o["wait"]:
            require_completed(follow(fleet, rollout, o["timeout"], screen))
