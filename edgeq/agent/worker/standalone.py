"""The worker of a backend that needs another Python. It runs in the folder above this one."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .borrow import borrow
from .protocol import intact
from .server import serve


def _load(spec: Any) -> Any:
    model = intact(borrow("stored.py").read_intact(Path(spec["path"])), spec["path"])
    return borrow(spec["standalone"]).open_model(model, **spec["settings"])


if __name__ == "__main__":
    serve(_load)
