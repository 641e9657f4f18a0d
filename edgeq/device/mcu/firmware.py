"""Firmware built on firmware_stubs/: two model slots, and inference with exact outputs.

Nothing is assumed about what the firmware remembers. Each operation just tries, and when the
answer is that a reset or another model has taken something away, supplies it and tries again.
"""

from base64 import b64decode, b64encode
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import TypeVar
from zlib import crc32

from edgeq.device.mcu.checked import CheckedLink, Failed
from edgeq.device.mcu.line import SLOW, Line
from edgeq.errors import DeviceUnavailable, Finding, ModelRejected, UsageError
from edgeq.preflight.capabilities import Capabilities, microcontroller

Progress = Callable[[int, int], None]
_T = TypeVar("_T")

_TYPES = ("i4", "i8", "u8", "i16", "f32")
_TRIES = 8
_CRASHES = 3  # restarts in one operation, each while the model was at work, that condemn it
_LOST = ("restarted", "no-model", "no-input", "no-output", "no-upload", "wrong-hash")
_REFUSALS = {
    "cannot-load": ("cannot load it", "Give the firmware a larger arena, or use a smaller model."),
    "invoke-failed": ("fails to run it", "Check its operators against the firmware's kernels."),
    "too-large": ("has no room for it", "Give the firmware larger slots, or use a smaller model."),
    "restarted": ("restarts whenever it runs it", "Check its stack size and its watchdog."),
}


@dataclass
class Upload:
    data: bytes = field(repr=False)
    progress: Progress | None = None  # of any upload, in bytes

    @cached_property
    def hash(self) -> str:
        return sha256(self.data).hexdigest()


class Firmware:
    def __init__(self, line: Line) -> None:
        self.line, self.link = line, CheckedLink(line)
        self._committed: Upload | None = None
        reply = self._persist(None, lambda: self.link.ask("capabilities"))
        self.input_bytes, self.most_tensors, self._chunk, arena, slot = (
            int(reply.value(name)) for name in ("input", "tensors", "chunk", "arena", "slot")
        )
        types = reply.value("types").replace(",", " ").split()
        if unknown := set(types) - set(_TYPES):
            raise UsageError(
                f"the firmware on {line.path} lists the type {min(unknown)[:20]!r}. "
                f"Give its `eq_board` types from {', '.join(_TYPES)}."
            )
        self.capabilities: Capabilities = microcontroller(
            reply.value("name"),
            operators=reply.value("operators").upper().replace(",", " ").split(),
            types=types,
            per_channel=reply.value("per-channel") == "1",
            arena=arena,
            flash=slot,
        )

    def hashes(self) -> tuple[str | None, list[str]]:
        """The SHA-256 of the committed model, and of any others in its flash."""
        reply = self._persist(None, lambda: self.link.ask("hashes"))
        return reply.value("committed") or None, reply.values("spare")

    def load(self, model: Upload) -> None:
        """Put the model in the arena with fresh state. If it is in no slot, upload it first."""
        self._persist(model, lambda: self.link.ask(f"load {model.hash}"))

    def reset(self, model: Upload) -> None:
        committed, others = self.hashes()
        if model.hash in (committed, *others):  # else its next upload starts it afresh anyway
            self.load(model)

    def commit(self, model: Upload) -> None:
        if self.hashes()[0] != model.hash:  # committing loads it, which a running test would feel
            self._persist(model, lambda: self.link.ask(f"commit {model.hash}"))
        self._committed = model

    def run(self, model: Upload, inputs: bytes, output_bytes: int) -> tuple[bytes, float]:
        """The outputs, end to end, and the seconds that the inference took."""

        def attempt() -> tuple[bytes, float]:
            for offset in range(0, len(inputs), self._chunk):
                self.link.ask(f"input {offset} {self._piece(inputs, offset)}")
            reply = self.link.ask(f"run {model.hash} 1 {crc32(inputs):08x}")
            outputs = _decode(reply.value("output"))
            for offset in range(self._chunk, output_bytes, self._chunk):
                outputs += _decode(self.link.ask(f"output {offset}").value("output"))
            return outputs, int(reply.value("micros")) / 1e6

        return self._persist(model, attempt)

    def measure(self, model: Upload | None, count: int, slow: float = SLOW) -> float:
        """Seconds for one inference, of the committed model if none is given."""
        digest = model.hash if model else self.hashes()[0]
        if not digest:
            raise UsageError(f"the microcontroller on {self.line.path} has no model. Name one.")
        reply = self._persist(model, lambda: self.link.ask(f"run {digest} {count}", slow))
        return int(reply.value("micros")) / 1e6 / count

    def _persist(self, model: Upload | None, operation: Callable[[], _T]) -> _T:
        crashes, missing = 0, False
        for _ in range(_TRIES):
            try:
                if model and missing:
                    self._upload(model)
                    missing = False
                return operation()
            except Failed as failure:
                at_work = "m-wait" in failure.reply.lines and not missing
                crashes += failure.code == "restarted" and at_work
                missing |= failure.code == "no-model"
                last = failure
                if failure.code not in _LOST or crashes == _CRASHES:
                    if failure.code in _REFUSALS:
                        raise _refusal(failure) from None
                    break
        raise DeviceUnavailable(
            f"the microcontroller on {self.line.path} keeps failing ({last}). "
            "Check its power supply and its flash."
        )

    def _upload(self, model: Upload) -> None:
        size = len(model.data)
        offset = int(self.link.ask(f"upload {model.hash} {size}").value("offset"))
        while offset < size:
            reply = self.link.ask(f"write {offset} {self._piece(model.data, offset)}")
            offset = int(reply.value("offset"))
            if model.progress:
                model.progress(offset, size)
        if self._committed and self._committed.hash == model.hash:  # a blank board was swapped in
            self.link.ask(f"commit {model.hash}")

    def _piece(self, data: bytes, offset: int) -> str:
        return b64encode(data[offset : offset + self._chunk]).decode().rstrip("=")


def _decode(text: str) -> bytes:
    return b64decode(text + "==")


def _refusal(failure: Failed) -> ModelRejected:
    what, fix = _REFUSALS[failure.code]
    said = "; ".join(failure.reply.chatter[-3:])
    message = f"the microcontroller {what}" + (f" ({said})" if said else "")
    return ModelRejected([Finding("error", "firmware-refused", "model", message, fix)])
