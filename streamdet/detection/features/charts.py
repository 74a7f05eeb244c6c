"""Control charts for a shift in a feature's mean, designed from its values on normal data.

Each chart's increment is, as nearly as may be, a log-likelihood ratio.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from streamdet.arrays import Floats
from streamdet.detection.episodes import measure_baseline

type Coefficients = tuple[float, float, float, float]
"""A control chart's floor, ceiling, slope and offset."""

UNBOUNDED = 1e30
SCORE_SHIFTS = (1, 1 / 4)  # in deviations; the second takes 16 times as long to find
PART_COUNT = 4
# Standard errors of a part's mean, by which a short recording is taken to understate that range.
_SCORE_MARGIN, _LEVEL_MARGIN = 3, 2
_WANDER_MARGIN = 5  # the same, in deviations of a score's slowly varying component
_WANDER_BLOCK_SIZES = (32, 128, 512, 2048)
_COMPENSATOR_NOISE = 0.05  # deviations of wander that drift compensation adds to stationary noise
_MAX_HEADROOM_FRACTION = 1 / 4
_LEVEL_LIMIT = 5  # deviations past which a value counts no further
_SCORE_FLOOR = 0.005  # the quantile below which a score counts no further
_EXCEEDANCE_INCREMENT = 3.5  # nats against a change at the mean score, and for one at most twice it
_MIN_RANGE = 1e-6  # of a feature that is not constant


class NormalValues(NamedTuple):
    """A feature's defined values on normal data, in time order."""

    held_out: Floats
    """Under models that were fitted without these samples."""
    training: Floats
    """Under the final models, which were fitted to these samples. It may be empty."""
    part_count: int = PART_COUNT
    """The parts whose means span the normal range: 1 for values that cannot wander."""

    def concatenate(self) -> Floats:
        return np.append(self.training, self.held_out)

    def is_constant(self) -> bool:
        return bool(np.ptp(self.concatenate()) < _MIN_RANGE)

    def compute_part_means(self) -> list[float]:
        splits = (np.array_split(x, self.part_count) for x in (self.held_out, self.training))
        return [float(part.mean()) for parts in splits for part in parts if len(part)]

    def clip(self, floor: float, ceiling: float) -> NormalValues:
        held_out, training = (np.clip(x, floor, ceiling) for x in (self.held_out, self.training))
        return NormalValues(held_out, training, self.part_count)


def design_level_charts(
    values: NormalValues,
    shifts: Sequence[float],
    centre: float | None = None,
    min_deviation: float = 0.0,
) -> Iterator[Coefficients]:
    """For a feature that varies about `centre`, which is by default its mean.

    A shift of under one deviation gets the wider margin of a score.
    """
    deviation = max(values.held_out.std(), min_deviation)
    if deviation > 0 and not values.is_constant():
        centre = values.held_out.mean() if centre is None else centre
        limits = centre - _LEVEL_LIMIT * deviation, centre + _LEVEL_LIMIT * deviation
        values = values.clip(*limits)
        standard_error = compute_standard_error(values)
        wide = _SCORE_MARGIN * standard_error + _WANDER_MARGIN * _measure_wander(values.held_out)
        for shift in shifts:
            margin = wide if shift < 1 else _LEVEL_MARGIN * standard_error
            yield from _design_charts(values, limits, [shift], min_deviation, (margin, margin))


def design_score_charts(
    values: NormalValues, shifts: Sequence[float], tests_exceedances: bool = True
) -> Iterator[Coefficients]:
    """For a log-likelihood, which has a long lower tail.

    The charts for `shifts` floor it, so they are no faster for a large change than for a moderate
    one. With `tests_exceedances`, one more chart takes its evidence from scores below the floor.
    """
    if values.is_constant():
        return
    floor = min(np.quantile(x, _SCORE_FLOOR) for x in (values.held_out, values.concatenate()))
    values = values.clip(floor, UNBOUNDED)
    mean, narrow = values.held_out.mean(), _SCORE_MARGIN * compute_standard_error(values)
    wide = narrow + _WANDER_MARGIN * _measure_wander(values.held_out)
    # A score has little room above its mean, so a wide margin there would hide even silence.
    headroom = np.quantile(values.held_out, 1 - _SCORE_FLOOR) - mean
    margins = wide, min(wide, max(narrow, _MAX_HEADROOM_FRACTION * headroom))
    yield from _design_charts(values, (floor, UNBOUNDED), shifts, _MIN_RANGE, margins)
    if tests_exceedances and (depth := mean - floor) > _MIN_RANGE:
        slope = -_EXCEEDANCE_INCREMENT / depth
        yield floor - 2 * depth, mean, slope, -slope * floor


def _design_charts(
    values: NormalValues,
    limits: tuple[float, float],
    shifts: Sequence[float],
    min_deviation: float,
    margins: tuple[float, float],
) -> Iterator[Coefficients]:
    """Tests for a mean that is beyond the range of normal means by a margin and each shift.

    `margins` are for the lower and the upper edge of that range.
    """
    _, block_deviation = measure_baseline(values.held_out)
    means = values.compute_part_means()
    sample_deviation = max(values.held_out.std(), values.concatenate().std(), min_deviation)
    for shift in shifts:
        deviation = max(sample_deviation, block_deviation if shift < 1 else 0)
        for sign, edge in (-1, min(means) - margins[0]), (1, max(means) + margins[1]):
            slope = sign * shift / deviation
            yield *limits, slope, -slope * edge - shift**2 / 2


def compute_standard_error(values: NormalValues) -> float:
    """That of the mean of one part."""
    _, block_deviation = measure_baseline(values.held_out)
    length = max(len(values.held_out), len(values.training)) / values.part_count
    return float(block_deviation / length**0.5)


def _measure_wander(values: Floats) -> float:
    """The deviation of block means, beyond what independent values would give.

    Two standard errors of that variance are subtracted too, so independent values give about 0.
    """
    excess = 0.0
    for size in _WANDER_BLOCK_SIZES:
        if (count := len(values) // size) >= PART_COUNT:
            means = values[-count * size :].reshape(count, size).mean(1)
            expected = (1 + 2 * (2 / (count - 1)) ** 0.5) / size + _COMPENSATOR_NOISE**2
            excess = max(excess, means.var(ddof=1) - expected * values.var())
    return float(excess**0.5)
