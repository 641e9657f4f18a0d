"""Pictures of coloured squares, a tiny YOLO that finds them, and their labels in every layout."""

import io
import json
import zipfile

import numpy as np
from PIL import Image

from edgeq.model.builder import GraphBuilder
from edgeq.model.writer import write_model

NAMES = ("tomato", "lime", "plum")  # red, green and blue
SIDE, CELLS = 64, 64 + 16 + 4
WIDTH, HEIGHT, SQUARE = 128, 96, 16  # letterboxed, a square fills one cell


def toy_yolo(weights=None, bias=0, names=NAMES):
    """A YOLOv8's head on a network that scores each cell by its colour, with Ultralytics' zip."""
    b, unit = GraphBuilder(), {"scale": 1 / 256, "zero_point": -128}
    x = b.input((1, SIDE, SIDE, 3), "int8", 1 / 255, -128, name="images")
    window = {"filter_height": 8, "filter_width": 8, "stride_h": 8, "stride_w": 8}
    x = b.op("AVERAGE_POOL_2D", [x], (1, 8, 8, 3), padding="VALID", **window)
    weights = 180 * np.eye(3) - 90 if weights is None else weights
    filters = b.constant(weights.reshape(3, 1, 1, 3), "int8", 0.1)
    x = b.conv(x, filters, (np.zeros(3) + bias - 4.5) * 2550, scale=0.1)
    x = b.op("RESHAPE", [b.op("LOGISTIC", [x], **unit), b.constant([1, 64, 3])], (1, 64, 3))
    x = b.op("TRANSPOSE", [x, b.constant([0, 2, 1])], (1, 3, 64))
    x = b.op("PAD", [x, b.constant([(0, 0), (0, 0), (0, CELLS - 64)])], (1, 3, CELLS))
    rows, columns = np.divmod(np.arange(CELLS) % 64, 8)
    boxes = np.array([[columns * 32 + 16, rows * 32 + 16, [32] * CELLS, [32] * CELLS]]) - 128
    y = b.op("CONCATENATION", [b.constant(boxes, "int8", **unit), x], (1, 7, CELLS), axis=1)
    file = io.BytesIO(write_model(b.graph(y)))
    if names:
        with zipfile.ZipFile(file, "a") as archive:
            export = {"task": "detect", "names": dict(enumerate(names))}
            archive.writestr(zipfile.ZipInfo("metadata.json"), json.dumps(export))
    return file.getvalue()


def scene(seed):
    """Pixels, and each square's class, left, top, right and bottom."""
    chance = np.random.default_rng(seed)
    pixels, boxes = np.full((HEIGHT, WIDTH, 3), 60, np.uint8), []
    for cell in chance.permutation(48)[: chance.integers(4) if seed else 2]:
        (top, left), kind = np.multiply(divmod(cell, 8), SQUARE).tolist(), int(chance.integers(3))
        pixels[top : top + SQUARE, left : left + SQUARE] = 255 * np.eye(3)[kind]
        boxes.append((kind, left, top, left + SQUARE, top + SQUARE))
    return pixels, boxes


def write_images(folder, count, suffix=".png"):
    """Each file's name, and its boxes."""
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(count):
        Image.fromarray(scene(seed)[0]).save(folder / f"{seed:03}{suffix}", quality=95)
    return {f"{seed:03}{suffix}": scene(seed)[1] for seed in range(count)}


def coco_document(labels):
    images = [
        {"id": n, "file_name": f, "width": WIDTH, "height": HEIGHT} for n, f in enumerate(labels)
    ]
    annotations = [
        {"image_id": n, "category_id": 9 - kind, "bbox": [left, top, right - left, bottom - top]}
        for n, boxes in enumerate(labels.values())
        for kind, left, top, right, bottom in boxes
    ]
    categories = [{"id": 9 - k, "name": name} for k, name in enumerate((*NAMES, "never seen"))]
    return {"images": images, "annotations": annotations, "categories": categories}


def write_coco(folder, count=60, suffix=".png"):
    document = coco_document(write_images(folder, count, suffix))
    (folder / "_annotations.coco.json").write_text(json.dumps(document))
    return folder


def write_yolo_labels(folder, labels, number=lambda kind: kind):
    folder.mkdir(parents=True, exist_ok=True)
    for file, boxes in labels.items():
        lines = (
            f"{number(k)} {(a + c) / 2 / WIDTH} {(b + d) / 2 / HEIGHT} {(c - a) / WIDTH} "
            f"{(d - b) / HEIGHT}\r\n"
            for k, a, b, c, d in boxes
        )
        (folder / file).with_suffix(".txt").write_text("".join(lines))


def write_voc_labels(folder, labels):
    folder.mkdir(parents=True, exist_ok=True)
    for file, boxes in labels.items():
        objects = "".join(
            f"<object><name>{NAMES[k].title()}</name><bndbox><xmin>{2 * a}</xmin>"
            f"<ymin>{2 * b}</ymin><xmax>{2 * c}</xmax><ymax>{2 * d}</ymax></bndbox></object>"
            for k, a, b, c, d in boxes
        )
        size = f"<size><width>{2 * WIDTH}</width><height>{2 * HEIGHT}</height></size>"
        (folder / file).with_suffix(".xml").write_text(f"<annotation>{size}{objects}</annotation>")
