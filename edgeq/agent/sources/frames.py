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

from edgeq.agent.board_config import Source
from edgeq.agent.sources import SourceLost
from edgeq.inputs.frame import Colours, Frame

_BYTES_PER_PIXEL = {"rgb": 3, "bgr": 3, "gray": 1, "yuv420": 1.5}
# How H.264, MJPEG and Y4M begin. Read as pixels, they would give answers that look plausible.
_ENCODED = re.compile(rb"\0\0\0\x01[\x27\x67]|\xff\xd8\xff[\xdb\xe0\xe1]|YUV4MPEG2")
# ffmpeg quotes a camera's whole URL, whose login, path or query may hold its password.
_URL = re.compile(r"(\w://)(?:\S*@)?([^\s/?]*)(?:\S*[^\s:.,'])?")


def read_frames(source: Source) -> Iterator[Frame]:
    """Run the command, and yield its frames until that raises `SourceLost`."""
    assert source.command and source.format and source.width and source.height
    width, height = source.width, source.height
    colours: Colours = source.format
    if colours == "yuv420" and source.is_full_range:
        colours = "yuv420-full"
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
                yield Frame.of_video(frame, width, height, colours)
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
