"""Parse sample rates from file metadata, or estimate them from timestamps."""

import math
import re
from typing import NamedTuple

import numpy as np

from streamdet.arrays import Floats
from streamdet.errors import StreamdetError

REGULAR_STEP_TOLERANCE = 0.51  # Relative to the median step; a dropped sample exceeds it.
MAX_DECREASING_FRACTION = 0.2  # A column with more negative steps is not a time axis.
_RATE_TOLERANCE = 0.005  # Metadata is rounded too: 1024 Hz is saved as a period of 0.000977 s.
_JITTER_TOLERANCE = 0.02  # Below the 2.4% between 250 and 256 Hz.
_SECONDS_PER_UNIT = {
    r"s|secs?|seconds?|sek(unden?)?": 1.0,
    r"ms(ecs?)?|milli(s|seconds?)": 1e-3,
    r"[uµμ]s(ecs?)?|micro(s|seconds?)": 1e-6,
    r"ns(ecs?)?|nano(s|seconds?)": 1e-9,
    r"ps": 1e-12,
    r"mins?|minutes?": 60.0,
    r"h|hrs?|hours?": 3600.0,
    r"days?": 86400.0,
}
_SI_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9}
_RATE_KEY = re.compile(r"(fs|sr|sfreq|s?rate|samp(le|ling)? ?(rate|freq(uency)?))\b")
_PERIOD_KEY = re.compile(r"(dt|delta ?[tx]|x? ?increment|(sample|sampling) ?(interval|period))\b")


class Rate(NamedTuple):
    hz: float
    uncertainty: float = 0.0
    """The relative uncertainty of `hz`."""
    unit_assumed: bool = False
    """Whether the timestamps had no unit and were assumed to be in seconds."""

    def matches(self, other: Rate) -> bool:
        tolerance = max(_RATE_TOLERANCE, self.uncertainty + other.uncertainty)
        return abs(math.log(self.hz / other.hz)) <= tolerance


def parse_time_unit(unit: str) -> float | None:
    """Return the length of `unit` in seconds, or None if it is not a unit of time."""
    unit = unit.casefold().strip(" ()[]")
    return next((s for name, s in _SECONDS_PER_UNIT.items() if re.fullmatch(name, unit)), None)


def parse_rate_setting(name: str, value: float, unit: str = "") -> float | None:
    """Return the rate in Hz if `name` is a setting such as `Fs` or `Sample Interval (ms)`."""
    words = re.findall(r"[^\W_]+", f"{name} {unit}".casefold())
    if not words or not 0 < value < math.inf:
        return None
    if _RATE_KEY.match(text := " ".join(words)):
        prefix = re.search(r"\b([kmg]?)(hz|sa? s|sps)\b", text)
        return value * _SI_PREFIXES[prefix[1] if prefix else ""]
    if _PERIOD_KEY.match(text):
        return round_rate(1 / value / (parse_time_unit(words[-1]) or 1), 0)
    return None


def estimate_rate(times: Floats, unit: float, unit_assumed: bool = False) -> Rate | None:
    """Estimate the rate of timestamps that may be rounded, jittered or have gaps.

    `unit` is the timestamps' unit in seconds.
    """
    if len(rows := np.flatnonzero(np.isfinite(times))) < 3:
        return None
    times = times[rows]
    if (estimate := _estimate_period(rows, times - times[0])) is None:
        return None
    period, error, uncertainty = estimate
    return Rate(round_rate(1 / (period * unit), error), uncertainty, unit_assumed)


def check_rates(actual: Rate, actual_source: str, expected: Rate, expected_source: str) -> None:
    """Raise StreamdetError unless the rates match. A source is a phrase such as "a.csv is at"."""
    if not actual.matches(expected):
        remedy = "if its times are not in seconds, give --rate" if actual.unit_assumed else ""
        raise StreamdetError(
            f"the sample rates differ: {actual_source} {actual.hz:g} Hz, but {expected_source} "
            f"{expected.hz:g} Hz; {remedy or 'resample it, as --resample does'}"
        )


def _estimate_period(rows: np.ndarray, times: Floats) -> tuple[float, float, float] | None:
    """Return the sample period, its relative error, and its relative variation between files."""
    steps = np.diff(times) / np.diff(rows)
    if not (steps > 0).any() or np.mean(steps < 0) > MAX_DECREASING_FRACTION:
        return None
    slope = float(np.polyfit(rows, times, 1)[0])
    residual_range, median_step = float(np.ptp(times - slope * rows)), float(np.median(steps))
    # Rounding keeps timestamps within one tick of a line, whereas dropped samples do not.
    is_linear = residual_range <= 1.05 * max(slope, steps[steps > 0].min())
    is_regular = np.abs(steps - median_step) < REGULAR_STEP_TOLERANCE * median_step
    if not is_linear and is_regular.mean() > 0.7:
        period = float(steps[is_regular].mean())
        error = 2 * float(steps[is_regular].std()) / period / math.sqrt(is_regular.sum())
        # A double step may be a dropped sample, or the rounding of a longer period.
        longer_period = float(steps[(steps >= 0) & (steps < 2.5 * median_step)].mean())
        return period, error, max(_JITTER_TOLERANCE, error, 1.5 * abs(longer_period / period - 1))
    if slope <= 0 or (error := residual_range / (slope * float(np.ptp(rows)))) > 0.1:
        return None
    return slope, error, max(_JITTER_TOLERANCE, error) if residual_range > 0.01 * slope else error


def round_rate(hz: float, relative_error: float) -> float:
    """Round the rate, or its period, to the fewest significant digits within `relative_error`."""
    for digits in range(1, 12):
        for rounded in float(f"{hz:.{digits}g}"), 1 / float(f"{1 / hz:.{digits}g}"):
            if abs(rounded / hz - 1) <= max(relative_error, 1e-7):
                return rounded
    return hz
