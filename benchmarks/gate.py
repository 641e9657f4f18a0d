"""How often the gate is wrong, on seeded changes to one real model.

    python -m benchmarks.gate yolov8n_int8.tflite coco/

Whether a change did harm is measured apart from the gate: on the other half of an array of
samples, or on the mirror images of photos. Where those have no labels, the original model's
answers are the truth. Models run on the `tflite` backend, which needs no compiling.
"""

import argparse
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

import edgeq
from benchmarks.damage import DAMAGE, HARMLESS, changed
from edgeq.inputs.images import open_image, read_mask
from edgeq.quality.gating.gate import judge, samples_for
from edgeq.quality.gating.marking import Marked, calls
from edgeq.quality.gating.verdict import Limits
from edgeq.runtime.runner import Runner
from edgeq.samples.reading import read_samples
from edgeq.samples.samples import Samples

LOST_POINTS = 0.05


def apart(samples: Samples) -> tuple[Samples, Samples]:
    """Samples for the gate, and others for the truth."""
    if isinstance(rows := samples.inputs[0], np.ndarray):
        classes = samples.classes
        return tuple(
            replace(
                samples, inputs=(rows[half],), classes=None if classes is None else classes[half]
            )
            for half in (slice(len(rows) // 2), slice(len(rows) // 2, None))
        )
    photos = [np.asarray(open_image(file)[0].convert("RGB")) for file in rows]
    mirrored = replace(samples, inputs=([photo[:, ::-1].copy() for photo in photos],), points=None)
    if (objects := samples.objects) is not None:
        turned = objects.copy()
        turned[:, [1, 3]] = 1 - objects[:, [3, 1]]
        mirrored = replace(mirrored, objects=turned)
    if samples.masks:
        mirrored = replace(mirrored, masks=[read_mask(mask)[:, ::-1] for mask in samples.masks])
    return replace(samples, inputs=(photos,)), mirrored


def answers(runner: Runner, samples: Samples) -> list:
    return list(map(runner.task.decode, calls(runner, samples)))


def results(runner: Runner, samples: Samples) -> dict[str, Marked]:
    """As the gate would have them, with the labels and without."""
    said, task = answers(runner, samples), runner.task
    found = {"no labels": Marked(runner, samples, sketches=list(map(task.sketch, said)))}
    if samples.labelled:
        found["labels"] = Marked(runner, samples, task.mark(said, samples.truths(), 1))
    return found


class Truth:
    def __init__(self, original: Runner, samples: Samples, shown: set[int]) -> None:
        self._samples, self._task, self._shown = samples, original.task, shown
        said = self._said = answers(original, samples)
        if self._task.name == "values":
            return
        own = {
            "classes": lambda answer: int(answer.argmax()),
            "masks": lambda answer: answer,
            "objects": lambda answer: answer[answer.scores >= self._task.acts_at],
        }[self._task.labelled_with]
        self._labels = list(samples.truths() if samples.labelled else map(own, said))
        self._before = self._task.mark(said, self._labels, 1)

    def harm(self, runner: Runner) -> str | None:
        said = answers(runner, self._samples)
        if self._task.name == "values":
            pairs = zip(zip(*self._said, strict=True), zip(*said, strict=True), strict=True)
            gaps = [
                np.square(np.subtract(b, a)).mean() / np.var(a, axis=0).mean() for a, b in pairs
            ]
            return "values" if max(gaps) > 1 / 4 else None
        before, after = self._before, self._task.mark(said, self._labels, 1)
        found = [Counter(m.labelled.classes[m.labelled.margins > 0]) for m in (before, after)]
        alarms = [len(marks.false_alarms.classes) for marks in (before, after)]
        if before.main - after.main >= LOST_POINTS:
            return "score"
        if any(count > 1 and k in self._shown and not found[1][k] for k, count in found[0].items()):
            return "class"
        return "alarms" if self._samples.labelled and alarms[1] >= 2 * alarms[0] else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--std", type=float)
    parser.add_argument("--damaged", type=int, default=240)
    parser.add_argument("--harmless", type=int, default=100)
    given = parser.parse_args()
    model = given.model.read_bytes()
    original = edgeq.load(model, "tflite", std=given.std)
    task = original.task
    samples, others = apart(samples_for(original, read_samples(given.data, task, original.labels)))
    baselines = results(original, samples)
    sketches = baselines["no labels"].sketches
    shown = task.compare(sketches, sketches).old_classes
    if marks := baselines.get("labels", baselines["no labels"]).marks:
        shown = marks.labelled.classes[marks.labelled.margins > 0]
    truth, counts = Truth(original, others, {*shown}), Counter()
    for seed in range(given.damaged + given.harmless):
        kinds = DAMAGE if seed < given.damaged else HARMLESS
        change = kinds[seed % len(kinds)]
        try:
            runner = edgeq.load(
                changed(model, task.spec.classes, change, seed), "tflite", std=given.std
            )
        except edgeq.ModelRejected:
            continue  # the check stops it before the gate
        runner.task = task
        if (kind := truth.harm(runner) or ("harmless" if kinds is HARMLESS else None)) is None:
            continue  # damage that did little
        harmless = kind == "harmless"
        counts["harmless" if harmless else "harmful"] += 1
        for labels, result in results(runner, samples).items():
            verdict = judge(result, baselines[labels], Limits())
            if (verdict.outcome == "passed") != harmless:
                counts[labels, harmless] += 1
                print(f"  wrong, {labels}: {change.__name__} {seed} ({kind}) {verdict.reasons[:2]}")
    print(f"{given.model.stem}, {task}, {len(samples)} samples")
    for labels in baselines:
        stopped = f"{counts['harmful'] - counts[labels, False]} of {counts['harmful']} harmful"
        refused = f"{counts[labels, True]} of {counts['harmless']} harmless"
        print(f"  {labels}: stopped {stopped}, and {refused}")


if __name__ == "__main__":
    main()
