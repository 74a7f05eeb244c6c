"""Features of each channel's standardised residual z. Row k of `values` is for channels[k]."""

import math

import numpy as np

from streamdet.arrays import Bools, Floats, Ints
from streamdet.kernels.jit.decorators import kernel

_MEAN_RATE = 1 / 16  # the recent mean follows a shift in level before that looks like variance
_MAX_DEVIATION = 4.0  # the most that one residual counts toward that mean


@kernel
def copy_valid_residuals(channels: Ints, z: Floats, is_valid: Bools, values: Floats) -> None:
    for k, channel in enumerate(channels):
        for t in range(len(z)):
            values[k, t] = z[t, channel] if is_valid[channel, t] else np.nan


@kernel
def copy_residual_sizes(channels: Ints, z: Floats, is_valid: Bools, values: Floats) -> None:
    for k, channel in enumerate(channels):
        for t in range(len(z)):
            values[k, t] = abs(z[t, channel]) if is_valid[channel, t] else np.nan


@kernel
def score_centred_residuals(
    channels: Ints,
    table: Floats,
    rows: Ints,
    offsets: Ints,
    z: Floats,
    is_valid: Bools,
    values: Floats,
) -> None:
    """-(z - m)² / 2, where m, the state, is the recent mean of z."""
    for segment in range(len(rows)):
        for k, channel in enumerate(channels):
            mean = table[rows[segment], k]
            for t in range(offsets[segment], offsets[segment + 1]):
                # After a large shift in level, m would take as long to return as it took to follow.
                if abs(mean) > _MAX_DEVIATION and abs(z[t, channel]) < abs(mean) / 2:
                    mean = z[t, channel] if is_valid[channel, t] else mean
                deviation = z[t, channel] - mean if is_valid[channel, t] else np.nan
                values[k, t] = -0.5 * deviation**2
                if math.isfinite(deviation):
                    mean += min(max(deviation, -_MAX_DEVIATION), _MAX_DEVIATION) * _MEAN_RATE
            table[rows[segment], k] = mean
