"""Separates live messages from repeated and old ones by their timestamps. See docs/payloads.md.

Backfill and a clock that was set back both give old timestamps. Only the latter advances at the
rate of the arrival times while nothing newer arrives, so old messages are held to measure the rate.

It reads no clock. `now` is the caller's arrival time in seconds, or 0 if the caller has no clock.
"""

import math
import zlib
from collections.abc import Callable

import msgspec

from streamdet.transports.payloads.contract import UNKNOWN_FOLD
from streamdet.transports.payloads.local_time import MAX_FOLD, find_possible_folds

DROP_CAUSE = "its timestamp repeats or precedes that of an earlier message"
MAX_HELD_MESSAGES = 1024
MAX_FAILED_WINDOWS = 360  # after which old timestamps are accepted at any rate
_WINDOW = 8, 10.0  # the messages and the seconds over which the rate is measured
_UNSET_CLOCK_WINDOW = 64, 600.0  # long enough for a device to synchronise its clock
_MAX_RATE_RATIO = 2.0
_MAX_STEP_RATIO = 1.5  # of the step between consecutive messages to the usual step
_MAX_BATCH_SECONDS = 60.0  # by which the timestamps of held messages may outrun their arrival
_JITTER_SECONDS = 1.0
_CHECKSUM_HISTORY_BYTES = 4 * 31
_COARSE_TIMESTAMPS = 64
_PEER_STEPS = 8  # the distance within which two channels are taken to share a clock
_YEAR = 365 * 86_400.0
_YEAR_2000 = 946_684_800.0
_MAX_CORRECTED_TIME = 2.0**33  # beyond which float64 cannot resolve microseconds
_MESSAGE_OVERHEAD = 150  # bytes


class StampedValues(msgspec.Struct, array_like=True, gc=False):
    values: bytes
    time: float


class Admission(msgspec.Struct, gc=False):
    accepted: list[StampedValues] = []
    dropped_bytes: int = 0
    set_back_seconds: float = 0.0
    """Nonzero if this message confirmed that the sender's clock was set back."""


class _Window(msgspec.Struct, array_like=True, gc=False):
    """Consecutive old messages, over which the rate of the timestamps is measured."""

    first_time: float
    first_arrival_time: float
    failure_count: int = 0
    """The number of windows directly before this one that had the wrong rate."""
    message_count: int = 0
    held: list[StampedValues] = []
    held_bytes: int = 0

    def drop_oldest(self, count: int) -> int:
        """Returns the number of value bytes dropped."""
        sizes = [len(message.values) for message in self.held[:count]]
        del self.held[:count]
        self.held_bytes -= sum(sizes) + _MESSAGE_OVERHEAD * len(sizes)
        return sum(sizes)


class TimestampFilter(msgspec.Struct, array_like=True, gc=False):
    """The state of one stream or channel. A corrected time is a timestamp plus `shift`."""

    latest: float = -math.inf
    """The corrected time of the latest live message."""
    before_jump: float = math.inf
    """The previous value of `latest`, if it then advanced much more than the arrival time did."""
    step: float = 0.0
    """The typical interval between messages, in seconds."""
    arrival_time: float = 0.0
    shift: float = 0.0
    """Keeps corrected times continuous when the sender's clock is set."""
    checksums: bytes = b""
    """Of the timestamps and values of recent messages."""
    coarse_count: int = 0
    """Nonzero while distinct messages are expected to share a timestamp. It is decremented at each
    new timestamp with new values, since constant values are no evidence either way."""
    window: _Window | None = None

    @property
    def held_bytes(self) -> int:
        return self.window.held_bytes if self.window else 0

    def accept_regular(self, values: bytes, time: float, now: float) -> bool:
        """The fast path, for a message that is on time. If it returns False, call `admit`."""
        corrected = time + self.shift
        if self.window or not 0 < (step := corrected - self.latest) <= 2 * self.step:
            return False
        if self.coarse_count:
            self._decrement_coarse_count(values)
        self.latest, self.before_jump, self.step, self.arrival_time = corrected, math.inf, step, now
        self._store_checksum(values, time)
        return True

    def admit(
        self,
        message: StampedValues,
        fold: float,
        now: float,
        peer: TimestampFilter | None = None,
        is_vacant: Callable[[float], bool] | None = None,
    ) -> Admission:
        """Accept, hold or drop `message`, and any that are held.

        `fold` is that of `Message`. `peer` is a channel of the same stream whose `shift` may apply
        to this one. `is_vacant` says whether a late message can be inserted at a corrected time.
        """
        if fold and message.time + self.shift <= self.latest:
            self._resolve_fold(message, fold, now)
        self._update_shift(message.time, now, peer)
        corrected = message.time + self.shift
        if self.window and self._has_caught_up(self.window, message, now):
            return self._accept_set_back(self.window, message, now)
        if self.before_jump < corrected < self.latest:
            self.latest = self.before_jump
        if corrected > self.latest:
            return self._accept_live(message, now)
        if self._is_repeat(message):
            return Admission(dropped_bytes=len(message.values))
        if self.latest - corrected <= _JITTER_SECONDS or (is_vacant and is_vacant(corrected)):
            self._record_message(message, now)
            return Admission([message])
        return self._hold_message(message, now)

    def drop_held(self) -> int:
        """Returns the number of value bytes dropped."""
        return self.window.drop_oldest(MAX_HELD_MESSAGES) if self.window else 0

    def reset_arrival_times(self, now: float) -> None:
        """Call it when the origin of `now` has changed."""
        self.arrival_time = now
        if self.window:
            self.window.first_arrival_time = now

    def _predict_time(self, now: float) -> float:
        """The corrected time of a live message that arrives at `now`."""
        step = max(self.step or _JITTER_SECONDS, 1e-9)
        return self.latest + step * max(round((now - self.arrival_time) / step), 1)

    def _resolve_fold(self, message: StampedValues, fold: float, now: float) -> None:
        """Read a local time as its second occurrence, if that is nearer to the predicted time."""
        corrected = message.time + self.shift
        is_early = now - self.arrival_time < self.step / 2
        if self.latest - corrected > 2 * MAX_FOLD:
            return
        if corrected == self.latest and is_early and self._is_known(message):
            return
        folds = find_possible_folds(message.time) if fold == UNKNOWN_FOLD else {fold}
        lag = self._predict_time(now) - corrected
        seconds = min([0.0, *sorted(folds)], key=lambda candidate: abs(lag - candidate))
        if fold == UNKNOWN_FOLD:
            self.shift += seconds
        else:
            message.time += seconds

    def _update_shift(self, time: float, now: float, peer: TimestampFilter | None) -> None:
        predicted, corrected = self._predict_time(now), time + self.shift
        if self.shift and abs(time - predicted) < abs(corrected - predicted) / 4:
            self.shift = 0.0  # The clock was corrected.
        elif peer and peer._is_shift_shared(time, corrected, now):
            self.shift = peer.shift
        elif corrected - self.latest > _YEAR and _is_unset(self.latest - self.shift):
            self.shift = predicted - time  # The clock was set for the first time.

    def _is_shift_shared(self, time: float, corrected: float, now: float) -> bool:
        """Whether `shift` aligns another channel's `time` far better than its own correction."""
        current_time = self.latest + max(now - self.arrival_time, 0)
        tolerance = min(_PEER_STEPS * self.step, abs(corrected - current_time) / 4)
        return abs(time + self.shift - current_time) < tolerance

    def _has_caught_up(self, window: _Window, message: StampedValues, now: float) -> bool:
        """Whether the held messages reach `latest` in real time, as after a small set-back."""
        corrected = message.time + self.shift
        if not (now and window.held) or self.latest - corrected > _JITTER_SECONDS:
            return False
        step = message.time - window.held[-1].time
        set_back_error = message.time - window.first_time - (now - window.first_arrival_time)
        unchanged_error = corrected - self.latest - (now - self.arrival_time)
        is_consecutive = 0 <= step < max(_MAX_STEP_RATIO * self.step, _JITTER_SECONDS)
        return is_consecutive and abs(set_back_error) < abs(unchanged_error) / 2

    def _hold_message(self, message: StampedValues, now: float) -> Admission:
        window = self.window = self.window or _Window(message.time, now)
        window.first_arrival_time = min(window.first_arrival_time, now)
        elapsed, span = now - window.first_arrival_time, message.time - window.first_time
        is_reboot = _is_unset(message.time) and self.latest - self.shift - message.time > _YEAR
        min_count, min_seconds = _UNSET_CLOCK_WINDOW if is_reboot else _WINDOW
        if not now and window.message_count >= MAX_HELD_MESSAGES:
            return self._accept_set_back(window, message, now)
        dropped_bytes = 0
        if window.message_count + 1 >= min_count and elapsed >= min_seconds:
            is_real_time = elapsed / _MAX_RATE_RATIO <= span <= elapsed * _MAX_RATE_RATIO
            if is_real_time or window.failure_count >= MAX_FAILED_WINDOWS:
                return self._accept_set_back(window, message, now)
            dropped_bytes = self.drop_held()
            window = self.window = _Window(message.time, now, window.failure_count + 1)
            elapsed = span = 0.0
        dropped_bytes += window.drop_oldest(max(len(window.held) + 1 - MAX_HELD_MESSAGES, 0))
        window.message_count += 1
        window.held.append(message)
        window.held_bytes += len(message.values) + _MESSAGE_OVERHEAD
        if now and abs(span) > elapsed * _MAX_RATE_RATIO + _MAX_BATCH_SECONDS:
            dropped_bytes += self.drop_held()
        return Admission(dropped_bytes=dropped_bytes)

    def _accept_set_back(self, window: _Window, message: StampedValues, now: float) -> Admission:
        first_time = min(window.first_time, message.time)
        predicted = self._predict_time(window.first_arrival_time)
        set_back_seconds = predicted - first_time - self.shift
        if abs(predicted) < _MAX_CORRECTED_TIME:
            self.shift = predicted - first_time
        else:
            self.shift, self.latest, self.coarse_count = 0.0, -math.inf, 0
        admission = self._accept_live(message, now)
        admission.set_back_seconds = set_back_seconds
        return admission

    def _accept_live(self, message: StampedValues, now: float) -> Admission:
        """Accept a live message. Held ones come first if a new `shift` has made them live too."""
        held, admission = self.window.held if self.window else [], Admission()
        self.window = None
        for each in *held, message:
            is_in_order = self.latest <= each.time + self.shift and each.time <= message.time
            if is_in_order and not self._is_repeat(each):
                self._record_message(each, now)
                admission.accepted.append(each)
            else:
                admission.dropped_bytes += len(each.values)
        return admission

    def _record_message(self, message: StampedValues, now: float) -> None:
        corrected = message.time + self.shift
        if (step := corrected - self.latest) > 0:
            is_jump = step > 2 * max(now - self.arrival_time, self.step)
            self.before_jump = self.latest if is_jump else math.inf
            if step < math.inf:
                self.step = min(step, 2 * self.step or step)
            if self.coarse_count:
                self._decrement_coarse_count(message.values)
            self.latest, self.arrival_time = corrected, now
        elif not step and not self._is_known(message):
            self.coarse_count = _COARSE_TIMESTAMPS
        self._store_checksum(message.values, message.time)

    def _decrement_coarse_count(self, values: bytes) -> None:
        if not self._is_known(StampedValues(values, self.latest - self.shift)):
            self.coarse_count -= 1

    def _is_repeat(self, message: StampedValues) -> bool:
        corrected = message.time + self.shift
        if corrected > self.latest or (self.coarse_count and corrected == self.latest):
            return False
        return self._is_known(message)

    def _is_known(self, message: StampedValues) -> bool:
        return _compute_checksum(message.values, message.time) in self.checksums

    def _store_checksum(self, values: bytes, time: float) -> None:
        self.checksums = self.checksums[-_CHECKSUM_HISTORY_BYTES:] + _compute_checksum(values, time)


def describe_set_back(seconds: float) -> str:
    return f"its clock was set back by {seconds:.6g} seconds, and its new timestamps are accepted"


def _compute_checksum(values: bytes, time: float) -> bytes:
    return zlib.crc32(values, hash(time) % 0xFFFFFFFB).to_bytes(4)


def _is_unset(time: float) -> bool:
    """Whether `time` is shortly after 1970 or 2000, where clocks start after a power loss."""
    return abs(time) < _YEAR or abs(time - _YEAR_2000) < _YEAR
