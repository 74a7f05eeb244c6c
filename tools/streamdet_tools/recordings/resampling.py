"""Resample a recording to another rate."""

from dataclasses import replace
from fractions import Fraction

import numpy as np

from streamdet.arrays import Floats
from streamdet.timeseries.recording import Recording
from streamdet.timeseries.sampling.rates import Rate

_MAX_LOGGER_RATE = 1.0  # Hz. Slower signals have steps, at which a low-pass filter would ring.
_MAX_DENOMINATOR = 1000  # Of the ratio of the rates, which is then within 0.1%.


def resample_recording(recording: Recording, source_rate: float, rate: float) -> Recording:
    """Sample k of the result is at k / `rate` seconds after the first sample.

    Waveforms go through a polyphase filter. Slow signals are averaged over each new interval, or
    held where the new interval is shorter.
    """
    samples, exact_ratio = recording.samples, Fraction(source_rate / rate)
    if exact_ratio > 1:
        ratio = 1 / (1 / exact_ratio).limit_denominator(_MAX_DENOMINATOR * int(exact_ratio))
    else:
        ratio = exact_ratio.limit_denominator(_MAX_DENOMINATOR * int(1 / exact_ratio))
    positions = np.arange(-(-len(samples) // ratio)) * ratio.numerator / ratio.denominator
    sources = positions.astype(np.int64)
    if min(source_rate, rate) > _MAX_LOGGER_RATE:
        resampled = _filter_waveform(samples, ratio)
        resampled[~np.isfinite(samples[sources])] = np.nan
    else:  # Where two starts are equal, `reduceat` gives that one row.
        is_valid = np.isfinite(samples)
        counts = np.add.reduceat(is_valid, sources, dtype=np.int64)
        sums = np.add.reduceat(np.where(is_valid, samples, 0), sources)
        resampled = sums / np.where(counts, counts, np.nan)
    times = recording.times
    return replace(
        recording,
        samples=resampled,
        rate_estimate=Rate(rate),
        times=None if times is None else times[sources] + (positions - sources) / source_rate,
        rows=None if recording.rows is None else recording.rows[sources],
        is_regridded=True,
    )


def _filter_waveform(samples: Floats, ratio: Fraction) -> Floats:
    from scipy.signal import resample_poly

    filled, indices = np.zeros_like(samples), np.arange(len(samples))
    for channel, values in enumerate(samples.T):
        if (is_valid := np.isfinite(values)).any():
            filled[:, channel] = np.interp(indices, indices[is_valid], values[is_valid])
    return np.asarray(resample_poly(filled, ratio.denominator, ratio.numerator, padtype="mean"))
