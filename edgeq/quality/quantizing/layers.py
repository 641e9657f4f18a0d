"""Finds the same layer in two forms of one network."""

from difflib import SequenceMatcher
from typing import NamedTuple

from edgeq.model.graph import Graph, Tensor
from edgeq.quality.quantizing.activations import activations


class Maker(NamedTuple):
    """Where a tensor comes from: an operator, or the caller."""

    code: str
    number: int | None  # None for an input
    place: str


def makers(graph: Graph) -> dict[Tensor, Maker]:
    """Each layer's output, in the order of a run. A change of type is no layer."""
    found = {t: Maker("INPUT", None, f'input "{t.name}"') for t in graph.main.inputs}
    for op in graph.main.operators:
        source = op.inputs[0] if op.inputs else None
        if op.code == "QUANTIZE" and source in found and source.type == "float32":
            # The range that matters is the one that a float is squeezed into.
            found[op.outputs[0]] = found.pop(source)
        elif op.code not in ("QUANTIZE", "DEQUANTIZE") and not op.custom:
            for n, tensor in enumerate(op.outputs):
                place = op.place + f" output {n}" * (len(op.outputs) > 1)
                found[tensor] = Maker(op.code, op.index, place)
    wanted = set(activations(graph))
    return {tensor: maker for tensor, maker in found.items() if tensor in wanted}


def pair_layers(reference: Graph, quantized: Graph) -> dict[Tensor, Tensor]:
    """Each layer's counterpart in the reference: by name, else by operator, shape and order."""
    sides = makers(quantized), makers(reference)
    ours, theirs = ({(t.name, m.code, t.shape): t for t, m in side.items()} for side in sides)
    # Names such as "t7" can mean other layers in another file, so trust all of them or none.
    if ours.keys() <= theirs.keys() and [len(ours), len(theirs)] == list(map(len, sides)):
        return {tensor: theirs[key] for key, tensor in ours.items()}
    mine, known = map(list, sides)
    kinds = [[(maker.code, t.shape) for t, maker in side.items()] for side in sides]
    blocks = SequenceMatcher(None, kinds[0], kinds[1], autojunk=False).get_matching_blocks()
    return {mine[a + n]: known[b + n] for a, b, size in blocks for n in range(size)}
