"""Reads the ARM kernels' hottest loops for typical layers: instructions, spills, and cycles.

    python benchmarks/hot_loops.py [--show]

Cycles are llvm-mca's estimate for data in L1 (Debian's llvm-19). This runs on any host.
"""

import argparse
import re
import subprocess

import llvmlite.binding as llvm
import numpy as np

from edgeq.codegen.emit import target_machine
from edgeq.codegen.isa import ISAS
from edgeq.lowering.lower import lower
from edgeq.model.builder import GraphBuilder
from edgeq.runtime.native.plan import KernelPlan
from edgeq.runtime.native.prepare import prepare

# LLVM's own cortex-a76 is a copy of the A57's model, and the Neoverse N1 is the A76's twin.
CORES = {
    "A53": ("neon", "cortex-a53"),
    "A72": ("neon", "cortex-a72"),
    "A76": ("neon-dot", "neoverse-n1"),
}
# Image side, input and output channels (0 for depthwise), window and stride.
LAYERS = {
    "3x3 first layer": (96, 3, 32, 3, 2),
    "3x3, 32 to 32": (16, 32, 32, 3, 1),
    "1x1, 16 to 96": (56, 16, 96, 1, 1),
    "1x1, 384 to 64": (14, 384, 64, 1, 1),
    "depthwise 3x3": (28, 192, 0, 3, 1),
    "depthwise 3x3, stride 2": (56, 144, 0, 3, 2),
    "depthwise 5x5": (20, 240, 0, 5, 1),
}
MULTIPLY_ADDS = {"sdot": 16, "smull": 8, "smull2": 8, "smlal": 8, "smlal2": 8}


def assembly(isa, side, depth, channels, size, stride):
    random, b = np.random.default_rng(0), GraphBuilder()
    x = b.input((1, side, side, depth), "int8", 0.02, -128)
    shape = (channels, size, size, depth) if channels else (1, size, size, depth)
    scales = random.uniform(0.001, 0.004, channels or depth)
    weights = b.constant(
        random.integers(-127, 128, shape), "int8", scales, axis=0 if channels else 3
    )
    y = b.conv(x, weights, depthwise=not channels, stride=stride, scale=0.02, zero_point=-128)
    code = KernelPlan(prepare(lower(b.graph(y)), isa), isa, 1).stages[-1][0][-1].code
    return target_machine(isa).emit_assembly(llvm.parse_assembly(code.text("kernel")))


def multiply_adds(loop):
    return sum(MULTIPLY_ADDS.get(line.split()[0], 0) for line in loop)


def hottest_loop(text):
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+?\tb\.\w+\t\1\n)", text, re.MULTILINE)
    bodies = ([line for line in body.splitlines() if "//" not in line] for _, body in loops)
    return max(bodies, key=multiply_adds)


def cycles(loop, cpu):
    command = ["llvm-mca-19", "-mtriple=aarch64", f"-mcpu={cpu}", "-iterations=100", "-all-views=0"]
    report = subprocess.check_output([*command, "-summary-view"], input="\n".join(loop), text=True)
    return int(re.search(r"Total Cycles:\s+(\d+)", report)[1]) / 100


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--show", action="store_true", help="print each loop too")
    show = parser.parse_args().show
    print(f"{'per 16 multiply-adds':28}{'instructions':>13}{'cycles':>8}{'spills':>8}")
    for core, (isa, cpu) in CORES.items():
        for name, layer in LAYERS.items():
            loop = hottest_loop(assembly(ISAS[isa], *layer))
            work, spills = multiply_adds(loop) / 16, sum("[sp" in line for line in loop)
            print(
                f"{core} {name:24}{len(loop) / work:13.2f}{cycles(loop, cpu) / work:8.2f}{spills:8}"
            )
            if show:
                print(*loop, sep="\n")


if __name__ == "__main__":
    main()
