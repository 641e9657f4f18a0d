"""`run` as a CPython function, because doing the same in Python takes as long as a small model.

It uses CPython's stable ABI and the leading fields of NumPy's array struct, which are public and
the same in NumPy 1 and 2. Given a tuple of arrays that are not exactly as expected, it returns
None and leaves them to Python. `machine.py` builds the table that it reads.
"""

from collections.abc import Iterator

from edgeq.codegen.ir import Function, Index, Var
from edgeq.runtime.native.executable import ENTRY_WORDS

_TYPE = object.__basicsize__ - 8
_DATA, _RANK, _SHAPE, _, _, _DTYPE, _FLAGS = range(object.__basicsize__, _TYPE + 64, 8)
_CONTIGUOUS = 1


class Entry(Function):
    def __init__(self) -> None:
        super().__init__("ptr", "ptr", result="ptr")
        owner, self.arrays = self.parameters
        self.table = (owner + _DATA).load("ptr")
        self._check()
        # There is one arena, and the GIL does not guard it.
        lock = self._word("lock")
        for _ in self.when(self._api("PyThread_acquire_lock", "i32", lock, 0).compare("eq", 0)):
            thread = self._api("PyEval_SaveThread", "ptr")
            self._api("PyThread_acquire_lock", "i32", lock, 1)
            self._api("PyEval_RestoreThread", "void", thread)
        for k, (_, _, _, address, size) in self._rows("inputs", 5):
            data = (self._api("PyTuple_GetItem", "ptr", self.arrays, k) + _DATA).load("ptr")
            self._api("memcpy", "ptr", address, data, size)
        for _, (segment, step) in self._rows("steps", 2):
            for _ in self.when(step.compare("eq", 0)):
                thread = self._api("PyEval_SaveThread", "ptr")
                self._api("run", "void", segment)
                self._api("PyEval_RestoreThread", "void", thread)
            for _ in self.when(step.compare("ne", 0)):
                self._api("Py_DecRef", "void", self._or_raise("PyObject_CallNoArgs", step))
        results = self._or_raise("PyList_New", self._word("outputs").load("i64"))
        for k, (copy,) in self._rows("outputs", 1):
            array = self._or_raise("PyObject_CallNoArgs", copy, dropping=results)
            self._api("PyList_SetItem", "i32", results, k, array)
        self._api("PyThread_release_lock", "void", self._word("lock"))
        self.finish(results)

    def _check(self) -> None:
        count = self._api("PyTuple_Size", "i64", self.arrays)
        self._decline_unless(count.compare("eq", self._word("inputs").load("i64")))
        for k, (dtype, rank, shape, _, _) in self._rows("inputs", 5):
            array = self._api("PyTuple_GetItem", "ptr", self.arrays, k)
            self._decline_unless((array + _TYPE).load("ptr").compare("eq", self._word("ndarray")))
            self._decline_unless(
                (array + _DTYPE).load("i64").compare("eq", dtype)
                & (array + _RANK).load_index().compare("eq", rank)
                & ((array + _FLAGS).load("i32") & _CONTIGUOUS).compare("ne", 0)
            )
            differs = self._api("memcmp", "i32", (array + _SHAPE).load("ptr"), shape, rank * 8)
            self._decline_unless(differs.compare("eq", 0))

    def _decline_unless(self, condition: Var) -> None:
        for _ in self.when(condition ^ 1):
            self._api("Py_IncRef", "void", self._word("None"))
            self.finish(self._word("None"))

    def _or_raise(self, name: str, argument: Var, dropping: Var | None = None) -> Var:
        result = self._api(name, "ptr", argument)
        for _ in self.when(result.convert("ptrtoint", "i64").compare("eq", 0)):
            self._api("PyThread_release_lock", "void", self._word("lock"))
            if dropping:
                self._api("Py_DecRef", "void", dropping)
            self.finish(result)
        return result

    def _rows(self, name: str, width: int) -> Iterator[tuple[Index, list[Var]]]:
        """A list is its length, then that many rows of words."""
        rows = self._word(name)
        for _ in self.when(rows.load("i64").compare("ne", 0)):
            for k in self.range(0, rows.load("i64")):
                yield k, [(rows + (k * width + 1 + n) * 8).load("i64") for n in range(width)]

    def _word(self, name: str) -> Var:
        return (self.table + 8 * ENTRY_WORDS.index(name)).load("ptr")

    def _api(self, name: str, result: str, *arguments: Index) -> Var:
        return self.call(self._word(name), result, 0, *map(self.index, arguments))
