import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from edgeq.errors import UsageError
from edgeq.inputs import encode
from edgeq.model.normalisation import Normalisation
from edgeq.model.spec import TensorSpec

PIXELS = np.random.RandomState(0).randint(0, 256, (4, 6, 3)).astype(np.uint8)


def spec(shape=(1, 4, 6, 3), dtype="float32", scale=None, zero_point=0):
    return TensorSpec("t", shape, np.dtype(dtype), scale, zero_point)


def encode_sample(*arguments):
    return encode.encode_sample(*arguments)[0]


def read_pixels(image, like):
    return encode_sample(image, spec(like.shape, "uint8"), None)[0]


@given(st.floats(0, 255), st.floats(1, 300), st.floats(0.002, 1), st.integers(-128, 127))
def test_encoding_follows_the_formula(mean, std, scale, zero_point):
    wanted = ((PIXELS.astype(float) - mean) / std / scale + zero_point).clip(-128, 127)
    target = spec((1, 1, 4, 6, 3), "int8", scale, zero_point)  # no image, so any values will do
    for sample in (PIXELS, PIXELS.astype(np.float32)):
        got = encode_sample(sample, target, Normalisation.of(mean, std))
        assert got.dtype == np.int8
        assert abs(got[0] - wanted).max() < 0.52


def test_channels_first_with_a_mean_for_each_channel():
    got = encode_sample(PIXELS, spec((1, 3, 4, 6)), Normalisation.of([10, 20, 30], 2))
    assert got.flags.c_contiguous
    assert np.array_equal(got[0], ((PIXELS - np.array([10.0, 20, 30])) / 2).transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("dtype", "scale", "zero_point", "shift"),
    [
        ("uint8", 1 / 128, 128, 0),
        ("int8", 1 / 255, -128, -128),
        ("int8", 2 / 255, -1, -128),
        ("uint8", None, 0, 0),
    ],
)
def test_a_range_that_pixels_fill_needs_no_normalisation(dtype, scale, zero_point, shift):
    got = encode_sample(PIXELS, spec(dtype=dtype, scale=scale, zero_point=zero_point), None)
    assert np.array_equal(got[0], PIXELS.astype(int) + shift)


@pytest.mark.parametrize("target", [spec(), spec(dtype="int8", scale=0.0186, zero_point=-14)])
def test_any_other_is_asked_for(target):
    with pytest.raises(UsageError, match="--mean"):
        encode_sample(PIXELS, target, None)


def test_without_normalisation_floats_are_real_and_the_inputs_own_type_is_quantized():
    target = spec((1, 3), "int8", 0.5, 1)
    assert encode_sample([1.0, -2.0, 900.0], target, None).tolist() == [[3, -3, 127]]
    assert encode_sample(np.array([1, 2, 3], np.int8), target, None).tolist() == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        (np.zeros((5, 5, 3)), r"\[5, 5, 3\] does not fit"),
        (np.full((4, 6, 3), np.nan), "NaN"),
        (None, "numbers"),
    ],
)
def test_a_sample_that_cannot_be_used_is_explained(sample, words):
    with pytest.raises(UsageError, match=words):
        encode_sample(sample, spec(dtype="int8", scale=0.1), None)


def test_an_array_of_pixels_is_resized():
    got = encode_sample(np.full((50, 70), 51, np.uint8), spec(), Normalisation.of(0, 255))
    assert np.allclose(got, np.full((1, 4, 6, 3), 0.2))


def test_images_come_out_upright_opaque_and_in_8_bits(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "turned.png", exif=turned)
    assert np.array_equal(read_pixels(tmp_path / "turned.png", spec()), PIXELS)

    Image.fromarray(np.dstack([PIXELS, np.zeros((4, 6), np.uint8)])).save(tmp_path / "clear.png")
    assert (read_pixels(tmp_path / "clear.png", spec()) == 255).all()

    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save(tmp_path / "deep.png")
    assert np.array_equal(read_pixels(tmp_path / "deep.png", spec((1, 4, 6, 1))), PIXELS[..., :1])

    Image.fromarray(PIXELS[..., 0]).save(tmp_path / "grey.bmp")
    assert np.array_equal(read_pixels(tmp_path / "grey.bmp", spec()), PIXELS[..., [0, 0, 0]])


def test_an_image_of_32_bit_integers_holds_pixels():
    image = Image.fromarray(PIXELS[..., 0].astype(np.int32))
    assert np.array_equal(read_pixels(image, spec((1, 4, 6, 1))), PIXELS[..., :1])


def test_a_damaged_image_is_explained(tmp_path):
    Image.fromarray(np.tile(PIXELS, (20, 20, 1))).save(tmp_path / "a.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:2000])
    (tmp_path / "text.png").write_text("hello")
    for name, words in (
        ("cut.jpg", "is damaged"),
        ("text.png", "is no image"),
        ("no.png", "cannot be read"),
    ):
        with pytest.raises(UsageError, match=words):
            read_pixels(tmp_path / name, spec())


UNIT = spec(dtype="int8", scale=1 / 255, zero_point=-128)


@pytest.mark.parametrize(
    ("sample", "target", "mean", "std", "words"),
    [
        (PIXELS.astype(np.float32), UNIT, None, None, "like pixels"),
        (PIXELS * 0.9, spec(dtype="int8", scale=0.0186, zero_point=-14), 0.5, 0.2, "like pixels"),
        (PIXELS.astype(np.uint16) * 257, UNIT, 0, 255, "like pixels"),
        (PIXELS.view(np.int8), spec(), 127.5, 127.5, "quantized already"),
        (PIXELS / 255, UNIT, 0, 255, "normalised already"),
        (PIXELS / 127.5 - 1, spec(), 127.5, 127.5, "normalised already"),
        (PIXELS, spec(), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225], "Multiply both by 255"),
    ],
)
def test_an_image_normalised_twice_or_never_is_refused(sample, target, mean, std, words):
    with pytest.raises(UsageError, match=words):
        encode_sample(sample, target, Normalisation.of(mean, std))


@pytest.mark.parametrize(
    ("sample", "target", "mean", "std", "first"),
    [
        (np.ones((4, 6, 3)), UNIT, 0, 255, -127),  # a black frame
        (np.full((4, 6, 3), 4.0), UNIT, None, None, 127),  # brighter than its calibration
        (np.full((4, 6, 3), 0.75), spec(), 0.5, 0.5, 0.5),
        (np.full((4, 6, 1), 200.0), spec((1, 4, 6, 1), "int8", 0.02), None, None, 127),  # a bang
        (np.full((4, 6, 1), 0.5), spec((1, 4, 6, 1)), 0, 32, 1 / 64),  # and silence
    ],
)
def test_samples_that_are_merely_unusual_go_through(sample, target, mean, std, first):
    assert encode_sample(sample, target, Normalisation.of(mean, std)).flat[0] == first
