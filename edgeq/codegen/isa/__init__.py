"""The instruction sets, by the names that `cpu.instruction_set` gives."""

from edgeq.codegen.isa.avx2 import Avx2
from edgeq.codegen.isa.avx512 import Avx512, Avx512Vbmi
from edgeq.codegen.isa.base import Isa
from edgeq.codegen.isa.neon import Neon, NeonA72, NeonDirect
from edgeq.codegen.isa.neon_dot import NeonDot

ISAS: dict[str, Isa] = {
    "neon": Neon(),
    "neon-a72": NeonA72(),
    "neon-direct": NeonDirect(),
    "neon-dot": NeonDot(),
    "avx2": Avx2(),
    "avx512": Avx512(),
    "avx512-vbmi": Avx512Vbmi(),
}
