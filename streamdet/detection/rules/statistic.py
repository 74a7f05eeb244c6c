"""The short way to write a rule: give one number for each sample, and episodes follow from it."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from streamdet.arrays import Floats
from streamdet.detection.episodes import RuleResult, SequentialTest
from streamdet.detection.rules.contract import ATYPICAL, Components, Rule
from streamdet.detection.settings import Settings
from streamdet.errors import StreamdetError
from streamdet.io.batch import Batch
from streamdet.kernels.jit.call_graph import call, traceable

_MAX_STATISTIC = 1e100  # so that its sums stay finite


class StatisticRule(Rule):
    """An episode starts when the statistic passes the threshold.

    Onsets and ends come from Page's test on its distance from `quiet_level`.
    """

    unit = ""
    settling = 2**14  # a plugin does not say, so simulations of delays allow this long
    label: ClassVar[str] = ATYPICAL
    uses_scores: ClassVar[bool] = False
    """Whether `measure` needs the background's scores."""
    state_size: int
    """The float64 numbers that one stream needs. All zero is a new stream."""
    quiet_level: float
    """The statistic of a normal stream is mostly below this."""

    def __init__(self, components: Components) -> None:
        self.background = components.background
        self.options: Any = self.parse_options(components.settings)
        self.prepare()
        self.models = [self.background] * self.uses_scores
        self.tests = [SequentialTest("shewhart", self.label, offset=-self.quiet_level)]
        memory = self.background.memory * self.uses_scores
        self._create_tracker(
            components, memory=memory, models=self.models, outlier_thresholds=[-np.inf] * 2
        )
        self.state_sizes.append(self.state_size)

    @classmethod
    def check(cls, settings: Settings, has_targets: bool) -> None:
        if has_targets or settings.warm_up:
            raise StreamdetError(f"the {cls.name} rule takes no targets and no warm-up")
        super().check(settings, has_targets)

    @abstractmethod
    def prepare(self) -> None:
        """Set `state_size` and `quiet_level`, from `options` and `background`."""

    @abstractmethod
    def measure(self, state: Floats, samples: Floats, scores: Floats) -> Floats:
        """The statistic at each of one stream's next samples, or NaN where there is none.

        Parameters
        ----------
        state : (state_size,), to update in place.
        samples : (T, channels), which must not be changed.
        scores : (T,) under `uses_scores`, and otherwise empty. Each is corrected for missing lags,
            or is NaN.
        """

    @traceable
    def advance(self, tables: Sequence[Floats], batch: Batch, scores: Floats) -> RuleResult:
        statistic, excess = np.empty((2, 1, len(batch.samples)))
        call(self._measure_batch, tables[1], batch, scores.ravel(), statistic[0], excess[0])
        return self.tracker.advance(tables[0], batch, excess[0], excess, excess, statistic)

    def _measure_batch(
        self, table: Floats, batch: Batch, scores: Floats, statistic: Floats, excess: Floats
    ) -> None:
        offsets = batch.offsets.tolist()
        for row, first, end in zip(batch.rows.tolist(), offsets, offsets[1:], strict=False):
            part = slice(first, end)
            statistic[part] = self.measure(table[row], batch.samples[part], scores[part])
        statistic.clip(-_MAX_STATISTIC, _MAX_STATISTIC, out=statistic)
        np.subtract(statistic, self.quiet_level, out=excess)
        statistic[np.isnan(statistic)] = 0
