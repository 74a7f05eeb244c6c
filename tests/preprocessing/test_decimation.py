"""The decimator and the envelope demodulator, alone and in a pipeline."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from streamdet import StreamdetError
from streamdet.io.batch import Batch
from streamdet.preprocessing import Decimator, EnvelopeDemodulator
from streamdet.preprocessing.pipeline import Pipeline

NOISE = np.random.default_rng(0).standard_normal((3000, 2))
PIPELINES = {
    "decimation": Pipeline([Decimator(5, 2)], 2),
    "envelope": Pipeline([EnvelopeDemodulator(0.2, 0.33, 2)], 2),
    "both": Pipeline([EnvelopeDemodulator(0.1, 0.4, 2), Decimator(2, 2)], 2),
}
for_each_pipeline = pytest.mark.parametrize("pipeline", PIPELINES.values(), ids=PIPELINES)


def apply_transform(transform, x):
    return Pipeline([transform], 1).apply(x[:, None])[:, 0]


def make_sine(frequency, length=4000):
    return np.sin(2 * np.pi * frequency * np.arange(length))


@pytest.mark.parametrize("factor", [2, 3, 10, 64])
def test_decimation_matches_scipy(factor):
    taps = signal.firwin(12 * factor, 1 / factor, window=("kaiser", 5))
    expected = signal.lfilter(taps, 1, NOISE, axis=0)[factor - 1 :: factor]
    expected[:11] = np.nan
    output = Pipeline([Decimator(factor, 2)], 2).apply(NOISE)
    np.testing.assert_allclose(output, expected, atol=1e-12)


@pytest.mark.parametrize("factor", [2, 7, 40])
def test_decimation_passes_low_frequencies_and_rejects_aliases(factor):
    def measure_gain(fraction_of_nyquist):
        x = make_sine(fraction_of_nyquist / (2 * factor), 1000 * factor)
        return np.nanstd(apply_transform(Decimator(factor), x)) * 2**0.5

    assert [measure_gain(f) for f in (0.1, 0.43, 0.7)] == pytest.approx([1, 1, 1], abs=0.01)
    assert max(measure_gain(f) for f in (1.3, 1.57, 1.9)) < 10 ** (-50 / 20)


@pytest.mark.parametrize(("low", "high"), [(0.2, 0.3), (0.05, 0.1), (0.3, 0.43)])
def test_the_envelope_matches_the_hilbert_transform(low, high):
    width, transform = high - low, EnvelopeDemodulator(low, high)
    band = low + 0.25 * width, high - 0.25 * width
    x = signal.sosfilt(signal.butter(10, band, "bandpass", fs=1, output="sos"), NOISE[:, 0])
    x *= signal.windows.tukey(len(x)) / x.std()
    # The filter has an even length, so it delays by a whole number of half samples.
    amplitude = np.abs(signal.hilbert(signal.resample(x, 2 * len(x))))
    output = apply_transform(transform, x + 100 + 0.5 * make_sine(low - 0.4 * width, len(x)))
    indices = (np.arange(11, len(output)) + 1) * transform.decimation - 1
    np.testing.assert_allclose(output[11:], amplitude[2 * indices - transform.memory], atol=0.02)


@for_each_pipeline
@given(st.integers(0, 2**32), st.integers(0, 2**40))
def test_any_batching_and_start_index_give_identical_output(pipeline, seed, start_index):
    generator, length, factor = np.random.default_rng(seed), 400, pipeline.decimation
    recordings = generator.standard_normal((3, length, 2))
    recordings[1, 200, 0] = np.nan
    tables = [np.zeros((3, size)) for size in pipeline.state_sizes]
    positions, outputs = [0, 0, 0], [[], [], []]
    while min(positions) < length:
        rows, parts, indices = generator.integers(3, size=4), [], []
        for row in rows:
            parts.append(recordings[row, positions[row] :][: generator.choice([0, 1, 3, 150])])
            indices.append(start_index + row + positions[row])
            positions[row] += len(parts[-1])
        offsets, times = np.cumsum([0, *map(len, parts)]), np.full(4, np.nan)
        batch = Batch(rows, offsets, np.array(indices), times, np.concatenate(parts))
        result = pipeline.advance(tables, batch)
        for row, part in zip(rows, np.split(result.samples, result.offsets[1:-1]), strict=True):
            outputs[row].append(part)
    for row, x in enumerate(recordings):
        padding = np.full(((start_index + row) % factor, 2), np.nan)
        expected = pipeline.apply(np.concatenate([padding, x]))
        np.testing.assert_array_equal(np.concatenate(outputs[row]), expected)
        assert np.isfinite(expected[-1]).all()


@for_each_pipeline
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_missing_sample_is_interpolated_and_costs_few_outputs(pipeline, value):
    x = NOISE.copy()
    x[1000, 0] = value
    interpolated = NOISE.copy()
    interpolated[1000, 0] = NOISE[[999, 1001], 0].mean()
    output, expected = pipeline.apply(x), pipeline.apply(interpolated)
    is_lost = np.isnan(output) & ~np.isnan(expected)
    assert is_lost[:, 0].sum() <= 2 and not is_lost[:, 1].any()
    tolerance = 0.1 * np.nanstd(expected) if len(pipeline.transforms) == 1 else np.nanstd(expected)
    np.testing.assert_allclose(output[~is_lost], expected[~is_lost], atol=tolerance)


@for_each_pipeline
def test_a_gap_gives_missing_outputs_and_is_not_bridged(pipeline):
    x, length = NOISE.copy(), 20 * pipeline.decimation
    x[1000 : 1000 + length] = np.nan
    output, expected = pipeline.apply(x)[:, 0], pipeline.apply(NOISE)[:, 0]
    assert 20 <= np.isnan(output).sum() - np.isnan(expected).sum() <= 25
    assert np.nanmax(np.abs(output - expected)) < 1.5 * np.nanstd(expected)


@for_each_pipeline
def test_extreme_samples_give_finite_output_and_leave_no_residue(pipeline):
    x = NOISE.copy()
    x[1000:1100] = 1.7e308 * np.sign(x[1000:1100])
    output = pipeline.apply(x)
    assert np.isfinite(output[30:]).all()
    np.testing.assert_array_equal(output[-200:], pipeline.apply(NOISE)[-200:])


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Decimator(1), "from 2 to 1024"),
        (lambda: Decimator(1025), "from 2 to 1024"),
        (lambda: Decimator(2, 0), "channels"),
        (lambda: EnvelopeDemodulator(0.2, 0.2001), "wide"),
        (lambda: Pipeline([Decimator(64), Decimator(32)], 1), "total decimation"),
        (lambda: Pipeline([Decimator(2, 2), Decimator(2)], 1), "gives 2 channel"),
        (lambda: Pipeline([Decimator(2)] * 17, 1), "at most 16"),
    ],
)
def test_limits_raise_an_error_that_names_the_cause(build, cause):
    with pytest.raises(StreamdetError, match=cause):
        build()
