"""The part of agent.toml that `init` and `enroll` write. The agent's own settings extend it."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from edgeq.ota.broker import Broker
from edgeq.ota.names import Name

FORMAT = 1
LONGEST_LABEL = 200  # so that a board's State fits in a message
NOT_LABELS = ("backend", "id", "socket", "state_dir")  # settings, which would be ignored there

Labels = Annotated[dict[Name, Annotated[str, Meta(max_length=LONGEST_LABEL)]], Meta(max_length=60)]


class Enrolment(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format: int = FORMAT
    fleet: Name
    root: str  # TUF root metadata: public keys only
    broker: Broker
    id: Name | None = None
    labels: Labels = {}


def write_enrolment(enrolment: Enrolment) -> str:
    keys = {key: getattr(enrolment, key) for key in ("format", "fleet", "id", "root")}
    return (
        "# All that a board needs to join the fleet. It holds no signing key.\n"
        + toml(keys)
        + "# The agent's own settings, such as `backend`, go here, above the tables.\n\n"
        + toml({"labels": enrolment.labels, "broker": enrolment.broker})
    )


def toml(table: Mapping[str, object]) -> str:
    """A struct becomes a table, and what is None is left out."""
    import tomlkit  # which a board never needs

    def given(items: Mapping[str, Any]) -> dict[str, Any]:
        pairs = ((key, value) for key, value in items.items() if value is not None)
        return {k: given(structs.asdict(v)) if isinstance(v, Struct) else v for k, v in pairs}

    return tomlkit.dumps(given(table))
