"""Features for what the drift compensator lets through at its bound, where the others are blunt."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamdet.arrays import Floats
from streamdet.detection.episodes import Direction, measure_baseline
from streamdet.detection.features.charts import (
    Coefficients,
    NormalValues,
    compute_standard_error,
    design_level_charts,
)
from streamdet.detection.features.contract import Feature, FeatureInputs
from streamdet.detection.features.repeated_value import is_coarse
from streamdet.detection.features.residuals import ResidualMean
from streamdet.errors import StreamdetError
from streamdet.kernels.features.residuals import copy_residual_sizes
from streamdet.kernels.jit.call_graph import call, traceable
from streamdet.models import Model

_TOLERATED_GAIN = 1.3  # gives no net evidence; about halfway to the compensator's bound
_GAIN_MARGIN = 12  # standard errors of a part's mean; a short recording tolerates this larger gain
_UP_CEILING, _DOWN_CEILING = 0.99, 0.9  # quantiles; large residuals say little of a lower gain


class Gain(Feature):
    """The clipped size of each residual. Under heavy tails or wander, a moderate change of gain
    moves the score too little."""

    name = "gain"

    @traceable
    def advance(self, table: Floats, inputs: FeatureInputs, values: Floats) -> None:
        call(copy_residual_sizes, self.channels, inputs.residuals, inputs.is_valid, values)

    def design_charts(
        self, output: int, normal: Mapping[tuple[str, int], NormalValues]
    ) -> Iterable[Coefficients]:
        values = normal[self.name, output]
        if values.is_constant() or is_coarse(output, normal):
            return
        clipped = values.clip(0, float(np.quantile(values.held_out, _UP_CEILING)))
        relative_error = compute_standard_error(clipped) / max(clipped.held_out.mean(), 1e-300)
        tolerated = max(_TOLERATED_GAIN, 1 + _GAIN_MARGIN * relative_error)
        sides = (tolerated, _UP_CEILING, max), (1 / tolerated, _DOWN_CEILING, min)
        for gain, quantile, select_edge in sides:
            ceiling = float(np.quantile(values.held_out, quantile))
            mean, deviation = measure_baseline(np.minimum(values.held_out, ceiling))
            # A log-likelihood ratio for twice the shift that the tolerated gain causes.
            slope = 2 * (np.minimum(gain * values.held_out, ceiling).mean() - mean) / deviation**2
            edge = gain * select_edge(values.clip(0, ceiling / gain).compute_part_means())
            if slope:
                yield 0, ceiling, slope, -slope * edge

    def describe_change(self, slope: float) -> tuple[str, Direction | None]:
        return "variance", "up" if slope > 0 else "down"


class SlowLevel(ResidualMean):
    """The residual again, for a correlated channel, whose predictor follows most of a change in
    level. `residual_shifts` has the shift to detect in each channel's residual, or 0 for none."""

    name = "slow-level"
    is_default = False

    def __init__(self, background: Model, residual_shifts: ArrayLike = 0.5) -> None:
        super().__init__(background)
        self.residual_shifts = np.array(residual_shifts, float) + np.zeros(background.channels)
        if self.residual_shifts.shape != (background.channels,):
            raise StreamdetError("residual_shifts needs an entry for each channel")
        self.channels = self.channels[self.residual_shifts[self.channels] > 0]
        self.outputs = {channel: channel for channel in self.channels.tolist()}

    def design_charts(
        self, output: int, normal: Mapping[tuple[str, int], NormalValues]
    ) -> Iterable[Coefficients]:
        shifts = [self.residual_shifts[output]] * (not is_coarse(output, normal))
        return design_level_charts(normal[self.name, output], shifts, centre=0, min_deviation=1)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {"residual_shifts": self.residual_shifts}
