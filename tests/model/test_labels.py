import random

import pytest

from edgeq.errors import UsageError
from edgeq.model.labels import align_labels, parse_labels, without_background
from edgeq.model.metadata import Metadata, read_metadata
from edgeq.model.normalisation import Normalisation
from tests.support.metadata import with_metadata
from tests.support.models import classifier, healthy
from tests.support.mutate import mutate_bytes

NAMES = ("cat", "tench, Tinca tinca", "café au lait")


@pytest.mark.parametrize(
    "text",
    [
        "cat\ntench, Tinca tinca\ncafé au lait",
        "\ufeffcat \r\n\r\ntench,\xa0Tinca tinca\r\ncafé au lait\r\n\r\n",
        'cat\r"tench, Tinca tinca"\rcafé au lait\r',
        "# classes\n0  cat\n1  tench, Tinca tinca\n2  café au lait\n",
        "2\tcafé au lait\n0\tcat\n1\ttench, Tinca tinca\n",
        'Name,Index,note\ncat,0,x\n"tench, Tinca tinca",1.0,x\n\ncafé au lait,2,x\n',
        "0:cat\n1: tench, Tinca tinca\n2 : café au lait\n",
        'My classes;\nindex;name\n0;cat\n;\n1;"tench, Tinca tinca"\n2;café au lait\n',
        "cat\t0\ncafé au lait 2\ntench, Tinca tinca,1\n",
        '["cat", "tench, Tinca tinca", "caf\\u00e9 au lait"]',
        '{"cat": 0, "café au lait": 2, "tench, Tinca tinca": 1}',
        '{"0": ["n1", "cat"], "1": ["n2", "tench, Tinca tinca"], "2": ["n3", "café au lait"]}',
        "task: classify\nnames:\n  0: cat\n  1: tench, Tinca tinca\n  2: café au lait\n",
        "- cat\n- tench, Tinca tinca\n- café au lait\n",
        'index,id,name\n0,/m/1,cat\n1,/m/2,"tench, Tinca tinca"\n2,/m/3,café au lait\n',
        """item {\n name: "/m/1"\n id: 0\n display_name: "cat"\n}\nitem{id:2 name:'café au lait'}
        item { name: 'tench, Tinca tinca', id: 1 }""",
    ],
)
def test_label_files_as_people_save_them(text):
    assert parse_labels(text.encode(), "labels.txt") == NAMES


def test_indices_may_leave_gaps():
    assert parse_labels(b"0 a\n1 b\n4 c\n", "") == ("a", "b", "", "", "c")
    assert parse_labels(b"id,name\n0,a\n1,\n2\n3,c\n", "") == ("a", "", "", "c")
    assert parse_labels(b"id,name\n3,c\n2,b\n", "") == ("", "", "b", "c")


@pytest.mark.parametrize(
    "names", [("0", "1", "2"), ("30 km/h", "50 km/h", "stop"), ("zone 1", "zone 2")]
)
def test_names_that_start_with_numbers_are_not_indices(names):
    assert parse_labels("\n".join(names).encode(), "") == names


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\n\n", "has 0 labels"),
        (b"id,name\n", "has 0 labels"),
        (b"id,name\n0,\n1,\n", "has 0 labels"),
        ("cat\ndog".encode("utf-16"), "not UTF-8"),
        (b"0 a\n1 b\n1 c\n", "'1 c' does not start with an index of its own"),
        (b"0 a\nb\n2 c\n", "'b' does not start"),
        (b"0 a\n999999999 b\n", "below 100,000"),
    ],
)
def test_unclear_label_files_are_refused(data, words):
    with pytest.raises(UsageError, match=words):
        parse_labels(data, "labels.txt")


def test_the_background_class_is_added_or_dropped():
    thousand = tuple(map(str, range(1000)))
    assert align_labels(thousand, 1001) == ("background", *thousand)
    assert align_labels(("__background__", *thousand), 1000) == thousand
    assert align_labels(parse_labels(b"1 a\n2 b", ""), 2) == ("a", "b")
    assert without_background(("???", "person")) == without_background(("person",)) == ("person",)


def test_unused_indices_are_passed_over():
    assert align_labels(("a", "n/a", "b", "???", "c"), 3) == ("a", "b", "c")
    assert align_labels(parse_labels(b"0 a\n1 b\n2 spare", ""), 2) == ("a", "b")
    with pytest.raises(UsageError):
        align_labels(parse_labels("".join(f"{n} x{n}\n" for n in range(90)).encode(), ""), 80)


@pytest.mark.parametrize("count", [9, 11])
def test_any_other_mismatch_is_not_guessed_at(count):
    with pytest.raises(UsageError, match=f"{count} labels for the model's 10 classes"):
        align_labels(["x"] * count, 10)


def test_metadata_gives_normalisation_and_labels():
    data = with_metadata(classifier(), [1, 2, 3], [255], "abcde")
    assert read_metadata(data) == Metadata(Normalisation((1, 2, 3), (255,)), tuple("abcde"))
    assert read_metadata(healthy()["float"]) == Metadata()


def test_damaged_metadata_counts_as_absent():
    data = with_metadata(classifier(), [0], [255], "abcde")
    found = {read_metadata(mutate_bytes(data, random.Random(seed))) for seed in range(1500)}
    assert any(m.labels is None for m in found) and any(m.normalisation is None for m in found)


@pytest.mark.parametrize(("mean", "std"), [(0, 0), (float("nan"), 1), ([1, 2], [1, 2, 3]), ([], 1)])
def test_impossible_normalisation_is_refused(mean, std):
    with pytest.raises(UsageError):
        Normalisation.of(mean, std)
