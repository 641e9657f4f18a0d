"""The gate's rules for samples with no labels, where the old model's answers take their place.

They can show that two models are the same, and never that one is better.
"""

import numpy as np

from edgeq.model.graph import Array
from edgeq.quality.gating.by_class import CLEAR, AllClasses
from edgeq.quality.gating.labelled import NameOf
from edgeq.quality.gating.paired import binomial_tail
from edgeq.quality.gating.rules import CLASS_DROP
from edgeq.quality.gating.verdict import Limits, Measure, Outcome
from edgeq.tasks.marks import Changes, Events

SAME = 0.97  # the agreement from which two models behave the same
UNSEEN = 0.92  # the samples must be enough to rule out that it is truly under this
ALIKE = 0.85  # the mean overlap of boxes or regions that both models give
_CONFIDENCE = 0.05
_WAY_OUT = "Give labelled samples, or accept the difference with --min-agreement"


def differences(old: Array, new: Array) -> tuple[int, int]:
    """How many events count as changed, and of how many. One that moves to another class is one.

    Changes near the threshold are noise, as far as chance explains which way they go.
    """
    lost, added, clear = (old > 0) & (new <= 0), (old <= 0) & (new > 0), abs(old - new) >= CLEAR
    count = np.count_nonzero
    down, up = count(lost & ~clear), count(added & ~clear)
    slight = max(abs(down - up) - round(2 * (down + up) ** 0.5), 0)
    changed = max(count(lost & clear), count(added & clear)) + slight
    total = max(count(old > 0), count(new > 0))
    return int(min(changed, total)), int(total)


def judge_changes(
    name: str, changes: Changes, name_of: NameOf, limits: Limits, least: float | None
) -> list[Measure]:
    """With no `least` agreement, the models must be the same, or the verdict is inconclusive."""
    changed, total = differences(*changes.events.margins.T)
    if not total:
        return [Measure(name, "passed", f"{name}: neither model finds anything", kind="agreement")]
    share = 1 - changed / total
    outcome: Outcome = "passed"
    text = f"{name}: the two models agree on {total - changed:,} of {total:,} answers"
    if least is not None and share < least:
        outcome, text = "failed", f"{text}, under the least allowed, {least:.0%} (--min-agreement)"
    elif least is None and share < SAME:
        outcome, text = "inconclusive", f"{text}, and only labels show which is right. {_WAY_OUT}"
    elif least is None and binomial_tail(total - changed, total, UNSEEN) > _CONFIDENCE:
        outcome = "inconclusive"
        text += ", which are too few to show that they behave the same. Give more samples"
    measures = [Measure(name, outcome, text, share, unit="share", kind="agreement")]
    if least is None and changes.likeness is not None and len(changes.likeness):
        overlap = float(changes.likeness.mean())
        text = f"where both models find something, the two overlap by {overlap:.0%}"
        outcome, text = (
            ("passed", text) if overlap >= ALIKE else ("inconclusive", f"{text}. {_WAY_OUT}")
        )
        measures.append(Measure("overlap", outcome, text, overlap, unit="share"))
    return measures + _judge_classes(changes.events, name_of, limits, least is not None)


def _judge_classes(events: Events, name_of: NameOf, limits: Limits, allowed: bool) -> list[Measure]:
    """A class that the new model gives far more often is judged as one that the old model lost."""
    most = CLASS_DROP if limits.max_class_drop is None else limits.max_class_drop
    turned = Events(events.samples, events.classes, events.margins[:, ::-1])
    measures = []
    for classes, verb in ((AllClasses(events), "less"), (AllClasses(turned), "more")):
        for own in classes:
            larger, smaller = int(np.sum(own.old > 0)), int(np.sum(own.new > 0))
            if verb == "more" and larger == 1:  # as when two classes of one box nearly tie
                continue
            if larger - smaller > most * larger and (loss := classes.loss(own)):
                before, now = (larger, smaller) if verb == "less" else (smaller, larger)
                measures.append(
                    _class_measure(name_of(own.number), before, now, allowed and loss.certain)
                )
            elif verb == "less" and not allowed and classes.unusual_loss(own.given_before):
                # It comes about as often as before, but on other samples.
                measures.append(_class_measure(name_of(own.number), larger, smaller, False))
    return measures


def _class_measure(name: str, before: int, now: int, failed: bool) -> Measure:
    text = f"the old model gives {name} {before:,} time(s), and the new one {now:,}"
    if abs(now - before) < before / 4:
        text += ", on other samples"
    text += ". Give labelled samples, or accept that with --max-class-drop and --min-agreement"
    outcome: Outcome = "failed" if failed else "inconclusive"
    return Measure(f"answers of {name}", outcome, text, now, before, "", "class")
