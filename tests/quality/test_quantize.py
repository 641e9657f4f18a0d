import io
import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import edgeq
from edgeq.cli import main
from edgeq.model.builder import GraphBuilder
from edgeq.model.graph import Quantization
from edgeq.model.reader import read_model
from edgeq.model.writer import write_model
from edgeq.quality.quantizing.ranges import METHODS
from tests.support import demo

pytest.importorskip("ai_edge_quantizer")

DATA = ["--data", demo.SAMPLES, *demo.PIXEL_FLAGS]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def quantize(*words):
    return CliRunner().invoke(main, ["quantize", *map(str, words)])


def summary(*words):
    done = quantize(*words, "--json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def measured(found, name):
    return next(m for m in found["comparison"]["measures"] if m["name"] == name)


@pytest.mark.parametrize("method", METHODS)
def test_each_method_makes_a_full_int8_model_about_as_good_as_the_float_one(tmp_path, method):
    found = summary(demo.FLOAT, *DATA, "--samples", 200, "--method", method)
    accuracy = measured(found, "accuracy")
    assert accuracy["value"] >= accuracy["baseline"] - 0.007 > 0.9
    assert (found["calibration_samples"], found["findings"]) == (200, [])
    graph = read_model((tmp_path / "float_int8.tflite").read_bytes())
    assert {tensor.type for tensor in graph.tensors} == {"int8", "int32"}
    assert graph.signatures[0].inputs.keys() == {"image"}


def test_statistics_from_two_sites_make_the_model_that_all_their_images_would(tmp_path):
    for name, images in (
        ("a", demo.IMAGES[:30]),
        ("b", demo.IMAGES[30:70]),
        ("ab", demo.IMAGES[:70]),
    ):
        np.save(f"{name}.npy", images)
        summary(demo.FLOAT, "--data", f"{name}.npy", *demo.PIXEL_FLAGS, "--save-stats", name)
    assert not list(tmp_path.glob("*.tflite"))
    summary(demo.FLOAT, "--stats", "a", "b", "--method", "mse", "-o", "merged")
    summary(demo.FLOAT, "--data", "ab.npy", *demo.PIXEL_FLAGS, "--method", "mse", "-o", "whole")
    assert (tmp_path / "merged").read_bytes() == (tmp_path / "whole").read_bytes()


def test_a_poor_calibration_exits_1_and_points_to_diff():
    np.save("dark.npy", demo.IMAGES[:50] // 8)
    summary(demo.FLOAT, "--data", "dark.npy", *demo.PIXEL_FLAGS, "--save-stats", "dark")
    done = quantize(demo.FLOAT, "--stats", "dark", *DATA)
    assert done.exit_code == 1
    assert "clearly worse" in done.stdout
    assert "edgeq diff" in done.stdout


def test_nothing_is_written_over_unasked(tmp_path):
    source, earlier = tmp_path / "m.tflite", tmp_path / "m_int8.tflite"
    source.write_bytes(demo.FLOAT.read_bytes())
    earlier.write_bytes(b"earlier")
    assert quantize(source, *DATA).exit_code == quantize(source, *DATA, "-o", source).exit_code == 2
    assert (source.read_bytes(), earlier.read_bytes()) == (demo.FLOAT.read_bytes(), b"earlier")


def test_half_precision_weights_repeated_names_and_label_files_survive(tmp_path):
    chance, b = np.random.default_rng(0), GraphBuilder()
    x = b.input((1, 64), "float32", name="same")
    half = b.constant(chance.normal(size=(8, 64)), "float16", name="same")
    y = b.dense(x, b.op("DEQUANTIZE", [half], type="float32"), np.ones(8), name="same")
    file = io.BytesIO(write_model(replace(b.graph(y), metadata={"note": b"kept"})))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", "\n".join("abcdefgh"))
    (tmp_path / "m").write_bytes(file.getvalue())
    np.save("x.npy", chance.normal(size=(100, 64)))

    found = summary("m", "--data", "x.npy", "-o", "q")
    assert measured(found, "agreement")["value"] > 0.95
    assert edgeq.load("q", "numpy").inputs[0].dtype == np.int8
    assert read_model((tmp_path / "q").read_bytes()).metadata["note"] == b"kept"
    assert zipfile.Path(tmp_path / "q", "labels.txt").read_text() == "\n".join("abcdefgh")


def test_an_operator_that_stays_in_float_is_named(tmp_path):
    b = GraphBuilder()
    x = b.input((1, 4), "float32")
    (tmp_path / "m").write_bytes(write_model(b.graph(b.op("FLOOR", [b.op("ADD", [x, x])]))))
    np.save("x.npy", np.random.default_rng(1).uniform(0, 30, (200, 4)).astype(np.float32))
    (finding,) = summary("m", "--data", "x.npy", "-o", "q")["findings"]
    assert (finding["code"], finding["place"][:5]) == ("left-in-float", "FLOOR")


def test_a_hybrid_model_becomes_a_full_integer_one(tmp_path):
    def in_bytes(tensor):
        if not tensor.name.endswith("weights"):
            return tensor
        scale = np.float32([abs(tensor.data).max() / 127])
        data, q = (
            np.rint(tensor.data / scale).astype(np.int8),
            Quantization(scale, np.zeros(1, int)),
        )
        return replace(tensor, type="int8", data=data, quantization=q)

    graph = read_model(demo.FLOAT.read_bytes())
    dense = {
        op.inputs[1] for op in graph.operators if op.code != "DEPTHWISE_CONV_2D" and op.inputs[1:]
    }
    tensors = tuple(in_bytes(t) if t in dense else t for t in graph.main.tensors)
    hybrid = write_model(replace(graph, subgraphs=(replace(graph.main, tensors=tensors),)))
    (tmp_path / "m_int8.tflite").write_bytes(hybrid)
    assert "weights-only" in [finding.code for finding in edgeq.check(hybrid).findings]
    accuracy = measured(summary("m_int8.tflite", *DATA, "-o", "out.tflite"), "accuracy")
    assert accuracy["value"] > accuracy["baseline"] - 0.01 > 0.9
    assert edgeq.check("out.tflite").backend == "native"
