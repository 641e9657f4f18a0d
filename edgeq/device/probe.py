"""Finds out what this device can run. This module imports no NumPy."""

import os
from concurrent.futures import ThreadPoolExecutor

from edgeq.device.backends import LOCAL
from edgeq.device.self_test import machine
from edgeq.preflight.capabilities import FORMAT, Capabilities

_MEMORY_STEP = 32 * 2**20  # boards of one kind differ by a few pages, and should share a profile


def probe(refresh: bool = False) -> Capabilities:
    with ThreadPoolExecutor() as pool:
        backends = tuple(pool.map(lambda each: each.profile(refresh=refresh), LOCAL.values()))
    return Capabilities(format=FORMAT, machine=machine(), memory=memory(), backends=backends)


def memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _MEMORY_STEP * _MEMORY_STEP
