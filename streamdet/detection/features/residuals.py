"""The mean and the variance of each channel's residual."""

from collections.abc import Iterable, Mapping

from streamdet.arrays import Floats
from streamdet.detection.episodes import Direction
from streamdet.detection.features import charts
from streamdet.detection.features.contract import Feature, FeatureInputs
from streamdet.detection.features.repeated_value import is_coarse
from streamdet.kernels.features.residuals import copy_valid_residuals, score_centred_residuals
from streamdet.kernels.jit.call_graph import call, traceable
from streamdet.models import Model

# As the mean of a coarse channel moves between two levels, it goes from constant to flickering.
# So only a shift of this many deviations in its variance means anything.
_COARSE_SHIFT = 4
_RATE_SHIFT = 1 / 2  # deviations; the rate of a 0/1 channel can double and move its mean no further
_CONSTANT_INCREMENT = 3  # nats for a move of a constant channel, and against one for no move


class ResidualMean(Feature):
    name = "residual-mean"
    shifts = (1.5, 3)
    is_default = True

    @traceable
    def advance(self, table: Floats, inputs: FeatureInputs, values: Floats) -> None:
        call(copy_valid_residuals, self.channels, inputs.residuals, inputs.is_valid, values)

    def design_charts(
        self, output: int, normal: Mapping[tuple[str, int], charts.NormalValues]
    ) -> Iterable[charts.Coefficients]:
        values = normal[self.name, output]
        shifts = [_RATE_SHIFT] * is_coarse(output, normal) + list(self.shifts)
        return charts.design_level_charts(values, shifts, centre=0, min_deviation=1)

    def describe_change(self, slope: float) -> tuple[str, Direction | None]:
        return "level", "up" if slope > 0 else "down"


class ResidualVariance(Feature):
    """For one channel it has no output, since the log-likelihood says the same."""

    name = "residual-variance"
    is_default = True

    def __init__(self, background: Model) -> None:
        super().__init__(background)
        self.outputs = self.outputs if background.channels > 1 else {}
        self.state_size = len(self.outputs)

    @traceable
    def advance(self, table: Floats, inputs: FeatureInputs, values: Floats) -> None:
        segments = inputs.batch.rows, inputs.batch.offsets, inputs.residuals
        call(score_centred_residuals, self.channels, table, *segments, inputs.is_valid, values)

    def design_charts(
        self, output: int, normal: Mapping[tuple[str, int], charts.NormalValues]
    ) -> Iterable[charts.Coefficients]:
        values = normal[self.name, output]
        if values.is_constant():
            level, step = values.held_out[0], _CONSTANT_INCREMENT
            return [(level - 2 * step, charts.UNBOUNDED, -1, level - step)]
        if is_coarse(output, normal):
            return charts.design_score_charts(values, [_COARSE_SHIFT], tests_exceedances=False)
        return charts.design_score_charts(values, charts.SCORE_SHIFTS)

    def describe_change(self, slope: float) -> tuple[str, Direction | None]:
        return "variance", "down" if slope > 0 else "up"
