"""What a lowering rule works with: one operator, its operands, and a way to emit steps."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from edgeq.errors import Finding, ModelRejected
from edgeq.lowering.fixed_point import Requantize, round_half_away, to_multiplier
from edgeq.lowering.primitives import Move, Reshape
from edgeq.lowering.program import Primitive, Step, Value
from edgeq.model.graph import DTYPES, Array, Operator, Shape, Tensor

BYTES = ("int8", "uint8")
FLOAT = ("float32",)
NUMBERS = (*BYTES, "int32", "int64", *FLOAT)
STORED = (*NUMBERS, "bool")
MAX_RANK = 8
MAX_VALUES = 1 << 28  # in one tensor; keeps every byte offset within 32 bits
_MAX_FOLDED = 1 << 16  # constant results up to this size are worked out now

ACTIVATIONS = {
    "NONE": (-np.inf, np.inf),
    "RELU": (0, np.inf),
    "RELU6": (0, 6),
    "RELU_N1_TO_1": (-1, 1),
    "RELU_0_TO_1": (0, 1),
}


class Site:
    def __init__(self, operator: Operator, values: dict[Tensor, Value], steps: list[Step]) -> None:
        self.operator, self.options = operator, operator.options
        self._values, self._steps = values, steps

    # Refusals

    def unsupported(self, message: str, code: str = "unsupported-operator") -> NoReturn:
        fix = "edgeq's own kernels run full-integer 8-bit models; use the tflite backend."
        raise ModelRejected([Finding("error", code, self.operator.place, message, fix)])

    def invalid(self, message: str) -> NoReturn:
        fix = "The file is damaged or was edited after conversion; export it again."
        raise ModelRejected(
            [Finding("error", "invalid-operator", self.operator.place, message, fix)]
        )

    def require(self, condition: object, message: str) -> None:
        if not condition:
            self.invalid(message)

    # Operands

    def has(self, position: int) -> bool:
        return position < len(self.operator.inputs) and self.operator.inputs[position] is not None

    def tensor(self, position: int) -> Tensor:
        inputs = self.operator.inputs
        tensor = inputs[position] if position < len(inputs) else None
        return tensor or self.invalid(f"input {position} is missing")

    @property
    def result(self) -> Tensor:
        self.require(self.operator.outputs, "it has no output")
        return self.operator.outputs[0]

    def dtype(self, tensor: Tensor, types: Sequence[str]) -> np.dtype[Any]:
        if tensor.type not in types or tensor.encoding:
            kind = f"{tensor.encoding or ''} {tensor.type}".strip()
            message = f"{tensor.place} is {kind}, not {' or '.join(types)}"
            self.unsupported(message, "unsupported-type")
        return DTYPES[tensor.type]

    def input(self, position: int, types: Sequence[str] = BYTES, rank: int | None = None) -> Value:
        tensor = self.tensor(position)
        self.dtype(tensor, types)
        if tensor not in self._values:
            if tensor.data is None:
                self.unsupported(f"{tensor.place} is empty, or is not written before it is read")
            self._values[tensor] = Value.constant(tensor.data)
        value = self._values[tensor]
        if rank not in (None, len(value.shape)):
            self.invalid(f"input {position} has shape {list(value.shape)}, not {rank} dimensions")
        return value

    def constant(self, position: int, types: Sequence[str], rank: int | None = None) -> Array:
        data = self.input(position, types, rank).data
        if data is None:
            self.unsupported(f"input {position} is computed at run time, and must be a constant")
        return data

    def integers(self, position: int) -> list[int]:
        """A short constant list: a shape, axes or paddings."""
        if not self.tensor(position).size:
            return []
        data = self.constant(position, ("int32", "int64"))
        self.require(data.size <= 4096, f"input {position} has {data.size} values")
        return [int(number) for number in data.flat]

    def integer(self, position: int) -> int:
        numbers = self.integers(position)
        self.require(len(numbers) == 1, f"input {position} has {len(numbers)} values, not 1")
        return numbers[0]

    def axis(self, axis: int, rank: int) -> int:
        self.require(-rank <= axis < rank, f"axis {axis} is not among {rank} dimensions")
        return axis % rank

    # Quantization

    def scale(self, tensor: Tensor) -> tuple[np.float32, int]:
        """Scale and zero point. The scale is a float32, as its products are in the reference."""
        self.dtype(tensor, BYTES)
        if tensor.quantization is None or tensor.quantization.per_axis:
            self.unsupported(f"{tensor.place} needs exactly one scale", "unsupported-type")
        return tensor.quantization.scales[0], tensor.quantization.zero_point

    def real_limits(self, activation: str | None = None) -> tuple[float, float]:
        activation = activation or self.options.get("fused_activation_function", "NONE")
        if activation not in ACTIVATIONS:
            self.unsupported(f"it has the fused activation {activation}")
        return ACTIVATIONS[activation]

    def limits(self, activation: str | None = None) -> tuple[int, int]:
        """The lowest and highest integer that the result can hold after its activation."""
        (scale, zero_point), ends = self.scale(self.result), np.iinfo(self.result.type)
        steps = np.clip(np.array(self.real_limits(activation), np.float32) / scale, -512, 512)
        low, high = np.clip(round_half_away(steps) + zero_point, ends.min, ends.max)
        return int(low), int(high)

    def requantize(self, real: ArrayLike, activation: str | None = None) -> Requantize:
        """Scales accumulators by `real` into the result's type."""
        self.require(np.isfinite(real).all(), "the ratio of its scales is beyond float32")
        zero_point, dtype = self.scale(self.result)[1], DTYPES[self.result.type]
        return Requantize(*to_multiplier(real), zero_point, *self.limits(activation), dtype)

    # Steps

    def value(self, shape: Sequence[int], dtype: DTypeLike) -> Value:
        sizes = tuple(map(int, shape))
        self.require(min(sizes, default=0) >= 0, f"it would make a tensor of shape {list(sizes)}")
        if not 0 < prod(sizes) <= MAX_VALUES or len(sizes) > MAX_RANK:
            limit = f"1 to {MAX_VALUES:,} values in at most {MAX_RANK} dimensions"
            self.unsupported(f"it makes a tensor of shape {list(sizes)}; the limit is {limit}")
        return Value(sizes, np.dtype(dtype))

    def emit_several(
        self, primitive: Primitive, inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> tuple[Value, ...]:
        step = Step(self.operator.place, primitive, tuple(inputs), tuple(outputs))
        arrays = [value.data for value in inputs if value.data is not None]
        small = all(value.size <= _MAX_FOLDED for value in (*inputs, *outputs))
        if len(arrays) == len(inputs) and (small or isinstance(primitive, Reshape)):
            return tuple(map(Value.constant, step.evaluate(arrays)))
        self._steps.append(step)
        return step.outputs

    def emit(
        self,
        primitive: Primitive,
        inputs: Sequence[Value],
        shape: Sequence[int],
        dtype: DTypeLike = None,
    ) -> Value:
        output = self.value(shape, inputs[0].dtype if dtype is None else dtype)
        return self.emit_several(primitive, inputs, [output])[0]

    def view(self, function: Callable[[Array], Any], x: Value) -> Value:
        """A move that NumPy does without copying, so NumPy can check it and find its shape."""
        try:
            shape = function(np.broadcast_to(np.uint8(0), x.shape)).shape
        except (ValueError, IndexError, OverflowError) as error:
            self.invalid(f"its arguments do not fit shape {list(x.shape)} ({error})")
        return self.emit(Move(function), [x], shape)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        sizes: Shape = tuple(shape)
        self.require(prod(sizes) == x.size, f"{list(x.shape)} cannot be reshaped to {list(sizes)}")
        return x if sizes == x.shape else self.emit(Reshape.to(sizes), [x], sizes)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        if list(order) == list(range(len(x.shape))):
            return x
        return self.view(lambda array: array.transpose(order), x)


Rule = Callable[[Site], Value | Sequence[Value]]
