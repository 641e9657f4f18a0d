"""Every way to run a model, each described in one file. docs/extending.md says how to add one.

These modules import no NumPy and no runtime until a model is opened, since the agent reads them.
Nor do they import what probing needs until it is asked for, since no worker needs it.
"""

import os
from importlib import import_module

from edgeq.device.backends.base import CPU, Backend
from edgeq.errors import UsageError

_MODULES = [f"{__name__}.{name}" for name in ("edgetpu", "native", "numpy", "serial", "tflite")]
_ADDED = os.environ.get("EDGEQ_BACKENDS", "").replace(",", " ").split()
_ALL: list[Backend] = [import_module(name).BACKEND for name in (*_MODULES, *_ADDED)]

BACKENDS = {backend.name: backend for backend in sorted(_ALL, key=lambda each: each.rank)}
# Those of this machine, in the order that `auto` tries them.
LOCAL = {name: backend for name, backend in BACKENDS.items() if not backend.is_device}


def backend_named(name: str, among: dict[str, Backend] = BACKENDS) -> Backend:
    if name not in among:
        raise UsageError(f"there is no backend {name!r}. Name auto, {', '.join(among)}.")
    return among[name]


def backend_for(kind: str) -> Backend | None:
    """The first that runs this kind of variant."""
    return next((backend for backend in BACKENDS.values() if backend.kind == kind), None)


def accelerators() -> list[str]:
    return [name for name, backend in LOCAL.items() if backend.kind != CPU]
