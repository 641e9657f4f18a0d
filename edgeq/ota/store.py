"""A board's files, each named by its SHA-256 and never changed.

    files/HASH      whole: hashed and synced before it got this name
    partial/HASH    the start of a download, which survives a reboot

A running model may have its file mapped, so a file is only ever renamed into place or unlinked.
"""

import hashlib
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from io import BufferedRandom
from pathlib import Path

from edgeq.errors import Inconclusive
from edgeq.files import discard, size_text, sync_folder
from edgeq.ota.errors import Malformed
from edgeq.stored import open_intact, read_intact

RESERVE = 16_000_000  # bytes of disk left for state, reports and the rest of the system
MOST_SPARE_ENTRIES = 64
_WRITE_BEHIND = 2 << 20


class NoSpace(Inconclusive):
    code = "disk-full"


class Damaged(Malformed):
    code = "damaged"


class Incoming:
    """A file that arrives in order, from `size` on, and is hashed as it does."""

    def __init__(self, file: BufferedRandom) -> None:
        self._file = file
        file.seek(0)
        self._hash = hashlib.file_digest(file, "sha256")
        self.size = self._flushed = file.tell()

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self._hash.update(data)
        self.size += len(data)
        if self.size - self._flushed >= _WRITE_BEHIND:
            # Starts the disk's work without waiting for it, which leaves little for the last sync.
            os.posix_fadvise(self._file.fileno(), self._flushed, 0, os.POSIX_FADV_DONTNEED)
            self._flushed = self.size

    def finish(self) -> str:
        self._file.flush()
        os.fsync(self._file.fileno())
        return self._hash.hexdigest()


class Store:
    """`quota` bounds the whole store in bytes, except that what must be kept is always kept."""

    def __init__(self, folder: Path, quota: int) -> None:
        self.quota = quota
        self._areas = self._files, self._partial = folder / "files", folder / "partial"
        self._make_folders()

    def _make_folders(self) -> None:
        """Before each use of them, since somebody may have deleted one to make room."""
        for area in self._areas:
            if not area.is_dir():
                area.mkdir(parents=True, exist_ok=True)
                sync_folder(area.parent)
                sync_folder(area.parent.parent)

    def path(self, sha256: str) -> Path:
        return self._files / sha256

    def has(self, sha256: str) -> bool:
        return os.access(self.path(sha256), os.F_OK)  # Path.exists raises on a failing disk

    def intact(self, sha256: str) -> bool:
        """Whether the file is here and still right. A damaged one is removed."""
        if file := open_intact(self.path(sha256)):
            file.close()
            return True
        self.remove(sha256)
        return False

    def read(self, sha256: str) -> bytes:
        if (data := read_intact(self.path(sha256))) is None:
            raise Damaged(f"the stored file {sha256[:12]} is damaged or gone.")
        return data

    def held(self, sha256: str) -> int:
        """How many bytes of the file are here, whole or in part."""
        return _size(self.path(sha256)) or _size(self._partial / sha256)

    @contextmanager
    def receive(self, sha256: str) -> Iterator[Incoming]:
        """Carry on with a file. It is stored if the block ends normally, else kept for later."""
        self._make_folders()
        with self._arriving(self._partial / sha256, sha256) as incoming:
            yield incoming

    def build(self, sha256: str, write: Callable[[Path], object]) -> None:
        """Store the file that `write` makes at the path that it is given."""
        self._make_folders()
        scratch = self._partial / f"{sha256}.built"
        try:
            write(scratch)
            with self._arriving(scratch, sha256):
                pass
        finally:
            discard(scratch)

    def free(self) -> int:
        self._make_folders()
        return shutil.disk_usage(self._files).free

    def make_room(self, needed: int, keep: Collection[str]) -> None:
        """Remove the oldest of what is not in `keep`, until `needed` more bytes fit."""
        self._make_folders()
        entries = [entry for area in self._areas for entry in area.iterdir()]
        sizes = {entry: _size(entry) for entry in entries}
        spare = sorted((e for e in entries if e.name.partition(".")[0] not in keep), key=_modified)
        excess = sum(sizes.values()) + needed - self.quota
        while spare and (
            excess > 0 or len(spare) > MOST_SPARE_ENTRIES or self.free() < needed + RESERVE
        ):
            entry = spare.pop(0)
            excess -= sizes[entry]
            discard(entry)
        if needed and (free := self.free()) < needed + RESERVE:
            raise NoSpace(
                f"the disk is full: the release needs {size_text(needed)} and {size_text(RESERVE)} "
                f"to spare, and {self._files.parent} has {size_text(free)}. Free some space."
            )

    def renew(self, sha256: str) -> None:
        """Make a file the last to be removed once it is no longer kept."""
        with suppress(FileNotFoundError):
            os.utime(self.path(sha256))

    def remove(self, sha256: str) -> None:
        discard(self.path(sha256))

    @contextmanager
    def _arriving(self, path: Path, sha256: str) -> Iterator[Incoming]:
        with path.open("a+b") as file:
            incoming = Incoming(file)
            yield incoming
            found = incoming.finish()
        if found != sha256:
            path.unlink()
            raise Damaged(f"what arrived as {sha256[:12]} has another hash, and was thrown away.")
        path.replace(self.path(sha256))
        sync_folder(self._files)


def _size(entry: Path) -> int:
    try:
        return entry.stat().st_size
    except OSError:
        return 0


def _modified(entry: Path) -> float:
    try:
        return entry.stat().st_mtime
    except OSError:
        return 0.0
