"""Things that go wrong around a board: its disk fills, its network lies, its processes die."""

import contextlib
import random
import socket
import subprocess
import threading
from pathlib import Path

import pytest

_UNSHARE = ["unshare", "--map-root-user", "--mount"]


def _can_mount():
    with contextlib.suppress(FileNotFoundError):
        command = [*_UNSHARE, "mount", "-t", "tmpfs", "tmpfs", "/tmp"]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0
    return False


CAN_MOUNT = _can_mount()
needs_mounts = pytest.mark.skipif(not CAN_MOUNT, reason="needs user and mount namespaces")


class SmallDisk:
    """A real file system on `folder`, for commands run with `prefix`; others use `inside`."""

    def __init__(self, folder, megabytes):
        folder.mkdir(parents=True, exist_ok=True)
        script = f'mount -t tmpfs -o size={megabytes}m tmpfs "$0" && echo && exec cat'
        self._holder = subprocess.Popen(
            [*_UNSHARE, "sh", "-c", script, folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout.readline(), "cannot mount"
        pid = self._holder.pid
        self.prefix = ["nsenter", f"--target={pid}", "--user", "--mount", "--preserve-credentials"]
        self._folder, self.inside = folder, Path(f"/proc/{pid}/root{folder}")

    def remount(self, mode):
        subprocess.run(
            [*self.prefix, "mount", "-o", f"remount,bind,{mode}", self._folder], check=True
        )

    def fill(self):
        with contextlib.suppress(OSError), (self.inside / "filler").open("ab", 0) as filler:
            while True:
                filler.write(bytes(1 << 20))

    def empty(self):
        (self.inside / "filler").unlink(missing_ok=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._holder.communicate()


class LyingNetwork:
    """A loopback proxy that drops, repeats, delays and corrupts `rate` of MQTT messages."""

    def __init__(self, broker_port, rate, seed=0):
        self.rate, self._broker_port, self._chance = rate, broker_port, random.Random(seed)
        self.counts = dict.fromkeys(("dropped", "repeated", "reordered", "corrupted"), 0)
        self._server = socket.create_server(("127.0.0.1", 0))
        self.url = f"mqtt://127.0.0.1:{self._server.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._server.accept()
                threading.Thread(target=self._join, args=[client], daemon=True).start()

    def _join(self, client):
        address = ("127.0.0.1", self._broker_port)
        with contextlib.suppress(OSError), client, socket.create_connection(address) as broker:
            back = threading.Thread(target=self._pass_on, args=[broker, client], daemon=True)
            back.start()
            self._pass_on(client, broker)
            back.join()

    def _pass_on(self, source, target):
        held = b""
        with contextlib.suppress(OSError, IndexError), source.makefile("rb") as stream:
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                head, body = _read_packet(stream)
                fate = self._fate() if head[0] >> 4 == 3 else None  # only PUBLISH
                if fate == "corrupted":
                    payload_start = 2 + int.from_bytes(body[:2])
                    position = self._chance.randrange(payload_start, len(body))
                    body[position] ^= 1 << self._chance.randrange(8)
                if fate == "reordered":
                    held += head + body
                elif fate != "dropped":
                    target.sendall((head + body) * (1 + (fate == "repeated")) + held)
                    held = b""
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _fate(self):
        if self._chance.random() >= self.rate:
            return None
        fate = self._chance.choice(list(self.counts))
        self.counts[fate] += 1
        return fate


def _read_packet(stream):
    head, length = stream.read(2), 0
    while head[-1] & 0x80 and len(head) > 1:
        head += bytes([stream.read(1)[0]])
    for place, byte in enumerate(head[1:]):
        length |= (byte & 0x7F) << 7 * place
    body = bytearray(stream.read(length))
    if len(head) < 2 or len(body) < length:
        raise ConnectionResetError
    return head, body


def children(pid, module):
    """The ids of a process's children that run `python -m module`."""
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in listing.read_text().split():
                if module.encode() in Path(f"/proc/{child}/cmdline").read_bytes().split(b"\0"):
                    found.append(int(child))
    return found
