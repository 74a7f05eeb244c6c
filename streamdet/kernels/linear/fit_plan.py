"""Which channels and how many lags a stream can fit, given the values that it lacks.

Samples are reviewed in periods. A channel that is mostly missing in one is left out, and the order
is halved if few windows were complete. A channel that returns is taken back, but only once.
The state is the header, and then a record for each channel.
"""

import math

from streamdet.arrays import Floats, Ints
from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.jit.records import define_record, get_width, view_records
from streamdet.kernels.preprocessing.validity import extend_run, is_missing

PLAN = define_record(
    *("halving_count", "excluded_count"),
    *("sample_count", "complete_run", "window_count"),  # of the present period
)
_CHANNEL = define_record("change_count", "value_count")  # after an odd number, it is left out
_CHANNELS_START, _CHANNEL_WIDTH = get_width(PLAN), get_width(_CHANNEL)
_MIN_PERIOD = 128
_MIN_VALUE_FRACTION, _MIN_WINDOW_FRACTION = 1 / 4, 1 / 4


def get_state_size(channels: int) -> int:
    return _CHANNELS_START + _CHANNEL_WIDTH * channels


@inline
def is_excluded(state: Floats, channel: int) -> bool:
    return bool(view_records(state[_CHANNELS_START:], _CHANNEL)[channel].change_count % 2)


@inline
def get_order(state: Floats, max_order: int) -> int:
    return max_order >> int(view_records(state, PLAN)[0].halving_count)


@inline
def list_included(state: Floats, channels: Ints) -> int:
    """Fill the start of `channels`, which has an entry for each channel. Returns their count."""
    count = 0
    for channel in range(len(channels)):
        channels[count] = channel
        count += not is_excluded(state, channel)
    return count


@inline
def review_sample(state: Floats, max_order: int, is_fitted: bool, sample: Floats) -> bool:
    """Returns whether the plan has changed. After the fit, only a returning channel changes it."""
    plan, records = view_records(state, PLAN)[0], view_records(state[_CHANNELS_START:], _CHANNEL)
    order, period, is_complete = get_order(state, max_order), max(_MIN_PERIOD, 4 * max_order), True
    for channel, value in enumerate(sample):
        records[channel].value_count += math.isfinite(value)
        is_complete &= math.isfinite(value) or is_excluded(state, channel)
    plan.complete_run = extend_run(plan.complete_run, is_complete, order + 1)
    plan.window_count += plan.complete_run > order
    plan.sample_count += not is_missing(sample)
    if plan.sample_count < period:
        return False
    has_changed = False
    for channel in range(len(sample)):
        record, fraction = records[channel], records[channel].value_count / period
        if is_excluded(state, channel):
            change = -1 if fraction > 2 * _MIN_VALUE_FRACTION and record.change_count == 1 else 0
        else:
            is_last = plan.excluded_count == len(sample) - 1
            change = int(fraction < _MIN_VALUE_FRACTION and not (is_fitted or is_last))
        record.change_count, record.value_count = record.change_count + abs(change), 0
        plan.excluded_count += change
        has_changed |= change != 0
    if (
        order
        and plan.window_count < _MIN_WINDOW_FRACTION * period
        and not (has_changed or is_fitted)
    ):
        plan.halving_count, has_changed = plan.halving_count + 1, True
    plan.sample_count = plan.window_count = 0
    return has_changed
