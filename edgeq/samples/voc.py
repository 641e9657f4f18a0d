"""Reads Pascal VOC: an XML file for each image."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, parse

from edgeq.errors import UsageError
from edgeq.samples.annotations import Annotations, PixelBox
from edgeq.samples.samples import Samples

MOST_BYTES = 16 << 20


def read_voc(folder: Path, files: Mapping[Path, Path], among: Sequence[Path]) -> Samples:
    """`files` gives each image's XML. A "difficult" object is neither wanted nor wrong."""
    annotations = Annotations(folder)
    for image, path in files.items():
        root = _root(path)
        annotations.add_image(image)
        stated = (_number(root, f"size/{side}", path, 0) for side in ("height", "width"))
        size = annotations.size(image, *stated)
        for thing in root.findall("object"):
            left, top, right, bottom = (
                _number(thing, f"bndbox/{edge}", path) for edge in ("xmin", "ymin", "xmax", "ymax")
            )
            difficult = thing.findtext("difficult", "").strip().lower() in ("1", "true")
            box = PixelBox(thing.findtext("name", "").strip(), left, top, right, bottom, difficult)
            annotations.add(str(path), image, box, size)
    return annotations.samples(among)


def _root(path: Path) -> Element:
    if path.stat().st_size > MOST_BYTES:
        raise UsageError(f"{path} is over {MOST_BYTES >> 20} MB, which no image's boxes take.")
    try:
        root = parse(path).getroot()
    except (ParseError, LookupError, ValueError) as error:
        raise UsageError(f"{path} is not XML ({error}). Correct it.") from None
    if root.tag != "annotation":
        raise UsageError(f"{path} is not Pascal VOC. Export the set as COCO, YOLO or Pascal VOC.")
    return root


def _number(element: Element, key: str, path: Path, default: float | None = None) -> float:
    text = element.findtext(key, "").strip()
    try:
        return float(text.replace(",", ".")) if text or default is None else default
    except ValueError:
        raise UsageError(f"{path}: {key} is {text[:40]!r}. Give a number of pixels.") from None
