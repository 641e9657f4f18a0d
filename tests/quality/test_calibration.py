import msgspec
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from edgeq.errors import UsageError
from edgeq.model.normalisation import Normalisation
from edgeq.quality.quantizing.calibration import calibrate, merge_files
from edgeq.quality.quantizing.ranges import METHODS, choose_range
from edgeq.quality.quantizing.statistics import Observer, read_statistics, save_statistics
from edgeq.samples.samples import Samples
from edgeq.tasks.usage import Given
from tests.support import demo

PIXELS = Given(Normalisation.of(0, 255))
tensors = st.lists(
    arrays(np.float32, 6, elements=st.floats(width=32, allow_nan=False, allow_infinity=False)),
    min_size=1,
    max_size=3,
)


def observed(samples):
    observer = Observer("t")
    for values in samples:
        observer.observe(np.asarray(values, np.float32))
    return observer.result()


@given(tensors, tensors)
@example([[1e27] * 6], [[-1e-21] * 6])
def test_merged_histograms_equal_one_pass_over_everything(here, there):
    observer = Observer("t")
    observer.absorb(observed(here))
    observer.absorb(observed(there))
    merged, whole = observer.result(), observed(here + there)
    for field in "counts", "zeros", "exponent", "minimum", "maximum":
        assert getattr(merged, field) == getattr(whole, field)
    assert sum(whole.counts) + whole.zeros == 6 * len(here + there)


@given(tensors, st.sampled_from(METHODS))
def test_every_range_holds_zero_and_no_more_than_was_seen(samples, method):
    low, high = choose_range(observed(samples), len(samples), method)
    assert min(np.min(samples), 0) <= low <= 0 <= high <= max(np.max(samples), 0)


def test_min_max_and_average():
    activation = observed([[-1, 2], [-3, 8]])
    assert choose_range(activation, 2, "min-max") == (-3, 8)
    assert choose_range(activation, 2, "average") == (-2, 5)


HEAVY_TAILED = np.random.default_rng(0).laplace(size=2_000_000).astype(np.float32)


def test_percentiles_agree_with_numpy():
    chosen = choose_range(observed([HEAVY_TAILED]), 1, "percentile", 99.9)
    assert chosen == pytest.approx(np.percentile(HEAVY_TAILED, [0.1, 99.9]), abs=0.01)


def test_mse_has_the_least_real_error():
    def error(method):
        low, high = choose_range(observed([HEAVY_TAILED]), 1, method)
        step = (high - low) / 255
        return np.mean((np.rint(HEAVY_TAILED.clip(low, high) / step) * step - HEAVY_TAILED) ** 2)

    assert error("mse") < 0.8 * error("min-max")
    assert error("mse") < error("percentile")


def test_sites_calibrate_together_without_sharing_images(tmp_path):
    model, paths = demo.FLOAT.read_bytes(), [tmp_path / "a.json", tmp_path / "b.json"]
    sites = demo.IMAGES[:20] // 4, demo.IMAGES[20:50]
    for images, path in zip(sites, paths, strict=True):
        save_statistics(calibrate(model, Samples((images,)), PIXELS), path)
    merged, whole = (
        merge_files(paths, model),
        calibrate(model, Samples((np.vstack(sites),)), PIXELS),
    )
    assert merged.samples == 50
    for index, activation in whole.activations.items():
        for method in METHODS:
            chosen = choose_range(merged.activations[index], 50, method)
            assert chosen == pytest.approx(choose_range(activation, 50, method))
    with pytest.raises(UsageError, match="another model"):
        merge_files(paths, model + b"another")


def test_a_few_samples_are_drawn_from_all_over_a_sorted_set():
    chosen = Samples((np.arange(1000),)).spread(100)
    assert len(set(chosen)) == 100
    assert len({index // 100 for index in chosen}) == 10


def test_only_a_float_model_on_finite_samples_is_calibrated():
    with pytest.raises(UsageError, match="already quantized"):
        calibrate(demo.V2.read_bytes(), Samples((demo.IMAGES,)), PIXELS)
    with pytest.raises(UsageError, match="infinite or NaN"):
        calibrate(demo.FLOAT.read_bytes(), Samples((demo.IMAGES[:1] * np.nan,)), PIXELS)


def test_format_1_stays_readable_and_others_are_refused(tmp_path):
    activation = {"name": "x", "minimum": 0, "maximum": 0.5, "sum_of_minima": 0}
    activation |= {"sum_of_maxima": 0.5, "zeros": 3, "exponent": 0}
    activation["counts"] = [0] * 3072 + [1] + [0] * 1023
    saved = {"version": 1, "model_sha256": "00", "samples": 1, "activations": {"0": activation}}
    path = tmp_path / "s.json"
    path.write_bytes(msgspec.json.encode(saved))
    assert choose_range(read_statistics(path).activations[0], 1, "percentile") == (0, 0.5)
    for content, words in (b'{"version": 2}', "Upgrade edgeq"), (b"PK\x03", "no calibration"):
        path.write_bytes(content)
        with pytest.raises(UsageError, match=words):
            read_statistics(path)
