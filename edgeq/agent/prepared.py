"""What the examiner found out about a release on this board: all that a worker needs of it."""

from typing import Any

import msgspec
from msgspec import Struct

from edgeq.agent.config import Config
from edgeq.agent.worker.protocol import VERSION
from edgeq.ota.names import Digest
from edgeq.ota.release import require_format
from edgeq.ota.store import Store
from edgeq.quality.latency import Histogram

FORMAT = 1
SHARED_BACKENDS = ("edgetpu", "serial")  # one process owns the device, and holds all its releases


class Placement(Struct, frozen=True):
    """One variant of a release on one backend."""

    release: Digest
    sha256: Digest
    backend: str
    # The rest of the socket's greeting: tensors, labels, normalisation, why other backends lost.
    interface: dict[str, Any]
    accuracy: float | None = None
    latency: Histogram | None = None
    reference: dict[str, Any] | None = None  # for drift
    metric: str = "accuracy"

    @property
    def key(self) -> tuple[str, str, str]:
        return self.release, self.sha256, self.backend

    @property
    def shared(self) -> bool:
        return self.backend in SHARED_BACKENDS

    def spec(self, store: Store, config: Config) -> dict[str, Any]:
        """What a worker or the examiner loads it from."""
        identity = {"release": self.release, "sha256": self.sha256, "backend": self.backend}
        return {
            "path": str(store.path(self.sha256)),
            "backend": self.backend,
            "threads": config.threads,
            "serial": config.serial,
            "library": config.edgetpu.library,
            "greeting": {"protocol": VERSION, **identity, **self.interface},
            "reference": self.reference,
        }


class Prepared(Struct, frozen=True):
    format: int
    circumstances: str  # the board's profile and settings; if they change, it is prepared again
    placements: tuple[Placement, ...]  # best first; a second is the CPU's, behind an Edge TPU's
    tpu_untried: bool = False  # there is a variant for the Edge TPU, but no TPU could test it


def read_prepared(store: Store, sha256: str) -> Prepared:
    """Raises Damaged, or TooNew."""
    data = store.read(sha256)
    require_format(data, FORMAT, "prepared release")
    return msgspec.json.decode(data, type=Prepared)
