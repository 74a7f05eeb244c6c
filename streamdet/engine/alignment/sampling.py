"""Infers how a new stream is sampled from its first messages. See docs/monitor.md.

It reads no clock. A message without a timestamp must have its `arrival_time`.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import msgspec
import numpy as np

from streamdet.arrays import Floats
from streamdet.timeseries.sampling.gaps import estimate_step_statistics
from streamdet.timeseries.sampling.rates import round_rate
from streamdet.transports.payloads import MISSING, Message
from streamdet.transports.payloads.field_names import is_counter_name

MAX_REGULAR_STEP = 1.75  # in intervals; a longer step has lost a sample
_MAX_MESSAGES, _MAX_BYTES, _MAX_CHANNELS = 128, 2**23, 1024
_MAX_SPREAD = 0.1  # of regular steps, relative to the shortest
# Timestamps in whole seconds make a few short steps look regular when they are not.
_LONG_STEP_SECONDS, _LONG_STEP_COUNT, _SHORT_STEP_COUNT, _IRREGULAR_STEP_COUNT = 10.0, 4, 16, 32
_MIN_ARRIVAL_STEP = 0.02  # seconds; a shorter one shows the network's timing, and not the sender's
_MIN_INTERVAL, _MAX_INTERVAL = 1e-9, 1e7
_MIN_RATE_ERROR, _COMMON_INTERVAL_TOLERANCE = 0.002, 0.02
_COMMON_INTERVALS = np.outer([1, 60, 3600], [1, 2, 3, 4, 5, 6, 10, 12, 15, 20, 24, 30]).ravel()
_MIN_MODAL_FRACTION, _MIN_LOSS_STEP = 0.3, 2.5  # a shorter step may come from rounding
_COUNTER_SAMPLES, _MIN_RISING_FRACTION = 64, 0.9


class Variant(msgspec.Struct, frozen=True, array_like=True):
    """What differs among the detectors of one self-starting [[detector]] table."""

    rate: float | None = None
    channel_count: int = 1
    channel_names: tuple[str, ...] = ()


class Sampling(msgspec.Struct, array_like=True, gc=False):
    """The state of a stream that sends one sample in each message, with no index."""

    max_step: float = math.inf
    """The longest step between timestamps that is no gap, in seconds."""
    is_counter: bool = False
    last_time: float = math.nan
    last_value: float = math.nan
    """Of a counter."""
    mismatch_count: int = 0
    """Of consecutive steps that are far from the interval."""
    decrease_count: float = 0.0
    """Of a counter's recent decreases that were too small for a reset."""


class Choice(msgspec.Struct, array_like=True):
    variant: Variant
    sampling: Sampling | None = None
    longest_step: float = 0.0
    """Between the first messages, in seconds."""


class Probe(msgspec.Struct, array_like=True):
    """A new stream's messages, which wait until it has a detector."""

    messages: list[Message] = []
    choice: Choice | None = None
    sample_count: int = 0

    def add_message(self, message: Message) -> None:
        self.messages.append(message)
        self.sample_count += _count_rows(message)


def choose_variant(
    messages: Sequence[Message], rate: float | None, finds_counters: bool, is_final: bool = False
) -> Choice | None:
    """None if more messages are needed, which `is_final` rules out. A given `rate` is kept."""
    is_final |= len(messages) >= _MAX_MESSAGES or sum(len(x.values) for x in messages) >= _MAX_BYTES
    if not (is_final or rate or len(messages) > _LONG_STEP_COUNT or _is_untimed_chunk(messages[0])):
        return None
    widest = max(messages, key=_count_channels)
    channel_count = _count_channels(widest) if _count_channels(widest) <= _MAX_CHANNELS else 1
    is_single = all(x.index is None and _count_rows(x) == 1 for x in messages)
    is_counter = finds_counters and is_single and channel_count == 1 and _is_counter(messages)
    if is_counter is None and not is_final:
        return None
    steps, is_stamped = _compute_steps(messages), all(x.time is not None for x in messages)
    if not (rate or is_final or _is_untimed_chunk(messages[0]) or _has_enough_steps(steps)):
        return None
    max_step = MAX_REGULAR_STEP / rate if rate else math.inf
    # Mostly short arrival steps are a fast sender's, or a backlog that followed a regular start.
    is_paced = 2 * len(steps) >= len(messages) or _is_regular(_compute_steps(messages[:4]), 3)
    if not rate and (is_stamped or is_paced):
        rate, max_step = _estimate_rate(steps)
    sampling = Sampling(max_step, bool(is_counter)) if is_single else None
    names = widest.channels if len(widest.channels) == channel_count > 1 else ()
    return Choice(Variant(rate, channel_count, names), sampling, float(steps.max(initial=0)))


def _count_channels(message: Message) -> int:
    return len(message.channels) or max(message.width, 1)


def _count_rows(message: Message) -> int:
    return 1 if message.width == MISSING else len(message.values) // (8 * _count_channels(message))


def _is_untimed_chunk(message: Message) -> bool:
    """Its arrival time says nothing of the rate, since a file may be sent at any speed."""
    return message.time is None and _count_rows(message) > 1


def _is_counter(messages: Sequence[Message]) -> bool | None:
    """None while the values are consistent with a counter, and too few to show it."""
    values = np.frombuffer(b"".join(x.values for x in messages))
    changes = [b - a for a, b in pairwise(values[np.isfinite(values)].tolist())]
    if min(changes, default=0) < 0:
        return False
    flat_count = changes.count(0)
    is_rising = flat_count <= (1 - _MIN_RISING_FRACTION) * len(changes)
    if not (is_rising or is_counter_name(messages[0].stream)):
        return False
    return True if len(changes) >= _COUNTER_SAMPLES else None


def _compute_steps(messages: Sequence[Message]) -> Floats:
    """The seconds per sample from each message to the next."""
    if any(x.time is None for x in messages):
        if any(map(_is_untimed_chunk, messages)):
            return np.zeros(0)
        steps = np.diff([x.arrival_time for x in messages])
        return np.asarray(steps[steps >= _MIN_ARRIVAL_STEP])
    distinct = {(x.time or 0.0, x.index, x.values): x for x in messages}
    ordered = sorted(distinct.values(), key=lambda x: x.time or 0.0)
    counts = [
        _count_rows(a) if a.index is None or b.index is None else b.index - a.index
        for a, b in pairwise(ordered)
    ]
    return np.asarray(np.diff([x.time or 0.0 for x in ordered]) / np.maximum(counts, 1))


def _is_regular(steps: Floats, min_count: int = 1) -> bool:
    return len(steps) >= min_count and bool(np.ptp(steps) < _MAX_SPREAD * steps.min())


def _has_enough_steps(steps: Floats) -> bool:
    if not _is_regular(steps):
        return int(np.count_nonzero(steps)) >= _IRREGULAR_STEP_COUNT
    is_long = steps.min() >= _LONG_STEP_SECONDS
    return len(steps) >= (_LONG_STEP_COUNT if is_long else _SHORT_STEP_COUNT)


def _find_modal_steps(steps: Floats) -> Floats:
    """The most common steps, if the others include losses. Frequent losses raise the median."""
    is_near = np.abs(steps - steps[:, None]) <= _MAX_SPREAD * steps[:, None]
    modal: Floats = steps[is_near[is_near.sum(1).argmax()]]
    is_common = len(modal) >= _MIN_MODAL_FRACTION * len(steps)
    return modal if is_common and 0 < _MIN_LOSS_STEP * modal.mean() < steps.max() else modal[:0]


def _estimate_rate(steps: Floats) -> tuple[float | None, float]:
    """The rate, rounded so that like streams share a detector, and `Sampling.max_step`."""
    if len(steps) < 3:
        steps = np.tile(steps, 3)
    statistics = estimate_step_statistics(np.cumsum([0, *steps]))
    if statistics is None or not _MIN_INTERVAL <= statistics.period <= _MAX_INTERVAL:
        return None, math.inf
    period, max_step = statistics.period, statistics.max_step * statistics.period
    usual = steps[steps <= max_step]
    if len(modal := _find_modal_steps(steps)) and period > (1 + _MAX_SPREAD) * modal.mean():
        usual, period = modal, float(modal.mean())
        max_step = MAX_REGULAR_STEP * period
    error = max(2 * float(usual.std()) / period / math.sqrt(len(usual)), _MIN_RATE_ERROR)
    common = float(min(_COMMON_INTERVALS, key=lambda interval: abs(math.log(interval / period))))
    is_common = abs(common / period - 1) <= max(error, _COMMON_INTERVAL_TOLERANCE)
    rate = 1 / common if is_common else round_rate(1 / period, error)
    return rate, max_step if statistics.unambiguous else math.inf
