"""Runs generated code with an unreadable page beside every buffer, so a stray access kills it."""

import ctypes
import mmap
from dataclasses import replace

import numpy as np

from edgeq.runtime.native.compiler import compile_model
from edgeq.runtime.native.executable import Region
from edgeq.runtime.native.kernels.kernel import OVERREAD, round_up
from edgeq.runtime.native.runner import NativeRunner
from tests.support.narrowed import narrowing

PAGE = mmap.PAGESIZE
POISON = 0xA5


class Fences:
    """A placement that shares nothing. Each buffer is against the page before it, or after it."""

    def __init__(self, at_end):
        self.at_end, self.pages, self.slack = at_end, [0], []

    def __call__(self, buffers):
        for buffer in buffers:
            start = self.pages[-1] + PAGE
            end = start + round_up(buffer.size + OVERREAD, PAGE)
            buffer.offset = end - OVERREAD - buffer.size if self.at_end else start
            self.pages.append(end)
            self.slack += [slice(start, buffer.offset), slice(buffer.offset + buffer.size, end)]
        return self.pages[-1] + PAGE

    def erect(self, memory):
        for gap in self.slack:
            memory[gap] = POISON
        for page in self.pages:
            protect(memory[page : page + PAGE], 0)

    def untouched(self, memory):
        return all((memory[gap] == POISON).all() for gap in self.slack)


def protect(memory, access):
    address, size = ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(len(memory))
    assert ctypes.CDLL(None).mprotect(address, size, access) == 0


class Guarded:
    def __init__(self, model, isa, threads=1, at_end=True):
        self.fences, constant_fences = Fences(at_end), Fences(at_end)
        with narrowing(isa):
            placements = (self.fences, constant_fences)
            executable = compile_model(model, isa, threads, placements=placements)
        constants = np.frombuffer(mmap.mmap(-1, len(executable.constants)), np.uint8)
        constants[:] = executable.constants
        constant_fences.erect(constants)
        self.runner = NativeRunner(replace(executable, constants=constants))
        self.arena = self.runner.machine.regions[Region.ARENA]
        self.fences.erect(self.arena)

    def run(self, *inputs):
        outputs = self.runner.run(*inputs)
        assert self.fences.untouched(self.arena), "a kernel wrote outside its buffer"
        return outputs
