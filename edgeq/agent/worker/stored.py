"""Reads a file of the agent's store, whose name is its SHA-256."""

from __future__ import annotations

import contextlib
import hashlib
from pathlib import Path
from typing import Any, BinaryIO, Iterator

from .protocol import DAMAGED


class Damaged(Exception):
    code = DAMAGED


def read_stored(path: str) -> bytes:
    """The hash is taken of the very bytes that will be used, whatever the disk did before."""
    with _reading(path) as digest:
        data = Path(path).read_bytes()
        digest.update(data)
    return data


def open_stored(path: str) -> BinaryIO:
    """For a file that is too large to hold in memory."""
    with _reading(path) as digest:
        file = Path(path).open("rb")  # noqa: SIM115 - the caller's to close
        for block in iter(lambda: file.read(1 << 20), b""):
            digest.update(block)
    file.seek(0)
    return file


@contextlib.contextmanager
def _reading(path: str) -> Iterator[Any]:
    name, digest = Path(path).name, hashlib.sha256()
    try:
        yield digest
    except OSError as error:
        raise Damaged(f"the stored file {name[:12]} cannot be read: {error.strerror}") from None
    if digest.hexdigest() != name:
        raise Damaged(f"the stored file {name[:12]} is damaged")
