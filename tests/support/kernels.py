"""What the kernel tests share."""

import os

import numpy as np

from edgeq.codegen.cpu import instruction_sets

EXAMPLES = int(os.environ.get("EDGEQ_TEST_EXAMPLES", "6"))
OWN_ISAS = list(instruction_sets())
# For `Guarded`, which can stand in for AVX-512.
ISAS = os.environ.get("EDGEQ_TEST_ISA", "").split() or (
    ["avx2", "avx512-vbmi-narrowed"] if OWN_ISAS == ["avx2"] else OWN_ISAS
)


def assert_same(found, wanted):
    for got, want in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
