"""Raw video frames from a command's standard output."""

import fcntl
import os
import re
import select
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from PIL import Image

from edgeq.agent.board_config import Source
from edgeq.agent.sources import SourceLost
from edgeq.inputs.framing import Framing
from edgeq.tasks.task import Task

_BYTES_PER_PIXEL = {"rgb": 3, "bgr": 3, "gray": 1, "yuv420": 1.5}
# How H.264, MJPEG and Y4M begin. Read as pixels, they would give answers that look plausible.
_ENCODED = re.compile(rb"\0\0\0\x01[\x27\x67]|\xff\xd8\xff[\xdb\xe0\xe1]|YUV4MPEG2")
# ffmpeg quotes a camera's whole URL, whose login, path or query may hold its password.
_URL = re.compile(r"(\w://)(?:\S*@)?([^\s/?]*)(?:\S*[^\s:.,'])?")
# Video keeps to 16..235 for brightness and 16..240 for colour, where Pillow expects 0..255.
_LUMA = [min(max(round((v - 16) * 255 / 219), 0), 255) for v in range(256)]
_CHROMA = [min(max(round((v - 128) * 255 / 224) + 128, 0), 255) for v in range(256)]


def _size(source: Source) -> tuple[int, int]:
    assert source.width and source.height
    return source.width, source.height


def to_sample(frame: bytearray, source: Source, task: Task[Any]) -> Any:
    """A frame as something that `predict` takes."""
    width, height = _size(source)
    values = np.frombuffer(frame, np.uint8)
    if source.format != "yuv420":
        pixels = values.reshape(height, width, -1)
        return pixels[:, :, ::-1] if source.format == "bgr" else pixels
    luma = values[: width * height].reshape(height, width)
    blue, red = values[width * height :].reshape(2, height // 2, width // 2)
    canvas = (task.inputs[0].image_shape or (height, width))[:2]
    rows, columns = Framing.of((height, width), canvas, task.spec.fit).size
    planes = [  # shrunk first, so that the colours of only the model's few pixels are worked out
        Image.fromarray(plane).resize((columns, rows), Image.Resampling.BILINEAR).point(table)
        for plane, table in ((luma, _LUMA), (blue, _CHROMA), (red, _CHROMA))
    ]
    return np.asarray(Image.merge("YCbCr", planes).convert("RGB"))


def read_frames(source: Source) -> Iterator[bytearray]:
    """Run the command, and yield its frames until that raises `SourceLost`."""
    assert source.command and source.format
    width, height = _size(source)
    size, name = int(width * height * _BYTES_PER_PIXEL[source.format]), source.command[0]
    with _running(source.command) as (output, complaints):
        frame, filled, frames, said = bytearray(size), 0, 0, b""
        deadline, watched = time.monotonic() + source.timeout, [complaints, output]
        while True:
            ready = select.select(watched, [], [], max(deadline - time.monotonic(), 0))[0]
            if complaints in ready:
                more = os.read(complaints, 1 << 16)
                said = (said + more)[-1000:]
                watched = watched if more else [output]
            if output not in ready:
                if time.monotonic() < deadline:
                    continue
                raise SourceLost(f"{name} gave no frame for {source.timeout:g} s{_last(said)}")
            count = os.readv(output, [memoryview(frame)[filled:]])
            if not frames and _ENCODED.match(frame):
                raise SourceLost(
                    f"{name} writes encoded video. Ask it for raw frames: `--codec yuv420` for "
                    "rpicam-vid, `-f rawvideo` for ffmpeg."
                )
            if not count:
                if select.select([complaints], [], [], 0.2)[0]:
                    said += os.read(complaints, 1 << 16)
                cut = " in mid-frame (check `width`, `height` and `format`)" if filled else ""
                raise SourceLost(f"{name} ended{cut}{_last(said)}")
            filled += count
            if filled == size:
                yield frame
                frame, filled, frames = bytearray(size), 0, frames + 1
                deadline = time.monotonic() + source.timeout


def _last(said: bytes) -> str:
    """The command's last complaint, which goes to the log, the broker and the dashboard."""
    lines = _URL.sub(r"\1\2", said.decode(errors="replace")).strip().splitlines()
    return f": {lines[-1][:200]}" if lines else "."


@contextmanager
def _running(command: tuple[str, ...]) -> Iterator[tuple[int, int]]:
    """The command's two outputs. It ends afterwards, with whatever it has started."""
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, process_group=0
        )
    except OSError as error:
        raise SourceLost(f"{command[0]} cannot be run: {error.strerror}. Install it.") from None
    with process:
        assert process.stdout and process.stderr
        try:
            with suppress(OSError):  # a whole frame in the pipe saves many wake-ups
                fcntl.fcntl(process.stdout, fcntl.F_SETPIPE_SZ, 1 << 20)
            yield process.stdout.fileno(), process.stderr.fileno()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
