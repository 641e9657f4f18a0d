import numpy as np
import pytest
import soundfile
from click.testing import CliRunner

import edgeq
from edgeq.cli import main
from edgeq.errors import UsageError
from edgeq.inputs.sound import windows
from edgeq.model.builder import GraphBuilder
from edgeq.model.spec import TensorSpec
from edgeq.model.writer import write_model
from edgeq.quality.gating.gate import accuracy
from edgeq.samples.packing import pack_samples, unpack_samples
from edgeq.samples.reading import read_samples

SECOND = TensorSpec("waveform", (1, 16000), np.dtype("float32"))


def tone(path, seconds, rate=16000, channels=1, level=0.5, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    wave = level * np.sin(2 * np.pi * 440 * np.arange(int(seconds * rate)) / rate)
    soundfile.write(path, wave[:, None].repeat(channels, axis=1), rate, **options)
    return path


def loudness(length=16000):
    """It says loud if the mean amplitude is over 0.1."""
    b = GraphBuilder()
    x = b.op("ABS", [b.input((1, length), "float32")])
    x = b.op("MEAN", [x, b.constant([1])], (1, 1), keep_dims=True)
    x = b.op("MUL", [b.op("SUB", [x, b.constant([0.1], "float32")]), b.constant([99], "float32")])
    return write_model(b.graph(b.op("LOGISTIC", [x])))


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype"),
    [("a.wav", 44100, 2, "PCM_24"), ("a.WAV", 8000, 1, "FLOAT"), ("a.flac", 48000, 6, "PCM_16")],
)
def test_any_rate_and_channel_count_give_the_same_windows(tmp_path, name, rate, channels, subtype):
    plain = list(windows(tone(tmp_path / "plain.wav", 2.5), SECOND, 16000))
    other = list(
        windows(tone(tmp_path / name, 2.5, rate, channels, subtype=subtype), SECOND, 16000)
    )
    assert [start for start, _ in other] == [start for start, _ in plain] == [0, 1, 1.5]
    assert abs(other[1][1].astype(int) - plain[1][1]).max() < 40


def test_a_short_recording_is_padded_and_a_faulty_one_explained(tmp_path):
    ((_, window),) = windows(tone(tmp_path / "short.wav", 0.25), SECOND, 16000)
    assert window[0, :4000].any() and not window[0, 4000:].any()
    (tmp_path / "text.wav").write_text("hello")
    for file, words in (
        (tone(tmp_path / "empty.wav", 0), "no sound"),
        (tmp_path / "text.wav", "as WAV"),
    ):
        with pytest.raises(UsageError, match=words):
            list(windows(file, SECOND, 16000))


def test_16_bit_sound_is_never_taken_for_real_values(tmp_path):
    pcm, labels = np.full(16000, 300, np.int16), ("quiet", "loud")
    runner = edgeq.load(loudness(), "numpy", labels=labels)
    assert [runner.predict(x).label for x in (pcm, pcm / 32768, pcm * 100)] == [
        "quiet",
        "quiet",
        "loud",
    ]
    unknown = edgeq.load(loudness(800), "numpy", labels=labels)
    with pytest.raises(UsageError, match="--std 32768"):
        unknown.predict(pcm[:800])
    with pytest.raises(UsageError, match="--sample-rate"):
        unknown.predict(tone(tmp_path / "a.wav", 1))
    assert (
        edgeq.load(loudness(800), "numpy", sample_rate=8000).predict(tmp_path / "a.wav").best.index
    )


def test_a_model_that_takes_features_refuses_a_recording(tmp_path):
    features = TensorSpec("x", (1, 1960), np.dtype("int8"), 0.1, -128)
    with pytest.raises(UsageError, match="features"):
        list(windows(tone(tmp_path / "a.wav", 1), features, 16000))


def test_recordings_run_singly_and_in_class_folders(tmp_path):
    (tmp_path / "m.tflite").write_bytes(loudness())
    tone(tmp_path / "set/quiet/a.wav", 1, level=0.01)
    loud = tone(tmp_path / "set/loud/b.wav", 3, 22050, 2)
    said = CliRunner().invoke(main, ["run", str(tmp_path / "m.tflite"), str(loud)]).stdout
    assert said.count("b.wav at") == 3 and "at 2.00 s" in said
    runner = edgeq.load(loudness(), "numpy", labels=("quiet", "loud"))
    samples = read_samples(tmp_path / "set", runner.task)
    assert (len(samples), accuracy(runner, unpack_samples(pack_samples(samples, runner.task)))) == (
        4,
        1,
    )
    with pytest.raises(UsageError, match="16,000 Hz"):
        accuracy(edgeq.load(loudness(), "numpy", sample_rate=8000), samples)
