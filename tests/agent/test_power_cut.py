"""The power fails at every write, sync, rename and removal of an update.

A real agent updates on a disk that is watched. At each of those calls the watcher notes what the
disk could hold after a cut: a file has the content that it had when last synced, or all that was
written; and each folder, on its own, has the entries that it had when last synced, or its present
ones. Every such disk must hold a whole release and the plan that led to it.
"""

import itertools
import os
import stat
import threading
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

import pytest

from edgeq.agent.config import load_config
from edgeq.agent.daemon import Agent
from edgeq.agent.state_file import StateFile
from edgeq.ota.store import Incoming
from edgeq.ota.trust import Trusted
from tests.support.agent import LocalAgent
from tests.support.numbered import gate_flags

FOLDERS = ("", "store/files", "store/partial")


class Disk:
    def __init__(self, root):
        self.root, self.lock = root, threading.RLock()
        self.open_files = {}  # by inode; being held open, no inode's number is used again
        self.synced_entries = {folder: self.entries(folder) for folder in FOLDERS}
        self.synced_content = {inode: self.content(inode) for inode in self.open_files}
        self.images, self.without_file_syncs, self.cuts = set(), set(), 0
        self.at_first = dict(self.synced_content)

    def entries(self, folder):
        found = {}
        for entry in os.scandir(self.root / folder):
            if entry.is_file() and not entry.name.startswith("spool.db"):
                if entry.inode() not in self.open_files:
                    self.open_files[entry.inode()] = Path(entry).open("rb")  # noqa: SIM115
                found[Path(folder, entry.name)] = entry.inode()
        return found

    def content(self, inode):
        return os.pread(self.open_files[inode].fileno(), 1 << 24, 0)

    def cut(self):
        self.cuts += 1
        choices = [(self.synced_entries[folder], self.entries(folder)) for folder in FOLDERS]
        written = {inode: self.content(inode) for inode in self.open_files}
        for folders in itertools.product(*choices):
            names = {name: inode for entries in folders for name, inode in entries.items()}
            for images, content in [
                (self.images, self.synced_content),
                (self.images, written),
                (self.without_file_syncs, self.at_first),
            ]:
                images.add(frozenset((name, content.get(i, b"")) for name, i in names.items()))

    def synced(self, descriptor):
        found = os.fstat(descriptor)
        if not stat.S_ISDIR(found.st_mode) and found.st_ino in self.open_files:
            self.synced_content[found.st_ino] = self.content(found.st_ino)
        for folder in FOLDERS:
            if os.path.samestat(found, (self.root / folder).stat()):
                self.synced_entries[folder] = self.entries(folder)

    def watching(self, function):
        def watched(*arguments, **options):
            with self.lock:
                self.cut()
                result = function(*arguments, **options)
                if function.__name__ == "fsync":
                    self.synced(*arguments)
                self.cut()
                return result

        return watched

    @contextmanager
    def watched(self):
        with pytest.MonkeyPatch.context() as patch:
            for owner, name in [
                (os, "fsync"),
                (os, "replace"),
                (os, "unlink"),
                (Incoming, "write"),
            ]:
                patch.setattr(owner, name, self.watching(getattr(owner, name)))
            yield
        for file in self.open_files.values():
            file.close()


@contextmanager
def running(config):
    """In this process, where its calls can be watched."""
    agent = Agent(config)
    thread = threading.Thread(target=agent.run)
    thread.start()
    try:
        yield
    finally:
        agent.stop()
        thread.join()


def restore(image, folder):
    for name, data in image:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def fault_in(image, config, releases, scratch):
    """`releases` are those that may be served, with the serial of the plan that brought each."""
    files = dict(image)
    restore([(Path("state.json"), files.get(Path("state.json"), b""))], scratch)
    record = StateFile(scratch / "state.json")["fashion"]
    if record.release not in releases:
        return "neither release is served"
    for digest in record.files:
        if sha256(files.get(Path("store/files", digest), b"")).hexdigest() != digest:
            return "a release is not whole"
    if any(sha256(d).hexdigest() != n.name for n, d in image if n.parent.name == "files"):
        return "a stored file is not what its name says"
    if not files.get(Path("trust.json")):
        return "the plan is lost"
    serial = Trusted.load(config.fleet, config.root, files[Path("trust.json")]).serial
    acted_on = [each for id, each in releases.items() if Path("store/files", id) in files]
    return "an older plan would be believed again" if serial < max(acted_on) else None


def test_every_power_cut_leaves_a_whole_release_and_the_plan(fleet, tmp_path):
    # With no quota, the release before the last is removed in the course of the update.
    board = LocalAgent(fleet, backend="numpy", store_mb=1e-6)
    config = load_config(board.config, id=board.id, state_dir=board.folder)

    def trusted():
        return Trusted.load(config.fleet, config.root, (board.folder / "trust.json").read_bytes())

    def newest_release():
        return fleet.status()["rollouts"][0]["id"]

    with running(config):
        fleet.await_online(1)
        board.deploy(1, *gate_flags(fleet.home), bulk=150_000)
        board.deploy(2, bulk=150_000)
    releases = {newest_release(): trusted().serial}
    board.deploy(3, bulk=150_000, wait=False)
    releases[newest_release()] = trusted().serial + 1
    disk = Disk(board.folder)
    with disk.watched(), running(config):
        board.until(lambda: fleet.releases()[board.id] == 3 and not board.attempt())

    assert disk.cuts > 30 and len(disk.images) > 20
    assert {fault_in(image, config, releases, tmp_path) for image in disk.images} == {None}
    assert any(fault_in(image, config, releases, tmp_path) for image in disk.without_file_syncs)

    # A board really boots from the most cluttered disk of each state, and then reaches the plan.
    by_state = {dict(image)[Path("state.json")]: image for image in sorted(disk.images, key=len)}
    assert len(by_state) == 3  # the old release, the new one on probation, the new one proven
    fleet.stop_server()
    boards = [LocalAgent(fleet, f"cut-{n}", backend="numpy") for n in range(len(by_state))]
    for each, image in zip(boards, by_state.values(), strict=True):
        restore(image, each.folder)
        each.start()
    assert sorted(each.until(each.number) for each in boards) == [2, 3, 3]
    fleet.start_server()
    board.until(lambda: all(each.number() == 3 for each in boards))
