"""Live inputs: reading frames and rows, and the whole way from a source to an MQTT subscriber."""

import json
import os
import signal
import subprocess
import sys
import threading
import tty
from contextlib import closing, suppress
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from edgeq.agent.board_config import Source
from edgeq.agent.sources import SourceLost
from edgeq.agent.sources.frames import read_frames
from edgeq.agent.sources.pump import strong_enough
from edgeq.agent.sources.rows import Windows, layout, parse_row
from edgeq.errors import UsageError
from edgeq.inputs.resample import resized
from edgeq.model.builder import GraphBuilder
from edgeq.model.writer import write_model
from edgeq.ota.link import Link
from tests.support import demo
from tests.support.broker import eventually


def camera(script, format="gray", timeout=30):
    command = ("sh", "-c", script)
    return Source(
        name="c", model="m", command=command, width=4, height=2, format=format, timeout=timeout
    )


def sensor(**settings):
    return Source(name="s", model="m", serial="/dev/null", **settings)


@pytest.mark.parametrize(
    "line",
    [
        b"1.5,-2,3e1",
        b" 1.5, -2, 30,",
        b"1.5 -2  30",
        b"1,5;-2;30",
        b"1,5\t-2\t30",
        b"x:1.5,y:-2,z=30",
    ],
)
def test_rows_are_read_however_they_are_written(line):
    assert parse_row(line) == [1.5, -2, 30]


@pytest.mark.parametrize("line", [b"ax,ay,az", b"1,,3", b"1,nan,3", b"1,\xff,3", b"\x1b[2J", b","])
def test_anything_else_is_no_row(line):
    with pytest.raises(UsageError, match="not a row") as caught:
        parse_row(line)
    assert str(caught.value).isprintable()


def test_columns_leave_out_a_timestamp():
    assert parse_row(b"12:00:01.5,1,2,3", columns=(2, 3, 4)) == [1, 2, 3]


def test_a_window_is_never_guessed():
    assert layout((1, 128, 3, 1), 3, None) == (128, False)
    assert layout((1, 3, 128), 3, None) == (128, True)
    assert layout((1, 384), 3, 128) == (128, False)
    assert layout((1, 6), 6, None) == (1, False)
    for shape, columns, window in [((1, 128, 3), 4, None), ((1, 384), 3, None), ((1, 9, 3), 3, 8)]:
        with pytest.raises(UsageError, match="do not fill"):
            layout(shape, columns, window)


@given(st.integers(3, 9), st.integers(1, 12), st.integers(0, 40), st.booleans())
def test_windows_slide_by_their_step(length, step, total, by_column):
    windows, rows = Windows(sensor(step=step)), np.arange(2 * total).reshape(total, 2)
    shape = (1, 2, length) if by_column else (1, length, 2)
    added = [windows.add(b"%d,%d" % tuple(row), shape) for row in rows]
    made = [(w[0].T if by_column else w[0]).tolist() for w in added if w is not None]
    assert made == [rows[at : at + length].tolist() for at in range(0, total - length + 1, step)]


def test_frames_are_gathered_from_any_pieces_while_the_command_logs():
    script = "printf abc; head -c 300000 /dev/zero >&2; printf defgh1234; printf 5678; sleep 60"
    with closing(read_frames(camera(script))) as frames:
        assert [frame.planes[0].tobytes() for frame in islice(frames, 2)] == [
            b"abcdefgh",
            b"12345678",
        ]


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("echo no cameras available >&2", "sh ended: no cameras available"),
        ("printf abc", "mid-frame"),
        (r"printf '\0\0\0\1\147abcdefgh'", "encoded video"),
    ],
)
def test_a_command_that_fails_is_explained(script, reason):
    with pytest.raises(SourceLost, match=reason):
        next(read_frames(camera(script)))


@pytest.mark.parametrize(
    "url",
    ["rtsp://me:hunter2@cam:554/main", "rtsp://me:hun@/ter2@cam:554", "rtsp://cam:554/?p=hunter2"],
)
def test_a_cameras_password_stays_out_of_its_complaint(url):
    with pytest.raises(SourceLost) as lost:
        next(read_frames(camera(f"echo '{url}: Connection refused' >&2")))
    assert str(lost.value) == "sh ended: rtsp://cam:554: Connection refused"


def test_a_silent_command_is_ended_with_its_children(tmp_path):
    with pytest.raises(SourceLost, match="no frame"):
        next(read_frames(camera(f"sleep 60 & echo $! >{tmp_path}/pid; wait", timeout=0.5)))
    if (tmp_path / "pid").exists():
        eventually(lambda: not running(int((tmp_path / "pid").read_text())))


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


RED = {"limited": [81] * 8 + [90] * 2 + [240] * 2, "full": [76] * 8 + [85] * 2 + [255] * 2}


@pytest.mark.parametrize(
    ("format", "frame", "words", "range"),
    [
        ("rgb", [255, 0, 0] * 8, "", None),
        ("bgr", [0, 0, 255] * 8, "", None),
        ("yuv420", RED["limited"], "ffmpeg -pix_fmt yuv420p", None),
        ("yuv420", RED["full"], "ffmpeg -pix_fmt yuvj420p", None),
        ("yuv420", RED["full"], "rpicam-vid --codec yuv420", None),
        ("yuv420", RED["limited"], "rpicam-vid --codec yuv420", "limited"),
    ],
)
def test_each_format_gives_the_same_colour(format, frame, words, range):
    octal = "".join(f"\\{value:o}" for value in frame)
    source = camera(f"printf '{octal}' # {words}", format)
    with closing(read_frames(replace(source, range=range))) as frames:
        pixels = resized(next(frames), (2, 4), 3)
    np.testing.assert_allclose(pixels, np.broadcast_to([255, 0, 0], (2, 4, 3)), atol=1)


def test_weak_answers_are_left_out():
    answer = {"task": "classes", "classes": [{"score": 0.7}, {"score": 0.2}]}
    assert strong_enough(answer, 0.5)["classes"] == [{"score": 0.7}]
    assert not strong_enough(answer, 0.8)
    assert strong_enough(answer, None) == answer


class Sensor:
    """Writes rows that count up, on a port that can be unplugged."""

    def __init__(self, port):
        self.port, self.unplugged = port, threading.Event()
        self.uart, self.terminal = os.openpty()
        tty.setraw(self.terminal)
        os.set_blocking(self.uart, False)
        port.symlink_to(os.ttyname(self.terminal))
        self.thread = threading.Thread(target=self.write, daemon=True)
        self.thread.start()

    def write(self):
        for n in count():
            if self.unplugged.wait(0.005):
                return
            with suppress(BlockingIOError):
                os.write(self.uart, b"%d,%d,-%d\r\n" % (n, n % 100, n % 100))

    def unplug(self):
        self.unplugged.set()
        self.thread.join()
        self.port.unlink()
        os.close(self.uart)
        os.close(self.terminal)


SOURCES = """
[[source]]
name = "camera"
model = "fashion"
command = {command}
width = 56
height = 56
format = "gray"
top = 1

[[source]]
name = "imu"
model = "echo"
serial = "{port}@9600"
columns = [2, 3]
"""
# Much faster than any model, in bursts.
CAMERA = """
import os, sys, time
open(sys.argv[1] + ".pid", "w").write(str(os.getpid()))
frame = open(sys.argv[1], "rb").read()
while True:
    sys.stdout.buffer.write(frame * 200)
    time.sleep(0.05)
"""


PICAMERA = """
from unittest.mock import MagicMock
from tests.support.demo import IMAGES
Picamera2 = MagicMock()
Picamera2().__enter__().capture_array.side_effect = [IMAGES[0].repeat(3, 2), SystemExit]
Picamera2().__exit__.return_value = False
"""


def run_the_example(fleet, folder):
    (folder / "picamera2.py").write_text(PICAMERA)
    checkout = Path(__file__).parents[2]
    settings = {"PYTHONPATH": f"{folder}:{checkout}", "EDGEQ_SOCKET": str(fleet.socket("pi"))}
    command = [sys.executable, checkout / "examples/camera.py", "fashion"]
    return subprocess.check_output(command, env=os.environ | settings, text=True)


@pytest.mark.broker
def test_results_reach_mqtt_and_lost_sources_come_back(fleet, broker, tmp_path):
    frame, port, config = tmp_path / "frame", tmp_path / "imu", tmp_path / "agent.toml"
    frame.write_bytes(demo.IMAGES[0].repeat(2, 0).repeat(2, 1).tobytes())
    command = json.dumps([sys.executable, "-c", CAMERA, str(frame)])
    tables = SOURCES.format(command=command, port=port)
    config.write_text(f"report_seconds = 0.3\n{fleet.config.read_text()}{tables}")
    b = GraphBuilder()
    echo = b.graph(b.op("DEQUANTIZE", [b.input((1, 4, 2), "int8", scale=1)], type="float32"))
    (tmp_path / "echo.tflite").write_bytes(write_model(echo))

    results = {"camera": [], "imu": []}

    def hear(topic, payload):
        results[topic.partition("/results/pi/")[2]].append(json.loads(payload))

    def stats(name):
        return fleet.devices()["pi"]["sources"].get(name, {})

    def more(name):
        results[name].clear()
        return eventually(lambda: results[name], what=fleet.logs)[0]

    subscriber = Link(broker.address, "user", ["edgeq/+/results/#"], hear)
    subscriber.start()
    imu = Sensor(port)
    try:
        fleet.start_agent("pi", config)
        fleet.await_online(1)
        fleet.deploy(demo.V1, *demo.GATE_FLAGS)
        fleet.deploy(tmp_path / "echo.tflite", name="echo")
        assert [c["label"] for c in more("camera")["classes"]] == [demo.NAMES[demo.CLASSES[0]]]
        window = np.array(more("imu")["outputs"][0][0])
        assert (np.diff(window[:, 0]) % 100 == 1).all()
        assert (window[:, 1] == -window[:, 0]).all()
        eventually(lambda: 0 < stats("camera").get("dropped", 0) < stats("camera")["frames"])

        imu.unplug()
        eventually(lambda: "does not exist" in stats("imu").get("problem", ""))
        imu = Sensor(port)
        eventually(lambda: not stats("imu").get("problem"))
        more("imu")

        pid = frame.with_suffix(".pid")
        os.kill(int(pid.read_text()), signal.SIGKILL)
        eventually(lambda: stats("camera").get("reconnects") and not stats("camera").get("problem"))
        more("camera")

        assert run_the_example(fleet, tmp_path).startswith(f"{demo.NAMES[demo.CLASSES[0]]}: ")

        fleet.kill("pi")
        eventually(lambda: not running(int(pid.read_text())))
    finally:
        subscriber.stop()
        imu.unplug()
