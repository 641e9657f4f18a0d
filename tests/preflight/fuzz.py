"""Feeds mutated models to the reader, the check and the lowering, under a memory cap.

    python -m tests.preflight.fuzz --count 100000

Anything but a report is a fault: a traceback, a warning, a crash, a hang, or running out of memory.
"""

import argparse
import faulthandler
import os
import resource
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

os.environ.setdefault(
    "OPENBLAS_NUM_THREADS", "1"
)  # its threads' stacks would count against the cap

import msgspec

from edgeq.model.describe import describe
from edgeq.preflight.check import Preflight
from edgeq.preflight.profiles import PROFILES
from tests.support import demo
from tests.support.models import healthy
from tests.support.mutate import mutant

MEMORY_CAP = 2**30
HANG_SECONDS = 10  # of processor time, so that a busy machine does not fake one


def examine(data):
    """All that `check` and `inspect` do with a file. Returns "ok" or why it was refused."""
    with warnings.catch_warnings(action="error"):
        preflight = Preflight(data)
        if preflight.graph:
            msgspec.json.encode(describe(preflight.graph))
        reports = [preflight.report(PROFILES[name]) for name in ("pi5", "coral-usb", "cortex-m4")]
    return f"ok on {reports[0].backend}" if reports[0].ok else reports[0].findings[0].code


def _hung(*_):
    raise TimeoutError(f"still working after {HANG_SECONDS} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "models", nargs="*", type=Path, help="mutate these instead of the project's"
    )
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0, help="the first mutant's seed")
    args = parser.parse_args()
    models = [path.read_bytes() for path in args.models] or [
        *healthy().values(),
        demo.V1.read_bytes(),
    ]
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    faulthandler.enable()
    signal.signal(signal.SIGPROF, _hung)
    outcomes, faults, slowest = Counter(), Counter(), (0.0, 0)
    for done, seed in enumerate(range(args.first, args.first + args.count), 1):
        data = mutant(seed, models)
        signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
        start = time.process_time()
        try:
            outcomes[examine(data)] += 1
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            faults[kind := (type(error), frame.filename, frame.lineno)] += 1
            if faults[kind] == 1:
                print(f"\nseed {seed}: {traceback.format_exc(limit=-3)}", file=sys.stderr)
        signal.setitimer(signal.ITIMER_PROF, 0)
        slowest = max(slowest, (time.process_time() - start, seed))
        if done % 1000 == 0:
            print(f"\r{done:,} of {args.count:,}", end="", file=sys.stderr)
    print(file=sys.stderr)
    for outcome, count in outcomes.most_common():
        print(f"{count:8,}  {outcome}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(
        f"{faults.total()} faults; slowest {slowest[0]:.2f} s (seed {slowest[1]}); peak {peak} MiB"
    )
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
