"""Figures that aggregate per-recording scores, and the table that shows them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

type Score = Mapping[str, float]  # of one method on one recording
type Scores = Sequence[Score]


@dataclass(frozen=True)
class Ratio:
    """A quotient that is shown as both of its terms."""

    numerator: float
    denominator: float
    template: str = "{:.0f} of {:.0f}"

    def __float__(self) -> float:
        return self.numerator / self.denominator if self.denominator else math.nan

    def __format__(self, _: str) -> str:
        return self.template.format(self.numerator, self.denominator)


@dataclass(frozen=True)
class Figure:
    """One row of the table. `required` and `aim` are the project's targets for the whole set."""

    name: str
    compute: Callable[[Scores], float | Ratio]
    format_spec: str = ""
    required: float | Ratio | None = None
    aim: float | Ratio | None = None
    lower_is_better: bool = False

    def format_value(self, value: float | Ratio | None) -> str:
        if value is None or math.isnan(float(value)):
            return "-"
        return format(value, self.format_spec)

    def get_status(self, value: float | Ratio) -> str:
        """Compare the unrounded `value` with the targets."""
        if self.required is None or math.isnan(float(value)):
            return ""
        sign = -1 if self.lower_is_better else 1
        for status, target in ("meets aim", self.aim), ("meets required", self.required):
            if target is not None and sign * float(value) >= sign * float(target):
                return status
        return "FAILS"


def sum_field(scores: Scores, field: str) -> float:
    return sum(score[field] for score in scores)


def aggregate_field(
    function: Callable[[list[float]], float], field: str
) -> Callable[[Scores], float]:
    """Build a figure's `compute`: `function` of `field`, over the scores that have that field."""

    def compute(scores: Scores) -> float:
        values = [score[field] for score in scores if field in score]
        return function(values) if values else math.nan

    return compute


def count_recordings(field: str) -> Callable[[Scores], Ratio]:
    """Build a figure's `compute`: the recordings whose `field` is not zero, out of all."""
    return lambda scores: Ratio(sum(score[field] > 0 for score in scores), len(scores))


def divide_fields(numerator: str, denominator: str) -> Callable[[Scores], float]:
    """Build a figure's `compute`: the quotient of two fields' sums."""
    return lambda scores: float(Ratio(sum_field(scores, numerator), sum_field(scores, denominator)))


def format_table(figures: Sequence[Figure], scores: Scores, baseline_scores: Scores) -> str:
    rows = [("", "streamdet", "baseline", "required", "aim", "")]
    for figure in figures:
        value = figure.compute(scores)
        cells = value, figure.compute(baseline_scores), figure.required, figure.aim
        rows.append((figure.name, *map(figure.format_value, cells), figure.get_status(value)))
    template = "  {:<42}{:>15}{:>15}{:>14}{:>14}  {}"
    return "\n".join(template.format(*row).rstrip() for row in rows)
