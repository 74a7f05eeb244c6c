"""Each stream's own level of evidence, measured in a warm-up and then subtracted.

Afterwards a test's evidence has the mean that its threshold was calibrated for, and no more
variance.
"""

import math
from typing import NamedTuple

from streamdet.arrays import Floats
from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.jit.records import Record, Records, define_record, view_records
from streamdet.kernels.preprocessing.validity import MAX_BURST_LENGTH

BLOCK_SIZE = 32  # samples whose sum shows how evidence is autocorrelated
_BURST_DEVIATIONS = 5.0  # of a block's sum
# A burst, the predictions that it enters, and a partial block at each end.
_MAX_DISCARDED_BLOCKS = MAX_BURST_LENGTH // BLOCK_SIZE + 3

WARM_UP_STATE = define_record("sample_count", "discarded_blocks", "is_unlike_calibration")
WARM_UP_SUMS = define_record("total", "squares", "block_total", "block_squares", "pending_squares")
_CORRECTION = define_record("shift", "gain", ("padding", float, 3))  # replaces the sums


class WarmUpParameters(NamedTuple):
    length: int  # samples, in whole blocks; zero for no warm-up
    is_two_sided: bool  # whether a stream with less evidence than usual is brought up to it
    means: Floats
    deviations: Floats
    margins: Floats  # for the error of a stream's own mean


@inline
def normalise_evidence(
    parameters: WarmUpParameters, state: Record, columns: Floats, evidence: Floats, t: int
) -> None:
    """Correct evidence[:, t] in place or, during the warm-up, measure it and set it to zero."""
    corrections = view_records(columns, _CORRECTION)
    if state.sample_count >= parameters.length:
        for k in range(len(evidence)):
            value = evidence[k, t]
            evidence[k, t] = corrections[k].shift + corrections[k].gain * value if value else 0.0
        return
    state.sample_count += 1
    all_sums: Records = view_records(columns, WARM_UP_SUMS)
    for k in range(len(evidence)):
        sums, value, evidence[k, t] = all_sums[k], evidence[k, t], 0.0
        sums.total += value
        sums.squares += value * value
        sums.block_total += value
        sums.pending_squares += value * value
    if state.sample_count % BLOCK_SIZE == 0:
        _close_block(parameters, state, all_sums)
    count = state.sample_count
    for k in range(len(evidence) if count == parameters.length else 0):
        sums, calibrated_mean = all_sums[k], parameters.means[k]
        mean = sums.total / count
        block_variance = sums.block_squares / count - BLOCK_SIZE * mean**2
        variance = max(sums.squares / count - mean**2, block_variance, 1e-12)
        gain = min(parameters.deviations[k] / math.sqrt(variance), 1.0)
        mean = mean if parameters.is_two_sided else max(mean, calibrated_mean)
        corrections[k].shift = calibrated_mean - gain * mean - parameters.margins[k]
        corrections[k].gain = gain


@inline
def _close_block(parameters: WarmUpParameters, state: Record, all_sums: Records) -> None:
    """Discard the block if a burst may be in it: some test's sum is far from the calibrated mean.

    A stream whose first blocks are all discarded is compared with its own mean instead.
    """
    earlier_count, is_burst = state.sample_count - BLOCK_SIZE, False
    for k in range(len(parameters.means)):
        sums, mean, deviation = all_sums[k], parameters.means[k], parameters.deviations[k]
        if state.is_unlike_calibration:
            mean = (sums.total - sums.block_total) / earlier_count
            variance = (sums.squares - sums.pending_squares) / earlier_count - mean**2
            deviation = math.sqrt(max(variance, deviation**2))
        limit = _BURST_DEVIATIONS * math.sqrt(BLOCK_SIZE) * deviation
        is_burst |= abs(sums.block_total - BLOCK_SIZE * mean) > limit
    if state.discarded_blocks >= _MAX_DISCARDED_BLOCKS:
        is_burst = False
        if earlier_count == 0:
            state.is_unlike_calibration, state.discarded_blocks = 1, 0
    if is_burst:
        state.sample_count, state.discarded_blocks = earlier_count, state.discarded_blocks + 1
    for k in range(len(parameters.means)):
        sums = all_sums[k]
        if is_burst:
            sums.total -= sums.block_total
            sums.squares -= sums.pending_squares
        else:
            sums.block_squares += sums.block_total**2
        sums.block_total = sums.pending_squares = 0.0
