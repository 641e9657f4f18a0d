"""Compiles a graph: lower, prepare, plan, generate code, and write the plan down as words.

Run as a program, this is the short-lived process that keeps LLVM out of the one that serves.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np

from edgeq.codegen.cache import answer_request
from edgeq.codegen.emit import machine_code
from edgeq.codegen.ir import Function
from edgeq.codegen.isa import ISAS
from edgeq.lowering.lower import lower
from edgeq.lowering.program import Step, Value
from edgeq.model.ending import Ending
from edgeq.model.graph import Graph, Shape, Tensor
from edgeq.model.reader import read_model
from edgeq.model.spec import TensorSpec
from edgeq.runtime.native.arena import Address, Buffer, pack
from edgeq.runtime.native.driver import driver
from edgeq.runtime.native.entry import Entry
from edgeq.runtime.native.executable import (
    CallField,
    Executable,
    HostStep,
    LayerCalls,
    Place,
    Region,
)
from edgeq.runtime.native.kernels.kernel import ALIGNMENT, OVERREAD, round_up
from edgeq.runtime.native.plan import KernelPlan
from edgeq.runtime.native.prepare import prepare
from edgeq.runtime.native.schedule import KernelCall, PlacedKernel

Word = tuple[Region, int]
Placement = Callable[[Sequence[Buffer]], int]  # sets offsets, and returns the size of the region


def end_to_end(buffers: Sequence[Buffer]) -> int:
    end = 0
    for buffer in buffers:
        buffer.offset, end = end, round_up(end + buffer.size, ALIGNMENT)
    return end + OVERREAD


def compile_model(
    model: bytes,
    isa: str,
    threads: int = 1,
    shapes: Sequence[Shape] | None = None,
    placements: tuple[Placement, Placement] = (pack, end_to_end),  # of the arena and of constants
) -> Executable:
    graph = read_model(model)
    plan = KernelPlan(prepare(lower(graph, shapes), ISAS[isa]), ISAS[isa], threads)
    return _Assembler(plan, placements).executable(graph, model)


class _Assembler:
    def __init__(self, plan: KernelPlan, placements: tuple[Placement, Placement]) -> None:
        self.plan, self.words = plan, list[Word]()
        constants = [buffer for buffer in plan.buffers if buffer.region == Region.CONSTANTS]
        self.arena_bytes = placements[0]([b for b in plan.buffers if b.region == Region.ARENA])
        self.constants = np.zeros(placements[1](constants), np.uint8)
        for buffer in constants:
            self.constants[buffer.offset :][: buffer.size] = np.frombuffer(buffer.data, np.uint8)
        lanes = [lane for stage in plan.stages if not isinstance(stage, Step) for lane in stage]
        self.lanes = max((len(s) for s in plan.stages if not isinstance(s, Step)), default=1)
        self.calls: dict[PlacedKernel | Step, list[int]] = defaultdict(list)
        self.code, self.offsets, self.entries = self._generate(
            list(dict.fromkeys(record.code for lane in lanes for record in lane))
        )

    def _generate(
        self, kernels: list[Function]
    ) -> tuple[bytes, dict[Function, int], dict[str, int]]:
        """Layers that come out the same share their code."""
        texts: dict[str, str] = {}
        names = {code: texts.setdefault(code.text("?"), f"k{len(texts)}") for code in kernels}
        entries = driver(self.plan.isa, self.lanes) | {"infer": Entry()}
        module = [text.replace("?", name, 1) for text, name in texts.items()]
        module += [function.text(name) for name, function in entries.items()]
        code, offsets = machine_code(self.plan.isa, "\n".join(module))
        return (
            code,
            {k: offsets[name] for k, name in names.items()},
            {n: offsets[n] for n in entries},
        )

    def executable(self, graph: Graph, model: bytes) -> Executable:
        program, main, isa = self.plan.program, graph.main, self.plan.isa
        segments = self._segments()
        regions, words = np.array([(Region.NUMBER, 0), *self.words], np.int64)[1:].T
        return Executable(
            tuple(map(self._port, main.inputs, program.inputs)),
            tuple(map(self._port, main.outputs, program.outputs)),
            tuple(
                (self._place(v.before), isa.hold(v.initial) if v.before.is_byte else v.initial)
                for v in program.variables
            ),
            segments,
            tuple(map(self._layer, self.calls)),
            words.copy(),
            regions.astype(np.uint8),
            self.code,
            self.entries,
            self.constants,
            self.arena_bytes,
            self.lanes,
            Ending.of(graph),
            np.frombuffer(model if any(t.signature for t in main.inputs) else b"", np.uint8),
        )

    def _segments(self) -> tuple[int | HostStep, ...]:
        """See driver.py for the words of a segment and of a stage."""
        table: list[Word] = []
        runs: list[tuple[int, bool] | HostStep] = []
        for in_numpy, group in groupby(self.plan.stages, lambda stage: isinstance(stage, Step)):
            stages: list[list[list[KernelCall]]] = []
            for stage in group:
                if isinstance(stage, Step):
                    self.calls[stage] = []
                    runs.append(self._host_step(stage))
                elif stages and len(stages[-1]) == len(stage) == 1:
                    stages[-1] = [stages[-1][0] + stage[0]]
                else:
                    stages.append(stage)
            if not in_numpy:
                runs.append((len(table) // (2 + self.lanes), max(map(len, stages)) > 1))
            for stage in stages:
                table += _numbers(len(stage), stage is stages[-1])
                table += [*map(self._records, stage), *_numbers(*[0] * (self.lanes - len(stage)))]
        start = (Region.WORDS, 8 * self._append(table))
        return tuple(
            run
            if isinstance(run, HostStep)
            else self._append([(Region.POOL, 0), start, *_numbers(*run)])
            for run in runs
        )

    def _records(self, lane: list[KernelCall]) -> Word:
        """Writes them as a linked list, and returns its head."""
        head = (Region.WORDS, 8 * len(self.words))
        for record in lane:
            task, rows, blocks = record.task, record.rows, record.blocks
            following = 8 * (len(self.words) + CallField.INPUTS + len(record.inputs))
            operands = (
                record.output,
                Address(task.constants),
                Address(record.scratch),
                *record.inputs,
            )
            words = [
                (Region.CODE, self.offsets[record.code]),
                (Region.NUMBER, 0) if record is lane[-1] else (Region.WORDS, following),
                *_numbers(rows.start, rows.stop, blocks.start, blocks.stop),
                *((buffer.region, buffer.offset + offset) for buffer, offset in operands),
            ]
            self.calls[task].append(self._append(words))
        return head

    def _append(self, words: list[Word]) -> int:
        self.words += words
        return len(self.words) - len(words)

    def _layer(self, unit: PlacedKernel | Step) -> LayerCalls:
        if isinstance(unit, Step):
            return LayerCalls(unit.place, "numpy", self._host_step(unit))
        return LayerCalls(unit.place, unit.kernel.name, tuple(self.calls[unit]))

    def _host_step(self, step: Step) -> HostStep:
        inputs, outputs = (tuple(map(self._place, side)) for side in (step.inputs, step.outputs))
        return HostStep(step.primitive.primitive, inputs, outputs)

    def _port(self, tensor: Tensor, value: Value) -> tuple[TensorSpec, Place]:
        return TensorSpec.of(tensor, value.shape), self._place(value)

    def _place(self, value: Value) -> Place:
        buffer, offset = self.plan.address(value)
        return Place(buffer.region, buffer.offset + offset, value.shape, value.dtype)


def _numbers(*numbers: int) -> list[Word]:
    return [(Region.NUMBER, number) for number in numbers]


if __name__ == "__main__":
    answer_request(compile_model)
