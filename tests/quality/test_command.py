"""`edgeq test` on this machine."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner

from edgeq.cli import main
from tests.support import demo, scenes


def run(model, *words):
    flags = [*demo.GATE_FLAGS, "--max-slowdown", "1e6"]
    return CliRunner().invoke(main, ["test", *map(str, [model, *flags, *words])])


def test_a_pass_shows_both_models_class_by_class():
    done = run(demo.V2, "--baseline", demo.V1)
    assert done.exit_code == 0
    rows = [line.split() for line in done.stdout.splitlines()]
    assert rows[0] == ["v1.tflite", "v2.tflite"]
    name, old, new = rows[1]
    assert (name, old < new) == ("accuracy", True)
    assert sum(row[:2] == ["recall", "of"] for row in rows) == 10
    assert rows[-1][:3] == ["passed:", "1,000", "samples"]


def test_a_regression_is_exit_1_in_json_and_junit(tmp_path):
    done = run(demo.WORSE, "--baseline", demo.V2, "--json", "--junit", tmp_path / "r.xml")
    report, suite = json.loads(done.stdout), ElementTree.parse(tmp_path / "r.xml").find("testsuite")
    assert (done.exit_code, report["outcome"], suite.get("failures")) == (1, "failed", "3")
    assert [failure.get("message") for failure in suite.iter("failure")] == report["reasons"]
    assert "recall of shirt fell" in report["reasons"][1]


def test_too_few_samples_are_exit_3_and_not_green_in_junit(tmp_path):
    np.savez(tmp_path / "few.npz", x=demo.IMAGES[:10], y=demo.CLASSES[:10])
    files = ["--data", tmp_path / "few.npz", "--junit", tmp_path / "r.xml"]
    done = run(demo.V2, "--baseline", demo.V2, *files)
    assert (done.exit_code, "10 samples are too few" in done.stdout) == (3, True)
    assert ElementTree.parse(tmp_path / "r.xml").find("testsuite").get("errors") == "1"


def test_a_model_that_the_check_refuses_still_gets_a_report(tmp_path):
    (tmp_path / "m.tflite").write_bytes(demo.V1.read_bytes()[:5000])
    done = run(tmp_path / "m.tflite", "--junit", tmp_path / "r.xml")
    assert done.exit_code == 1
    assert ElementTree.parse(tmp_path / "r.xml").find("testsuite").get("failures") == "1"
    done = run(demo.V2, "--baseline", tmp_path / "m.tflite")
    assert (done.exit_code, "baseline" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("words", "code"),
    [
        ("--min-accuracy 0.9", 0),
        ("--min-accuracy 95%", 1),
        ("--min-accuracy 95", 2),
        ("--max-drop 1", 2),
        ("--max-drop nan", 2),
        ("--max-latency 1e-9", 1),
        ("--max-latency soon", 2),
        ("--name fashion", 2),
        ("--on all", 2),
        ("--junit no/such/folder.xml", 2),
    ],
)
def test_options(words, code):
    done = run(demo.V2, *words.split())
    assert done.exit_code == code
    assert not isinstance(done.exception, Exception)


def test_the_baseline_can_have_its_own_normalisation():
    done = run(demo.FLOAT, "--baseline", demo.FLOAT, "--baseline-std", 2550, "--json")
    accuracy = next(m for m in json.loads(done.stdout)["measures"] if m["name"] == "accuracy")
    assert accuracy["baseline"] < 0.8 < accuracy["value"]


def test_the_page_draws_the_samples_that_changed_most_and_keeps_names_as_text(tmp_path, page):
    names = "tomato", "<img src=x>lime", "plum"
    for name, bias in ("old", 0), ("new", [0, -9, 0]):
        (tmp_path / f"{name}.tflite").write_bytes(scenes.toy_yolo(bias=bias, names=names))
    scenes.write_images(tmp_path / "set", 60)
    words = ["test", tmp_path / "new.tflite", "--baseline", tmp_path / "old.tflite"]
    words += ["--data", tmp_path / "set", "--backend", "numpy", "--html", tmp_path / "page.html"]
    assert CliRunner().invoke(main, list(map(str, words))).exit_code == 3
    page.goto((tmp_path / "page.html").as_uri())
    assert "answers of <img src=x>lime" in page.locator("table").first.inner_text()
    widths = page.locator("img").evaluate_all("all => all.map(image => image.naturalWidth)")
    assert len(widths) == 24 and min(widths) > 100
    old, new = page.locator(".pair").first.locator("pre").all_inner_texts()
    assert "lime" in old and "lime" not in new
