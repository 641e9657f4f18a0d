"""Refuses what a later edgeq has stored, before its fields can mislead."""

import msgspec

from edgeq.errors import UsageError


class TooNew(UsageError):
    """A later edgeq wrote the file, so it is not to be taken for damaged and replaced."""


class _Versioned(msgspec.Struct):
    format: int | None = None
    version: int | None = None  # its name in files of samples and of statistics


def require_known(found: int, known: int, what: object) -> None:
    if found > known:
        raise TooNew(
            f"{what} has format {found}, and this edgeq reads up to {known}. Upgrade edgeq."
        )


def require_known_json(document: bytes | str, known: int, what: object) -> None:
    """Raises msgspec's errors if it is no JSON object."""
    head = msgspec.json.decode(document, type=_Versioned)
    require_known(head.format or head.version or 0, known, what)
