import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from edgeq.cli import main
from edgeq.model.builder import GraphBuilder
from edgeq.model.reader import read_model
from edgeq.model.writer import write_model
from tests.support import demo


def rewritten(path, change):
    graph = read_model(demo.V2.read_bytes())
    tensors = tuple(map(change, graph.main.tensors))
    path.write_bytes(write_model(replace(graph, subgraphs=(replace(graph.main, tensors=tensors),))))
    return path


def narrow(tensor):
    """Give conv2 a third of its range, and keep the layer after it consistent."""
    if tensor.name not in ("conv2", "pool2", "depthwise/bias"):
        return tensor
    if tensor.is_constant:
        tensor = replace(tensor, data=tensor.data * 3)
    scales = tensor.quantization.scales / np.float32(3)
    return replace(tensor, quantization=replace(tensor.quantization, scales=scales))


def diff(*words):
    flags = ["--data", demo.SAMPLES, *demo.PIXEL_FLAGS, "--samples", 100]
    return CliRunner().invoke(main, ["diff", *map(str, [*words, *flags])])


def report(*models):
    done = diff(*models, "--json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def test_a_healthy_model_has_no_layer_that_clips():
    found = report(demo.FLOAT, demo.V2)
    assert (found["first_clipping"], found["unmatched"], len(found["layers"])) == (None, [], 11)
    image, conv1 = found["layers"][:2]
    assert image["error_steps"] < 0.001
    assert 0.15 < conv1["error_steps"] < 0.5  # little more than rounding
    assert conv1["snr_db"] > 30
    assert report(demo.V2, demo.FLOAT) == found


@pytest.mark.parametrize("reference", [demo.FLOAT, demo.V2], ids=["float", "int8"])
def test_the_layer_with_too_narrow_a_range_is_named(tmp_path, reference):
    found = report(reference, rewritten(tmp_path / "m.tflite", narrow))
    assert found["first_clipping"] == 'CONV_2D #2 "conv2"'
    assert found["first_clipping"] in found["worst"]
    conv2 = found["layers"][3]
    assert 0 < conv2["clipped"] < 0.05
    assert conv2["needed"][1] > 2 * conv2["range"][1]


def test_damaged_weights_are_the_worst_layer_even_with_every_name_changed(tmp_path):
    def coarse(tensor):
        data = tensor.data // 48 * 48 + 24 if tensor.name == "dense/weights" else tensor.data
        return replace(tensor, name=f"n{tensor.index}", data=data)

    found = report(demo.FLOAT, rewritten(tmp_path / "m.tflite", coarse))
    assert found["first_clipping"] is None
    assert found["worst"][0].startswith("FULLY_CONNECTED")


def test_a_model_calibrated_without_normalisation_is_told_so(tmp_path):
    def wide(tensor):
        if tensor.name not in ("image", "conv1/bias"):
            return tensor
        scales = tensor.quantization.scales * np.float32(255)
        data = tensor.data // 255 if tensor.is_constant else None
        return replace(tensor, data=data, quantization=replace(tensor.quantization, scales=scales))

    said = diff(demo.FLOAT, rewritten(tmp_path / "m.tflite", wide)).stdout
    assert 'too wide a range: input "image". It holds 0 to 255 and needs 0 to 1.' in said
    assert "too wide" not in diff(demo.FLOAT, demo.V2).stdout


def test_a_model_equals_itself():
    found = report(demo.V2, demo.V2)
    assert found["worst"] == []
    assert {(layer["error_steps"], layer["snr_db"]) for layer in found["layers"]} == {(0, None)}


def test_a_float_input_is_judged_by_the_range_it_is_squeezed_into(tmp_path):
    for name in "float", "int8":
        b = GraphBuilder()
        x = b.input((1, 28, 28, 1), "float32", name="image")
        if name == "int8":
            x = b.op("QUANTIZE", [x], type="int8", scale=0.25 / 255, zero_point=-128)
        x = b.op("RESHAPE", [x, b.constant([1, 784])], (1, 784), name="flat")
        (tmp_path / name).write_bytes(write_model(b.graph(x)))
    found = report(tmp_path / "float", tmp_path / "int8")
    assert found["first_clipping"] == 'input "image"'
    assert found["layers"][0]["clipped"] == pytest.approx(np.mean(demo.IMAGES > 64), abs=0.03)

    done = diff(demo.FLOAT, tmp_path / "int8")
    assert (done.exit_code, "no layer in common" in done.stderr) == (2, True)


def test_the_page_plots_every_layer_and_keeps_names_as_text(tmp_path, page):
    def marked_up(tensor):
        return replace(narrow(tensor), name=f"<img src=x>[/b]{tensor.name}")

    done = diff(
        demo.FLOAT, rewritten(tmp_path / "m.tflite", marked_up), "--html", tmp_path / "d.html"
    )
    assert 'First layer that clips: CONV_2D #2 "<img src=x>[/b]conv2"' in done.stdout
    page.goto((tmp_path / "d.html").as_uri())
    assert page.locator("img").count() == 0
    bars = page.get_by_role("img", name="Values clipped").locator("rect")
    heights = [bar.bounding_box()["height"] for bar in bars.all()]
    assert len(heights) == 11
    assert heights[3] > 10 * heights[1]
    bars.nth(3).click()
    assert "<img src=x>[/b]conv2" in page.locator("tr.clips:target").inner_text()
