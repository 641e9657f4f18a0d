"""Devices that are not here, by the name of a built-in profile or from a file of the probe's."""

from os import PathLike
from pathlib import Path

import msgspec

from edgeq.device.backends import backend_named
from edgeq.errors import UsageError
from edgeq.formats import require_known_json
from edgeq.model.notation import FLOATS, parse_type
from edgeq.preflight.capabilities import (
    FORMAT,
    BackendProfile,
    Capabilities,
)
from edgeq.preflight.profiles import PROFILES

MAX_BYTES = 2**20


def load_profile(device: str | PathLike[str]) -> Capabilities:
    """A built-in name, or the path of a file from `edgeq probe --json`."""
    if isinstance(device, str) and device.lower() in PROFILES:
        return PROFILES[device.lower()]
    if not Path(device).exists():
        raise UsageError(
            f"there is no device or file {str(device)!r}. Name one of {', '.join(PROFILES)}, "
            "or a file saved with `edgeq probe --json`."
        )
    with Path(device).open("rb") as file:
        data = file.read(MAX_BYTES)
    try:
        return _parse(data.decode("utf-8-sig"))
    except (UnicodeDecodeError, RecursionError, msgspec.DecodeError, UsageError) as error:
        reason = str(error).rstrip(".")
        raise UsageError(
            f"{device} is not a profile as `edgeq probe --json` saves one: {reason}."
        ) from None


def _parse(text: str) -> Capabilities:
    require_known_json(text, FORMAT, "it")
    profile = msgspec.json.decode(text, type=Capabilities)
    # A misspelt limit would otherwise be no limit at all.
    fields = msgspec.json.decode(text)
    for given, kind in ((fields, Capabilities), *((b, BackendProfile) for b in fields["backends"])):
        if unknown := given.keys() - kind.__struct_fields__:
            raise UsageError(f"{min(unknown)!r} is not one of {', '.join(kind.__struct_fields__)}")
    if not profile.backends:
        raise UsageError("it lists no backend")
    for backend in profile.backends:
        backend_named(backend.name)
        for name in backend.types or ():
            if name not in FLOATS:
                parse_type(name)
    return profile
