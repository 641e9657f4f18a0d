"""The gate's rules for samples with classes, boxes or masks. Nothing here runs a model."""

from collections.abc import Callable, Iterable

import numpy as np

from edgeq.model.graph import Array
from edgeq.quality.gating.by_class import AllClasses
from edgeq.quality.gating.paired import fall_of, sign_test
from edgeq.quality.gating.rules import CLASS_DROP, SIGNIFICANCE, fall, measured, points, significant
from edgeq.quality.gating.verdict import Limits, Measure, Outcome
from edgeq.tasks.marks import Events, Marks

DROP = 0.01  # a smaller fall in a score passes, however certain
UNSEEN_DROP = 0.05  # the samples must be enough to rule out a fall of this much
RECALL_DROP = 0.1  # as a share of what was found
MORE_ALARMS, MANY_MORE_ALARMS = 1.25, 1.75
_UNSEEN_ALARMS = 0.1  # the chance from which many more false alarms are taken for chance
_MOST_NAMED = 20

NameOf = Callable[[int], str]


def judge_marks(new: Marks, old: Marks | None, name_of: NameOf, limits: Limits) -> list[Measure]:
    measures = [_judge_score(position, new, old, limits) for position in range(len(new.scores))]
    for name, value in new.figures.items():
        measures.append(measured(name, "figure", value, old.figures.get(name) if old else None))
    if new.scores[0].by_sample is None:  # for a classifier, both are its accuracy over again
        measures += [_judge_recall(new, old, limits), _judge_alarms(new, old, limits)]
    return measures + _judge_classes(new, old, name_of, limits)


def _judge_score(position: int, new: Marks, old: Marks | None, limits: Limits) -> Measure:
    score, main, faults, doubt = new.scores[position], position == 0, [], ""
    theirs = next((s for s in old.scores if s.name == score.name), None) if old else None
    value, before = new.value(score), new.value(theirs) if theirs else None
    if main and limits.min_accuracy is not None and value < limits.min_accuracy:
        faults.append(f"under the least allowed, {limits.min_accuracy:.1%}")
    if theirs and before is not None:
        chance, bound = fall_of(theirs, score, new.count)
        if limits.max_drop is not None:
            if fall(before, value) > limits.max_drop:
                faults.append(f"more than the {points(limits.max_drop)} allowed")
        elif fall(before, value) > DROP and chance <= SIGNIFICANCE:
            evidence = [f"more than chance explains (p = {chance:.1g})"]
            if theirs.by_sample is not None and score.by_sample is not None:
                evidence = significant(theirs.by_sample - score.by_sample)
            faults = evidence + faults
        if main and bound > UNSEEN_DROP + (limits.max_drop or 0):
            doubt = f"{new.count} samples are too few to rule out a fall of {points(bound)}"
    return measured(score.name, "score" if main else "figure", value, before, faults, doubt)


def _per_sample(events: Events, count: int, chosen: Array | None = None) -> Array:
    given = events.margins > 0
    return np.bincount(events.samples[given if chosen is None else given & chosen], minlength=count)


def _judge_recall(new: Marks, old: Marks | None, limits: Limits) -> Measure:
    recall, before, faults = float(np.mean(new.labelled.margins > 0)), None, []
    if old:
        before = float(np.mean(old.labelled.margins > 0))
        allowed = max(min(RECALL_DROP * before, UNSEEN_DROP), limits.max_drop or 0)
        if fall(before, recall) > allowed:
            found = (_per_sample(marks.labelled, new.count) for marks in (old, new))
            faults = significant(np.subtract(*found))
    return measured("recall", "figure", recall, before, faults)


def _judge_alarms(new: Marks, old: Marks | None, limits: Limits) -> Measure:
    """A model that finds more may also be wrong more, as long as no more of its answers are."""
    ours = _per_sample(new.false_alarms, new.count)
    if not old:
        return measured("false alarms", "figure", ours.sum(), None, unit="")
    theirs, faults, doubt = _per_sample(old.false_alarms, new.count), [], ""
    rise = ours.sum() / max(theirs.sum(), 1)
    found, had = (np.count_nonzero(marks.labelled.margins > 0) for marks in (new, old))
    gain = max(found / max(had, 1), 1)
    if limits.max_false_alarms is not None:
        if rise > limits.max_false_alarms:
            faults = [f"over the {limits.max_false_alarms:g} times allowed"]
    elif rise > min(MORE_ALARMS * gain, MANY_MORE_ALARMS):
        faults = significant(ours - theirs)
        if rise > MANY_MORE_ALARMS and sign_test(ours - theirs) <= _UNSEEN_ALARMS:
            doubt = f"{new.count} samples are too few to tell whether that is chance"
    return measured("false alarms", "figure", ours.sum(), theirs.sum(), faults, doubt, "")


def _judge_classes(new: Marks, old: Marks | None, name_of: NameOf, limits: Limits) -> list[Measure]:
    samples, indices, margins = new.labelled
    pairs = np.column_stack([old.labelled.margins if old else margins, margins])
    classes, measures = AllClasses(Events(samples, indices, pairs)), []
    allowed = CLASS_DROP if limits.max_class_drop is None else limits.max_class_drop
    for own in classes:
        before, recall, faults, doubt = np.mean(own.old > 0), np.mean(own.new > 0), [], ""
        too_far = fall(before, recall) > allowed or (before > 0 == recall and allowed < 1)
        if too_far and (loss := classes.loss(own)):
            faults, doubt = [loss.evidence] if loss.certain else [], loss.evidence
        name = f"recall of {name_of(own.number)}"
        measures.append(measured(name, "class", recall, before if old else None, faults, doubt))
    return measures + (list(_class_alarms(new, old, name_of, limits)) if old else [])


def _class_alarms(new: Marks, old: Marks, name_of: NameOf, limits: Limits) -> Iterable[Measure]:
    """Only those that fail. A class that is found more often may be wrong more often too."""
    ours, theirs = new.false_alarms, old.false_alarms
    indices, counts = np.unique(ours.classes, return_counts=True)
    level = SIGNIFICANCE / max(len(np.union1d(indices, new.labelled.classes)), 1)
    for index in indices[counts >= -np.log2(level)].tolist():
        now, before = (_per_sample(x, new.count, x.classes == index) for x in (ours, theirs))
        found, had = (
            _per_sample(x, new.count, x.classes == index).sum()
            for x in (new.labelled, old.labelled)
        )
        allowed = (limits.max_false_alarms or MANY_MORE_ALARMS) * max(before.sum(), 1)
        allowed += max(found - had, 0) / 2
        if now.sum() > allowed and (faults := significant(now - before, level)):
            name = f"false alarms of {name_of(index)}"
            yield measured(name, "class", now.sum(), before.sum(), faults, unit="")


def coverage(found: Array, classes: int, name_of: NameOf, limits: Limits) -> list[Measure]:
    """What the samples cannot test: a class can only be seen to go if the old model finds it."""
    if not len(found):
        text = (
            "the old model finds nothing in these samples, so they cannot show a loss. Give "
            "samples that it answers, or if the classes have changed, say so with --new-interface"
        )
        outcome: Outcome = "passed" if limits.new_interface else "inconclusive"
        return [Measure("coverage", outcome, text, kind="note")]
    untested = [
        name for k in np.setdiff1d(np.arange(classes), found).tolist() if (name := name_of(k))
    ]
    if not untested:
        return []
    names = ", ".join(untested[:_MOST_NAMED])
    if len(untested) > _MOST_NAMED:
        names += f" and {len(untested) - _MOST_NAMED:,} more"
    text = (
        f"{len(untested):,} class(es) go untested, as the old model never finds them here: {names}"
    )
    return [Measure("coverage", "passed", text, kind="note")]


def judge_collapse(new: Marks, old: Marks, usual: float, limits: Limits) -> list[Measure]:
    """`usual` is the old model's score on its own samples, which these are not.

    If it fails on these and the new model does not, the two disagree on what the classes are.
    """
    classes, (theirs, ours) = new.labelled.classes, (m.labelled.margins > 0 for m in (old, new))
    sizes, had, has = (np.bincount(classes, weights) for weights in (None, theirs, ours))
    swapped = np.sum((sizes >= 10) & (had < 0.05 * sizes) & (has > 0.5 * sizes)) >= 2
    if limits.new_interface or not (old.main < usual / 2 or swapped):
        return []
    text = (
        f"the old model scored {usual:.1%} on its own samples, and scores {old.main:.1%} on these, "
        "so the classes seem to have changed. If the apps are ready for that, announce it with "
        "--new-interface"
    )
    return [Measure("classes", "failed", text, kind="interface")]
