"""Turns samples into a model's input: layout, normalisation and quantization."""

import itertools
from functools import lru_cache
from math import gcd, prod
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from edgeq.errors import UsageError
from edgeq.inputs.frame import Frame
from edgeq.inputs.framing import WHOLE, Fit, Framing, Photo, Size, wanted_size
from edgeq.inputs.units import NORMALISED, require_known_scale, require_matching_units
from edgeq.model.graph import Array, Shape
from edgeq.model.normalisation import Normalisation
from edgeq.model.spec import TensorSpec

if TYPE_CHECKING:
    from edgeq.inputs.resample import Resampler

_MOST_RESAMPLERS = 32
_RESAMPLERS: dict[object, tuple["Resampler", Shape]] = {}  # with the shape of the input


def encode_sample(
    sample: Any, spec: TensorSpec, normalisation: Normalisation | None, fit: Fit = "stretch"
) -> tuple[Array, Framing]:
    """One array, PIL image or image file as the model's input, and where a picture went in it."""
    if spec.is_text:
        return np.array(sample, ndmin=len(spec.shape)), WHOLE
    if isinstance(sample, Frame):
        return _encode_frame(sample, sample.size, spec, normalisation, fit)
    if _is_picture(sample):
        return _encode_frame(*_opened(sample, spec), spec, normalisation, fit)
    array = np.asarray(sample)
    if array.dtype.kind not in "buif":
        raise UsageError(f"a sample is an image or an array of numbers, not of {array.dtype}.")
    arranged = arrange(array, spec)
    if (
        is_image(array)
        and spec.image_shape
        and (arranged is None or array.shape == spec.image_shape)
    ):
        transparent = array.shape[2:] == (4,) and spec.image_shape[2] != 4
        frame = _opened(array, spec)[0] if transparent else Frame.of(array)
        return _encode_frame(frame, frame.size, spec, normalisation, fit)
    if arranged is None:
        raise _misfit(array.shape, spec)
    return encode(arranged, spec, normalisation), WHOLE


def _misfit(shape: Shape, spec: TensorSpec) -> UsageError:
    return UsageError(
        f'a sample of shape {list(shape)} does not fit input "{spec.name}", {spec}. '
        "Give one sample at a time; only uint8 images are resized."
    )


def _encode_frame(
    frame: Frame, original: Size, spec: TensorSpec, normalisation: Normalisation | None, fit: Fit
) -> tuple[Array, Framing]:
    """`original` is the picture's size before it was shrunk to this frame."""
    plane = frame.planes[0]
    key = (frame.colours, plane.shape, plane.strides[0], original, spec, normalisation, fit)
    if not (known := _RESAMPLERS.get(key)):
        if len(_RESAMPLERS) >= _MOST_RESAMPLERS:
            _RESAMPLERS.clear()
        known = _RESAMPLERS[key] = _resampler(frame, original, spec, normalisation, fit)
    resampler, shape = known
    if resampler not in frame.encoded:
        frame.encoded[resampler] = resampler(frame).reshape(shape)
    return frame.encoded[resampler], resampler.framing


def _resampler(
    like: Frame, original: Size, spec: TensorSpec, normalisation: Normalisation | None, fit: Fit
) -> tuple["Resampler", Shape]:
    from edgeq.inputs.resample import Resampler  # not needed by a caller who only runs tensors

    height, width, channels = wanted_size(spec)
    framing = Framing.of(original, (height or original[0], width or original[1]), fit)
    first, shape = spec.channel_axis == 1, (*framing.canvas, channels)
    result = (1, channels, *framing.canvas) if first else (1, *shape)[: len(spec.shape)]
    if not spec.accepts(result):
        raise _misfit(shape, spec)
    every = np.tile(np.arange(256, dtype=np.uint8), (1, channels, 1, 1))
    levels = encode(every if first else np.moveaxis(every, 1, 3), spec, normalisation)
    tables = levels[0, :, 0] if first else levels[0, 0].T
    return Resampler(like, framing, fit, tables, first), result


def _is_picture(sample: Any) -> bool:
    return isinstance(sample, str | PathLike | Photo | Frame) or hasattr(sample, "getbands")


def is_raw(sample: Any, sound: bool) -> bool:
    """Whether it is 16-bit sound, or pixels from 0 to 255, as opposed to real or stored values."""
    if _is_picture(sample):
        return True
    array = np.asarray(sample)
    if array.dtype.kind == "f":
        return not sound and bool(array.max(initial=0) > NORMALISED)
    return array.dtype != np.int8


def arrange(sample: Array, spec: TensorSpec) -> Array | None:
    """One sample in the input's shape and channel order, or None if it has another size."""
    if spec.channel_axis == 1 and _squeezed(sample.shape) == _squeezed(spec.image_shape or ()):
        return np.moveaxis(sample.reshape(1, *spec.image_shape or ()), 3, 1)
    if spec.accepts(sample.shape):
        return sample
    if spec.accepts((1, *sample.shape)):
        return sample[None]
    ours, theirs = _squeezed(sample.shape), _squeezed(spec.shape)
    flat = min(len(ours), len(theirs)) <= 1 and sample.size == prod(spec.shape)
    return sample.reshape(spec.shape) if ours == theirs or flat else None


def encode(samples: Array, spec: TensorSpec, normalisation: Normalisation | None) -> Array:
    """Normalise and quantize. `samples` is laid out as the input is, with any batch size.

    With no normalisation, floats are real values, and the input's own signed type is taken as
    already quantized. Pixels need one, unless the input's range gives it away.
    """
    if normalisation is None:
        if samples.dtype == spec.dtype and (samples.dtype != np.uint8 or not spec.image_shape):
            return np.asarray(samples, order="C")
        require_known_scale(samples, spec)
        pixels = samples.dtype == np.uint8 or (samples.dtype.kind in "iu" and spec.image_shape)
        normalisation = pixel_normalisation(spec) if pixels else Normalisation()
    require_matching_units(samples, spec, normalisation)
    if samples.dtype == np.uint8 and spec.dtype.itemsize == normalisation.channels == 1:
        stored = bytearray(samples.tobytes()).translate(_byte_table(spec, normalisation))
        return np.frombuffer(stored, spec.dtype).reshape(samples.shape)
    return quantize(normalise(samples, spec, normalisation), spec)


def normalise(samples: Array, spec: TensorSpec, normalisation: Normalisation) -> Array:
    """Real values."""
    if normalisation == Normalisation():
        return samples
    shape = (-1, 1, 1) if spec.channel_axis == 1 else (-1,)
    if normalisation.channels not in (1, *samples.shape[-len(shape) :][:1]):
        raise UsageError(
            f'{normalisation} is for {normalisation.channels} channels, but input "{spec.name}" '
            f"is {spec}. Give one value, or one for each channel."
        )
    mean, std = (
        np.array(v, np.float32).reshape(shape) for v in (normalisation.mean, normalisation.std)
    )
    real: Array = (samples - mean) / std
    return real.reshape(samples.shape)


def quantize(real: Array, spec: TensorSpec) -> Array:
    if spec.dtype.kind in "iu" and (spec.scale or real.dtype.kind == "f"):
        if np.isnan(real).any():
            raise UsageError(f'a sample for input "{spec.name}" holds NaN. Fill in missing values.')
        real = np.rint(real / np.float32(spec.scale or 1)) + spec.zero_point
    if spec.dtype.kind in "iu":
        limits = np.iinfo(spec.dtype)
        real = np.clip(real, spec.dtype.type(limits.min), spec.dtype.type(limits.max))
    return np.asarray(real, spec.dtype, order="C")


def pixel_normalisation(spec: TensorSpec) -> Normalisation:
    """What an input that declares no normalisation must want for pixels, or a request for one."""
    if spec.scale is None and spec.dtype.kind in "iu" and spec.dtype != np.int8:
        return Normalisation()
    if spec.scale and spec.holds_pixels:
        return Normalisation((spec.zero_point - np.iinfo(spec.dtype).min,), (1 / spec.scale,))
    holds = "{:.3g} to {:.3g}".format(*spec.real_range) if spec.real_range else spec.dtype.name
    raise UsageError(
        f'the model does not say how to normalise pixels for input "{spec.name}" ({holds}), and a '
        "wrong guess gives plausible wrong answers. Give the mean and std of its training, such "
        "as --mean 0 --std 255 for 0 to 1, or --mean 127.5 --std 127.5 for -1 to 1."
    )


@lru_cache(maxsize=16)
def _byte_table(spec: TensorSpec, normalisation: Normalisation) -> bytes:
    return quantize(normalise(np.arange(256, dtype=np.uint8), spec, normalisation), spec).tobytes()


def _opened(image: Any, spec: TensorSpec) -> tuple[Frame, Size]:
    from edgeq.inputs.images import open_for  # Pillow is slow to import

    return open_for(image, spec)


def is_image(array: Array) -> bool:
    """Whether it can be taken for pixels, [height, width] or [height, width, channels]."""
    laid_out = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
    return laid_out and array.dtype == np.uint8 and array.size > 0


def spread_step(size: int, most: int) -> int:
    """A step that takes at most `most` of a tensor's values, from every column and channel."""
    return next(n for n in itertools.count(-(-size // most) or 1) if gcd(n, size or 1) == 1)


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
