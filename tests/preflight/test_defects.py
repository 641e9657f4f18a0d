"""What is wrong with a model wherever it runs, and the look-alikes that are harmless."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import edgeq
from edgeq.model.builder import GraphBuilder
from edgeq.model.reader import read_model
from edgeq.model.writer import write_model
from tests.support import demo
from tests.support.metadata import with_metadata
from tests.support.models import (
    BIAS,
    INPUT,
    OUTPUT,
    WEIGHTS,
    classifier,
    float_conv,
    healthy,
    one_conv,
    with_main,
    with_operator,
    with_tensor,
)

CONV = one_conv()
BIAS_SCALES = CONV.tensors[BIAS].quantization.scales
WEIGHT_SCALES = CONV.tensors[WEIGHTS].quantization.scales


def findings(model, **options):
    data = model if isinstance(model, bytes) else write_model(model)
    return edgeq.check(data, "pi5", **options).findings


def codes(model, **options):
    return [(finding.severity, finding.code) for finding in findings(model, **options)]


def single(code, scale=None, zero_point=0, kind="int8", **options):
    b = GraphBuilder()
    x = b.input((1, 4, 4, 2), kind, 0.1, 0)
    return b.graph(b.op(code, [x], scale=scale, zero_point=zero_point, **options))


POOL = {"filter_height": 1, "filter_width": 1, "stride_h": 1, "stride_w": 1}


@pytest.mark.parametrize("name", healthy())
def test_healthy_models_have_no_findings(name):
    assert findings(healthy()[name]) == ()


def test_the_demos_models_have_no_findings():
    assert (
        findings(demo.V1.read_bytes(), mean=0, std=255) == findings(demo.FLOAT.read_bytes()) == ()
    )


@pytest.mark.parametrize(
    ("index", "changes", "code", "words"),
    [
        (INPUT, {"scales": np.nan}, "invalid-scale", 'tensor #0 "image": its scale is nan'),
        (INPUT, {"scales": -0.02}, "invalid-scale", "-0.02"),
        (INPUT, {"quantization": None}, "invalid-scale", "has no scale"),
        (OUTPUT, {"scales": 0}, "invalid-scale", "its scale is 0"),
        (OUTPUT, {"scales": np.inf}, "invalid-scale", "inf"),
        (
            WEIGHTS,
            {"scales": WEIGHT_SCALES * (np.arange(8) != 5)},
            "invalid-scale",
            "channel 5 is 0",
        ),
        (BIAS, {"scales": BIAS_SCALES * np.nan}, "invalid-scale", "bias scale"),
        (
            WEIGHTS,
            {"scales": WEIGHT_SCALES[:5]},
            "scale-count",
            "5 scales for axis 0, whose size is 8",
        ),
        (WEIGHTS, {"axis": 7}, "scale-count", "axis 7"),
        (INPUT, {"zero_points": 128}, "zero-point-range", "128, but int8 holds -128 to 127"),
        (OUTPUT, {"scales": WEIGHT_SCALES, "axis": 3}, "quantized-axis", "uses only one"),
        (BIAS, {"scales": BIAS_SCALES * 4}, "bias-scale", "4x input scale * weight scale"),
        (BIAS, {"zero_points": 50_000}, "bias-scale", "zero point"),
        (WEIGHTS, {"data": None}, "broken-graph", "which nothing has written"),
    ],
)
def test_a_defect_is_named_with_its_place_and_value(index, changes, code, words):
    (finding,) = findings(with_tensor(CONV, index, **changes))
    assert (finding.severity, finding.code) == ("error", code)
    assert words in str(finding)
    assert finding.fix.endswith(".")


@given(st.floats(0.2, 5))
def test_a_bias_scale_is_judged_by_the_steps_that_it_moves(factor):
    meant = CONV.tensors[BIAS].data * BIAS_SCALES.astype(float)
    steps = abs(meant * (factor - 1)).max() / CONV.tensors[OUTPUT].quantization.scale
    found = findings(with_tensor(CONV, BIAS, scales=BIAS_SCALES * factor))
    if abs(steps - 1) > 0.01:
        assert bool(found) == (steps > 1)


def test_a_wrong_bias_scale_on_a_channel_that_is_always_clamped_is_harmless():
    bias = np.array([-(2**29)] + [0] * 7, np.int32)
    graph = read_model(with_tensor(one_conv(activation="RELU"), BIAS, data=bias))
    assert findings(with_tensor(graph, BIAS, scales=BIAS_SCALES * 2)) == ()


def test_dead_channels_are_healthy():
    b = GraphBuilder()
    x = b.input((1, 4, 4, 2), "int8", 1 / 255, -128)
    w = b.constant(np.reshape([0, 0, 0, 0, 5, 9], (3, 1, 1, 2)), "int8", [2.4e-7, 0, 0.01])
    report = edgeq.check(write_model(b.graph(b.conv(x, w, [2**30, 0, 7], scale=0.02))), "pi5")
    assert report.findings == ()
    assert "native" in report.usable


def test_scales_along_the_input_channels_are_refused_even_if_the_count_fits():
    b = GraphBuilder()
    x = b.input((1, 4, 4, 2), "int8", 0.1)
    w = b.constant(np.ones((2, 1, 1, 2)), "int8", [0.01, 0.02], axis=3)
    assert codes(b.graph(b.conv(x, w, [0, 0], scale=0.1))) == [("error", "quantized-axis")]


@pytest.mark.parametrize(
    ("graph", "refused"),
    [
        (single("AVERAGE_POOL_2D", 0.2, **POOL), True),
        (single("MAX_POOL_2D", 0.1, 3, **POOL), True),
        (single("RESHAPE", 0.001, new_shape=(1, 4, 4, 2)), True),
        (single("SOFTMAX", 0.1, kind="uint8", beta=1.0), True),
        (single("AVERAGE_POOL_2D", 0.10001, **POOL), False),
        (single("SOFTMAX", 1 / 256, kind="uint8", beta=1.0), False),
        (single("RELU", 0.2), False),
    ],
)
def test_a_change_of_scale_that_the_kernel_ignores(graph, refused):
    assert codes(graph) == [("error", "scale-changed")] * refused


def test_calibration_on_zeros_is_seen_behind_a_float_input():
    data = with_tensor(read_model(healthy()["mover"]), 1, scales=2e-6 / 255)
    assert ("error", "empty-calibration") in codes(data)


def test_scores_that_share_a_scale_with_boxes_are_a_warning():
    b = GraphBuilder()
    boxes, scores = b.input((1, 4), "int8", 2.5, -128), b.input((1, 4), "int8", 1 / 256, -128)
    parts = [boxes, b.op("QUANTIZE", [scores], scale=2.5, zero_point=-128)]
    report = edgeq.check(write_model(b.graph(b.op("CONCATENATION", parts, (1, 8), axis=1))), "pi5")
    assert report.ok
    assert [(f.severity, f.code) for f in report.findings] == [("warning", "precision-loss")]


@pytest.mark.parametrize(
    ("low", "high", "mean", "std", "severity"),
    [
        (0, 1, 0, 255, None),
        (0, 0.9, 0, 255, None),
        (-1, 1, 127.5, 127.5, None),
        (-2.12, 2.64, [124, 116, 104], [58, 57, 57], None),
        (0, 255, 0, 255, "error"),  # calibrated on raw pixels
        (0, 1, 0, 1, "error"),
        (0, 1, 127.5, 127.5, "error"),
        (-2.12, 2.64, 0, 255, "warning"),  # as Ultralytics once calibrated its exports
        (-9, 9, 0, 255, "error"),  # pixels have under four bits left
        (0, 0.25, 0, 255, "warning"),  # calibrated on dim images
        (-2.12, 2.64, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225], "warning"),
    ],
)
def test_the_input_range_is_compared_with_the_normalisation(low, high, mean, std, severity):
    b = GraphBuilder()
    scale = (high - low) / 255
    x = b.input((1, 8, 8, 3), "int8", scale, round(-low / scale) - 128)
    expected = [(severity, "input-range")] if severity else []
    assert codes(b.graph(b.op("RELU", [x])), mean=mean, std=std) == expected


def test_a_spectrogram_is_not_taken_for_pixels():
    b = GraphBuilder()
    x = b.input((1, 49, 10, 1), "int8", 0.03)
    assert findings(b.graph(b.op("RELU", [x])), mean=-20, std=10) == ()


def test_contradictory_metadata_is_only_a_warning():
    assert codes(with_metadata(classifier(), [127.5], [127.5], "abcde")) == [
        ("warning", "input-range")
    ]


def test_wiring_is_checked():
    op = CONV.operators[0]
    assert "overwrites" in str(findings(with_operator(CONV, 0, outputs=op.inputs[:1]))[0])
    assert "left out" in str(findings(with_operator(CONV, 0, inputs=(None, *op.inputs[1:])))[0])
    assert "nothing writes" in str(findings(with_main(CONV, operators=()))[0])
    assert "no output" in str(findings(with_main(CONV, outputs=()))[0])


def test_an_operator_that_cannot_work_is_kept_from_the_vendors_runtime_too():
    graph = float_conv()
    standing = with_operator(graph, 0, options={**graph.operators[0].options, "stride_w": 0})
    flat = with_tensor(CONV, INPUT, shape=(1, 64, 3))
    short = with_tensor(graph, BIAS, shape=(3,), data=np.zeros(3))
    assert codes(standing) == codes(flat) == codes(short) == [("error", "invalid-operator")]


def test_an_option_that_is_not_a_number():
    (finding,) = findings(single("LEAKY_RELU", alpha=np.nan))
    assert (finding.code, finding.message) == ("invalid-operator", "its alpha is nan")


def test_a_fault_in_every_layer_is_summarised():
    graph = classifier()
    broken = [
        replace(t, quantization=replace(q, scales=-q.scales)) if (q := t.quantization) else t
        for t in graph.tensors
    ]
    found = findings(with_main(graph, tensors=tuple(broken)))
    assert len(found) == 3
    assert found[-1].place.endswith("and 10 more")
