"""Finds out what this device can run, by running known-answer models on each backend.

That happens in child processes, because a broken runtime can take its process with it, and is
cached until edgeq, NumPy, the runtime or the CPU changes. This module imports no NumPy.
"""

import json
import os
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from edgeq.child import run_module
from edgeq.codegen.cpu import instruction_set
from edgeq.device.profiles import edgetpu_backend, own_backend, vendor_backend
from edgeq.device.results import cache_entry, remember
from edgeq.preflight.capabilities import BACKENDS, FORMAT, Backend, Capabilities
from edgeq.runtime import vendor
from edgeq.runtime.edgetpu import find_tpus

OWN_FEATURES = (
    *("int4", "int8", "uint8", "accumulator-overflow", "large-multiplier", "no-bias"),
    *("per-channel-dense", "stray-axis", "weight-minus-128", "weight-zero-point"),
)
VENDOR_FEATURES = (
    *OWN_FEATURES,
    *("int16", "float32", "hybrid", "hybrid-int4-conv", "hybrid-per-channel-dense"),
    *("hybrid-per-channel-matmul", "int16-int4", "int16-int4-depthwise", "int8-uint8"),
    *("uint8-int8", "per-channel-lookup", "per-channel-matmul", "per-channel-uint8"),
)
_MEMORY_STEP = 32 * 2**20  # boards of one kind differ by a few pages, and should share a profile


def probe(refresh: bool = False) -> Capabilities:
    with ThreadPoolExecutor() as pool:
        found = {b.name: b for b in pool.map(lambda n: probed(n, refresh), BACKENDS[1:])}
    backends = (edgetpu_backend(found["tflite"] if find_tpus() else None), *found.values())
    return Capabilities(format=FORMAT, machine=machine(), memory=memory(), backends=backends)


def backend_to_load(name: str) -> Backend:
    """As the probe has it, but taking the own kernels on trust, so that a first load is quick."""
    if name == "edgetpu":
        return edgetpu_backend(probed("tflite") if find_tpus() else None)
    return probed(name) if name == "tflite" else _own(name)


def probed(name: str, refresh: bool = False) -> Backend:
    package = vendor.package()
    if name == "tflite" and package is None:
        return Backend(name, problem=vendor.NOT_INSTALLED)
    if name != "tflite" and (declared := _own(name)).problem:
        return declared
    packages = [__name__, "numpy", str(package) if name == "tflite" else "llvmlite"]
    entry = cache_entry("probe", packages, name, machine(), instruction_set())
    if not refresh:
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(entry.read_bytes(), type=Backend)
    backend, lasting = _examine_vendor() if name == "tflite" else _examine_own(name)
    if lasting:
        remember(entry, msgspec.json.encode(backend))
    return backend


def machine() -> str:
    """A 32-bit system on a 64-bit Pi kernel says aarch64 too."""
    name = platform.machine()
    return "armv7l" if name == "aarch64" and sys.maxsize < 2**32 else name


def memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _MEMORY_STEP * _MEMORY_STEP


def _own(name: str) -> Backend:
    return own_backend(name, instruction_set() if name == "native" else "")


def _examine_own(name: str) -> tuple[Backend, bool]:
    """The backend, and whether that is worth caching. One model holds all the features."""
    outcome = run_module("edgeq.device.examine", name, ",".join(OWN_FEATURES))
    if outcome.lines == ["true"]:
        return _own(name), True
    how = outcome.failure or "gave a wrong answer"
    problem = f"its self-test {how}: {outcome.last_words}".rstrip(": ")
    return replace(_own(name), problem=problem), False


def _examine_vendor() -> tuple[Backend, bool]:
    questions = ["runtime", "versions", *VENDOR_FEATURES]
    answers: list[Any] = []
    lasting = True
    while len(answers) < len(questions):
        outcome = run_module("edgeq.device.examine", "tflite", *questions[len(answers) :])
        answers += map(json.loads, outcome.lines)
        if len(answers) < 2:
            problem = f"the runtime {outcome.failure} on starting: {outcome.last_words}"
            return Backend("tflite", problem=problem.rstrip(": ")), False
        if len(answers) < len(questions):  # that feature brought it down; carry on after it
            answers.append(False)
            lasting &= not outcome.disturbed
    lacks = [name for name, right in zip(VENDOR_FEATURES, answers[2:], strict=True) if not right]
    return vendor_backend(answers[0], answers[1], lacks, machine()), lasting
