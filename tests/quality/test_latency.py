import subprocess
import sys

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeq.quality.speed.latency import Histogram, Recorder, merge

times = st.lists(st.integers(0, 10**12), min_size=1, max_size=50)


def histogram(nanoseconds):
    recorder = Recorder()
    for time in nanoseconds:
        recorder.add(time)
    return recorder.take()


@given(times, st.sampled_from([0, 25, 50, 75, 100]))
def test_a_percentile_is_within_a_bucket_of_the_truth(nanoseconds, percent):
    exact = np.percentile(nanoseconds, percent, method="inverted_cdf") / 1e6
    assert histogram(nanoseconds).percentile_ms(percent) == pytest.approx(exact, rel=0.032)


@given(times, times)
def test_merging_equals_recording_together(here, there):
    assert histogram(here) + histogram(there) == histogram(here + there)


def test_taking_starts_afresh():
    recorder = Recorder()
    recorder.add(5000)
    assert recorder.take().count == 1
    assert recorder.take() == merge([]) == Histogram()
    assert Histogram().percentile_ms(50) is None


def test_an_absurd_time_is_still_counted():
    assert histogram([10**30]).count == 1


def test_a_histogram_from_the_wire_is_bounded():
    sent = histogram([20_000, 21_000, 90_000])
    assert msgspec.json.decode(msgspec.json.encode(sent), type=Histogram) == sent
    for text in ("[0,[-1]]", "[9999,[1]]", f"[0,{[1] * 5000}]"):
        with pytest.raises(msgspec.ValidationError):
            msgspec.json.decode(text, type=Histogram)


def test_values_that_travel_import_without_numpy():
    modules = "edgeq.quality.speed.latency, edgeq.quality.gating.verdict"
    program = f"import sys, {modules}; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
