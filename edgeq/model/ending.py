"""How a model's first output is made, which says more of its meaning than its shape does."""

from dataclasses import dataclass

from edgeq.model.graph import Graph, Operator, Tensor

# These change the form of a tensor, and not what its values mean.
_NEUTRAL = {"CAST", "DEQUANTIZE", "EXPAND_DIMS", "QUANTIZE", "RESHAPE", "SQUEEZE", "TRANSPOSE"}
_RESIZES = {"RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"}


@dataclass(frozen=True)
class Ending:
    operator: str | None = None  # the last that gives values their meaning; None if it is hidden
    resized: bool = False  # a resize comes after that
    parts: tuple[int, ...] = ()  # for a CONCATENATION, the sizes that it joins
    classes: int = 0  # for SSD's post-processing, how many it has

    @classmethod
    def of(cls, graph: Graph) -> "Ending":
        makers = {tensor: op for op in graph.main.operators for tensor in op.outputs}
        tensor: Tensor | None = next(iter(graph.main.outputs), None)
        resized = False
        while tensor and (op := makers.pop(tensor, None)):
            if op.code not in _NEUTRAL | _RESIZES:
                if op.custom and "num_classes" not in op.options:
                    break
                return cls(op.code, resized, _parts(op), _classes(op))
            resized |= op.code in _RESIZES
            tensor = next(iter(op.inputs), None)
        return cls(resized=resized)


def _parts(op: Operator) -> tuple[int, ...]:
    axis = op.options["axis"] if op.code == "CONCATENATION" else None
    if axis is None:
        return ()
    return tuple(t.shape[axis] for t in op.inputs if t and -len(t.shape) <= axis < len(t.shape))


def _classes(op: Operator) -> int:
    count = op.options.get("num_classes", 0)
    return int(count) if 0 < count < 2**31 else 0
