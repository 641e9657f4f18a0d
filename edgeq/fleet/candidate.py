"""A model on its way to being a release: its files, samples, labels and normalisation.

What the operator leaves out comes from the model's own metadata, or else from the name's previous
release. Whatever can be found wrong here is refused here, before any board is troubled with it.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from edgeq.api import load, own_metadata
from edgeq.errors import DeviceUnavailable, Finding, ModelRejected, UsageError
from edgeq.fleet.folder import Fleet
from edgeq.fleet.ledger import Ledger
from edgeq.fleet.rollout import IN_PLAN, WITHDRAWN
from edgeq.model.labels import Labels, read_labels
from edgeq.model.metadata import Metadata
from edgeq.model.normalisation import Normalisation, Numbers
from edgeq.model.reader import read_model
from edgeq.model.spec import TensorSpec
from edgeq.ota.release import LARGEST_FILE, Release
from edgeq.preflight.check import Preflight
from edgeq.quality.classes import class_names
from edgeq.quality.gate import samples_for
from edgeq.quality.interface import interface_changes
from edgeq.quality.recording import record
from edgeq.quality.sample_files import read_samples
from edgeq.quality.samples import Samples, pack_samples, unpack_samples
from edgeq.runtime.runner import Runner

Kind = Literal["edgetpu", "cpu"]
_QUICKEST_TO_LOAD = ("numpy", "auto")  # the first compiles nothing


@dataclass(frozen=True)
class Model:
    kind: Kind
    data: bytes
    preflight: Preflight

    @property
    def warnings(self) -> tuple[Finding, ...]:
        return self.preflight.findings  # one with errors never becomes a candidate


@dataclass(frozen=True)
class Candidate:
    name: str
    models: list[Model]  # best first
    normalisation: Normalisation | None
    labels: Labels | None
    samples: bytes | None
    recording: bytes | None
    runs_here: bool
    announced: bool  # it keeps an interface that an earlier release brought in on purpose


def gather(
    fleet: Fleet,
    name: str,
    paths: Sequence[Path],
    data: Path | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    labels: Path | None = None,
) -> Candidate:
    previous = previous_release(fleet, name)
    files = [_read(path) for path in paths]
    embedded, normalisation = _embedded(files[0]), Normalisation.of(mean, std)
    if previous and not (normalisation or embedded.normalisation):  # boards read the metadata
        normalisation = _normalisation_of(fleet, previous)
    models = _variants(files, normalisation)

    names = read_labels(labels) if labels else embedded.labels or _labels_of(fleet, previous)
    packed = None
    if data:
        inputs = [
            TensorSpec.of(tensor) for tensor in models[-1].preflight.sound_graph().main.inputs
        ]
        packed = pack_samples(read_samples(data, inputs, names))
    elif previous and previous.samples:
        packed = fleet.files.read(previous.samples.sha256, ", or give --data")
    samples = unpack_samples(packed) if packed else None
    ways = ("auto",) if samples and not samples.labelled else _QUICKEST_TO_LOAD
    recording, announced = None, False
    if runner := _load(models[-1].data, normalisation, names, ways):
        try:
            recording = _rehearse(runner, samples)
        except UsageError as error:
            if previous and not (data and labels):
                source = f"What was not given comes from {name} #{previous.number}."
                raise UsageError(f"{error} {source}") from None
            raise
        announced = previous is not None and _keeps_announced(fleet, previous, runner)
    return Candidate(
        name, models, normalisation, names or None, packed, recording, bool(runner), announced
    )


def previous_release(fleet: Fleet, name: str) -> Release | None:
    """The newest release that was not withdrawn, or failing that the newest."""
    ledger = Ledger(fleet.db)
    rollouts = ledger.rollouts(name, IN_PLAN) or ledger.rollouts(name, WITHDRAWN)
    return fleet.release(rollouts[0].release) if rollouts else None


def _embedded(model: bytes) -> Metadata:
    main = read_model(model).main
    inputs, outputs = ([*map(TensorSpec.of, side)] for side in (main.inputs, main.outputs))
    return own_metadata(model, inputs, outputs)


def _normalisation_of(fleet: Fleet, release: Release) -> Normalisation | None:
    if given := Normalisation.of(release.mean, release.std):
        return given
    model = fleet.files.read(release.variants[0].model.sha256, ", or give --mean and --std")
    return _embedded(model).normalisation


def _labels_of(fleet: Fleet, release: Release | None) -> Labels | None:
    if release is None or release.labels is None:
        return None
    stored = fleet.files.read(release.labels.sha256, ", or give --labels")
    return msgspec.json.decode(stored, type=Labels)


def _read(path: Path) -> bytes:
    if path.stat().st_size > LARGEST_FILE:
        raise UsageError(
            f"{path} is larger than the {LARGEST_FILE >> 20:,} MB that a model may be."
        )
    return path.read_bytes()


def _variants(files: list[bytes], normalisation: Normalisation | None) -> list[Model]:
    models = []
    for data in files:
        preflight = Preflight(data, normalisation)
        compiled = any(op.code == "edgetpu-custom-op" for op in preflight.sound_graph().operators)
        models.append(Model("edgetpu" if compiled else "cpu", data, preflight))
    if len({model.kind for model in models}) < len(models):
        raise UsageError("a release holds at most one model for the Edge TPU and one for the CPU.")
    graphs = [model.preflight.sound_graph().main for model in models]
    if len({tuple((tensor.type, tensor.shape) for tensor in g.inputs) for g in graphs}) > 1:
        raise UsageError("the two variants take different inputs. Compile one from the other.")
    return sorted(models, key=lambda model: model.kind == "cpu")


def _rehearse(runner: Runner, samples: Samples | None) -> bytes | None:
    """See that labels and samples fit the model; record its outputs on unlabelled samples."""
    class_names(runner)
    if samples is None:
        return None
    fitted = samples_for(runner, samples)
    return None if samples.labelled else record(runner, fitted)


def _keeps_announced(fleet: Fleet, previous: Release, runner: Runner) -> bool:
    """A board that was away for the release that changed the interface must not refuse this one."""
    if previous.gate and not previous.limits.new_interface:
        return False
    try:
        model = fleet.files.read(previous.variants[-1].model.sha256)
        old = _load(model, None, _labels_of(fleet, previous), _QUICKEST_TO_LOAD)
        return old is not None and not interface_changes(runner, old)
    except UsageError:  # its files are damaged, or its labels never fitted it
        return False


def _load(
    model: bytes, normalisation: Normalisation | None, labels: Labels | None, ways: Sequence[str]
) -> Runner | None:
    """None if only the boards can run it."""
    mean, std = (normalisation.mean, normalisation.std) if normalisation else (None, None)
    for backend in ways:
        with suppress(ModelRejected, DeviceUnavailable):
            return load(model, backend, mean=mean, std=std, labels=labels or None)
    return None
