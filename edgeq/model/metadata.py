"""What a model says about its own use: TFLite metadata, and the files zipped onto its end.

Those are a label file, or Ultralytics' description of an export. All are optional and do not affect
the arithmetic, so damaged ones count as absent. Only the file's outermost tables are read, which
keeps a load from the compile cache quick.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from io import BytesIO

import numpy as np

from edgeq.errors import UsageError
from edgeq.model.flatbuffer import BadBuffer, Bytes, Table
from edgeq.model.labels import MAX_BYTES, Labels, labels_in, parse_document, parse_labels
from edgeq.model.normalisation import Normalisation

# The numbers here and below are those of metadata_schema.fbs.
_NORMALIZATION_OPTIONS = 1
_LABEL_FILE_TYPES = (2, 3)
_AUDIO_PROPERTIES = 4
_ULTRALYTICS_FILES = ("metadata.json", "temp_meta.txt", "metadata.yaml")
_ZIP_END = b"PK\x05\x06"


@dataclass(frozen=True)
class Ultralytics:
    task: str  # "detect", "pose", "segment", "classify" or "obb"
    points: int = 0  # of each pose


@dataclass(frozen=True)
class Metadata:
    normalisation: Normalisation | None = None
    labels: Labels | None = None
    sample_rate: int | None = None
    ultralytics: Ultralytics | None = None


def read_metadata(data: bytes) -> Metadata:
    found, label_files = Metadata(), []
    with suppress(BadBuffer, UsageError):
        if subgraph := _described_subgraph(data):
            files = (file for output in subgraph.tables(3) for file in output.tables(6))
            label_files = [f.text(0) for f in files if f.number(2, "b") in _LABEL_FILE_TYPES]
            found = Metadata(_normalisation(subgraph), sample_rate=_sample_rate(subgraph))
    return _with_archive(found, data, label_files)


def _described_subgraph(data: bytes) -> Table | None:
    model = Bytes(data).root()
    wanted = [e.number(1, "I") for e in model.tables(6) if e.text(0) == "TFLITE_METADATA"]
    for index, buffer in enumerate(model.tables(4) if wanted else ()):
        if index == wanted[0]:
            return next(Bytes(buffer.array(0, np.uint8).tobytes()).root().tables(3), None)
    return None


def _normalisation(subgraph: Table) -> Normalisation | None:
    first_input = next(subgraph.tables(2), None)
    for unit in first_input.tables(4) if first_input else ():
        if unit.number(0, "B") == _NORMALIZATION_OPTIONS and (options := unit.table(1)):
            return Normalisation(options.numbers(0, "f"), options.numbers(1, "f"))
    return None


def _sample_rate(subgraph: Table) -> int | None:
    first_input = next(subgraph.tables(2), None)
    content = first_input and first_input.table(3)
    if content and content.number(0, "B") == _AUDIO_PROPERTIES and (audio := content.table(1)):
        return int(audio.number(0, "I")) or None
    return None


def _with_archive(found: Metadata, data: bytes, label_files: list[str]) -> Metadata:
    if _ZIP_END not in data[-1024:]:
        return found
    from zipfile import ZipFile  # slow to import, and most models have no archive

    # Besides its own error, zipfile passes on those of every decompressor.
    with suppress(Exception), ZipFile(BytesIO(data)) as archive:
        names = archive.namelist()
        described = [name for name in names if name in _ULTRALYTICS_FILES]
        name = (described or label_files or [n for n in names if "label" in n.lower()])[0]
        with archive.open(name) as file:
            content = file.read(MAX_BYTES + 1)
        if not described:
            return replace(found, labels=tuple(parse_labels(content, name)))
        export = parse_document(content.decode(), name)
        ultralytics = Ultralytics(str(export["task"]), int(export.get("kpt_shape", [0])[0]))
        return replace(found, labels=tuple(labels_in(export, name)), ultralytics=ultralytics)
    return found
