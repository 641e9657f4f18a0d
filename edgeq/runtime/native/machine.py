"""An executable in memory, with its arena and its helper threads."""

import ctypes
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from edgeq.codegen.pages import executable_pages, libc, pages
from edgeq.lowering.program import Primitive
from edgeq.model.graph import Array
from edgeq.runtime.native.executable import (
    ENTRY_WORDS,
    CallField,
    Executable,
    HostStep,
    Place,
    Region,
    ThreadWords,
)

_Function = ctypes.CFUNCTYPE(None)  # ctypes lets go of the GIL around these
_NAME, _METH_O = ctypes.create_string_buffer(b"infer"), 8
_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))


class Machine:
    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        code = executable_pages(executable.code)
        pool = pages(ThreadWords.CLAIMED + ThreadWords.LANE * executable.lanes)
        pool.view(np.int64)[ThreadWords.SYSCALL // 8] = _symbol("syscall")
        self._words = executable.words.copy()
        self.regions = {
            Region.CODE: code,
            Region.CONSTANTS: executable.constants,
            Region.ARENA: pages(executable.arena_bytes),
            Region.WORDS: self._words.view(np.uint8),
            Region.POOL: pool,
        }
        bases = np.array([0, *(array.ctypes.data for array in self.regions.values())], np.int64)
        self._words += bases[executable.regions]
        self._kept: list[object] = []  # everything whose address generated code has
        # One inference on a tuple of arrays, or None if they are not exactly as expected. It is
        # valid only while this machine is alive.
        self.infer: Callable[[tuple[Array, ...]], list[Array] | None] = self._builtin()
        self._start_helpers()

    def __reduce__(self) -> NoReturn:
        """A copy would go on using this machine's code and memory after they are freed."""
        raise TypeError("a runner cannot be copied or pickled. Call edgeq.load again instead.")

    def view(self, place: Place) -> Array:
        dtype = np.dtype(place.dtype.name)  # NumPy's own instance, where unpickling made a copy
        return np.ndarray(place.shape, dtype, self.regions[place.region].data, place.offset)

    def host_step(self, step: HostStep) -> Callable[[], None]:
        inputs, outputs = ([*map(self.view, places)] for places in (step.inputs, step.outputs))
        return partial(_run_in_numpy, step.primitive, inputs, outputs)

    def kernel_call(self, record: int) -> Callable[[], None]:
        function = _Function(int(self._words[record + CallField.FUNCTION]))
        return partial(function, _pointer(self._words[record:]))

    def driver_call(self, name: str, segment: int = 0) -> Callable[..., None]:
        return partial(_Function(self._code(name)), _pointer(self._words[segment:]))

    def _code(self, name: str) -> int:
        return int(self.regions[Region.CODE].ctypes.data) + self.executable.entries[name]

    def _builtin(self) -> Any:
        """See entry.py."""
        executable, lock = self.executable, _new_lock()
        weakref.finalize(self, _free_lock, lock).atexit = False
        inputs = [
            (id(x.dtype), x.ndim, self._address(x.shape), x.ctypes.data, x.nbytes)
            for x in (self.view(place) for _, place in executable.inputs)
        ]
        steps = [
            (0, self._object(self.host_step(part)))
            if isinstance(part, HostStep)
            else (self._words[part:].ctypes.data, 0)
            for part in executable.segments
        ]
        outputs = [(self._object(self.view(place).copy),) for _, place in executable.outputs]
        known = {
            "run": self._code("run"),
            "lock": lock,
            "ndarray": id(np.ndarray),
            "None": id(None),
        }
        for name, rows in (("inputs", inputs), ("steps", steps), ("outputs", outputs)):
            known[name] = self._address([len(rows), *(word for row in rows for word in row)])
        # The function keeps the table alive, so its PyMethodDef goes there too.
        definition = [ctypes.addressof(_NAME), self._code("infer"), _METH_O, 0]
        words = [known.get(name) or _symbol(name) for name in ENTRY_WORDS]
        table = np.array(words + definition, np.int64)
        return _new_builtin(table[len(ENTRY_WORDS) :].ctypes.data, table, None)

    def _address(self, words: Sequence[int]) -> int:
        self._kept.append(array := np.array(words, np.int64))
        return int(array.ctypes.data)

    def _object(self, thing: object) -> int:
        self._kept.append(thing)
        return id(thing)

    def _start_helpers(self) -> None:
        if self.executable.lanes == 1:
            return
        segment = next(part for part in self.executable.segments if isinstance(part, int))
        for lane in range(1, self.executable.lanes):
            arguments = (self.driver_call("serve", segment), lane, self.regions)
            threading.Thread(
                target=_help, args=arguments, name=f"edgeq-{lane}", daemon=True
            ).start()
        weakref.finalize(self, _help, self.driver_call("stop", segment), 0, self.regions)


def _help(function: Callable[..., None], lane: int, _memory: object) -> None:
    """Holding the memory keeps it mapped until the code that uses it has returned."""
    function(ctypes.c_int64(lane))


def _run_in_numpy(primitive: Primitive, inputs: list[Array], outputs: list[Array]) -> None:
    results = primitive(*inputs)
    if len(outputs) == 1:
        outputs[0][...] = results
        return
    for output, result in zip(outputs, results, strict=True):
        output[...] = result


def _pointer(array: Array) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data)


def _symbol(name: str) -> int:
    return ctypes.cast(libc[name], ctypes.c_void_p).value or 0
