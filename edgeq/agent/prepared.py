"""What the examiner found out about a release on this board: all that a worker needs of it."""

from typing import Any

import msgspec
from msgspec import Struct

from edgeq.agent.config import Config
from edgeq.agent.worker.protocol import VERSION
from edgeq.device.backends import backend_named
from edgeq.device.backends.base import Backend
from edgeq.ota.names import Digest
from edgeq.ota.release import require_format
from edgeq.ota.store import Store
from edgeq.quality.speed.latency import Histogram

FORMAT = 1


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
    tuning: dict[str, Any] = {}  # settings that were timed as the quickest, such as `threads`

    @property
    def key(self) -> tuple[str, ...]:
        return self.release, self.sha256, self.backend, repr(self.tuning)

    @property
    def runs_on(self) -> Backend:
        return backend_named(self.backend)

    def spec(self, store: Store, config: Config) -> dict[str, Any]:
        """What a worker or the examiner loads it from."""
        identity = {"release": self.release, "sha256": self.sha256, "backend": self.backend}
        return {
            "path": str(store.path(self.sha256)),
            "backend": self.backend,
            "settings": config.settings_for(self.backend) | self.tuning,
            "standalone": self.runs_on.standalone,
            "keeps_model": self.runs_on.is_device,
            "greeting": {"protocol": VERSION, **identity, **self.interface},
            "reference": self.reference,
        }


class Prepared(Struct, frozen=True):
    format: int
    circumstances: str  # the board's profile and settings; if they change, it is prepared again
    placements: tuple[Placement, ...]  # best first, one for each variant
    untried: tuple[str, ...] = ()  # kinds of variant whose device was not there to test them


def read_prepared(store: Store, sha256: str) -> Prepared:
    """Raises EdgeqError if it is damaged, too new, or for a backend that has gone."""
    data = store.read(sha256)
    require_format(data, FORMAT, "prepared release")
    prepared = msgspec.json.decode(data, type=Prepared)
    for placement in prepared.placements:
        backend_named(placement.backend)
    return prepared
