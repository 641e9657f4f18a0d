"""What can go wrong between the operator's side and a board."""

from edgeq.errors import EdgeqError, Inconclusive


class Malformed(EdgeqError):
    """A message or file is not what its format says, or is past a limit."""


class Untrusted(EdgeqError):
    """Metadata is unsigned, altered, replayed, expired or another fleet's."""


class Unreachable(Inconclusive):
    """The broker cannot be reached, or turns this client away."""
