"""State, shapes, threads and the cache, through the two backends' runners."""

import gc
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import edgeq
from edgeq.codegen import cache
from edgeq.codegen.cpu import instruction_set
from edgeq.model.builder import GraphBuilder
from edgeq.model.graph import Graph
from edgeq.model.writer import write_model
from edgeq.runtime.native.compiler import compile_model
from edgeq.runtime.native.runner import load, load_cached
from tests.support import demo
from tests.support.kernels import OWN_ISAS, assert_same
from tests.support.random_layers import Draw, random_input

both = pytest.mark.parametrize("backend", ["numpy", "native"])


@pytest.fixture
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEQ_CACHE", str(tmp_path))
    return lambda: sorted((tmp_path / "native").iterdir())


def tower(side=96, layers=3):
    """Enough work to share among threads, with tensors large enough to run in bands."""
    d = Draw(1)
    x = d.data((1, side, side, 8))
    for _ in range(layers):
        x = d.convolved(d.convolved(x, (1, 1), 48, activation="RELU"), (3, 3), groups=0)
        x = d.convolved(x, (1, 1), 8)
    return write_model(d.graph(x)), random_input(d.random, d.inputs[0])


def delay_line():
    """Two variables: each call shifts the input in, and returns the one from two calls ago."""
    main, start = GraphBuilder(), GraphBuilder()
    handles = {}
    for b in (main, start):
        handles[b] = [b.tensor((), "resource") for _ in range(2)]
        for name, handle in zip("ab", handles[b], strict=True):
            if b is main and name == "a":
                b.add("CALL_ONCE", [], [], init_subgraph_index=1)
            b.add("VAR_HANDLE", [], [handle], shared_name=name)
    for handle, value in zip(handles[start], (-1, -2), strict=True):
        start.add("ASSIGN_VARIABLE", [handle, start.constant([value] * 3, "int8", 1.0)], [])
    x = main.input((3,), "int8", 1.0)
    a, b = (main.op("READ_VARIABLE", [h], (3,), "int8", 1.0) for h in handles[main])
    for handle, value in zip(handles[main], (x, a), strict=True):
        main.add("ASSIGN_VARIABLE", [handle, value], [])
    return write_model(Graph((main.subgraph(b), start.subgraph())))


@both
def test_variables_carry_over_until_reset(backend):
    runner = edgeq.load(delay_line(), backend)
    for _ in range(2):
        answers = [runner.run(np.full(3, n, np.int8))[0] for n in (10, 20, 30, 40)]
        assert [answer.tolist() for answer in answers] == [[n] * 3 for n in (-2, -1, 10, 20)]
        runner.reset()


@both
def test_a_dynamic_batch_gives_each_sample_its_own_answer(backend):
    d = Draw(3)
    y = d.convolved(d.convolved(d.data((-1, 7, 9, 5)), (3, 3), 6), (3, 3), groups=0, stride=2)
    runner = edgeq.load(write_model(d.graph(y)), backend)
    batch = d.bytes((3, 7, 9, 5)).astype(d.type)
    singly = np.concatenate([runner.run(sample[None])[0] for sample in batch])
    for count in (3, 1, 3):
        assert_same(runner.run(batch[:count]), [singly[:count]])


@both
def test_any_array_of_the_right_type_will_do_and_results_are_the_callers(backend):
    runner, x = edgeq.load(demo.V1, backend), demo.INPUTS[:2].reshape(2, 1, 28, 28, 1)
    first = runner.run(x[0])
    kept = first[0].copy()
    runner.run(x[1])
    assert_same(first, [kept])
    subclass = type("Frame", (np.ndarray,), {})
    for same in (
        np.asfortranarray(x[0]),
        x[0].repeat(2, 1)[:, ::2],
        x[0].view(subclass),
        memoryview(x[0]),
    ):
        assert_same(runner.run(same), [kept])


@both
@pytest.mark.parametrize(
    "arrays",
    [
        [],
        [np.zeros((1, 28, 28, 1), np.uint8)],
        [np.zeros((28, 28, 1), np.int8)],
        [np.zeros((1, 28, 1, 28), np.int8)],
        [np.zeros((1, 28, 28, 1), np.int8)] * 2,
        [None],
    ],
)
def test_a_wrong_input_is_told_the_right_one(backend, arrays):
    with pytest.raises(edgeq.EdgeqError, match=r"int8 \[1, 28, 28, 1\]"):
        edgeq.load(demo.V1, backend).run(*arrays)


@both
def test_an_error_in_mid_inference_leaves_the_runner_working(backend):
    b = GraphBuilder()
    picked = b.op("GATHER", [b.input((4,), "int8", 1.0), b.input((), "int32")], ())
    runner, x = edgeq.load(write_model(b.graph(picked)), backend), np.arange(5, 9, dtype=np.int8)
    with pytest.raises(edgeq.EdgeqError, match="index outside 4"):
        runner.run(x, np.array(4, np.int32))
    assert runner.run(x, np.int32(2)) == [7]


def test_the_generated_entry_point_leaks_no_references():
    runner, x = load(delay_line()), np.zeros(3, np.int8)
    before = sys.getallocatedblocks(), sys.getrefcount(x)
    for _ in range(5000):
        results = runner.run(x)
    assert sys.getallocatedblocks() < before[0] + 500 and sys.getrefcount(x) == before[1]
    counts = sys.getrefcount(results), sys.getrefcount(results[0])
    assert counts == (2, 2)


@pytest.mark.parametrize("threads", [2, 5])
def test_threads_give_the_same_answer_every_time(threads):
    model, x = tower(layers=1)
    runner, wanted = load(model, threads), edgeq.load(model, "numpy").run(x)
    assert runner.machine.executable.lanes == threads
    for call in range(60):
        assert_same(runner.run(x), wanted)
        time.sleep(0.005 * (call % 10 == 0))  # long enough for the helpers to fall asleep


def test_helpers_sleep_when_idle_and_end_with_their_runner():
    model, x = tower()
    before = set(threading.enumerate())
    runner = load(model, 2)
    (helper,) = set(threading.enumerate()) - before
    runner.run(x)
    clock = time.pthread_getcpuclockid(helper.ident)

    def uses_no_cpu():
        start = time.clock_gettime_ns(clock)
        time.sleep(0.2)
        return time.clock_gettime_ns(clock) == start

    assert any(uses_no_cpu() for _ in range(150))
    del runner
    gc.collect()
    helper.join(30)
    assert not helper.is_alive()


def test_a_forked_child_runs_without_the_helpers(tmp_path):
    (tmp_path / "model").write_bytes(tower()[0])
    program = f"""
import os, numpy, edgeq
runner = edgeq.load({str(tmp_path / "model")!r}, "native", 2)
x = numpy.ones(runner.inputs[0].shape, runner.inputs[0].dtype)
wanted = runner.run(x)[0]
if not os.fork():
    os._exit(7 if (runner.run(x)[0] == wanted).all() else 1)
raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=900).returncode == 7


def test_callers_on_several_threads_do_not_mix_their_inputs():
    model, x = tower()
    runner, inputs = load(model), [x, ~x] * 20
    wanted = [runner.run(array)[0] for array in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert_same([outputs[0] for outputs in pool.map(runner.run, inputs)], wanted)


def test_other_threads_run_during_an_inference():
    model, x = tower()
    runner, began, overlapped = load(model), threading.Event(), threading.Event()

    def infer():
        began.set()
        return any(runner.run(x) and overlapped.is_set() for _ in range(20_000))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that only a call that lets go of the GIL hands it over
    try:
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(infer)
            began.wait()
            overlapped.set()
            assert future.result()
    finally:
        sys.setswitchinterval(interval)


def test_a_cached_load_needs_no_compiler(entries):
    wanted = edgeq.load(demo.V1, "native").run(demo.INPUTS[0].reshape(1, 28, 28, 1))
    assert len(entries()) == 1
    program = f"""
import sys, edgeq
from tests.support import demo
sys.executable = None
outputs = edgeq.load(demo.V1, "native").run(demo.INPUTS[0].reshape(1, 28, 28, 1))
assert outputs[0].tolist() == {wanted[0].tolist()} and "llvmlite" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=150)


@pytest.mark.parametrize("damage", ["flip", "truncate", "empty", "foreign"])
def test_a_bad_entry_is_noticed_and_rebuilt(entries, damage):
    model, x = demo.V1.read_bytes(), demo.INPUTS[0].reshape(1, 28, 28, 1)
    wanted = load(model).run(x)
    (path,) = entries()
    good = path.read_bytes()
    other = cache.serialise(cache.key(b"other"), compile_model(delay_line(), instruction_set()))
    flipped = good[:9000] + bytes([good[9000] ^ 1]) + good[9001:]
    path.write_bytes(
        {"flip": flipped, "truncate": good[:-1], "empty": b"", "foreign": other}[damage]
    )
    assert load_cached(model) is None
    assert_same(load(model).run(x), wanted)
    assert load_cached(model)


def test_the_cache_drops_what_was_used_longest_ago(entries, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 250)
    keys = [bytes([n]) * 32 for n in range(4)]
    for age, key in enumerate(keys):
        cache.write(key, bytes(100))
        os.utime(entries()[-1], (age, age))
    assert [path.name for path in entries()] == [key.hex() for key in keys[2:]]


def test_a_cache_that_cannot_be_written_only_costs_time(monkeypatch):
    monkeypatch.setenv("EDGEQ_CACHE", "/dev/null/cache")
    assert load(delay_line()).run(np.zeros(3, np.int8))[0].tolist() == [-2] * 3


def test_a_setting_forces_a_lower_instruction_set(entries, monkeypatch):
    monkeypatch.setenv("EDGEQ_ISA", OWN_ISAS[-1])
    assert instruction_set() == OWN_ISAS[-1]
    monkeypatch.setenv("EDGEQ_ISA", "sve")
    with pytest.raises(
        edgeq.EdgeqError, match=f"EDGEQ_ISA is 'sve', but this CPU has .*{OWN_ISAS[-1]}"
    ):
        instruction_set()
