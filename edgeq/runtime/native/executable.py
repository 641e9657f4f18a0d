"""A compiled model: machine code, constants, and the list of calls that makes one inference.

Nothing here needs LLVM. Addresses are offsets into one of a few regions until they are loaded.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from edgeq.lowering.program import Primitive
from edgeq.model.ending import Ending
from edgeq.model.graph import Array, Shape
from edgeq.model.spec import TensorSpec


class Region(IntEnum):
    NUMBER = 0  # not an address
    CODE = 1
    CONSTANTS = 2
    ARENA = 3
    WORDS = 4
    POOL = 5


class CallField(IntEnum):
    """The 64-bit words of a record, which describes one call of a kernel."""

    FUNCTION = 0
    NEXT = 1
    BEGIN = 2
    END = 3
    FIRST_BLOCK = 4
    END_BLOCK = 5
    OUTPUT = 6
    CONSTANTS = 7
    SCRATCH = 8
    INPUTS = 9


class ThreadWords:
    """Byte offsets in the memory that threads share. What different threads write is far apart."""

    SYSCALL = 0
    SERIAL = 128
    JOB = 256
    SLEEPERS = 264
    CLAIMED = 384  # this and DONE are lane 0's, and each lane's are LANE bytes further on
    DONE = 392
    LANE = 128


# The table that entry.py reads: functions of CPython, libc and the driver, then objects and lists.
ENTRY_WORDS = (
    *("PyEval_SaveThread", "PyEval_RestoreThread"),
    *("PyThread_acquire_lock", "PyThread_release_lock"),
    *("PyTuple_Size", "PyTuple_GetItem", "PyList_New", "PyList_SetItem", "PyObject_CallNoArgs"),
    *("Py_IncRef", "Py_DecRef", "memcmp", "memcpy", "run"),
    *("lock", "ndarray", "None", "inputs", "steps", "outputs"),
)


class Place(NamedTuple):
    """Where a tensor lives."""

    region: Region
    offset: int
    shape: Shape
    dtype: np.dtype[Any]


class HostStep(NamedTuple):
    """A step that stays in NumPy."""

    primitive: Primitive
    inputs: tuple[Place, ...]
    outputs: tuple[Place, ...]


class LayerCalls(NamedTuple):
    """For profiles: a kernel's records, as positions among the words, or a step in NumPy."""

    place: str
    kind: str
    work: tuple[int, ...] | HostStep


@dataclass(frozen=True)
class Executable:
    inputs: tuple[tuple[TensorSpec, Place], ...]
    outputs: tuple[tuple[TensorSpec, Place], ...]
    variables: tuple[tuple[Place, Array], ...]  # with their initial values
    # An inference is these in order. A number is the word at which a run of stages is described.
    segments: tuple[int | HostStep, ...]
    layers: tuple[LayerCalls, ...]
    words: Array  # int64: segments, stages and records
    regions: Array  # what each word is an offset into
    code: bytes
    entries: dict[str, int]  # the driver's functions
    constants: Array
    arena_bytes: int
    lanes: int  # the threads that it can keep busy
    ending: Ending  # so that a load from the cache need not read the graph
    model: Array  # the .tflite file, if it may have to be compiled again for other input shapes
