"""Whether a stream can be judged: it reports gaps, heavy loss and dead channels, with hysteresis.

A state row holds the header, and then a record for each channel. Indices count transformed samples.
"""

import math
from typing import NamedTuple

from streamdet.arrays import Floats, Ints
from streamdet.kernels.episodes.crossings import (
    DEAD_CHANNEL,
    DEGRADED,
    LOSS,
    MISSING,
    NO_CHANNEL,
    NO_REASON,
    OUT_OF_RANGE,
    RESTORED,
    STUCK,
    append_crossing,
)
from streamdet.kernels.jit.decorators import inline, kernel
from streamdet.kernels.jit.records import Record, Records, define_record, get_width, view_records
from streamdet.kernels.preprocessing.suspension import is_suspended
from streamdet.kernels.preprocessing.validity import is_incomplete, is_missing

_LOSS_STATE = define_record("fraction", "reason", "onset")  # the fraction is a moving average
HEALTH_STATE = define_record(
    "sample_count",  # of those with any value
    "next_number",  # 1 + the index after the latest of them; zero for a new stream
    "digest",  # its first value
    "is_unsettled",  # whether complete samples can still change anything else
    "in_gap",
    "countdown",  # of the samples that a missing value keeps from giving evidence
    *("gap_reason", "gap_onset", "restore_count"),  # `sample_count` at which that reason lapses
    *("usual_gap", "is_gap_recurrent", "expiry_count"),  # and at which `usual_gap` does
    *("reported_reason", "reported_dead_count"),
    ("loss", _LOSS_STATE),
)
_CHANNELS_START, _CHANNEL_WIDTH = get_width(HEALTH_STATE), get_width(_LOSS_STATE)
_DEGRADED_FRACTION, _RESTORED_FRACTION, _NEGLIGIBLE_FRACTION = 0.75, 0.4, 0.01
_RESTORE_DIVISOR = 4  # after a gap, `gap_limit` over this many samples restore a stream
# Two long gaps within this many times their length show a sensor that sends in bursts. Its later
# gaps are reported only if they are longer by the factor.
_RECURRENCE_LENGTHS, _USUAL_GAP_FACTOR = 32, 2


class HealthParameters(NamedTuple):
    gap_limit: int  # consecutive missing samples that degrade a stream
    loss_rate: float  # of the moving averages
    gap_memory: int  # as in `EpisodeParameters`
    needs_all_channels: bool
    decimation: int
    valid_ranges: Floats  # (channels, 2), or empty if the transforms change the channels
    masks_stuck_values: bool


def get_state_size(channels: int) -> int:
    return _CHANNELS_START + _CHANNEL_WIDTH * channels


@kernel
def track_health(
    parameters: HealthParameters,
    table: Floats,
    rows: Ints,
    transformed: tuple[Ints, Ints, Floats],
    inputs: tuple[Ints, Ints, Floats],
    scores: Floats,
    crossings: Floats,
) -> None:
    """Append to `crossings`. The tuples are each batch's offsets, start indices and samples.

    A NaN in `scores`, which is (1, samples) or empty, marks a sample that gives no evidence.
    """
    offsets, start_indices, samples = transformed
    input_offsets, input_indices, input_samples = inputs
    for segment in range(len(rows)):
        row, start, end = table[rows[segment]], offsets[segment], offsets[segment + 1]
        state, index_offset = view_records(row, HEALTH_STATE)[0], start_indices[segment] - start
        if start == end:
            continue
        # A caller's indices may step back, as after one that was wrong.
        state.next_number = min(state.next_number or math.inf, start_indices[segment] + 1.0)
        if not state.is_unsettled and _are_finite(samples[start:end]):
            state.sample_count += end - start
            state.next_number, state.digest = end + index_offset + 1.0, samples[end - 1, 0]
            continue
        channels = view_records(row[_CHANNELS_START:], _LOSS_STATE)
        for t in range(start, end):
            index = t + index_offset
            position = (index + 1) * parameters.decimation - 1 - input_indices[segment]
            raw_sample = input_samples[input_offsets[segment] + position]
            if is_suspended(samples, t):
                state.next_number, state.in_gap, state.gap_reason = index + 2.0, False, NO_REASON
            elif is_missing(samples[t]):
                index = _extend_gap(parameters, state, raw_sample, index)
            elif state.is_unsettled or is_incomplete(samples, t):
                has_score = len(scores) == 0 or not math.isnan(scores[0, t])
                _update_losses(
                    parameters, state, channels, samples[t], raw_sample, has_score, index
                )
                _count_sample(state, samples[t], index)
            else:
                _count_sample(state, samples[t], index)
                continue
            _report_change(state, channels, crossings, segment, index)


@inline
def _are_finite(samples: Floats) -> bool:
    are_finite = True
    for k in range(samples.size):
        are_finite &= math.isfinite(samples.flat[k])
    return are_finite


@inline
def _count_sample(state: Record, sample: Floats, index: int) -> None:
    state.sample_count, state.next_number = state.sample_count + 1, index + 2.0
    state.digest = sample[0] if math.isfinite(sample[0]) else 0.0
    if state.gap_reason and state.sample_count >= state.restore_count:
        state.gap_reason = NO_REASON


@inline
def _find_reason(
    parameters: HealthParameters, raw_sample: Floats, channel: int, default: int
) -> int:
    """Why a transform has masked the channel's value, if it has."""
    if len(parameters.valid_ranges) == 0 or not math.isfinite(raw_sample[channel]):
        return default
    if (
        parameters.valid_ranges[channel, 0]
        <= raw_sample[channel]
        <= parameters.valid_ranges[channel, 1]
    ):
        return STUCK if parameters.masks_stuck_values else default
    return OUT_OF_RANGE


@inline
def _extend_gap(parameters: HealthParameters, state: Record, raw_sample: Floats, index: int) -> int:
    """Returns the index at which the gap reached its limit, since a caller may skip its start."""
    state.in_gap = state.is_unsettled = True
    is_usual = state.is_gap_recurrent and state.sample_count < state.expiry_count
    # Under heavy loss, longer gaps occur by chance.
    limit = int(parameters.gap_limit / max(1 - state.loss.fraction, 1 - _DEGRADED_FRACTION))
    limit = max(limit, int(_USUAL_GAP_FACTOR * state.usual_gap * is_usual))
    onset = state.next_number - 1
    if index + 1 - onset >= limit:
        state.restore_count = state.sample_count + parameters.gap_limit // _RESTORE_DIVISOR
        if not state.gap_reason:
            state.gap_onset = onset
            for channel in range(len(raw_sample)):
                reason = _find_reason(parameters, raw_sample, channel, MISSING)
                state.gap_reason = min(state.gap_reason or reason, reason)
    return int(min(index, onset + limit - 1))


@inline
def _update_losses(
    parameters: HealthParameters,
    state: Record,
    channels: Records,
    sample: Floats,
    raw_sample: Floats,
    has_score: bool,
    index: int,
) -> None:
    """Take a sample that has some value, and the gap before it."""
    gap_length, is_complete = (index + 1 - state.next_number) * state.in_gap, True
    if gap_length >= parameters.gap_limit:
        state.is_gap_recurrent = state.sample_count < state.expiry_count
        state.usual_gap = max(gap_length, state.usual_gap * state.is_gap_recurrent)
        state.expiry_count = state.sample_count + _RECURRENCE_LENGTHS * gap_length
    elif gap_length:
        _update_loss(parameters, state.loss, gap_length, LOSS, index)
    is_unsettled = state.gap_reason != NO_REASON
    for channel, value in enumerate(sample):
        is_complete &= math.isfinite(value)
        reason = _find_reason(parameters, raw_sample, channel, DEAD_CHANNEL)
        _update_loss(parameters, channels[channel], 1 - math.isfinite(value), reason, index)
        is_unsettled |= channels[channel].fraction > 0
    is_interrupted = parameters.needs_all_channels and not is_complete
    countdown = parameters.gap_memory + 1 if state.in_gap else state.countdown
    state.countdown = parameters.gap_memory + 1 if is_interrupted else max(countdown - 1, 0)
    _update_loss(parameters, state.loss, 1.0 * (state.countdown > 0 or not has_score), LOSS, index)
    state.in_gap = False
    state.is_unsettled = is_unsettled or state.loss.fraction > 0 or state.countdown > 0


@inline
def _update_loss(
    parameters: HealthParameters, loss: Record, lost_count: float, reason: int, index: int
) -> None:
    """Take `lost_count` lost samples or, if that is zero, one that is usable."""
    if lost_count == 0:
        loss.fraction *= 1 - parameters.loss_rate
        loss.fraction *= loss.fraction > _NEGLIGIBLE_FRACTION * parameters.loss_rate
        loss.reason *= loss.fraction > _RESTORED_FRACTION
        return
    loss.onset = loss.onset if loss.fraction else index
    loss.fraction = 1 - (1 - loss.fraction) * (1 - parameters.loss_rate) ** lost_count
    if loss.fraction > _DEGRADED_FRACTION and not loss.reason:
        loss.reason = reason


@inline
def _report_change(
    state: Record, channels: Records, crossings: Floats, segment: int, index: int
) -> None:
    """A degraded stream is reported again if the reason changes, or more channels are dead."""
    reason, onset, channel, dead_count = state.loss.reason, state.loss.onset, NO_CHANNEL, 0
    for k in range(len(channels)):
        dead_count += channels[k].reason != NO_REASON
        if channels[k].reason and (channel == NO_CHANNEL or channels[k].onset > onset):
            reason, onset, channel = channels[k].reason, channels[k].onset, k
    if state.gap_reason:
        reason, onset, channel = state.gap_reason, state.gap_onset, NO_CHANNEL
    if reason == state.reported_reason and dead_count <= state.reported_dead_count:
        return
    crossing = append_crossing(crossings, segment, DEGRADED if reason else RESTORED, index)
    crossing.onset, crossing.digest = onset if reason else index, state.digest
    crossing.reason, crossing.channel = reason, channel
    state.reported_reason, state.reported_dead_count = reason, dead_count
