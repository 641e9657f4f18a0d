"""The native backend's Runner, and how it gets its executable."""

from collections.abc import Sequence

from edgeq.codegen import cache
from edgeq.codegen.cpu import instruction_set
from edgeq.model.graph import Array, Shape
from edgeq.runtime.native.executable import Executable
from edgeq.runtime.native.machine import Machine
from edgeq.runtime.runner import Runner, checked_inputs

_MOST_SHAPES = 8  # kept loaded, for a model whose input shapes vary


def load(
    model: bytes, threads: int = 1, shapes: Sequence[Shape] | None = None, isa: str | None = None
) -> "NativeRunner":
    """For a model that has passed the check."""
    compiler = "edgeq.runtime.native.compiler"
    executable = cache.load(compiler, model, isa or instruction_set(), threads, shapes)
    return NativeRunner(executable, threads)


def load_cached(model: bytes, threads: int = 1) -> "NativeRunner | None":
    executable = cache.read(cache.key(model, instruction_set(), threads, None))
    return NativeRunner(executable, threads) if executable else None


class NativeRunner(Runner):
    backend = "native"

    def __init__(self, executable: Executable, threads: int = 1) -> None:
        super().__init__((s for s, _ in executable.inputs), (s for s, _ in executable.outputs))
        self.machine, self._threads = Machine(executable), threads
        self._resized: dict[tuple[Shape, ...], NativeRunner] = {}
        self.reset()

    def run(self, *arrays: Array) -> list[Array]:
        results = self.machine.infer(arrays)
        return self._run_unusual(arrays) if results is None else results

    def reset(self) -> None:
        for place, initial in self.machine.executable.variables:
            self.machine.view(place)[...] = initial
        for runner in self._resized.values():
            runner.reset()

    def _run_unusual(self, arrays: Sequence[Array]) -> list[Array]:
        checked = [array.view(array.dtype.name) for array in checked_inputs(self.inputs, arrays)]
        results = self._for_shapes(tuple(x.shape for x in checked)).machine.infer(tuple(checked))
        assert results is not None
        return results

    def _for_shapes(self, shapes: tuple[Shape, ...]) -> "NativeRunner":
        """Code is specialised to its shapes, so others are compiled when they first come."""
        if shapes == tuple(spec.shape for spec in self.inputs):
            return self
        model = self.machine.executable.model
        runner = self._resized.pop(shapes, None) or load(model.tobytes(), self._threads, shapes)
        self._resized[shapes] = runner
        if len(self._resized) > _MOST_SHAPES:
            del self._resized[next(iter(self._resized))]
        return runner
