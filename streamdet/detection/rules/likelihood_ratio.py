"""The rules that look for named targets. Each rung of each target is a test."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from msgspec.structs import replace

from streamdet.arrays import Floats
from streamdet.detection.classifier import NO_CLASSIFIER, build_classifier
from streamdet.detection.episodes import (
    NO_STATISTICS,
    RuleResult,
    SequentialTest,
    TestKind,
    measure_baseline,
)
from streamdet.detection.rules.contract import DRAW_COUNT, Components, Rule
from streamdet.detection.settings import Settings, check_test_count
from streamdet.errors import StreamdetError
from streamdet.io.batch import Batch
from streamdet.kernels.features.likelihoods import compute_clipped_ratios
from streamdet.kernels.jit.call_graph import call, traceable
from streamdet.kernels.sequential import moving_sum
from streamdet.kernels.sequential.bursts import limit_bursts
from streamdet.models import Ladder, Model

CLIP = 3.0  # nats of evidence that one sample can give
_OUTLIER_QUANTILE, _OUTLIER_MARGIN = 0.001, 3  # an outlier scores this many nats below the quantile
# Ending at the start threshold would cut one real fault into hundreds of episodes.
_END_FACTOR, _MAX_END_THRESHOLD = 10, 250
_BURST_RATE = 0.1  # nats per sample that a rung can gain beyond `burst_limit`
# Nats per sample. In the channels that remain, a target may differ from the background only by its
# errors of fit, and fit better by chance. A rung is built from the background, and shares them.
_PARTIAL_MARGIN = 0.05


def compute_outlier_threshold(scores: Floats) -> float:
    """The score below which a sample may be an outlier, given a model's scores on its own kind."""
    return float(np.quantile(scores, _OUTLIER_QUANTILE)) - _OUTLIER_MARGIN


def simulate_outlier_threshold(model: Model) -> float:
    return compute_outlier_threshold(model.score(model.sample(DRAW_COUNT, seed=0)))


def get_rungs(target: Model) -> dict[float | None, Model]:
    return target.rungs if isinstance(target, Ladder) else {None: target}


class Cusum(Rule):
    """Has a target begun? Page's test, on ratios that are clipped and cleared of outliers."""

    name = "cusum"
    _test_kind: ClassVar[TestKind] = "cusum"

    def __init__(self, components: Components) -> None:
        background, targets, settings, calibration = components[:4]
        self.models, self.tests = [background], []
        for group, (name, target) in enumerate(targets.items()):
            for snr_db, model in get_rungs(target).items():
                self.models.append(model)
                self.tests.append(SequentialTest(self._test_kind, name, snr_db, group=group))
        check_test_count(len(self.tests))
        unfitted = self.list_unfitted(components)
        if "outlier_thresholds" in unfitted:
            thresholds = list(map(simulate_outlier_threshold, self.models))
            calibration = replace(calibration, outlier_thresholds=thresholds)
        if "baselines" in unfitted:
            draws = background.sample(DRAW_COUNT, seed=0)
            ratios = _compute_ratios(np.array([model.score(draws) for model in self.models]))
            calibration = replace(calibration, baselines=list(map(measure_baseline, ratios)))
        memory, classifier = max(model.memory for model in self.models), NO_CLASSIFIER
        if len(targets) > 1:
            classifier = build_classifier(self.models, calibration.signatures)
        end_threshold = min(_END_FACTOR * max(settings.threshold, CLIP), _MAX_END_THRESHOLD)
        self._create_tracker(
            components._replace(calibration=calibration),
            max(end_threshold, 2 * settings.threshold),
            memory=memory,
            models=self.models,
            partial_margins=[_PARTIAL_MARGIN * (test.snr_db is None) for test in self.tests],
            outlier_thresholds=calibration.outlier_thresholds,
            rejects_outliers=True,
            clip=CLIP,
            is_two_sided=False,
            classifier=classifier,
        )
        self._burst_limit = calibration.burst_limit
        self._rung_indices = np.flatnonzero([test.snr_db is not None for test in self.tests])
        self.state_sizes += [len(self._rung_indices)] if self._burst_limit else []

    @classmethod
    def check(cls, settings: Settings, has_targets: bool) -> None:
        if not has_targets:
            raise StreamdetError(f"the {cls.name} rule needs at least one target")
        super().check(settings, has_targets)

    @classmethod
    def list_unfitted(cls, components: Components) -> set[str]:
        is_fitted = components.calibration.outlier_thresholds is not None
        return super().list_unfitted(components) | (set() if is_fitted else {"outlier_thresholds"})

    @traceable
    def advance(self, tables: Sequence[Floats], batch: Batch, scores: Floats) -> RuleResult:
        ratios, statistics = _compute_ratios(scores), self._compute_sums(tables, batch, scores)
        if self._burst_limit:
            limits = self._burst_limit, _BURST_RATE, self._rung_indices
            call(limit_bursts, *limits, tables[1], batch.rows, batch.offsets, ratios)
        return self.tracker.advance(tables[0], batch, scores[0], ratios, scores[1:], statistics)

    def _compute_sums(self, tables: Sequence[Floats], batch: Batch, scores: Floats) -> Floats:
        return NO_STATISTICS


class Window(Cusum):
    """Does the plain ratio over the last `window` samples exceed the threshold?

    Only the start is decided otherwise than under `Cusum`: onsets and ends come from Page's test.
    """

    name = "window"
    _test_kind = "moving_sum"

    def __init__(self, components: Components) -> None:
        if components.calibration.burst_limit:
            raise StreamdetError("the window rule sums plain ratios, so it takes no burst_limit")
        super().__init__(components)
        self.settling = self._window = components.settings.window or 0
        self.state_sizes.append(moving_sum.HEADER_WIDTH + len(self.tests) * (self._window + 1))

    @classmethod
    def check(cls, settings: Settings, has_targets: bool) -> None:
        if settings.window is None:
            raise StreamdetError("the window rule needs a window")
        if settings.warm_up:
            raise StreamdetError("the window rule sums plain ratios, so it takes no warm-up")
        if settings.hold_off and settings.hold_off < settings.window:
            raise StreamdetError("a hold-off shorter than the window would repeat every event")
        super().check(replace(settings, window=None, threshold=1), has_targets)

    def _compute_sums(self, tables: Sequence[Floats], batch: Batch, scores: Floats) -> Floats:
        sums, parameters = np.empty(scores[1:].shape), self.tracker.parameters
        lengths = self._window, parameters.gap_memory, parameters.settling, parameters.long_gap
        options = *lengths, parameters.handles_missing_channels
        segments = batch.rows, batch.offsets, batch.samples
        call(moving_sum.compute_moving_sums, *options, tables[1], *segments, scores, sums)
        return sums


def _compute_ratios(scores: Floats) -> Floats:
    ratios = np.empty((len(scores) - 1, scores.shape[1]))
    call(compute_clipped_ratios, CLIP, scores, ratios)
    return ratios
