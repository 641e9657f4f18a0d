"""Reads files that are named by their SHA-256, and says which errors mean that a file is damaged.

A standalone worker runs this too, so it is Python 3.7 and imports nothing of edgeq.
"""

from __future__ import annotations

import errno
import hashlib
from pathlib import Path
from typing import BinaryIO

# It is gone, something else has its place, or the disk has a bad sector, checksum or inode.
_DAMAGE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EIO, errno.EBADMSG, errno.EUCLEAN)


def means_damage(error: OSError) -> bool:
    """Any other error, such as a shortage or a permission, says nothing about the content."""
    return error.errno in _DAMAGE


def read_intact(path: Path) -> bytes | None:
    """None if it is damaged. The hash is taken of the very bytes that are returned."""
    try:
        data = path.read_bytes()
    except OSError as error:
        if means_damage(error):
            return None
        raise
    return data if hashlib.sha256(data).hexdigest() == path.name else None


def open_intact(path: Path) -> BinaryIO | None:
    """The same for a file that is too large to hold in memory."""
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            for block in iter(lambda: file.read(1 << 20), b""):
                digest.update(block)
        return path.open("rb") if digest.hexdigest() == path.name else None
    except OSError as error:
        if means_damage(error):
            return None
        raise
