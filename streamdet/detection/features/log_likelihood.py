"""The background's score, which a change makes too low or too high (Ihler, 5.2.1)."""

from collections.abc import Iterable, Mapping

from streamdet.arrays import Floats
from streamdet.detection.episodes import Direction
from streamdet.detection.features import charts
from streamdet.detection.features.contract import Feature, FeatureInputs
from streamdet.kernels.features.likelihoods import copy_valid_scores
from streamdet.kernels.jit.call_graph import call, traceable
from streamdet.models import Model


class LogLikelihood(Feature):
    name = "log-likelihood"
    is_default = True

    def __init__(self, background: Model) -> None:
        super().__init__(background)
        self.outputs = {0: None}

    @traceable
    def advance(self, table: Floats, inputs: FeatureInputs, values: Floats) -> None:
        call(copy_valid_scores, inputs.scores, inputs.is_valid[-1], values[0])

    def design_charts(
        self, output: int, normal: Mapping[tuple[str, int], charts.NormalValues]
    ) -> Iterable[charts.Coefficients]:
        # With several channels, small shifts are left to each channel's own charts.
        shifts = charts.SCORE_SHIFTS[:1] if len(self.channels) > 1 else charts.SCORE_SHIFTS
        return charts.design_score_charts(normal[self.name, output], shifts)

    def describe_change(self, slope: float) -> tuple[str, Direction | None]:
        return "variance", "down" if slope > 0 else "up"
