"""Who can run a candidate: the check, once for each distinct profile that targets have reported."""

from collections import defaultdict
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from edgeq.device.backends import BACKENDS
from edgeq.device.profiles import load_profile
from edgeq.errors import Finding, ModelRejected
from edgeq.fleet.releasing.candidate import Candidate
from edgeq.fleet.storage.devices import Outline, board_of, load_profiles
from edgeq.fleet.storage.folder import Fleet
from edgeq.ota.plan import Selector, matches
from edgeq.preflight.capabilities import FORMAT, Capabilities
from edgeq.preflight.report import errors


class Group(Struct, frozen=True):
    """Targets with the same capabilities. With no backend and no findings, those are not known."""

    profile: str
    board: str
    devices: list[str]
    online: int
    variant: str | None = None
    backend: str | None = None
    findings: tuple[Finding, ...] = ()  # why they cannot run it


def survey(
    fleet: Fleet, candidate: Candidate, selector: Selector, devices: Mapping[str, Outline]
) -> list[Group]:
    by_profile = defaultdict(list)
    for device, outline in devices.items():
        if matches(selector, outline.device):
            by_profile[outline.device.profile].append(device)
    profiles = load_profiles(fleet.db)
    groups = []
    for profile, ids in sorted(by_profile.items(), key=lambda item: -len(item[1])):
        group = Group(
            profile,
            board_of(devices[ids[0]].device.labels),
            ids,
            sum(devices[id].reachable for id in ids),
        )
        capabilities = _read(profiles.get(profile))
        groups.append(_judged(group, candidate, capabilities) if capabilities else group)
    return groups


def require_a_taker(candidate: Candidate, groups: list[Group]) -> None:
    """Refuse what no target can run. With none known yet, this machine or a typical board must."""
    if not groups:
        if candidate.runner:
            return
        kind = candidate.models[-1].kind
        typical = next(each.typical_board for each in BACKENDS.values() if each.kind == kind)
        groups = [_judged(Group("", typical, [], 0), candidate, load_profile(typical))]
    if all(group.findings for group in groups):
        raise ModelRejected(dict.fromkeys(finding for g in groups for finding in g.findings))


def _judged(group: Group, candidate: Candidate, capabilities: Capabilities) -> Group:
    for model in candidate.models:
        report = model.preflight.report(capabilities)
        if report.ok:
            return msgspec.structs.replace(group, variant=model.kind, backend=report.backend)
    return msgspec.structs.replace(group, findings=errors(report.findings))


def _read(profile: bytes | None) -> Capabilities | None:
    """None for one that has not arrived, or that a later edgeq wrote. Such boards judge alone."""
    try:
        capabilities = msgspec.json.decode(profile or b"", type=Capabilities)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    return capabilities if capabilities.format <= FORMAT and capabilities.backends else None
