"""Runs the kernel tests as each Raspberry Pi core, under QEMU. Needs Debian 12 and qemu-user.

The first run unpacks Debian's arm64 Python and the aarch64 wheels into the cache folder.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.rigs.arm import launcher, prepare
from tests.rigs.container import CHECKOUT

BEST = {"a53": "neon", "a72": "neon-a72", "a76": "neon-dot"}
QUICK = "native_equals or extreme or threads_give or cached_load or (machine_code and yuv)"


def run_as(core, quick):
    tests = [
        "tests/kernels",
        "tests/inputs/test_resample.py",
        "-q",
        "-p",
        "no:cacheprovider",
        "--timeout=3000",
    ]
    selection = ["-k", f"({QUICK}) and not network"]
    settings = {"EDGEQ_TEST_ISA": BEST[core], "EDGEQ_TEST_EXAMPLES": "2" if quick else "6"}
    done = subprocess.run(
        [launcher(core), "-m", "pytest", *tests, *(selection if quick else [])],
        cwd=CHECKOUT,
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        text=True,
    )
    print(f"Cortex-{core.upper()}:\n{done.stdout}", flush=True)
    return done.returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer models")
    quick = parser.parse_args().quick
    prepare()
    cores = list(BEST)
    print(f"Testing as {', '.join(cores)}; each reports when it is done.", flush=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return any(list(pool.map(run_as, cores, [quick] * len(cores))))


if __name__ == "__main__":
    sys.exit(main())
