"""Detects that a broker has stopped sending because too many messages are unacknowledged.

A broker may allow fewer than the client's Receive Maximum, and does not say so: RabbitMQ allows
10. Silence can also mean idle senders. So an acknowledgement after a silence is a probe: if
messages follow it at once, the broker had stalled, and the count at that time is its window.
Probes that show nothing are spaced further apart, since each costs a write to disk.
"""

_MIN_DELAY, _MAX_DELAY = 0.02, 2.0  # seconds of silence before a probe
_REQUIRED_EVIDENCE = 3  # messages that promptly follow one probe, or consecutive ones
_SILENCE_TO_RESPONSE_RATIO = 4
_VALIDITY_TO_SILENCE_RATIO, _MAX_VALIDITY = 100, 60.0  # so that probes cost 1% of the time
MAX_SMALL_WINDOW = 1024
"""Messages. One checkpoint for each larger window costs little."""


class WindowEstimator:
    def __init__(self) -> None:
        self._window, self._valid_until = 0, 0.0
        self._probed_count, self._delay = 0, _MIN_DELAY  # the highest count without a response
        self._arrival_time = 0.0
        # Of the probe that awaits its response, if `_silence` is not 0.
        self._probe_time = self._silence = 0.0
        self._probe_count = self._response_count = self._evidence = 0

    def record_arrival(self, pending_count: int, now: float) -> None:
        self._arrival_time = now
        if self._silence and pending_count >= self._response_count:
            # The silence that a response as quick as this one proves to be a stall.
            required_silence = _SILENCE_TO_RESPONSE_RATIO * (now - self._probe_time)
            is_prompt = required_silence < self._silence
            self._evidence = self._evidence + self._probe_count if is_prompt else 0
            if self._evidence >= _REQUIRED_EVIDENCE:
                self._evidence = 0
                self._window = self._probed_count = self._probe_count
                self._delay = min(max(2 * required_silence, _MIN_DELAY), _MAX_DELAY)
                validity = min(_VALIDITY_TO_SILENCE_RATIO * self._silence, _MAX_VALIDITY)
                self._valid_until = now + validity
            self._silence = 0.0
        if max(pending_count, self._window) > MAX_SMALL_WINDOW:
            self._valid_until = 0.0

    def record_acknowledgement(self, pending_count: int, remaining_count: int, now: float) -> None:
        """The counts of unacknowledged messages are those before and after it."""
        silence = now - self._arrival_time
        is_expected = self.is_window_known(now) and pending_count >= self._window
        if self._silence:  # The previous probe got no response.
            self._evidence = 0
        self._silence = 0.0 if is_expected or silence < _MIN_DELAY / 2 else silence
        if self._silence:
            self._probe_time, self._probe_count = now, pending_count
            self._response_count = remaining_count + min(pending_count, _REQUIRED_EVIDENCE)
            if pending_count > self._probed_count:
                self._probed_count, self._delay = pending_count, 2 * _MIN_DELAY
            elif silence > self._delay / 2:
                self._delay = min(2 * self._delay, _MAX_DELAY)

    def is_window_known(self, now: float) -> bool:
        """Whether a small window has stalled the broker recently."""
        return now < self._valid_until

    def get_stall_time(self, pending_count: int, now: float) -> float | None:
        """When the broker counts as stalled if nothing more arrives. None if it cannot be."""
        is_valid = self.is_window_known(now)
        if not pending_count:
            return None
        if is_valid:  # Acknowledging before the window is full lets the broker work meanwhile.
            return now
        if pending_count > self._probed_count:
            return self._arrival_time + _MIN_DELAY
        is_likely = pending_count in (self._probed_count, self._window)
        return self._arrival_time + (self._delay if is_likely else _MAX_DELAY)
