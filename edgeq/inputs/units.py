"""Catches a sample that is normalised twice, or not at all.

Either mistake leaves a model giving plausible answers that are wrong. Pixels run to 255 and
normalised values to about 3, so the values themselves show it. Inputs that may be something else
in an image's shape, such as a spectrogram, are left alone.
"""

import numpy as np

from edgeq.errors import UsageError
from edgeq.model.graph import Array
from edgeq.model.normalisation import PIXEL_STD, Normalisation
from edgeq.model.spec import TensorSpec

NORMALISED = 3  # the most that any usual normalisation makes of a pixel
_MID_GREY = 100  # or so: a mean that centres pixels
_FAR = 32  # a real value that bad calibration or a bright scene cannot explain


def require_known_scale(samples: Array, spec: TensorSpec) -> None:
    """For samples with no normalisation. Sound comes as int16, and so do other sensors' counts."""
    real_valued = spec.scale or spec.dtype.kind == "f"
    if samples.dtype == np.int16 and real_valued and not spec.image_shape:
        raise UsageError(
            f'a sample for input "{spec.name}" is int16, which may be 16-bit sound. Give --std '
            "32768 if so, or --std 1 if these are the model's real values."
        )


def require_matching_units(samples: Array, spec: TensorSpec, given: Normalisation) -> None:
    if not (image := spec.image_shape):
        return
    whole = samples.dtype.kind != "f"
    if whole and max(given.std) < 1 and 0 < min(given.mean) <= max(given.mean) < 1:
        raise UsageError(
            f"{given} is for values from 0 to 1, as torchvision has them, and these pixels run "
            "from 0 to 255. Multiply both by 255."
        )
    for_pixels = min(given.mean) >= _MID_GREY or min(given.std) >= 255
    if samples.dtype == np.int8 and for_pixels and samples.min() < 0:
        raise UsageError(
            f"a sample is int8, so it is quantized already, and {given} is for pixels. Give "
            "pixels from 0 to 255, or pass it to run()."
        )
    # The check has already held the normalisation of bytes against the input's range.
    if samples.itemsize > 1 and (image[2] == 3 or spec.holds_pixels or min(given.std) >= 127):
        _require_plausible_values(samples, spec, given)


def _require_plausible_values(samples: Array, spec: TensorSpec, given: Normalisation) -> None:
    low, high = float(samples.min()), float(samples.max())
    found = f"a sample has values from {low:.5g} to {high:.5g}"
    small = max(-low, high) <= (NORMALISED if low < 0 else 1)
    if small and min(given.std) >= PIXEL_STD and (samples % 1).any():  # else it is a black frame
        raise UsageError(
            f"{found}, so it is normalised already, and {given} would do that again. Give "
            "pixels from 0 to 255; real values need no --mean and --std."
        )
    holds = spec.real_range
    if holds and holds[1] <= NORMALISED and low >= 0 and given.span(low, high)[1] > _FAR:
        raise UsageError(
            f'{found}, like pixels, and input "{spec.name}" holds {holds[0]:.3g} to '
            f"{holds[1]:.3g}. Give the mean and std that take them there, such as --mean 0 "
            "--std 255 for 0 to 1."
        )
