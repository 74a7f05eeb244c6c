"""The episode tracker: it runs a rule's sequential tests, and reports their crossings."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from streamdet.arrays import Floats
from streamdet.detection.classifier import NO_CLASSIFIER
from streamdet.detection.settings import Calibration, Settings
from streamdet.errors import StreamdetError
from streamdet.io.batch import Batch
from streamdet.kernels.episodes import open_set
from streamdet.kernels.episodes.crossings import Crossing, allocate_crossings
from streamdet.kernels.episodes.open_set import ClassifierParameters
from streamdet.kernels.episodes.state import EpisodeParameters, define_state
from streamdet.kernels.episodes.tracker import track_episodes
from streamdet.kernels.jit.call_graph import call
from streamdet.kernels.jit.records import get_width
from streamdet.kernels.preprocessing.validity import LONG_GAP, MAX_OUTLIER_LENGTH
from streamdet.kernels.sequential.warm_up import BLOCK_SIZE, WarmUpParameters
from streamdet.models import Model

type TestKind = Literal["cusum", "moving_sum", "shewhart", "distance", "peak"]
"""A distance is a Shewhart test on a heavy-tailed feature, whose chart saturates. A peak is
one on a brief target's ratio, which is zero between its local maxima."""
type Direction = Literal["up", "down"]

NO_STATISTICS = np.zeros((0, 0))
_MAX_MARGIN = 200.0  # nats, so that a threshold out of reach still leaves a trace
_MIN_DEVIATION = 1e-6


class SequentialTest(NamedTuple):
    kind: TestKind
    label: str
    snr_db: float | None = None
    channel: int | None = None
    group: int = -1
    """The number of its target or channel. An event names the group that fits best."""
    slope: float = 1.0
    offset: float = 0.0
    """Its increment is slope × feature + offset."""
    feature: str | None = None
    """For a control chart: "level", "variance", "dynamics", "stuck" or a plugin feature's name."""
    direction: Direction | None = None
    """Which way `feature` has changed when this test responds."""
    onset_lag: int = 0
    """The samples by which a change precedes this test's first evidence of it."""


class StepResult(NamedTuple):
    crossings: list[Crossing]
    trace: Floats
    evidence: Floats
    """(tests, samples after decimation): what each adds to each sum, or 0 if it does not count."""


class RuleResult(NamedTuple):
    """A `StepResult` whose crossings are still in their buffer."""

    crossings: Floats
    trace: Floats
    evidence: Floats


class EpisodeTracker:
    """`memory` is that of the rule's models, and `transform_memory` is as in `Components`.

    `models` are those whose scores enter the evidence unchecked after a missing value.
    `EpisodeParameters` describes the other options.
    """

    def __init__(
        self,
        tests: Sequence[SequentialTest],
        settings: Settings,
        calibration: Calibration,
        *,
        memory: int,
        models: Sequence[Model],
        transform_memory: int,
        outlier_thresholds: Sequence[float],
        rejects_outliers: bool = False,
        clip: float = np.inf,
        is_two_sided: bool = True,
        partial_margins: Sequence[float] | None = None,
        classifier: ClassifierParameters = NO_CLASSIFIER,
    ) -> None:
        count, threshold = len(tests), settings.threshold
        if (end_threshold := settings.end_threshold or 0.0) <= max(threshold, 0):
            raise StreamdetError(
                f"end_threshold must exceed max(threshold, 0); got {end_threshold=}, {threshold=}"
            )
        given_weights = calibration.test_weights
        weights = np.array([1.0] * count if given_weights is None else given_weights)
        means, deviations = np.array(calibration.baselines or [(0.0, 1.0)] * count).T.copy()
        lengths = {len(x) for x in (weights, means, outlier_thresholds[1:])}
        if lengths != {count} or not weights.any():
            raise StreamdetError(
                f"test_weights and baselines need an entry for each of "
                f"{count} test(s), outlier_thresholds needs one more, and a weight must be positive"
            )
        warm_up = (settings.warm_up or 0) // BLOCK_SIZE * BLOCK_SIZE
        # With this much taken off each sample, the error of a stream's mean adds no false alarms.
        own_thresholds = threshold / np.where(weights > 0, weights, 1)
        margins = np.minimum(own_thresholds, _MAX_MARGIN) / max(warm_up, 1)
        outlier_window = (memory + transform_memory + MAX_OUTLIER_LENGTH) * rejects_outliers
        self.state_record, columns = define_state(
            count, outlier_window, warm_up > 0, open_set.get_state_size(classifier, count)
        )
        self.state_size = get_width(self.state_record)
        self.parameters = EpisodeParameters(
            threshold=threshold,
            end_threshold=end_threshold,
            shares_end_threshold=calibration.shares_end_threshold,
            clip=clip,
            memory=memory,
            gap_memory=max((x.memory for x in models if not x.marginalises), default=0),
            settling=max((x.settling for x in models), default=0),
            outlier_window=outlier_window,
            # A partial window sums to about zero, which is no reason to pass such a threshold.
            min_samples=(settings.window or 0) if threshold <= 0 else 0,
            long_gap=max(LONG_GAP, settings.window or 0),
            hold_off=settings.hold_off or 0,
            outlier_thresholds=np.array(outlier_thresholds, np.float64),
            test_weights=weights,
            is_cumulative=np.array([test.kind not in ("distance", "peak") for test in tests]),
            test_groups=np.array([test.group for test in tests], np.int64),
            onset_lags=np.array([test.onset_lag for test in tests], np.int64),
            handles_missing_channels=all(model.marginalises for model in models),
            partial_margins=np.array(partial_margins or [0.0] * count),
            warm_up=WarmUpParameters(warm_up, is_two_sided, means, deviations, margins),
            classifier=classifier,
            columns=columns,
        )

    def advance(
        self,
        table: Floats,
        batch: Batch,
        background_scores: Floats,
        increments: Floats,
        fits: Floats,
        statistics: Floats = NO_STATISTICS,
    ) -> RuleResult:
        """`Signals` describes the arguments. `increments` is overwritten, unless it is `fits`."""
        evidence = np.empty(increments.shape) if increments is fits else increments
        trace = np.empty(len(batch.samples))
        signals = batch.samples, background_scores, increments, fits, statistics, evidence, trace
        segments = batch.rows, batch.offsets, batch.start_indices
        crossings = allocate_crossings(len(trace))
        call(track_episodes, self.parameters, table, *segments, signals, crossings)
        return RuleResult(crossings, trace, evidence)


def measure_baseline(evidence: Floats) -> tuple[float, float]:
    """The mean of one test's evidence, and its deviation or the larger one that blocks imply."""
    totals = evidence[: len(evidence) // BLOCK_SIZE * BLOCK_SIZE].reshape(-1, BLOCK_SIZE).sum(1)
    block_deviation = totals.std() / BLOCK_SIZE**0.5 if len(totals) else 0.0
    return float(evidence.mean()), float(max(evidence.std(), block_deviation, _MIN_DEVIATION))
