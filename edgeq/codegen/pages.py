"""Memory for generated code and its data."""

import ctypes
import mmap

import numpy as np

from edgeq.model.graph import Array

libc = ctypes.CDLL(None, use_errno=True)


def pages(size: int) -> Array:
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)


def executable_pages(code: bytes) -> Array:
    memory = pages(len(code))
    memory[:] = np.frombuffer(code, np.uint8)
    # The kernel brings ARM's instruction cache up to date when a page becomes executable.
    start, size = ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(len(code))
    if libc.mprotect(start, size, mmap.PROT_READ | mmap.PROT_EXEC):
        reason = "cannot run generated code; is MemoryDenyWriteExecute set?"
        raise OSError(ctypes.get_errno(), reason)
    return memory
