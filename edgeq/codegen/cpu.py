"""Which of the native backend's instruction sets this CPU has."""

import ctypes
import os
import platform
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from edgeq.errors import UsageError

_AT_HWCAP, _HWCAP_DOT_PRODUCT = 16, 1 << 20
_IN_ORDER_PARTS = {"0xd03", "0xd04", "0xd05"}  # Cortex-A53, A35 and A55
_AVX512 = {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"}


def instruction_set() -> str | None:
    """The best one, or the one that EDGEQ_ISA names. None if there is no native backend here."""
    usable = instruction_sets()
    forced = _forced()
    if forced and forced not in usable:
        has = " and ".join(usable) or "no native backend"
        raise UsageError(f"EDGEQ_ISA is {forced!r}, but this CPU has {has}. Change or unset it.")
    return forced or next(iter(usable), None)


def rivals() -> list[str]:
    """Other sets of kernels for this CPU that only estimates have ranked lower."""
    chosen, plain = instruction_set(), ["neon", "neon-a72", "neon-direct"]
    return [n for n in plain if n != chosen] if chosen in plain and not _forced() else []


def _forced() -> str:
    return os.environ.get("EDGEQ_ISA", "").lower()


@cache
def instruction_sets() -> tuple[str, ...]:
    """Best first."""
    # A 32-bit OS on a 64-bit Pi still calls itself aarch64.
    if sys.platform != "linux" or sys.maxsize < 2**32 or not find_spec("llvmlite"):
        return ()
    if platform.machine() == "aarch64":
        has_dot = ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_DOT_PRODUCT
        in_order = _IN_ORDER_PARTS.intersection(_cpu_info("CPU part"))
        plain = ("neon", "neon-a72") if in_order else ("neon-a72", "neon")
        return ("neon-dot", *plain) if has_dot else plain
    flags = set(_cpu_info("flags"))
    needs = {"avx512-vbmi": {*_AVX512, "avx512vbmi"}, "avx512": _AVX512, "avx2": {"avx2", "fma"}}
    return tuple(name for name, needed in needs.items() if needed <= flags)


def _cpu_info(field: str) -> list[str]:
    """Its words, for the first core."""
    with Path("/proc/cpuinfo").open() as lines:
        return next((line for line in lines if line.startswith(field)), "").split()
