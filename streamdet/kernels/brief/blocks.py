"""Block statistics of a stream: each channel's mean, or the log power of its filtered samples.

One statistic of one channel is a series. A block's statistic uses the samples that arrived.
"""

import math
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from streamdet.arrays import Floats
from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.jit.records import Records, define_record, get_width, view_records
from streamdet.kernels.preprocessing.validity import MAX_OUTLIER_LENGTH

FILTER_COUNT, FILTER_ORDER = 3, 16
_MAX_VALUE = 1e12  # standardised; its square stays finite after any filter

_CHANNEL_STATE = define_record(
    "count",  # of the samples in `sums`
    "lag_count",  # of the lags since the filters restarted, up to FILTER_ORDER
    "imputed_lags",  # bit k is set if lag k was predicted
    "position",  # of the newest lag. Each lag is stored twice, so that they are contiguous
    ("lags", float, 2 * FILTER_ORDER),
    ("sums", float, FILTER_COUNT),
)
_CHANNEL_WIDTH = get_width(_CHANNEL_STATE)


class BlockParameters(NamedTuple):
    block_size: int
    block_count: int  # in a window
    centres: Floats  # (channels,)
    gains: Floats  # (channels,)
    filters: Floats  # (channels, 0 or FILTER_COUNT, 1 + FILTER_ORDER); the first one whitens
    power_floors: Floats  # (channels, 0 or FILTER_COUNT)


class BlockState(NamedTuple):
    """Views of a stream's row. A window is (series × block_count,), with the oldest block first."""

    channels: Records
    values: Floats
    is_observed: Floats


@register_jitable  # type: ignore[untyped-decorator]
def get_state_size(channel_count: int, dimension: int) -> int:
    return channel_count * _CHANNEL_WIDTH + 2 * dimension


@register_jitable  # type: ignore[untyped-decorator]
def view_state(row: Floats, dimension: int) -> BlockState:
    split = len(row) - 2 * dimension
    channels = view_records(row[:split], _CHANNEL_STATE)
    return BlockState(channels, row[split : split + dimension], row[split + dimension :])


@inline
def add_sample(parameters: BlockParameters, state: BlockState, samples: Floats, t: int) -> bool:
    """Add samples[t] to the current block. Returns whether any channel of it is present."""
    is_present = False
    for index in range(samples.shape[1]):
        value, channel = samples[t, index], state.channels[index]
        is_finite = math.isfinite(value)
        is_present |= is_finite
        value = (value - parameters.centres[index]) * parameters.gains[index]
        value = min(max(value, -_MAX_VALUE), _MAX_VALUE) if is_finite else 0.0
        if parameters.filters.shape[1]:
            _add_powers(parameters.filters[index], state.channels, index, value, is_finite)
        else:
            channel.sums[0] += value
            channel.count += is_finite
    return is_present


@inline
def _add_powers(
    filters: Floats, channels: Records, index: int, value: float, is_finite: bool
) -> None:
    """A missing sample is predicted, and the outputs that it enters are scaled to compensate."""
    channel = channels[index]
    position, imputed = int(channel.position), int(channel.imputed_lags)
    first = second = third = 0.0
    for k in range(FILTER_ORDER):
        lag = channel.lags[np.uint64(position + k)]
        first += filters[0, k + 1] * lag
        second += filters[1, k + 1] * lag
        third += filters[2, k + 1] * lag
    longest_run = (1 << MAX_OUTLIER_LENGTH) - 1
    if not is_finite:
        if channel.lag_count < FILTER_ORDER:
            value = channel.lags[position]
        else:
            value = min(max(-first / filters[0, 0], -_MAX_VALUE), _MAX_VALUE)
        if channel.lag_count == 0 or imputed & longest_run == longest_run:
            channel.lag_count = -1.0
    elif channel.lag_count == FILTER_ORDER:
        for number, partial_sum in enumerate((first, second, third)):
            power = (partial_sum + filters[number, 0] * value) ** 2
            if imputed:
                variance = 1.0
                for k in range(FILTER_ORDER):
                    variance += (imputed >> k & 1) * (filters[number, k + 1] / filters[0, 0]) ** 2
                power /= variance
            channel.sums[number] += power
        channel.count += 1
    channel.lag_count = min(channel.lag_count + 1, FILTER_ORDER)
    channel.imputed_lags = (2 * imputed + (not is_finite)) & ((1 << FILTER_ORDER) - 1)
    channel.position = position = (position + FILTER_ORDER - 1) % FILTER_ORDER
    channel.lags[position] = channel.lags[position + FILTER_ORDER] = value


@inline
def close_block(parameters: BlockParameters, state: BlockState) -> None:
    """Move the window on by one block, and begin the next."""
    values, is_observed, filter_count = state.values, state.is_observed, parameters.filters.shape[1]
    for k in range(len(values) - 1):
        values[k], is_observed[k] = values[k + 1], is_observed[k + 1]
    last = -1
    for index in range(len(state.channels)):
        channel = state.channels[index]
        for number in range(max(filter_count, 1)):
            last += parameters.block_count
            value = channel.sums[number] / max(channel.count, 1.0)
            if filter_count and channel.count:
                value = math.log(value + parameters.power_floors[index, number])
            values[last], is_observed[last], channel.sums[number] = value, channel.count > 0, 0.0
        channel.count = 0.0
