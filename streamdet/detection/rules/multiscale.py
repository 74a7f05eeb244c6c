"""The rule of a self-starting detector: it has no test, and the scale monitor decides."""

from collections.abc import Sequence

import numpy as np

from streamdet.arrays import Floats
from streamdet.detection.episodes import RuleResult, SequentialTest
from streamdet.detection.rules.contract import ATYPICAL, Components, Rule
from streamdet.detection.settings import Settings
from streamdet.errors import StreamdetError
from streamdet.io.batch import Batch
from streamdet.kernels.episodes.crossings import allocate_crossings, clear_result
from streamdet.kernels.jit.call_graph import call, traceable


class Multiscale(Rule):
    name = "multiscale"
    unit = ""
    settling = 4096  # samples, in which the shorter scales learn their thresholds

    def __init__(self, components: Components) -> None:
        self.models, self.tests = [], [SequentialTest("shewhart", ATYPICAL)]
        self._create_tracker(components, memory=0, models=[], outlier_thresholds=[-np.inf] * 2)
        self.state_sizes = []

    @classmethod
    def check(cls, settings: Settings, has_targets: bool) -> None:
        if has_targets or settings.warm_up or settings.hold_off:
            raise StreamdetError(f"the {cls.name} rule takes no targets, warm-up or hold-off")
        super().check(settings, has_targets)

    @traceable
    def advance(self, tables: Sequence[Floats], batch: Batch, scores: Floats) -> RuleResult:
        crossings, trace = allocate_crossings(0), np.empty(len(batch.samples))
        call(clear_result, crossings, trace)
        return RuleResult(crossings, trace, np.zeros((1, len(trace))))
