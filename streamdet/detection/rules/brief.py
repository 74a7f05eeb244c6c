"""The rule for brief targets: each peak of a target's density ratio is one occurrence."""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from streamdet.arrays import Floats
from streamdet.detection.episodes import RuleResult, SequentialTest
from streamdet.detection.rules.contract import Components, Rule
from streamdet.detection.rules.likelihood_ratio import Cusum
from streamdet.detection.settings import Calibration, Settings, check_test_count
from streamdet.errors import StreamdetError
from streamdet.io.batch import Batch
from streamdet.kernels.brief.precedence import OPEN_EPISODES, join_episodes
from streamdet.kernels.episodes.crossings import allocate_crossings
from streamdet.kernels.jit.call_graph import call, traceable
from streamdet.kernels.jit.records import get_width
from streamdet.models import BriefTarget, Model


def split_targets(targets: Mapping[str, Model]) -> tuple[dict[str, Model], dict[str, BriefTarget]]:
    """The lasting targets, and the brief ones."""
    brief = {name: model for name, model in targets.items() if isinstance(model, BriefTarget)}
    return {name: model for name, model in targets.items() if name not in brief}, brief


def extract_lasting(
    settings: Settings, calibration: Calibration, brief_count: int
) -> tuple[Settings, Calibration]:
    """The settings and calibration of a `cusum` rule for the lasting targets alone."""
    settings = replace(settings, rule=Cusum.name, hold_off=None)
    if calibration.test_weights is None:
        return settings, calibration
    weights = np.array(calibration.test_weights[:-brief_count])
    if not weights.any():
        raise StreamdetError("test_weights must be positive for at least one lasting test")
    threshold = settings.threshold / float(weights.max())
    calibration = replace(calibration, test_weights=(weights / weights.max()).tolist())
    return replace(settings, threshold=threshold), calibration


class Brief(Rule):
    """Has a brief target just occurred? Each episode lasts `hold_off` samples.

    Any lasting targets are tested as under `Cusum`, with no hold-off, and their tests come first.
    Their episodes take precedence, so that a stream has one open episode at a time.
    """

    name = "brief"

    def __init__(self, components: Components) -> None:
        settings, calibration = components.settings, components.calibration
        lasting, brief = split_targets(components.targets)
        if not brief or not settings.hold_off:
            raise StreamdetError("the brief rule needs a hold_off and a brief target from learn")
        self._targets, self._lasting = list(brief.values()), None
        self.models, self.settling = [], max(target.window for target in self._targets)
        weights = calibration.test_weights
        if lasting:
            own_settings, own_calibration = extract_lasting(settings, calibration, len(brief))
            self._lasting = Cusum(
                components._replace(
                    targets=lasting, settings=own_settings, calibration=own_calibration
                )
            )
            calibration = replace(self._lasting.components.calibration, test_weights=weights)
            settings = replace(settings, end_threshold=self._lasting.settings.end_threshold)
        self.tests = [
            SequentialTest("peak", name, group=group, onset_lag=target.density.onset_lag)
            for group, (name, target) in enumerate(brief.items())
        ]
        brief_weights = weights and weights[-len(brief) :] if lasting else weights
        self._create_tracker(
            components._replace(
                settings=settings, calibration=Calibration(test_weights=brief_weights)
            ),
            memory=0,
            outlier_thresholds=[-np.inf] * (len(brief) + 1),
            models=(),
        )
        self.components = self.components._replace(calibration=calibration)
        self.state_sizes += [target.peak_state_size for target in self._targets]
        if self._lasting:
            self.models, self.tests = self._lasting.models, self._lasting.tests + self.tests
            self.state_sizes += [get_width(OPEN_EPISODES), *self._lasting.state_sizes]
        check_test_count(len(self.tests))

    @classmethod
    def check(cls, settings: Settings, has_targets: bool) -> None:
        if not has_targets or settings.warm_up:
            raise StreamdetError("the brief rule needs at least one target, and takes no warm-up")
        super().check(settings, has_targets)

    @traceable
    def advance(self, tables: Sequence[Floats], batch: Batch, scores: Floats) -> RuleResult:
        peaks = np.empty((len(self._targets), len(batch.samples)))
        for target, table, output in zip(self._targets, tables[1:], peaks, strict=False):
            call(target.compute_peaks, table, batch, output)
        brief = self.tracker.advance(tables[0], batch, peaks[0], peaks, peaks, peaks)
        if not self._lasting:
            return brief
        table, *lasting_tables = tables[1 + len(self._targets) :]
        lasting, count = self._lasting.advance(lasting_tables, batch, scores), len(batch.samples)
        joined = RuleResult(
            allocate_crossings(2 * count), np.empty(count), np.empty((len(self.tests), count))
        )
        threshold = self.settings.threshold
        weight = threshold / self._lasting.settings.threshold
        segments = batch.rows, batch.offsets, batch.start_indices
        call(
            join_episodes,
            threshold,
            weight,
            table,
            *segments,
            *map(tuple, (lasting, brief, joined)),
        )
        return joined
