import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from edgeq.agent.client import translated
from edgeq.inputs.encode import encode, quantize
from edgeq.model.normalisation import Normalisation
from edgeq.model.spec import dequantize
from edgeq.runtime.runner import Runner, TensorSpec

PIXELS = np.random.default_rng(0).integers(0, 256, (1, 6, 6, 3)).astype(np.uint8)
NORMALISATIONS = [
    Normalisation.of(0, 255),
    Normalisation.of(127.5, 127.5),
    Normalisation.of((110, 120, 130), (140, 150, 160)),
]


class Mirror(Runner):
    """Answers with the pixels that it was shown, divided by 255."""

    backend = "mirror"

    def __init__(self, dtype, normalisation, steps, zero_points):
        dtype, middle = np.dtype(dtype), 128 * (dtype == "uint8")
        specs = [
            TensorSpec(
                name, PIXELS.shape, dtype, *([] if dtype.kind == "f" else [1 / n, middle + z])
            )
            for name, n, z in zip("xy", steps, zero_points, strict=True)
        ]
        super().__init__(specs[:1], specs[1:])
        self.normalisation = normalisation

    def run(self, x):
        pixels = dequantize(x, self.inputs[0]) * self.normalisation.std + self.normalisation.mean
        return [quantize(pixels / 255, self.outputs[0])]


calibrations = st.tuples(
    st.sampled_from(NORMALISATIONS),
    st.tuples(*[st.sampled_from([80, 100])] * 2),
    st.tuples(*[st.sampled_from([-20, 0, 20])] * 2),
)


@given(st.sampled_from(["int8", "uint8", "int16", "float32"]), calibrations, calibrations)
def test_an_app_that_knows_only_the_old_scales_gets_the_right_values(dtype, old, new):
    known, serving = Mirror(dtype, *old), Mirror(dtype, *new)
    x = encode(PIXELS, known.inputs[0], known.normalisation)
    (y,) = translated(serving, known)(x)
    assert y.dtype == dtype
    four_roundings = 1e-5 if dtype == "float32" else 4 * 0.5 / 80
    assert np.abs(dequantize(y, known.outputs[0]) - PIXELS / 255).max() <= four_roundings
