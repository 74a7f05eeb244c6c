"""A running scale per channel of standardised residuals: x_t / σ_t, where σ_t² tracks x².

A state row holds each channel's variance minus 1, and then the trailer.
"""

import math

from streamdet.arrays import Floats, Ints
from streamdet.kernels.jit.decorators import inline, kernel
from streamdet.kernels.jit.records import define_record, view_records
from streamdet.kernels.preprocessing.validity import LONG_GAP, clip_sample, extend_run, is_missing

_TRAILER = define_record("gap_length")
_MAX_SQUARE = 25.0  # clips one sample's contribution at 5 current deviations
_FLOOR = 1e-6  # relative to the trained variance; keeps a constant channel's variance positive
_MAX_VARIANCE_RATIO = 9.0


@inline
def _update_excess(excess: float, rate: float, scaled: float) -> float:
    """`excess` is the variance minus 1."""
    variance = 1 + excess
    delta = min(scaled**2, _MAX_SQUARE) * variance + _FLOOR - variance
    return min(excess + rate * delta, 1e100)


@kernel
def apply_scale(
    rate: float,
    table: Floats,
    column: int,
    rows: Ints,
    offsets: Ints,
    values: Floats,
    jacobians: Floats,
) -> None:
    """Scale `values` in place, and add the log Jacobians to `jacobians`."""
    channels = values.shape[1]
    for segment in range(len(rows)):
        state = table[rows[segment], column:]
        trailer = view_records(state[channels:], _TRAILER)[0]
        for t in range(offsets[segment], offsets[segment + 1]):
            trailer.gap_length = extend_run(trailer.gap_length, is_missing(values[t]), LONG_GAP)
            for channel in range(channels):
                if math.isfinite(values[t, channel]):
                    values[t, channel] /= math.sqrt(1 + state[channel])
                    jacobians[t] -= 0.5 * math.log1p(state[channel])
                    state[channel] = _update_excess(state[channel], rate, values[t, channel])
                elif trailer.gap_length == LONG_GAP:
                    state[channel] = 0.0


@kernel
def invert_scale(rate: float, state: Floats, values: Floats) -> None:
    """The inverse of `apply_scale` for one stream. `state` is not modified.

    Driven by its own draws, the log variance is a random walk, so the variance would vanish or
    diverge. It is clamped to _MAX_VARIANCE_RATIO of the trained variance, or to its initial value.
    """
    for channel in range(values.shape[1]):
        excess = state[channel]
        low, high = min(1 + excess, 1 / _MAX_VARIANCE_RATIO), max(1 + excess, _MAX_VARIANCE_RATIO)
        for t in range(len(values)):
            value = values[t, channel] * math.sqrt(min(max(1 + excess, low), high))
            values[t, channel] = clip_sample(value)
            excess = _update_excess(excess, rate, value / math.sqrt(1 + excess))
