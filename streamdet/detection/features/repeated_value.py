"""Whether a channel repeats its value. A stuck sensor's score may be just as usual."""

from collections.abc import Iterable, Mapping

import numpy as np

from streamdet.arrays import Floats
from streamdet.detection.episodes import Direction
from streamdet.detection.features.charts import Coefficients, NormalValues
from streamdet.detection.features.contract import Feature, FeatureInputs
from streamdet.kernels.features.repeated_value import mark_repeats
from streamdet.kernels.jit.call_graph import call, traceable
from streamdet.models import Model

_STUCK_PROBABILITY = 0.99  # that a stuck channel repeats its value
_COARSE_PROBABILITY = 0.25  # a channel that normally repeats more often has few levels
_MAX_INCREMENT = 3.0  # nats


class RepeatedValue(Feature):
    name = "repeated-value"
    is_default = True

    def __init__(self, background: Model) -> None:
        super().__init__(background)
        self.state_size = len(self.channels)

    @traceable
    def advance(self, table: Floats, inputs: FeatureInputs, values: Floats) -> None:
        segments = inputs.batch.rows, inputs.batch.offsets, inputs.batch.samples
        call(mark_repeats, self.channels, table, *segments, inputs.is_valid, values)

    def design_charts(
        self, output: int, normal: Mapping[tuple[str, int], NormalValues]
    ) -> Iterable[Coefficients]:
        if not is_coarse(output, normal):
            repeats = normal[self.name, output].concatenate()
            p = (repeats.sum() + 1) / (len(repeats) + 2)
            ratios = np.log([(1 - _STUCK_PROBABILITY) / (1 - p), _STUCK_PROBABILITY / p])
            changed, repeated = np.clip(ratios, -_MAX_INCREMENT, _MAX_INCREMENT)
            yield 0, 1, repeated - changed, changed

    def describe_change(self, slope: float) -> tuple[str, Direction | None]:
        return "stuck", None


def is_coarse(channel: int, normal: Mapping[tuple[str, int], NormalValues]) -> bool:
    return bool(normal[RepeatedValue.name, channel].concatenate().mean() > _COARSE_PROBABILITY)
