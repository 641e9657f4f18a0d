"""Apps, and programs in other languages, calling a real agent."""

import ast
import contextlib
import json
import os
import signal
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import edgeq
from edgeq.agent import local, worker
from edgeq.agent.worker import protocol
from edgeq.errors import UsageError
from edgeq.model.reader import read_model
from edgeq.model.writer import write_model
from tests.support import demo, models
from tests.support.agent import LocalAgent
from tests.support.broker import LocalBroker
from tests.support.fleet import LocalFleet
from tests.support.metadata import with_metadata
from tests.support.numbered import number_of, sample, write_numbered


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """Four models side by side, under a path too long for a socket's address."""
    home = tmp_path_factory.mktemp("socket") / ("long" * 30)
    home.mkdir()
    for name in ("running_total", "detector"):
        (home / name).write_bytes(write_model(getattr(models, name)()))
    with LocalBroker(home) as broker, LocalFleet(home, broker.url) as fleet:
        agent = LocalAgent(fleet.start_server(), report_seconds=0.2).start()
        fleet.await_online(1)
        described = with_metadata(read_model(demo.V2.read_bytes()), [0], [255], demo.NAMES)
        (home / "fashion").write_bytes(described)  # so the board must read its metadata
        fleet.deploy(home / "fashion", "--data", demo.SAMPLES, wait=False)
        fleet.deploy(write_numbered(home, 7, batch=-1), name="batch", wait=False)
        fleet.deploy(home / "running_total", name="total", wait=False)
        fleet.deploy(home / "detector", name="detector", wait=False)
        agent.until(lambda: sum("serving" in m for m in agent.models().values()) == 4, 120)
        yield agent


def talk(agent, data):
    with socket.socket(socket.AF_UNIX) as sock, local.address(agent.socket) as address:
        sock.connect(address)
        sock.sendall(data)
        return json.loads(sock.makefile().readline())


def test_a_call_gives_what_the_model_gives_in_process(agent):
    with agent.connect() as remote:
        here = edgeq.load(demo.V2, remote.backend, mean=0, std=255, labels=demo.LABELS)
        assert (remote.inputs, remote.outputs) == (here.inputs, here.outputs)
        assert (remote.normalisation, remote.labels) == (here.normalisation, here.labels)
        answers = [remote.run(x)[0] for x in demo.INPUTS[:20]]  # each is the caller's to keep
        assert np.array_equal(answers, [here.run(x)[0] for x in demo.INPUTS[:20]])
        assert remote.predict(demo.IMAGES[0]).to_json() == here.predict(demo.IMAGES[0]).to_json()
        assert "numpy" in remote.passed_over


def test_a_detectors_shapes_come_from_running_it(agent):
    with agent.connect("detector") as remote:
        here = edgeq.load(agent.fleet.home / "detector", remote.backend)
        arrays = [np.full(spec.shape, 9, spec.dtype) for spec in here.inputs]
        for ours, theirs in zip(remote.run(*arrays), here.run(*arrays), strict=True):
            assert np.array_equal(ours, theirs)


def test_a_batch_of_any_size_and_layout(agent):
    batch = np.asfortranarray(np.concatenate([sample(label) for label in (3, 0, 2)]))
    with agent.connect("batch") as runner:
        assert runner.run(batch)[0].argmax(axis=1).tolist() == [3, 0, 2]


def test_each_app_has_a_state_of_its_own(agent):
    one = np.ones((1, 4), np.int8)
    with agent.connect("total") as first, agent.connect("total") as second:
        assert [each.run(one)[0][0, 0] for each in (first, first, second, first)] == [1, 2, 1, 3]
        first.reset()
        assert [each.run(one)[0][0, 0] for each in (first, second)] == [1, 2]


def test_threads_and_forked_children_get_their_own_answers(agent):
    def right(label):
        return all(runner.run(sample(label))[0].argmax() == label for _ in range(200))

    with agent.connect("batch") as runner:
        if not (child := os.fork()):
            os._exit(0 if right(3) else 1)
        with ThreadPoolExecutor() as threads:
            assert all(threads.map(right, range(3)))
        assert os.waitpid(child, 0)[1] == 0


def test_an_interrupted_call_does_not_answer_the_next(agent, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    with agent.connect("batch") as runner:
        monkeypatch.setattr(runner._connection, "_receive", interrupt)
        with pytest.raises(KeyboardInterrupt):
            runner.run(sample(0))
        assert [runner.run(sample(label))[0].argmax() for label in (1, 2)] == [1, 2]


def test_a_call_to_a_frozen_worker_times_out(agent):
    def impatient():
        with contextlib.suppress(edgeq.EdgeqError):  # a busy machine may be slower even to connect
            return agent.connect("batch", timeout=0.3)
        return None

    with agent.until(impatient) as runner:
        workers = agent.workers()
        try:
            for pid in workers:
                os.kill(pid, signal.SIGSTOP)
            with pytest.raises(edgeq.EdgeqError, match="did not answer in time"):
                while True:
                    runner.run(sample(0))
        finally:
            for pid in workers:
                os.kill(pid, signal.SIGCONT)


def test_mistakes_are_explained(agent, tmp_path):
    with pytest.raises(
        edgeq.EdgeqError, match=r"no model called 'cats'\. It has batch, detector, "
    ):
        agent.connect("cats")
    with pytest.raises(edgeq.EdgeqError, match=r"no agent answers at .*Start it"):
        edgeq.connect("fashion", tmp_path / "edgeq.sock")
    with agent.connect() as runner:
        with pytest.raises(UsageError, match=r"must be int8 \[1, 28, 28, 1\], not uint8"):
            runner.run(demo.IMAGES[:1])
        with pytest.raises(UsageError, match="takes 1 input"):
            runner.run()
        with pytest.raises(UsageError, match="Call the model first"):
            runner.feedback(0)
        runner.run(demo.INPUTS[0])
        for label, receipt in [("tiara", None), (10, None), (0, "junk")]:
            with pytest.raises(UsageError):
                runner.feedback(label, receipt)


@pytest.mark.parametrize(
    "data",
    [b"hello\n", b"\xff\n", b'{"do": "connect"}\n', b"[" * 3000 + b"\n", b"x" * 4096],
    ids=len,
)
def test_a_bad_request_gets_an_error(agent, data):
    assert talk(agent, data)["error"]
    assert agent.number("batch") == 7


IDLER = """
import socket, sys
held = [socket.socket(socket.AF_UNIX) for _ in range(400)]
for sock in held:
    sock.connect(sys.argv[1])
    sock.sendall(sys.argv[2].encode())
print(flush=True)
input()
"""


@pytest.mark.parametrize("said", ["", '{"do": "connect", "model": "batch"}\n'])
def test_one_apps_idle_connections_do_not_lock_out_another(agent, said):
    command = [sys.executable, "-c", IDLER, agent.socket.name, said]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=agent.socket.parent, **pipes) as idler:
        assert idler.stdout.readline() == b"\n"
        assert agent.number("batch") == 7
        idler.communicate(b"\n")


def test_a_program_with_only_a_socket_and_json_can_call(agent):
    with socket.socket(socket.AF_UNIX) as sock, local.address(agent.socket) as address:
        sock.connect(address)
        stream = sock.makefile("rwb")
        stream.write(b'{"do": "connect", "model": "batch", "shared_memory": false}\n')
        stream.flush()
        (output,) = json.loads(stream.readline())["outputs"]
        for label in range(4):
            stream.write(b"r" + sample(label).tobytes())
            stream.flush()
            assert stream.read(1) == b"k"
            scores = np.frombuffer(stream.read(output["bytes"]), output["dtype"])
            assert (scores.argmax(), number_of([scores[None]])) == (label, 7)


def test_only_owner_and_group_may_call_and_none_can_shrink_the_workers_memory(agent):
    assert stat.S_IMODE(agent.socket.stat().st_mode) == 0o660
    with local.dial(agent.socket, {"do": "connect", "model": "batch"}, 30) as sock:
        _, (memory,) = protocol.receive_line(sock)
        with pytest.raises(PermissionError):
            os.ftruncate(memory, 0)
        os.close(memory)


def test_calls_labels_and_drift_are_reported(agent):
    with agent.connect() as runner:
        before = agent.until(agent.reported)
        receipts = []
        for x in demo.INPUTS[:500]:
            runner.run(x)
            receipts.append(runner.receipt())
        for receipt, label in zip(receipts[:100], demo.CLASSES, strict=False):
            runner.feedback(demo.NAMES[label], receipt)
        shown = agent.until(lambda: (now := agent.reported())["labelled"] == 100 and now)
        right = [
            int(r.split(":")[1]) == y for r, y in zip(receipts, demo.CLASSES[:100], strict=False)
        ]
        assert shown["live_accuracy"] == pytest.approx(np.mean(right))
        shown = agent.until(
            lambda: (now := agent.reported())["calls"] >= before["calls"] + 500 and now
        )
        assert shown["latency_ms"]["p50"] > 0 and shown["memory"] > 0 and shown["errors"] == 0
        assert not agent.until(lambda: agent.reported()["drift"]).get("reasons")

        for image in demo.IMAGES[:500]:
            runner.predict(255 - image)
        agent.until(lambda: agent.reported()["drift"].get("reasons"))


def test_the_agent_has_no_numpy_and_a_worker_only_its_own_backend(agent):
    def libraries(pid):
        return Path(f"/proc/{pid}/maps").read_text()

    assert "numpy" not in libraries(agent.process.pid)
    backends = [m["serving"]["backend"] for m in agent.models().values()]
    workers = list(map(libraries, agent.workers()))
    assert len(workers) == 4 and not any(
        "llvmlite" in each or "msgspec" in each for each in workers
    )
    with_vendor = sum("ai_edge_litert" in each or "tflite_runtime" in each for each in workers)
    assert with_vendor == backends.count("tflite")


@pytest.mark.parametrize(
    "file", sorted(Path(worker.__file__).parent.glob("*.py")), ids=lambda f: f.name
)
def test_the_worker_stands_alone_on_python_3_7(file):
    for node in ast.walk(ast.parse(file.read_text(), feature_version=(3, 7))):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        names += [node.module] if isinstance(node, ast.ImportFrom) and not node.level else []
        assert {name.partition(".")[0] for name in names} <= {*sys.stdlib_module_names, "numpy"}
