"""Converts a channel's timestamps into indexes, following the sender's clock as it drifts.

On a fixed grid, a sender that is 100 ppm fast reaches a rounding boundary every 10,000 samples,
and its jitter then assigns hundreds of samples to the wrong index.
"""

from collections.abc import Sequence

import msgspec

_PHASE_GAIN, _PERIOD_GAIN = 0.1, 0.005  # an alpha-beta filter, with beta near alpha² / (2 − alpha)
_MAX_DRIFT = 0.05
_MAX_EXTRAPOLATION = 16  # messages over which a clock may be extrapolated
_MAX_SKEW = 0.75  # in messages; above 0.5 for hysteresis at an offset of half a step


class Clock(msgspec.Struct, array_like=True, gc=False):
    """The start index and smoothed time of a channel's latest message, and the sample period."""

    index: int
    time: float
    period: float
    count: int
    update_count: int = 1

    def estimate_index(self, time: float, count: int) -> int:
        """Round to whole messages if their length is constant, since they are lost whole."""
        step = count if count == self.count else 1
        return self.index + step * round((time - self.time) / self.period / step)

    def is_near(self, time: float) -> bool:
        return abs(time - self.time) <= _MAX_EXTRAPOLATION * self.count * self.period

    def update(self, index: int, time: float, count: int, interval: float) -> None:
        if (steps := index - self.index) <= 0:
            return
        error = time - self.time - steps * self.period
        self.index, self.count = index, count
        self.update_count += 1
        self.time = time - error * (1 - max(1 / self.update_count, _PHASE_GAIN))
        drift = (self.period + _PERIOD_GAIN * error / steps) / interval - 1
        self.period = interval * (1 + min(max(drift, -_MAX_DRIFT), _MAX_DRIFT))


def find_index(clocks: Sequence[Clock | None], channel: int, time: float, count: int) -> int | None:
    """Return the start index for a message of one channel, or None if no channel has a clock."""
    if (own := clocks[channel]) and own.is_near(time):
        return own.estimate_index(time, count)
    nearest = min(filter(None, clocks), key=lambda clock: abs(clock.time - time), default=None)
    return nearest.estimate_index(time, count) if nearest else None


def update_clock(
    clocks: list[Clock | None], channel: int, index: int, time: float, count: int, interval: float
) -> None:
    """Update a channel's clock, and synchronise it with the first active channel's."""
    if not ((own := clocks[channel]) and own.is_near(time)):
        period = next((clock.period for clock in (own, *clocks) if clock), interval)
        clocks[channel] = Clock(index, time, period, count)
        return
    own.update(index, time, count, interval)
    if reference := next((c for c in clocks[:channel] if c and c.is_near(time)), None):
        skew = reference.index + (own.time - reference.time) / reference.period - own.index
        if abs(skew) > _MAX_SKEW * count:
            own.index += count * round(skew / count)
