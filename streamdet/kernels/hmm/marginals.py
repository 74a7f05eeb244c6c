"""The forward filter's step for a sample that is incomplete, or has a missing value in its lags."""

import math
from typing import NamedTuple

import numpy as np

from streamdet.arrays import Floats, Singles
from streamdet.kernels.hmm.emissions import LN2, LOG_ZERO, WhiteningFilters
from streamdet.kernels.hmm.recursion import Transitions
from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.jit.records import view_records
from streamdet.kernels.linear import kalman
from streamdet.kernels.preprocessing.validity import is_missing

_OUTLIER_RESIDUAL = 30.0  # replaces kalman.EXTREME_RESIDUAL where lower orders make a restart cheap
RESTART, ANY_ORDER = -1, 2**31
_MIN_FRACTION = 1e-6  # of the probability, below which a state is left out of the merged posterior


class Filter(NamedTuple):
    """A one-state model may have several regressions: regression n scores a stream's sample n,
    and the last one scores all later samples.
    """

    regressions: Floats
    log_initial: Floats  # bits
    level: Floats  # replaces a channel that is missing from a stream's first sample
    log_deviations: Floats  # (regressions, channels)
    filters: WhiteningFilters
    transitions: Transitions
    layout: kalman.Layout


@inline
def count_lags(model: Filter) -> int:
    return int(model.regressions.shape[2] - 1 - model.regressions.shape[1])


@inline
def _get_entropy(model: Filter, index: int) -> float:
    """Of a complete sample with complete lags, under one regression."""
    return float(model.regressions.shape[1] / 2 - model.filters.log_peaks[index] * LN2)


@inline
def marginalise_regression(
    model: Filter,
    state: Floats,
    position: int,
    buffer: Floats,
    sample: Floats,
    work: Floats,
    innovations: Floats,
    masks_invalid: bool,
) -> tuple[float, float, int]:
    """One step of an AR model. Returns the score, the entropy excess, and the highest order
    for the next sample, or RESTART.

    If `innovations` is not empty, it receives the standardised residuals, and the score is their
    log Jacobian. With `masks_invalid`, a residual whose variance is not known is NaN.
    """
    layout, last = model.layout, len(model.regressions) - 1
    index, summary = min(position, last), view_records(state, kalman.SUMMARY)[0]
    limit = _OUTLIER_RESIDUAL if layout.has_lower_orders else kalman.EXTREME_RESIDUAL
    total, needs_restart, summary.is_active = 0.0, False, False
    max_order = ANY_ORDER
    excess = 0.0 if len(innovations) else -_get_entropy(model, last)
    for number in range(layout.block_count):
        block, first = state[kalman.locate_block(layout, number) :], number * layout.block_channels
        is_valid = kalman.is_block_valid(block)
        score, entropy, residual, covered_count = kalman.filter_block(
            layout, block, first, model.regressions[index], buffer, sample, work
        )
        is_active = kalman.is_block_active(block)
        summary.is_active = summary.is_active or is_active
        if layout.has_lower_orders and covered_count < last:
            needs_restart |= is_missing(sample)
            max_order = covered_count if layout.block_count == 1 else max_order
        needs_restart |= (is_active and residual > limit) or kalman.has_diverged(
            layout, first, model.regressions[index], work
        )
        if len(innovations):
            score = entropy = 0.0
        for channel in range(first, first + layout.block_channels if len(innovations) else 0):
            z = kalman.standardise_value(work, channel - first, sample[channel])
            innovations[channel] = z if is_valid or not masks_invalid else np.nan
            if math.isfinite(sample[channel]):
                log_deviation = math.log(kalman.get_deviation(work, channel - first))
                score, entropy = score - log_deviation, entropy + log_deviation
            entropy -= model.log_deviations[last, channel]
        total += score
        # An independent channel that is still missing has no part in the score.
        is_valid |= layout.block_count > 1 and not math.isfinite(sample[first])
        excess += entropy if is_valid else np.nan
    return total, excess, RESTART if needs_restart else max_order


@inline
def marginalise_states(
    model: Filter,
    state: Floats,
    position: int,
    predicted: Singles,
    buffer: Floats,
    sample: Floats,
    work: Floats,
    logs: Floats,
) -> tuple[float, int]:
    """Fill an HFHMM's `logs`, in bits. Returns the entropy excess, and RESTART or ANY_ORDER."""
    layout, is_empty = model.layout, is_missing(sample)
    block, log_total = state[kalman.locate_block(layout, 0) :], -np.inf
    excess, needs_restart = 0.0, False
    for index in range(len(model.filters.log_peaks)):
        logs[index] = 0.0 if index < len(model.log_initial) else LOG_ZERO
    if is_empty and count_lags(model) == 0:
        return 0.0, ANY_ORDER
    for index in range(len(model.log_initial)):
        log_weight = math.log(predicted[index]) if position else model.log_initial[index] * LN2
        if is_empty and predicted[index] < _MIN_FRACTION:
            continue
        score, entropy, residual = kalman.condition_regression(
            layout, block, 0, model.regressions[index], buffer, sample, work
        )
        logs[index] = score / LN2
        fraction = 1 / (1 + math.exp(log_total - log_weight - score))
        if fraction > _MIN_FRACTION:
            log_total = log_weight + score - math.log(fraction)
            excess += fraction * (entropy - _get_entropy(model, index) - excess)
            kalman.merge_posterior(layout, block, 0, sample, fraction, work)
        if fraction > 0.5:
            needs_restart = residual > kalman.EXTREME_RESIDUAL or kalman.has_diverged(
                layout, 0, model.regressions[index], work
            )
    excess = excess if kalman.is_block_valid(block) else np.nan
    kalman.store_posterior(layout, block, 0, buffer, count_lags(model), sample, work)
    view_records(state, kalman.SUMMARY)[0].is_active = is_active = kalman.is_block_active(block)
    return excess, RESTART if needs_restart and is_active else ANY_ORDER
