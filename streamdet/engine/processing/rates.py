"""Compares the sample rate that a stream's `time` and `index` show with its detector's."""

import math
from typing import Protocol

import msgspec

from streamdet.detection.detector import Detector
from streamdet.engine.counters import EngineCounters
from streamdet.transports.payloads.contract import MAX_INDEX

RATE_TOLERANCE = 0.05
_WINDOW_SECONDS, _WINDOW_SAMPLES = 1.0, 16  # a window has at least both
_MIN_WINDOWS = 3  # so that one pause or clock step is no mismatch
_MIN_ERROR_SECONDS = 2.0  # above the error of jitter and of timestamps in whole seconds


def is_same_duration(actual: float, expected: float) -> bool:
    return math.isclose(actual, expected, rel_tol=RATE_TOLERANCE)


class RateEstimate(msgspec.Struct, array_like=True, gc=False):
    """A run is a sequence of windows whose duration errors have the same sign."""

    index: int
    time: float
    """With `index`, the start of the current window."""
    total_error: float = 0.0
    """The excess seconds since a window last matched. Catching up after a stall cancels it."""
    run_error: float = 0.0
    run_samples: int = 0
    run_windows: int = 0
    mismatched_rate: float | None = None
    """The stream's rate in Hz while it differs from the detector's."""

    def end_window(self, index: int, time: float, rate: float) -> None:
        """End the current window at a message's `index` and `time`. `rate` is the detector's."""
        sample_count, seconds = index - self.index, time - self.time
        self.index, self.time, error = index, time, seconds - sample_count / rate
        is_match = is_same_duration(seconds, sample_count / rate)
        if is_match or error * self.run_error < 0:
            self.run_error, self.run_samples, self.run_windows = 0.0, 0, 0
            self.mismatched_rate = None
        if is_match:
            self.total_error = 0.0
            return
        self.total_error += error
        self.run_error += error
        self.run_samples += sample_count
        self.run_windows += 1
        persistent_error = min(abs(self.run_error), self.total_error * math.copysign(1, error))
        if self.run_windows >= _MIN_WINDOWS and persistent_error > _MIN_ERROR_SECONDS:
            run_seconds = self.run_samples / rate + self.run_error
            # Constant timestamps give no rate estimate.
            is_running = run_seconds > 1e-9 * self.run_samples / rate
            self.mismatched_rate = self.run_samples / run_seconds if is_running else None


class _Stream(Protocol):
    name: str
    rate_window_end: int
    rate_estimate: RateEstimate | None


class RateMonitor:
    """The rate check for all of one detector's streams."""

    def __init__(self, detector: Detector, counters: EngineCounters) -> None:
        self._detector, self._counters = detector, counters
        self._mismatched_rates: dict[str, float] = {}
        samples = _WINDOW_SECONDS * detector.rate if detector.rate else math.inf
        self._window_samples = math.ceil(min(max(samples, _WINDOW_SAMPLES), MAX_INDEX))

    def describe_mismatch(self) -> str | None:
        """Return a health check fault while any stream's rate differs from the detector's."""
        if not self._mismatched_rates:
            return None
        example = self._describe_stream(next(iter(self._mismatched_rates)))
        return f"{len(self._mismatched_rates)} stream(s) have the wrong sample rate: {example}"

    def end_window(self, stream: _Stream, index: int, time: float) -> None:
        """Call it for a message whose `index` has reached the stream's `rate_window_end`."""
        stream.rate_window_end = index + self._window_samples
        if not self._detector.rate:
            return
        if stream.rate_estimate is None:
            stream.rate_estimate = RateEstimate(index, time)
            return
        stream.rate_estimate.end_window(index, time, self._detector.rate)
        was_mismatched = stream.name in self._mismatched_rates
        self.update_status(stream)
        if stream.name in self._mismatched_rates and not was_mismatched:
            self._counters.report_trouble("rate mismatches", self._describe_stream(stream.name))

    def update_status(self, stream: _Stream) -> None:
        if stream.rate_estimate and stream.rate_estimate.mismatched_rate:
            self._mismatched_rates[stream.name] = stream.rate_estimate.mismatched_rate
        else:
            self._mismatched_rates.pop(stream.name, None)

    def reset_stream(self, stream: _Stream) -> None:
        stream.rate_window_end, stream.rate_estimate = 0, None
        self.update_status(stream)

    def _describe_stream(self, name: str) -> str:
        return (
            f"`time` and `index` of stream {name!r} show {self._mismatched_rates[name]:.5g} Hz, "
            f"and {self._detector.name} was trained at {self._detector.rate:.5g} Hz"
        )
