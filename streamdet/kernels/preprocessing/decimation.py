"""FIR filters that are evaluated only at the samples that decimation keeps.

Output sample j is computed at input index (j + 1) * factor - 1.
"""

import math

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.kernels.jit.decorators import inline, kernel
from streamdet.kernels.jit.records import define_record, get_width, view_records
from streamdet.kernels.preprocessing.validity import clip_sample, extend_run

# For each channel. A ring of the latest samples follows it, twice, so that a window is contiguous.
_FILTER_STATE = define_record("valid_run", "position", "sample_count")
FILTER_HEADER_WIDTH = get_width(_FILTER_STATE)
# Of the filter's energy, on interpolated samples. The models marginalise an output with more.
_MAX_MISSING_ENERGY = 0.1


@kernel
def filter_and_decimate(
    taps: Floats,
    factor: int,
    table: Floats,
    rows: Ints,
    offsets: Ints,
    start_indices: Ints,
    samples: Floats,
    output: Floats,
) -> None:
    """Fill `output`, with NaN where too much of the filter's window is missing.

    `taps` is (1, length), oldest sample first, with a length that is a multiple of 4. Two rows are
    the parts of a complex filter, and the output is then its magnitude.
    """
    length, first_output, filled = taps.shape[1], 0, np.empty(taps.shape[1])
    for segment in range(len(rows)):
        first, end, j = offsets[segment], offsets[segment + 1], first_output
        for channel in range(samples.shape[1]):
            row = table[rows[segment]][channel * (FILTER_HEADER_WIDTH + 2 * length) :]
            state, ring = view_records(row, _FILTER_STATE)[0], row[FILTER_HEADER_WIDTH:]
            valid_run, position = int(state.valid_run), int(state.position)
            remaining, j = factor - start_indices[segment] % factor, first_output
            sample_count = int(state.sample_count)  # from the first one that is present
            for t in range(first, end):
                is_valid = math.isfinite(samples[t, channel])
                valid_run = extend_run(valid_run, is_valid, length)
                sample_count += is_valid | (sample_count > 0)
                value = clip_sample(samples[t, channel]) if is_valid else np.nan
                ring[np.uint64(position)] = ring[np.uint64(position + length)] = value
                position, remaining = position + 1 if position + 1 < length else 0, remaining - 1
                if remaining == 0:
                    if valid_run == length:
                        output[j, channel] = _apply_filter(taps, ring[position:])
                    elif sample_count < length:
                        output[j, channel] = np.nan
                    else:
                        is_usable = _interpolate_window(taps, ring[position:], filled)
                        output[j, channel] = _apply_filter(taps, filled) if is_usable else np.nan
                    remaining, j = factor, j + 1
            state.valid_run, state.position = valid_run, position
            state.sample_count = min(sample_count, length)
        first_output = j


@inline
def _apply_filter(taps: Floats, window: Floats) -> float:
    value = _compute_dot_product(taps[0], window)
    if len(taps) == 1:
        return value
    imaginary = _compute_dot_product(taps[1], window)
    return math.sqrt(value * value + imaginary * imaginary)


@inline
def _interpolate_window(taps: Floats, window: Floats, filled: Floats) -> bool:
    """Copy `window` to `filled`, with its gaps interpolated. False if they weigh too much."""
    energy = missing_energy = gap_weight = 0.0
    previous = -1  # the index of the latest present sample
    for k in range(len(filled)):
        square = taps[0, k] ** 2 + (taps[1, k] ** 2 if len(taps) == 2 else 0.0)
        energy += square
        if math.isnan(window[k]):
            gap_weight += math.sqrt(square)  # the errors within a gap may all have one sign
            continue
        start, filled[k] = window[previous if previous >= 0 else k], window[k]
        for index in range(previous + 1, k):
            filled[index] = start + (window[k] - start) * (index - previous) / (k - previous)
        missing_energy, gap_weight, previous = missing_energy + gap_weight**2, 0.0, k
    for index in range(previous + 1, len(filled)):
        filled[index] = window[max(previous, 0)]
    return missing_energy + gap_weight**2 <= _MAX_MISSING_ENERGY * energy


@inline
def _compute_dot_product(taps: Floats, window: Floats) -> float:
    a = b = c = d = 0.0  # independent sums hide the latency of an addition
    for k in range(len(taps) // 4):
        a += taps[4 * k] * window[4 * k]
        b += taps[4 * k + 1] * window[4 * k + 1]
        c += taps[4 * k + 2] * window[4 * k + 2]
        d += taps[4 * k + 3] * window[4 * k + 3]
    return (a + b) + (c + d)


@kernel
def upsample_trace(
    factor: int,
    table: Floats,
    rows: Ints,
    offsets: Ints,
    start_indices: Ints,
    trace: Floats,
    held_values: Floats,
    output: Floats,
) -> None:
    """Put trace[j] at the input sample that completes output j, and held_values[j] after it."""
    j = 0
    for segment in range(len(rows)):
        held, remaining = table[rows[segment], 0], factor - start_indices[segment] % factor
        for t in range(offsets[segment], offsets[segment + 1]):
            output[t], remaining = held, remaining - 1
            if remaining == 0:
                output[t], held, remaining, j = trace[j], held_values[j], factor, j + 1
        table[rows[segment], 0] = held
