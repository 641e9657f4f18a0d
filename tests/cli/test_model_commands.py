"""inspect, check, run and probe."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from edgeq.cli import main
from tests.support import demo
from tests.support.models import BIAS, healthy, one_conv, with_tensor


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(demo.IMAGES[0, :, :, 0]).save("first.png")
    for name in ("detector", "mixer"):
        (tmp_path / f"{name}.tflite").write_bytes(healthy()[name])
    (tmp_path / "bad.tflite").write_bytes(with_tensor(one_conv(), BIAS, scales=1.0))


def edgeq(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def test_check():
    assert "native   yes  chosen by auto" in edgeq("check", demo.V1)
    assert "error [bias-scale] CONV_2D #0" in edgeq("check", "bad.tflite", status=1)
    report = edgeq("check", demo.V1, "--mean", "0", "--std", "1", "--json", status=1)
    assert [finding["code"] for finding in report["findings"]] == ["input-range"]


def test_a_saved_probe_is_a_device(tmp_path):
    assert "tflite   yes" in edgeq("probe")
    (tmp_path / "board.json").write_text(json.dumps(edgeq("probe", "--json")))
    assert edgeq("check", demo.FLOAT, "--device", "board.json", "--json")["backend"] == "tflite"
    assert "!quant.uniform<i8:f32:0>" in edgeq("probe", "--device", "cortex-m4")


def test_inspect():
    whole = edgeq("inspect", demo.V1, "--json")
    text = edgeq("inspect", demo.V1)
    assert f"{whole['macs']:,}" in text
    assert "1x28x28x1 !quant.uniform<i8:f32, 0.003922:-128>" in text
    assert whole["subgraphs"][0]["operators"][0]["code"] == "CONV_2D"
    assert "[bias-scale]" in edgeq("inspect", "bad.tflite")


def test_run_names_the_class():
    text = edgeq("run", demo.V1, "first.png", "--labels", demo.LABELS, "--top", 1)
    assert demo.NAMES[demo.CLASSES[0]] in text
    assert "mean 0, std 255, from the input's range" in text


def test_run_takes_arrays_and_folders_alike(tmp_path):
    (tmp_path / "in" / ".cache").mkdir(parents=True)
    (tmp_path / "in" / "notes.txt").touch()
    (tmp_path / "in" / ".cache" / "x.png").touch()
    Image.fromarray(demo.IMAGES[0, :, :, 0]).convert("RGB").save("in/a.BMP")
    np.save("in/b.npy", demo.IMAGES[0])
    np.save("in/c.npy", demo.INPUTS[0])
    np.save("in/d.npy", demo.IMAGES[:1, :, :, 0] / 255)
    np.savez("in/e.npz", x=demo.IMAGES[[0, 0], :, :, 0], y=[0, 0])
    results = edgeq("run", demo.V1, "in", "--json")["results"]
    assert [r["input"][3:] for r in results] == [
        "a.BMP",
        "b.npy",
        "c.npy",
        "d.npy",
        "e.npz[0]",
        "e.npz[1]",
    ]
    assert all(r["classes"] == results[0]["classes"] for r in results)


def test_run_goes_on_past_a_damaged_file(tmp_path):
    (tmp_path / "broken.jpg").write_text("no")
    text = edgeq("run", demo.V1, "broken.jpg", "first.png", status=2)
    assert "error: broken.jpg is no image" in text
    assert f"class {demo.CLASSES[0]}" in text


def test_run_feeds_several_inputs_from_one_file():
    np.savez("both.npz", x0=np.ones((4, 4, 8)), x1=np.ones(8))
    (result,) = edgeq("run", "mixer.tflite", "both.npz", "--json")["results"]
    assert np.shape(result["outputs"]) == (2, 1, 8, 8, 4)


def test_run_asks_for_what_it_cannot_know():
    assert "--mean 0 --std 255" in edgeq("run", demo.FLOAT, "first.png", status=2)
    assert "--labels" in edgeq("run", demo.FLOAT, "first.png", *demo.PIXEL_FLAGS)


def test_run_draws_detections(tmp_path):
    arguments = ("run", "detector.tflite", "first.png", "--threshold", 0.1, "--draw")
    (result,) = edgeq(*arguments, "out.png", "--json")["results"]
    picture = np.asarray(Image.open(result["picture"]))
    coloured = np.argwhere(picture.std(axis=2) > 0) / len(picture)  # the image is grey
    boxes = np.array([found["box"] for found in result["detections"]])
    assert np.allclose(coloured.min(axis=0), boxes[:, :2].min(axis=0), atol=0.01)
    assert "overwrite" in edgeq(*arguments, "first.png", status=2)
    edgeq(*arguments, "drawn", "first.png")
    assert sorted(p.name for p in (tmp_path / "drawn").iterdir()) == [
        "first-drawn-2.png",
        "first-drawn.png",
    ]


def test_a_detector_refuses_labels_that_would_misname_its_classes(tmp_path):
    (tmp_path / "long.txt").write_text("\n".join("abcdefghijk"))
    said = edgeq("run", "detector.tflite", "first.png", "--labels", "long.txt", status=2)
    assert "11 labels for the model's" in said
