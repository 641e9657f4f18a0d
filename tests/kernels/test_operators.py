"""Random models: NumPy against the oracle, and every instruction set here against NumPy."""

import platform
import tracemalloc
from unittest import mock

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from edgeq.model.writer import write_model
from edgeq.runtime.native.compiler import compile_model
from edgeq.runtime.native.runner import NativeRunner
from edgeq.runtime.numpy_backend import NumpyRunner
from tests.support.guarded import Guarded
from tests.support.kernels import EXAMPLES, ISAS, assert_same
from tests.support.random_graphs import LAYERS, model
from tests.support.random_layers import Draw

seeds = given(seed=st.integers(0, 2**32))


def reference(graph, inputs):
    runtime = pytest.importorskip("tflite_runtime.interpreter")
    # The reference lacks these, or gives nothing for them on bytes.
    lacking = {"CEIL", "COS", "ELU", "ROUND", "SUM"} & {op.code for op in graph.operators}
    kernels = "BUILTIN_WITHOUT_DEFAULT_DELEGATES" if lacking else "BUILTIN_REF"
    interpreter = runtime.Interpreter(
        model_content=write_model(graph),
        experimental_op_resolver_type=getattr(runtime.OpResolverType, kernels),
    )
    interpreter.allocate_tensors()
    for details, array in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(details["index"], array)
    interpreter.invoke()
    return [
        interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()
    ]


@pytest.mark.parametrize("layer", LAYERS)
@settings(max_examples=5 * EXAMPLES)
@seeds
def test_numpy_equals_the_reference_kernels(layer, seed):
    graph, inputs = model(layer, seed)
    if platform.machine() != "x86_64":
        # uint8's bilinear resize is in floats, and the oracle's ARM build rounds some differently.
        operators = {(op.code, op.outputs[0].type) for op in graph.operators}
        assume(("RESIZE_BILINEAR", "uint8") not in operators)
    found, wanted = NumpyRunner(graph).run(*inputs), reference(graph, inputs)
    if layer == "detection":
        # The reference leaves the unused slots as it found them.
        count = int(wanted[3][0])
        found, wanted = ([*(a[:, :count] for a in side[:3]), side[3]] for side in (found, wanted))
    if graph.operators[-1].code == "SUM":  # the only kernel to compare with rescales in floats
        assert abs(found[0].astype(int) - wanted[0]).max() <= 1
    else:
        assert_same(found, wanted)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("layer", LAYERS)
@settings(max_examples=EXAMPLES)
@seeds
def test_native_equals_numpy_and_stays_within_its_buffers(layer, isa, seed):
    graph, inputs = model(layer, seed)
    guarded = Guarded(write_model(graph), isa, threads=seed % 3 + 1, at_end=seed % 4 > 0)
    assert_same(guarded.run(*inputs), NumpyRunner(graph).run(*inputs))


@pytest.mark.parametrize("layer", ["moves", "large_transpose", "blocks", "resize", "arithmetic"])
@settings(max_examples=2 * EXAMPLES)
@seeds
def test_moves_that_are_too_large_to_trace(layer, seed):
    graph, inputs = model(layer, seed)
    with mock.patch("edgeq.runtime.native.tracing.MOST_TRACED", 0):
        guarded = Guarded(write_model(graph), ISAS[seed % len(ISAS)], at_end=seed % 4 > 0)
    assert_same(guarded.run(*inputs), NumpyRunner(graph).run(*inputs))


@settings(max_examples=3 * EXAMPLES)
@seeds
def test_every_layer_that_can_run_in_bands_or_lanes_does(seed):
    graph, inputs = model("tangle", seed)
    eager = {"FUSED_FOR_CACHE": 0, "FUSED_FOR_THREADS": 0, "LANE_CYCLES": 50}
    eager["BAND_BYTES"] = 64 << seed % 7
    with mock.patch.multiple("edgeq.runtime.native.schedule", **eager):
        guarded = Guarded(write_model(graph), ISAS[seed % len(ISAS)], seed % 3 + 1, seed % 4 > 0)
    assert_same(guarded.run(*inputs), NumpyRunner(graph).run(*inputs))


def test_compiling_takes_no_memory_in_proportion_to_the_image():
    d = Draw(0)
    # The type that this CPU holds, so that the output needs no converted copy.
    d.type, d.lowest = ("int8", -128) if "neon" in ISAS[0] else ("uint8", 0)
    x = d.convolved(d.convolved(d.data((1, 540, 960, 3)), (3, 3), 32), (3, 3), 12)
    x = d.op("DEPTH_TO_SPACE", [x], (1, 1080, 1920, 3), block_size=2)
    data = write_model(d.graph(d.op("CONCATENATION", [x, x], (1, 1080, 1920, 6), axis=3)))
    tracemalloc.start()
    try:
        executable = compile_model(data, ISAS[0])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20 << 20
    assert executable.arena_bytes < 20 << 20  # the 16 MB between the layers never exists


@pytest.mark.parametrize("isa", ISAS[:1])
@pytest.mark.parametrize("layer", ["network", "moves"])
@settings(max_examples=EXAMPLES)
@seeds
def test_a_shared_arena_keeps_nothing_from_the_call_before(layer, isa, seed):
    graph, inputs = model(layer, seed)
    runner = NativeRunner(compile_model(write_model(graph), isa, seed % 4 + 1))
    runner.run(*(~array for array in inputs))
    assert_same(runner.run(*inputs), NumpyRunner(graph).run(*inputs))
