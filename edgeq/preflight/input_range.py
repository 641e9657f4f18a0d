"""Compares the range that an image input was calibrated on with its declared normalisation.

A wider range costs resolution, which a model survives until most is lost: Ultralytics once
calibrated every export on five times its range. A narrower one may only mean dim samples, unless it
is itself the range of another normalisation.
"""

from edgeq.errors import Finding
from edgeq.model.normalisation import PIXEL_STD, Normalisation
from edgeq.model.spec import TensorSpec

_SLACK = 0.25  # the share of either range that may lie outside the other
_MOSTLY = 0.9
_HALF_THE_BITS = 1 / 16


def input_range(spec: TensorSpec, declared: Normalisation) -> Finding | None:
    if not (holds := spec.real_range) or not (image := spec.image_shape):
        return None
    for_pixels = min(declared.std) >= PIXEL_STD
    if not (for_pixels or spec.holds_pixels or image[2] == 3):
        return None  # a spectrogram, say, whose samples have no known bounds
    pixels = declared.span(0, 255)
    clipped, unused = _mismatch(pixels, holds)
    # Symmetric quantization mirrors the range that it saw.
    reach = max(map(abs, pixels))
    mirrored = spec.zero_point == 0 and _mismatch((-reach, reach), holds)[1] <= _SLACK
    if clipped > _SLACK:
        effect = f"{clipped:.0%} of that is clipped"
        in_unit_range = max(_mismatch(declared.span(0, 1), holds)) <= _SLACK
        might_be_floats = in_unit_range and declared != Normalisation()
        certain = (spec.holds_pixels or clipped > _MOSTLY) and not might_be_floats
    elif unused > _SLACK and not (mirrored and spec.dtype.itemsize > 1):
        effect, certain = f"they use {1 - unused:.1%} of its steps", 1 - unused < _HALF_THE_BITS
    else:
        return None
    message = (
        f"it was calibrated on {holds[0]:.3g} to {holds[1]:.3g}, but {declared} makes pixels "
        f"{pixels[0]:.3g} to {pixels[1]:.3g}: {effect}"
    )
    fix = (
        "Give the mean and std of its training (none, if samples are already real values), "
        "or quantize again on normalised samples."
    )
    if not certain and clipped <= _SLACK:
        fix = "If that is how it was trained, it works, and quantizing again may improve it."
    place = f'input "{spec.name}"'
    return Finding("error" if certain else "warning", "input-range", place, message, fix)


def _mismatch(samples: tuple[float, float], holds: tuple[float, float]) -> tuple[float, float]:
    """The share of each range that lies outside the other."""
    low, high = min(samples[0], 0), max(samples[1], 0)  # a quantized range always includes zero
    overlap = max(min(high, holds[1]) - max(low, holds[0]), 0)
    return 1 - overlap / ((high - low) or 1), 1 - overlap / (holds[1] - holds[0])
