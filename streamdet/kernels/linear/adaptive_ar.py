"""An AR model that each stream fits once, to its own first samples.

A state row holds the header, the regression, the lags, an accumulator of online_regression.py, a
burst gate for each channel, the trailer, and a fit_plan.py. After the fit, the state of kalman.py
replaces the accumulator, which is larger.
"""

import math

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.kernels.jit.decorators import inline, kernel
from streamdet.kernels.jit.records import Record, Records, define_record, get_width, view_records
from streamdet.kernels.linear import fit_plan, kalman, online_regression
from streamdet.kernels.linear.gaussians import (
    MAX_RESIDUAL,
    MIN_VARIANCE,
    predict_mean,
    score_marginal,
)
from streamdet.kernels.linear.lags import copy_values
from streamdet.kernels.preprocessing.burst_gate import ACCEPT, BURST_GATE, RESTART, screen_sample
from streamdet.kernels.preprocessing.validity import (
    LONG_GAP,
    MAX_OUTLIER_LENGTH,
    clip_sample,
    extend_run,
    is_missing,
)

HEADER = define_record("is_fitted", "sample_count", "outlier_length", "gap_length")
REGRESSION_START = get_width(HEADER)
_TRAILER = define_record("is_marginalising", "invalid_countdown")
_GATE_WIDTH, _TRAILER_WIDTH = get_width(BURST_GATE), get_width(_TRAILER)
_WARM_UP = 32  # samples after which the running deviation is accurate enough to detect an outlier
_OUTLIER_DEVIATIONS = 10
_get_accumulator_size = inline(online_regression.get_state_size)


def get_trailer_size(channels: int) -> int:
    """The columns after the accumulator."""
    return _GATE_WIDTH * channels + _TRAILER_WIDTH + fit_plan.get_state_size(channels)


@kernel
def fit_and_score(
    order: int,
    window_count: int,
    layout: kalman.Layout,
    table: Floats,
    column: int,
    rows: Ints,
    offsets: Ints,
    samples: Floats,
    scores: Floats,
    innovations: Floats,
) -> None:
    """Fill `scores`, and `innovations` with standardised residuals once a stream is fitted."""
    channels = samples.shape[1]
    lag_count, included = order * channels, np.arange(channels)
    lags_start = REGRESSION_START + channels * (1 + lag_count + channels)
    gates_start = lags_start + lag_count + _get_accumulator_size(order, channels)
    scratch, buffer = np.empty((channels + 1, channels)), np.empty(lag_count + channels)
    trailer_start, work = (
        gates_start + _GATE_WIDTH * channels,
        np.empty(kalman.get_workspace_shape(layout)),
    )
    sample = np.empty(channels)
    for segment in range(len(rows)):
        state = table[rows[segment], column:]
        header = view_records(state, HEADER)[0]
        accumulator = state[lags_start + lag_count : gates_start]
        gates = view_records(state[gates_start:], BURST_GATE)
        trailer, plan = (
            view_records(state[trailer_start:], _TRAILER)[0],
            state[trailer_start + _TRAILER_WIDTH :],
        )
        plan_header = view_records(plan, fit_plan.PLAN)[0]
        regression = state[REGRESSION_START:lags_start].reshape(channels, -1)
        copy_values(state, lags_start, buffer, 0, lag_count)
        gap, is_fitted = int(header.gap_length), header.is_fitted > 0
        for t in range(offsets[segment], offsets[segment + 1]):
            is_reviewed = plan_header.excluded_count > 0 or not is_fitted
            if is_reviewed and fit_plan.review_sample(plan, order, is_fitted, samples[t]):
                if is_fitted or plan_header.excluded_count:
                    header.sample_count = header.outlier_length = 0
                    regression[:] = 0.0
                accumulator[:] = trailer.is_marginalising = trailer.invalid_countdown = 0.0
                is_fitted = False
            if header.sample_count == 0:
                for channel in range(channels):
                    regression[channel, 1 + lag_count + channel] = 1.0
            gap = extend_run(gap, is_missing(samples[t]), LONG_GAP + 1)
            is_complete, has_excluded = True, plan_header.excluded_count > 0 and gap == 0
            for channel in range(channels):
                is_excluded = has_excluded and fit_plan.is_excluded(plan, channel)
                sample[channel] = 0.0 if is_excluded else samples[t, channel]
                is_complete &= math.isfinite(sample[channel])
            if gap > LONG_GAP:
                scores[t], innovations[t] = 0.0, np.nan
            elif is_fitted and (trailer.is_marginalising or not is_complete):
                scores[t] = _marginalise(
                    layout, trailer, accumulator, regression, buffer, sample, work, innovations[t]
                )
            else:
                scores[t] = score_marginal(regression, buffer, sample, scratch)
                for channel in range(channels):
                    mean = predict_mean(regression, buffer, channel)
                    value = clip_sample(sample[channel] if np.isfinite(sample[channel]) else mean)
                    buffer[lag_count + channel] = value
                    z = (value - mean) / math.sqrt(regression[channel, 1 + lag_count + channel])
                    z = min(max(z, -MAX_RESIDUAL), MAX_RESIDUAL)
                    innovations[t, channel] = z if is_fitted else np.nan
            for channel in range(channels if has_excluded else 0):
                if fit_plan.is_excluded(plan, channel):
                    innovations[t, channel] = np.nan
            if gap <= LONG_GAP:
                copy_values(buffer, channels, buffer, 0, lag_count)
            if is_fitted:
                continue
            verdict = _screen_channels(gates, sample)
            if verdict == RESTART:
                header.sample_count = header.outlier_length = 0
                accumulator[:] = 0.0
            is_usable = verdict == ACCEPT and is_complete
            fitted_order = fit_plan.get_order(plan, order)
            fitted_channels = included[: fit_plan.list_included(plan, included)]
            if not (is_usable and _update_running_moments(header, regression, sample)):
                online_regression.clear_window(accumulator)
            elif (
                online_regression.add_sample(accumulator, fitted_order, sample, fitted_channels)
                and online_regression.get_window_count(accumulator) == window_count
            ):
                count = len(fitted_channels)
                solution = np.empty((count, 1 + (fitted_order + 1) * count))
                online_regression.factorise_sums(accumulator, fitted_order, count)
                online_regression.solve_regression(accumulator, fitted_order, solution)
                _expand_regression(solution, fitted_channels, regression)
                is_fitted = True
        header.gap_length, header.is_fitted = gap, is_fitted
        copy_values(buffer, 0, state, lags_start, lag_count)


@inline
def _marginalise(
    layout: kalman.Layout,
    trailer: Record,
    state: Floats,
    regression: Floats,
    buffer: Floats,
    sample: Floats,
    work: Floats,
    innovations: Floats,
) -> float:
    """Score a sample that is incomplete or has missing lags, and append it to `buffer`."""
    if not trailer.is_marginalising:
        kalman.clear_state(layout, state)
    block, lag_count = state[kalman.locate_block(layout, 0) :], len(buffer) - len(sample)
    is_valid = kalman.is_block_valid(block) and trailer.invalid_countdown == 0
    score, _, residual, _ = kalman.filter_block(layout, block, 0, regression, buffer, sample, work)
    for channel, value in enumerate(sample):
        innovations[channel] = (
            kalman.standardise_value(work, channel, value) if is_valid else np.nan
        )
    trailer.invalid_countdown = max(trailer.invalid_countdown - 1, 0)
    has_diverged = kalman.has_diverged(layout, 0, regression, work)
    if kalman.is_block_active(block) and (has_diverged or residual > kalman.EXTREME_RESIDUAL):
        kalman.clear_state(layout, state)
        for k in range(len(buffer)):
            value = sample[k % len(sample)]
            buffer[k] = clip_sample(value) if math.isfinite(value) else 0.0
        trailer.invalid_countdown = lag_count // len(sample) * has_diverged
    trailer.is_marginalising = kalman.is_block_active(block) or trailer.invalid_countdown > 0
    return score


@inline
def _expand_regression(solution: Floats, channels: Ints, regression: Floats) -> None:
    """Copy a regression on some `channels` and the newest lags. Any other channel is N(0, 1)."""
    total, count = len(regression), len(channels)
    size, solved_size = (regression.shape[1] - 1) // total, (solution.shape[1] - 1) // count
    for row in range(total):
        for column in range(regression.shape[1]):
            regression[row, column] = column == regression.shape[1] - total + row
    for row, channel in enumerate(channels):
        regression[channel, 0] = solution[row, 0]
        for k in range(solved_size * count):
            column = 1 + (size - solved_size + k // count) * total + channels[k % count]
            regression[channel, column] = solution[row, 1 + k]


@inline
def _screen_channels(gates: Records, sample: Floats) -> int:
    """The most severe verdict on any channel."""
    verdict = ACCEPT
    for channel, value in enumerate(sample):
        if math.isfinite(value):
            verdict = max(verdict, screen_sample(gates[channel], clip_sample(value)))
    return verdict


@inline
def _update_running_moments(header: Record, regression: Floats, sample: Floats) -> bool:
    """Update the running mean and variance, which serve as the model until it is fitted.

    Returns whether to train on `sample`: one outlier would inflate the variance permanently.
    """
    variance_start, is_outlier, is_constant = regression.shape[1] - len(sample), False, True
    for channel, value in enumerate(sample):
        limit = _OUTLIER_DEVIATIONS * math.sqrt(regression[channel, variance_start + channel])
        is_outlier |= abs(value - regression[channel, 0]) > limit
    is_outlier &= header.sample_count >= 2 * _WARM_UP
    header.outlier_length = header.outlier_length + 1 if is_outlier else 0
    if 0 < header.outlier_length <= MAX_OUTLIER_LENGTH:
        return False
    header.sample_count += 1
    # A sensor's first samples are often a start-up transient, so the moments restart after them.
    count = header.sample_count - _WARM_UP * (header.sample_count > _WARM_UP)
    for channel in range(len(sample)):
        value, mean = clip_sample(sample[channel]), regression[channel, 0]
        delta, index = value - mean, variance_start + channel
        regression[channel, 0] = mean + delta / count if count > 1 else value
        previous = regression[channel, index] if count > 2 else 0.0
        variance = (previous + delta * delta / count) * (count - 1) / count
        regression[channel, index] = max(variance, MIN_VARIANCE) if count > 1 else 1.0
        is_constant &= variance <= MIN_VARIANCE
    if is_constant and header.sample_count == 2 * _WARM_UP:  # the sensor is not on yet
        header.sample_count = 0
    return bool(header.sample_count > 2 * _WARM_UP)
