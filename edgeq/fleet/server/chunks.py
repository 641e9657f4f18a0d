"""Serving files in chunks. A request says all there is to know, so no download has state here."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress

from edgeq.fleet.storage.folder import Files, Fleet
from edgeq.ota.errors import Malformed
from edgeq.ota.link import Link
from edgeq.ota.messages import CHUNK, Chunk, Missing, Want, decode_want, encode

_MOST_WAITING = 20_000
_MOST_OF_ONE_DEVICE = 64  # as many as a board's window can ask for


def answer(files: Files, want: Want) -> Iterator[Chunk | Missing]:
    try:
        file = files.path(want.sha256).open("rb", buffering=0)
    except FileNotFoundError:
        yield Missing(want.sha256)
        return
    with file:
        file.seek(want.offset)
        for offset in range(want.offset, want.offset + want.count * CHUNK, CHUNK):
            data = file.read(CHUNK)
            if data or offset == want.offset:
                yield Chunk(want.sha256, offset, data)
            if len(data) < CHUNK:
                return


class Requests:
    """Those not yet served, oldest first. A board that has lost patience and asks again keeps its
    place and is served once, so an overloaded server does not double its own load."""

    def __init__(self, files: Files, send: Callable[[str, Chunk | Missing], object]) -> None:
        self._files, self._send = files, send
        self._waiting = OrderedDict[tuple[str, str, int], Want]()
        self._counts = Counter[str]()

    def add(self, device: str, want: Want) -> None:
        key = device, want.sha256, want.offset
        if key not in self._waiting:
            if self._counts[device] >= _MOST_OF_ONE_DEVICE:
                return
            self._counts[device] += 1
        self._waiting[key] = want
        if len(self._waiting) > _MOST_WAITING:
            self.serve_one()

    def serve_one(self) -> bool:
        if not self._waiting:
            return False
        (device, _, _), want = self._waiting.popitem(last=False)
        self._counts[device] -= 1
        if not self._counts[device]:
            del self._counts[device]
        for message in answer(self._files, want):
            self._send(device, message)
        return True


def chunk_link(fleet: Fleet) -> Link:
    """A connection of its own, so that reports and acknowledgements never wait behind a model."""

    def take(topic: str, payload: bytes) -> None:
        if device := topics.sender(topic):
            with suppress(Malformed):
                requests.add(device, decode_want(payload))

    def send(device: str, message: Chunk | Missing) -> None:
        link.publish(topics.down(device), encode(message))

    topics, requests = fleet.topics, Requests(fleet.files, send)
    broker = fleet.settings.broker
    link = Link(broker, "chunks", [topics.want("+")], take, on_idle=requests.serve_one)
    return link
