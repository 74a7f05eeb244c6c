"""A Kalman filter on a regression's lags, which marginalises the missing values among them.

A present lag is known, so only the missing ones have a covariance, and their means are in the lag
buffer of gaussians.py. The filter is exact for one regression. Several regressions, such as an
HFHMM's, share one Gaussian, to which their posteriors are merged after each sample.

The state is the SUMMARY and then the blocks. A block covers channels that depend on no others. It
holds its header, the buffer index of each missing lag, oldest first, and the lower triangle of
their covariance. A step's variables are a block's missing lags and then its channels.
"""

import math
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from streamdet.arrays import Floats
from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.jit.records import define_record, get_width, view_records
from streamdet.kernels.linear.gaussians import MAX_RESIDUAL, predict_mean
from streamdet.kernels.preprocessing.validity import clip_sample

SUMMARY = define_record(
    "is_active",  # whether any block has a missing lag or a countdown
    "restart_countdown",  # samples until the lags are full again, after a gap restarted them
)
_BLOCK_HEADER = define_record(
    "missing_count",
    "countdown",  # samples until the lags that the covariance does not cover have left the buffer
)
_BLOCKS_START, _INDICES_START = get_width(SUMMARY), get_width(_BLOCK_HEADER)
_MAX_VARIANCE_RATIO = 1e10  # of a prediction to its noise; the update would lose all precision
# An outlier enters the means of missing lags, and through them those of later ones. So a model
# starts again after a residual this large.
EXTREME_RESIDUAL = 1e4
_MIN_VARIANCE_RATIO = 1e-14  # of a channel given the others, as `validate_regressions` allows
_LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)
# The rows of the workspace. A row for each channel follows, and then the merged covariance.
_PREDICTED_MEANS, _PREDICTED_VARIANCES, _MEANS, _MERGED_MEANS, _WEIGHTS, _CHANNEL_ROWS = range(6)


class Layout(NamedTuple):
    capacity: int  # missing lags in each block
    block_count: int
    block_channels: int
    has_lower_orders: bool  # whether the model can do without the lags beyond `capacity`


@register_jitable  # type: ignore[untyped-decorator]
def _get_block_size(capacity: int) -> int:
    return _INDICES_START + capacity * (capacity + 3) // 2


def get_state_size(layout: Layout) -> int:
    return int(_BLOCKS_START + layout.block_count * _get_block_size(layout.capacity))


def read_covariance(layout: Layout, state: Floats, lag_count: int) -> Floats | None:
    """The covariance of all lags, (lag_count, lag_count), or None if all are known."""
    if not state[:_BLOCKS_START].view(SUMMARY)[0]["is_active"]:
        return None
    covariance = np.zeros((lag_count, lag_count))
    for block in state[_BLOCKS_START : get_state_size(layout)].reshape(layout.block_count, -1):
        indices = block[_INDICES_START:][: int(block[0])].astype(int)
        rows, columns = (indices[part] for part in np.tril_indices(len(indices)))
        triangle = block[_INDICES_START + layout.capacity :][: len(rows)]
        covariance[rows, columns] = covariance[columns, rows] = triangle
    return covariance


@inline
def get_workspace_shape(layout: Layout) -> tuple[int, int]:
    size = layout.capacity + layout.block_channels
    return _CHANNEL_ROWS + layout.block_channels + size, size


@inline
def locate_block(layout: Layout, number: int) -> int:
    return int(_BLOCKS_START + number * _get_block_size(layout.capacity))


@inline
def clear_state(layout: Layout, state: Floats) -> None:
    """Take every lag for known."""
    for k in range(locate_block(layout, layout.block_count)):
        state[k] = 0.0


@inline
def is_block_active(block: Floats) -> bool:
    header = view_records(block, _BLOCK_HEADER)[0]
    return bool(header.missing_count or header.countdown)


@inline
def is_block_valid(block: Floats) -> bool:
    """Whether the covariance covers every missing lag."""
    return bool(view_records(block, _BLOCK_HEADER)[0].countdown == 0)


@inline
def condition_regression(
    layout: Layout,
    block: Floats,
    first: int,
    regression: Floats,
    buffer: Floats,
    sample: Floats,
    work: Floats,
) -> tuple[float, float, float]:
    """Predict the block's channels, from `first` on, and condition on those present in `sample`.

    Returns their log density, their entropy, and the largest standardised residual. Afterwards a
    present channel's row of `work` is a Cholesky column, and a missing one's is its covariances.
    """
    count, channels = (
        int(view_records(block, _BLOCK_HEADER)[0].missing_count),
        layout.block_channels,
    )
    indices, prior = block[_INDICES_START:], block[_INDICES_START + layout.capacity :]
    means, weights, size = work[_MEANS], work[_WEIGHTS], count + channels
    noise = regression[first:, regression.shape[1] - len(regression) + first :]
    for i in range(count):
        means[i] = 0.0
    for channel in range(channels):
        row, offset = work[_CHANNEL_ROWS + channel], 0
        for i in range(count):
            weights[i] = weight = regression[first + channel, 1 + int(indices[i])]
            total = prior[offset + i] * weight
            for j in range(i):
                total += prior[np.uint64(offset + j)] * weights[j]
                row[j] += prior[np.uint64(offset + j)] * weight
            row[i], offset = total, offset + i + 1
        for other in range(channel + 1):
            other_row, total = work[_CHANNEL_ROWS + other], noise[channel, other]
            for i in range(count):
                total += other_row[i] * weights[i]
            row[count + other] = other_row[count + channel] = total
        means[count + channel] = predict_mean(regression, buffer, first + channel)
        work[_PREDICTED_MEANS, channel] = means[count + channel]
        work[_PREDICTED_VARIANCES, channel] = _bound(
            row[count + channel], noise[channel, channel], 1
        )
    score = entropy = largest = 0.0
    for channel in range(channels):
        if not math.isfinite(sample[first + channel]):
            continue
        row = work[_CHANNEL_ROWS + channel]
        variance = _bound(row[count + channel], noise[channel, channel], _MIN_VARIANCE_RATIO)
        scale = 1 / math.sqrt(variance)
        z = (clip_sample(sample[first + channel]) - means[count + channel]) * scale
        z = max(z, -MAX_RESIDUAL) if z < MAX_RESIDUAL else MAX_RESIDUAL
        log_peak = math.log(scale) - _LOG_SQRT_TWO_PI
        score, entropy = score + log_peak - z * z / 2, entropy - log_peak + 0.5
        largest = max(largest, abs(z))
        for i in range(size):
            row[i] *= scale
            means[i] += z * row[i]
        for other in range(channels):
            if other > channel or not math.isfinite(sample[first + other]):
                other_row, gain = work[_CHANNEL_ROWS + other], row[count + other]
                for i in range(size):
                    other_row[i] -= gain * row[i]
    return score, entropy, largest


@inline
def _bound(variance: float, noise: float, min_ratio: float) -> float:
    """Rounding may leave a variance below its true minimum, and extreme parameters infinite."""
    limit = 2 * _MAX_VARIANCE_RATIO * noise
    return max(variance, min_ratio * noise) if variance < limit else limit


@inline
def get_deviation(work: Floats, channel: int) -> float:
    """Of the latest prediction of a block's channel, before any other channel is known."""
    return math.sqrt(work[_PREDICTED_VARIANCES, channel])


@inline
def standardise_value(work: Floats, channel: int, value: float) -> float:
    """The residual of that prediction, or NaN for a missing value."""
    z = (clip_sample(value) - work[_PREDICTED_MEANS, channel]) / get_deviation(work, channel)
    return min(max(z, -MAX_RESIDUAL), MAX_RESIDUAL) if math.isfinite(value) else np.nan


@inline
def has_diverged(layout: Layout, first: int, regression: Floats, work: Floats) -> bool:
    """Whether the latest prediction is too wide to continue from."""
    is_too_wide = False
    for channel in range(first, first + layout.block_channels):
        noise = regression[channel, regression.shape[1] - len(regression) + channel]
        is_too_wide |= work[_PREDICTED_VARIANCES, channel - first] > _MAX_VARIANCE_RATIO * noise
    return is_too_wide


@inline
def merge_posterior(
    layout: Layout, block: Floats, first: int, sample: Floats, fraction: float, work: Floats
) -> None:
    """Match moments with the posteriors merged so far. The first one has a `fraction` of 1."""
    count, channels = (
        int(view_records(block, _BLOCK_HEADER)[0].missing_count),
        layout.block_channels,
    )
    prior, merged = block[_INDICES_START + layout.capacity :], work[_CHANNEL_ROWS + channels :]
    means, merged_means, values = work[_MEANS], work[_MERGED_MEANS], work[_WEIGHTS]
    for i in range(count + channels):
        if i >= count and math.isfinite(sample[first + i - count]):
            means[i] = 0.0
            continue
        if i < count:
            for j in range(i + 1):
                values[j] = prior[np.uint64(i * (i + 1) // 2 + j)]
            for channel in range(channels):
                row = work[_CHANNEL_ROWS + channel]
                for j in range(i + 1 if math.isfinite(sample[first + channel]) else 0):
                    values[j] -= row[i] * row[j]
        source, target = values if i < count else work[_CHANNEL_ROWS + i - count], merged[i]
        if fraction == 1:
            merged_means[i] = means[i]
            for j in range(i + 1):
                target[j] = source[j]
        else:
            means[i] -= merged_means[i]
            merged_means[i] += fraction * means[i]
            for j in range(i + 1):
                spread = (1 - fraction) * means[i] * means[j]
                target[j] += fraction * (source[j] + spread - target[j])


@inline
def store_posterior(
    layout: Layout,
    block: Floats,
    first: int,
    buffer: Floats,
    lag_count: int,
    sample: Floats,
    work: Floats,
) -> int:
    """Append `sample` to the lags in `buffer`, and store the block for the buffer after its shift.

    Returns the number of newest samples whose missing values the covariance covers.
    """
    header, channels = view_records(block, _BLOCK_HEADER)[0], layout.block_channels
    indices, triangle = block[_INDICES_START:], block[_INDICES_START + layout.capacity :]
    count, merged = int(header.missing_count), work[_CHANNEL_ROWS + channels :]
    variables, new_indices, kept_count, has_value = work[_WEIGHTS], work[_MEANS], 0, False
    for i in range(count + channels):
        index = int(indices[i]) if i < count else lag_count + first + i - count
        is_present = i >= count and math.isfinite(sample[first + i - count])
        value = sample[first + i - count] if is_present else work[_MERGED_MEANS, i]
        value = value + buffer[index] if i < count else value
        buffer[index] = 0.0 if math.isnan(value) else clip_sample(value)
        has_value |= is_present
        if not is_present and index >= len(sample):
            variables[kept_count], new_indices[kept_count] = i, index - len(sample)
            kept_count += 1
    start = max(kept_count - layout.capacity, 0)
    order = covered_count = lag_count // len(sample)
    if start:
        covered_count = (order - 1 - int(new_indices[start - 1]) // len(sample)) * has_value
        start = start if has_value else kept_count
    is_reduced = layout.has_lower_orders and has_value
    # Otherwise the oldest lags of dead channels are conditioned on their means. Unlike deleting
    # them, that keeps the covariance bounded, but it is accurate only if they matter little.
    for k in range(0 if is_reduced or not has_value else start):
        pivot = int(variables[k])
        for i in range(pivot + 1, count + channels if merged[pivot, pivot] > 0 else 0):
            gain = merged[i, pivot] / merged[pivot, pivot]
            for j in range(pivot + 1, i + 1):
                merged[i, j] -= gain * merged[j, pivot]
    offset = 0
    for k in range(start, kept_count):
        indices[k - start], row = new_indices[k], merged[int(variables[k])]
        for j in range(start, k + 1):
            triangle[np.uint64(offset)], offset = row[np.uint64(variables[j])], offset + 1
    # Unused entries are zero, so that equal states are equal rows.
    for k in range(kept_count - start, count):
        indices[k] = 0.0
    for k in range(offset, count * (count + 1) // 2):
        triangle[k] = 0.0
    header.missing_count = kept_count - start
    is_invalid = 2 * covered_count < order and not is_reduced
    header.countdown = order if is_invalid else max(header.countdown - 1, 0)
    return covered_count


@inline
def filter_block(
    layout: Layout,
    block: Floats,
    first: int,
    regression: Floats,
    buffer: Floats,
    sample: Floats,
    work: Floats,
) -> tuple[float, float, float, int]:
    """The whole step for one regression. Returns the results of its first and last stages."""
    lag_count = regression.shape[1] - 1 - len(regression)
    results = condition_regression(layout, block, first, regression, buffer, sample, work)
    merge_posterior(layout, block, first, sample, 1.0, work)
    return *results, store_posterior(layout, block, first, buffer, lag_count, sample, work)
