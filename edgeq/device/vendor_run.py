"""Runs a model once on the vendor's runtime in a child process, before this one trusts it.

The check knows what runtimes get wrong silently, but not every condition of their hundreds of
kernels, and those abort or read out of bounds on some models. A pass is cached.
"""

import hashlib
import sys

from edgeq.child import run_module
from edgeq.device.self_test import cache_entry, remember
from edgeq.errors import Finding, ModelRejected
from edgeq.runtime import vendor
from edgeq.runtime.tflite import TFLiteRunner, refusal


def try_on_vendor(data: bytes) -> tuple[Finding, ...]:
    """What went wrong, if anything."""
    entry = cache_entry("vendor-run", [str(vendor.package())], hashlib.sha256(data).hexdigest())
    if entry.exists():
        return ()
    outcome = run_module(__name__, stdin=data)
    if outcome.failure:
        return refusal(f"{outcome.failure} on it").findings
    if outcome.lines:
        return refusal(outcome.lines[-1]).findings
    remember(entry, b"")
    return ()


def _run_once(data: bytes) -> None:
    runner = TFLiteRunner(data)
    if any(spec.has_free_size for spec in runner.inputs):
        return  # only its caller knows a size that works
    try:
        runner.run(*(spec.filled(1) for spec in runner.inputs))
    except ModelRejected:  # 1 may be no valid index, as 0 may be no valid divisor
        runner.reset()
        runner.run(*(spec.filled(0) for spec in runner.inputs))


if __name__ == "__main__":
    try:
        _run_once(sys.stdin.buffer.read())
    except ModelRejected as refused:
        print(refused.findings[0].message.removeprefix("the TFLite runtime "))
