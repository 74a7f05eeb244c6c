"""What every feature provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from streamdet.arrays import Bools, Floats
from streamdet.detection.episodes import Direction, TestKind
from streamdet.detection.features.charts import Coefficients, NormalValues, design_level_charts
from streamdet.io.batch import Batch
from streamdet.models import Model


class FeatureInputs(NamedTuple):
    """What a feature is computed from. It must change none of them."""

    batch: Batch
    scores: Floats
    """(T,): the background's log-likelihood of each sample."""
    residuals: Floats
    """(T, channels): the standardised errors of predicting each channel from its own past."""
    is_valid: Bools
    """(channels + 1, T): whether each channel's residual is valid; and whether the score is."""


class Feature(ABC):
    """Values for each sample, whose mean changes when the stream does."""

    name: ClassVar[str]
    is_default: ClassVar[bool] = False
    """Whether every typicality detector has it. Only for built-in features."""
    uses_time: ClassVar[bool] = False
    """Whether the engine must fill the batch's `start_times`."""
    test_kind: ClassVar[TestKind] = "cusum"
    shifts: ClassVar[Sequence[float]] = (2,)
    """The shifts of its mean, in standard deviations, that the default charts are designed for."""
    state_size: int = 0
    """The float64 numbers that one stream needs. All zero is a new stream."""

    def __init__(self, background: Model) -> None:
        self.channels = np.array(background.scored, np.int64)
        """Those that are not side information."""
        self.outputs: dict[int, int | None] = {channel: channel for channel in background.scored}
        """Each output's number, and the channel that it is about or None for the whole stream."""

    @classmethod
    def fit(cls, background: Model, recordings: Sequence[Floats]) -> Self:
        """Make the feature for `learn`, from the (T, channels) recordings that it trains on."""
        return cls(background)

    @abstractmethod
    def advance(self, table: Floats, inputs: FeatureInputs, values: Floats) -> None:
        """Compute the feature for a batch, and update its streams' rows of `table` in place.

        Parameters
        ----------
        table : (streams, state_size)
        inputs : the batch, and what the detector has derived from it.
        values : (outputs, T), to fill. NaN is a value that is undefined, and gives no evidence.
        """

    def design_charts(
        self, output: int, normal: Mapping[tuple[str, int], NormalValues]
    ) -> Iterable[Coefficients]:
        """The control charts for one output, given the normal values by feature name and output.

        By default they detect a shift of its mean, up or down.
        """
        return design_level_charts(normal[self.name, output], self.shifts)

    def describe_change(self, slope: float) -> tuple[str, Direction | None]:
        """The `feature` and `direction` of an event from a control chart with this slope."""
        return self.name, "up" if slope > 0 else "down"

    def arrays(self) -> dict[str, NDArray[Any]]:
        """What `fit` learned: everything that `from_arrays` needs."""
        return {}

    @classmethod
    def from_arrays(cls, background: Model, arrays: Mapping[str, NDArray[Any]]) -> Self:
        """Rebuild it from a file's arrays, which may be damaged. By default they are keywords."""
        return cls(background, **arrays)
