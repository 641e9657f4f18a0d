"""The worker that runs in the agent's own Python. It imports only the backend that it runs."""

from pathlib import Path
from typing import Any

from edgeq.agent.worker.protocol import intact
from edgeq.agent.worker.server import serve
from edgeq.device.backends import backend_named
from edgeq.runtime.runner import Runner
from edgeq.stored import read_intact


def read_stored(path: str) -> bytes:
    return intact(read_intact(Path(path)), path)


def load(spec: dict[str, Any]) -> Runner:
    """A model that the examiner has checked, on the backend that it chose."""
    return backend_named(spec["backend"]).open(read_stored(spec["path"]), **spec["settings"])


if __name__ == "__main__":
    serve(load)
