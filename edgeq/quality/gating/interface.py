"""What apps rely on in a model: its tensors' number, order, types and shapes, its task, and
its classes.

Scales and zero points are not part of it. Every recalibration changes them, `predict` applies
the new ones, and the agent converts raw arrays to and from them.
"""

from collections.abc import Sequence

from edgeq.quality.gating.fitting import class_names
from edgeq.quality.gating.verdict import Limits, Measure
from edgeq.runtime.runner import Runner, TensorSpec
from edgeq.tasks.names import moved_classes, unshared


def interface_changes(new: Runner, old: Runner) -> list[str]:
    changes = []
    for side, ours, theirs in (
        ("input", new.inputs, old.inputs),
        ("output", new.outputs, old.outputs),
    ):
        if len(ours) != len(theirs):
            changes.append(f"there were {len(theirs)} {side}(s) and are now {len(ours)}")
            continue
        changes += [
            f"{side} {position} was {before} and is now {after}"
            for position, (after, before) in enumerate(zip(ours, theirs, strict=True))
            if (after.dtype, after.shape) != (before.dtype, before.shape)
        ]
        names, old_names = ([spec.name for spec in specs] for specs in (ours, theirs))
        if names != old_names and sorted(names) == sorted(old_names):
            changes.append(f"the {side}s were in the order {old_names} and are now {names}")
    if new.task.name != old.task.name and not old.task.alternatives:
        changes.append(f"the task was {old.task.name} and is now {new.task}")
    return changes + _class_changes(new, old)


def _class_changes(new: Runner, old: Runner) -> list[str]:
    ours, theirs, changes = class_names(new), class_names(old), []
    if moved := moved_classes(ours, theirs):
        now, before = next(iter(moved.items()))
        changes.append(f"class {ours[now]!r} was number {before} and is now {now}")
    for names, verb in ((unshared(ours, theirs), "is new"), (unshared(theirs, ours), "is gone")):
        changes += [f"class {name!r} {verb}" for name in names[:1] if ours and theirs]
    return changes


def comparable(new: Runner, old: Runner) -> bool:
    """Whether the two models' answers mean the same, so that one can stand for labels."""
    ours, theirs = new.task.spec, old.task.spec
    if (ours.name, ours.points) != (theirs.name, theirs.points):
        return False
    if ours.name == "values":
        return same_shapes(new.outputs, old.outputs)
    return ours.classes == theirs.classes and not moved_classes(class_names(new), class_names(old))


def same_shapes(ours: Sequence[TensorSpec], theirs: Sequence[TensorSpec]) -> bool:
    return [spec.shape for spec in ours] == [spec.shape for spec in theirs]


def judge_interface(new: Runner, old: Runner, limits: Limits) -> Measure:
    changes = "; ".join(interface_changes(new, old))
    if not changes:
        rescaled = [(s.scale, s.zero_point) for s in (*new.inputs, *new.outputs)] != [
            (s.scale, s.zero_point) for s in (*old.inputs, *old.outputs)
        ]
        text = "the interface is the same" + ", with new scales" * rescaled
    elif limits.new_interface:
        text = f"the interface changes, as announced: {changes}"
    else:
        advice = "If the apps are ready for that, announce it with --new-interface"
        text = f"the interface changes: {changes}. {advice}"
    allowed = not changes or limits.new_interface
    return Measure("interface", "passed" if allowed else "failed", text, kind="interface")
