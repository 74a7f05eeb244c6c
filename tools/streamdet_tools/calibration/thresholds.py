"""Measure what is normal for each of a detector's tests, and set its threshold.

Recordings here have been through the detector's front end, so they are at the models' rate.
"""

import logging
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, cast

import numpy as np
from msgspec.structs import replace

from streamdet.arrays import Floats
from streamdet.detection.detector import Detector
from streamdet.detection.episodes import measure_baseline
from streamdet.detection.features.extractor import FeatureExtractor
from streamdet.detection.rules.likelihood_ratio import compute_outlier_threshold
from streamdet.detection.settings import Calibration
from streamdet.errors import StreamdetError
from streamdet.io.samples import find_complete, find_contiguous
from streamdet.kernels.sequential.warm_up import BLOCK_SIZE
from streamdet.models import Model
from streamdet_tools.calibration.estimators import ESTIMATORS, TestData
from streamdet_tools.calibration.goals import ThresholdGoal
from streamdet_tools.calibration.rungs import compute_threshold_floors
from streamdet_tools.parallel import map_parallel
from streamdet_tools.training.corpus import mask_outliers

log = logging.getLogger(__name__)

GOAL_KEYS = "false_alarm_every", "costs", "prior", "threshold"
_MIN_SAMPLES, _MIN_WINDOWS = 50, 4  # of held-out evidence
_MAX_TRAINING_SAMPLES = 10**6  # of each recording that must pass as normal
_EVEN_SHARE = 0.2  # of the false alarms; the rest go to slow tests, since a nat costs them most
_MIN_DRIFT = 1e-4  # nats per sample; a slower test would take all of the false alarms
_CENTRING_QUANTILES = 0.005, 0.995  # outliers beyond these must not move a mean
_UNREACHABLE = 1e300
_SUSPECT_FACTOR = 5  # times the textbook threshold


class Fold(NamedTuple):
    """Normal data, and a detector whose models were fitted without them."""

    detector: Detector
    held_out: list[Floats]


def set_thresholds(
    goal: ThresholdGoal,
    detector: Detector,
    held_out: list[Floats],
    training: Sequence[Floats] = (),
    folds: Sequence[Fold] = (),
) -> Detector:
    """Control charts with no warm-up must take the `training` data for normal too.

    `folds`, if any, replace `held_out`. They are for control charts only.
    """
    _, back_end = detector.split_front_end()
    seen = () if detector.warm_up else training
    training = seen if detector.decision_rule.extractor else ()
    folds = [
        Fold(fold.detector.split_front_end()[1], list(map(back_end.pipeline.apply, fold.held_out)))
        for fold in folds or [Fold(back_end, held_out)]
    ]
    normal = [x for fold in folds for x in fold.held_out]
    calibration = _fit_tests(back_end, folds, list(map(back_end.pipeline.apply, training)))
    # A probe takes the transforms' output, and never starts an episode.
    changes = {"transforms": (), "calibration": calibration, "warm_up": None}
    probe, parts = back_end.replace(threshold=_UNREACHABLE, **changes), []
    for fold in folds:
        fold_probe = fold.detector.replace(threshold=_UNREACHABLE, **changes)
        parts += map_parallel(partial(_collect_evidence, fold_probe), fold.held_out)
    evidence = np.concatenate(parts, axis=1)
    count, min_count = evidence.shape[1], max(_MIN_SAMPLES, _MIN_WINDOWS * (probe.window or 0))
    if count < min_count:
        raise StreamdetError(
            "the normal recording is too short to set a threshold: "
            f"its held-out part gives evidence at {count} samples, and {min_count} are needed"
        )
    record = {key: value for key, value in detector.record.items() if key not in GOAL_KEYS}
    record |= goal.record | {"held_out_samples": count * detector.decimation}
    if detector.warm_up:
        evidence, baselines = _normalise_recordings([part for part in parts if part.shape[1]])
        calibration = replace(calibration, baselines=baselines)
    if goal.interval is None:
        return detector.replace(threshold=goal.threshold, calibration=calibration, record=record)

    tests, interval = probe.decision_rule.tests, goal.interval / detector.decimation
    if interval < 2:
        raise StreamdetError(
            f"with a decimation of {detector.decimation}, the false-alarm interval must be "
            f"{2 * detector.decimation} samples or more; got {goal.interval:g}"
        )
    has_cusums = any(test.kind == "cusum" for test in tests)
    intervals = interval / _share_false_alarms(evidence) if has_cusums else None
    estimate = partial(_estimate_thresholds, probe, normal, intervals, interval)
    thresholds = estimate(evidence)
    if training:
        latest = (back_end.pipeline.apply(x[-_MAX_TRAINING_SAMPLES:]) for x in training)
        thresholds = np.maximum(thresholds, estimate(_concatenate_evidence(probe, list(latest))))
    has_ratio_cusums = has_cusums and bool(detector.targets)
    if has_ratio_cusums and not detector.warm_up:
        is_recorded = np.array([test.snr_db is None for test in tests])  # rungs ignore gain
        errors = [x for stage in back_end.transforms for x in stage.simulate_errors(normal)]
        for erroneous in map_parallel(partial(_concatenate_evidence, probe), errors):
            needed = estimate(erroneous)
            np.maximum(thresholds, needed, out=thresholds, where=is_recorded & (needed < np.inf))
    if seen and intervals is not None and (burst_limit := calibration.burst_limit):
        latest = (back_end.pipeline.apply(x[-_MAX_TRAINING_SAMPLES:]) for x in seen)
        combined = np.hstack([_concatenate_evidence(probe, list(latest)), evidence])
        is_rung = np.array([test.snr_db is not None for test in tests])
        floors = compute_threshold_floors(combined, intervals, burst_limit)
        thresholds = np.maximum(thresholds, floors * is_rung)
    _check_thresholds(probe, thresholds, interval)
    calibration = replace(calibration, test_weights=(thresholds.min() / thresholds).tolist())
    return detector.replace(threshold=thresholds.min(), calibration=calibration, record=record)


def measure_outlier_threshold(model: Model, recordings: list[Floats]) -> float:
    """Leaves out the scores that are not evidence, and those of outliers."""
    scores = _score_valid(model, list(map(mask_outliers, filter(len, recordings))))
    if len(scores := scores[~np.isnan(scores)]) == 0:
        raise StreamdetError("the recording is too short to set a threshold")
    return compute_outlier_threshold(scores)


def _score_valid(model: Model, recordings: list[Floats]) -> Floats:
    """The standardised scores, end to end, with NaN for those that are not evidence."""
    parts = [np.zeros(0)]
    for samples in recordings:
        is_valid = find_contiguous(find_complete(samples), model.memory * (not model.marginalises))
        is_valid[: model.memory] = False
        parts.append(np.where(is_valid, model.compute_standardised_scores(samples), np.nan))
    return np.concatenate(parts)


def _fit_tests(detector: Detector, folds: Sequence[Fold], training: list[Floats]) -> Calibration:
    """A calibration with the tests' idea of an ordinary sample, and no thresholds."""
    if extractor := detector.decision_rule.extractor:
        parts = [
            cast(FeatureExtractor, fold.detector.decision_rule.extractor).extract_values([x])
            for fold in folds
            for x in fold.held_out
        ]
        held_out = _centre_recordings(parts) if detector.warm_up else np.hstack(parts)
        charts = extractor.design_charts(held_out, extractor.extract_values(training))
        return Calibration(charts=charts or detector.calibration.charts, shares_end_threshold=True)
    ((_, normal),) = folds
    _, *others = detector.calibration.outlier_thresholds or [0.0]
    threshold = measure_outlier_threshold(detector.background, normal)
    # A faint fault's impacts must not be omitted as outliers, and the burst limit bounds them.
    threshold -= detector.calibration.burst_limit or 0
    return Calibration(
        outlier_thresholds=[threshold, *others],
        signatures=detector.calibration.signatures,
        burst_limit=detector.calibration.burst_limit,
    )


def _centre_recordings(parts: list[Floats]) -> Floats:
    """Give every recording's feature values the same mean, as a warm-up would."""
    values = np.ma.masked_invalid(np.hstack(parts))
    edges = np.cumsum([part.shape[1] for part in parts])[:-1]
    for row in values:
        if row.count():
            clipped = row.clip(*np.quantile(row.compressed(), _CENTRING_QUANTILES))
            for part, own in zip(np.split(row, edges), np.split(clipped, edges), strict=True):
                part += clipped.mean() - own.mean() if own.count() else 0
    return np.asarray(values.filled(np.nan))


def _collect_evidence(probe: Detector, recording: Floats) -> Floats:
    """(tests, samples), without the samples at which no false alarm could have been seen."""
    pieces = [np.zeros((len(probe.decision_rule.tests), 0), np.float32)]
    for _, _, evidence in probe.stream().iterate_steps(recording):
        pieces.append(evidence[:, evidence.any(0)].astype(np.float32))
    return np.concatenate(pieces, axis=1)


def _concatenate_evidence(probe: Detector, recordings: list[Floats]) -> Floats:
    return np.hstack([_collect_evidence(probe, recording) for recording in recordings])


def _estimate_thresholds(
    probe: Detector,
    normal: list[Floats],
    intervals: Floats | None,
    total_interval: float,
    evidence: Floats,
) -> Floats:
    """Each test's threshold. With no `intervals`, the tests share the false alarms evenly."""
    rule = probe.decision_rule

    def compute_ratios(k: int) -> Floats:
        target, background = (_score_valid(rule.models[number], normal) for number in (k + 1, 0))
        return np.asarray((target - background)[~np.isnan(target - background)])

    def estimate(k: int) -> float:
        interval = total_interval * len(evidence) if intervals is None else intervals[k]
        window, ratios = probe.window or 0, partial(compute_ratios, k)
        data = TestData(rule.tests[k], evidence[k], interval, window, ratios)
        return ESTIMATORS[data.test.kind](data)

    return np.array(map_parallel(estimate, range(len(evidence))))


def _check_thresholds(probe: Detector, thresholds: Floats, interval: float) -> None:
    rule = probe.decision_rule
    enabled = {test.label for test, h in zip(rule.tests, thresholds, strict=True) if h < np.inf}
    for name in (name for name in probe.targets if name not in enabled):
        message = (
            f"target {name!r} cannot be told from normal: it fits the held-out normal data as well "
            "as the background does. Either they do not differ, or the end of the normal recording "
            "is unlike its start"
        )
        if not enabled:
            raise StreamdetError(message)
        log.info("%s. It will start no episode", message)  # the self-test warns of it
    if not enabled:
        raise StreamdetError("the normal recording is too short or too uneven to set a threshold")
    is_limited = [bool(probe.calibration.burst_limit) and x.snr_db is not None for x in rule.tests]
    lowest = np.where(is_limited, np.inf, thresholds).min()  # a limited rung ignores a short fault
    if lowest > _SUSPECT_FACTOR * np.log(interval) and not probe.window and rule.unit:
        log.warning(
            "the threshold is very high, as if the normal data held a fault; "
            "if it does, label that stretch so that it is left out"
        )


def _share_false_alarms(evidence: Floats) -> Floats:
    """Each test's share. The tests' false alarms add up."""
    means = evidence.mean(1, dtype=float)
    slowness = np.divide(-1, means, out=np.zeros(len(means)), where=means < -_MIN_DRIFT)
    slow_shares = (1 - _EVEN_SHARE) * slowness / max(slowness.sum(), 1e-300)
    return np.asarray(_EVEN_SHARE / len(means) + slow_shares)


def _normalise_recordings(parts: list[Floats]) -> tuple[Floats, list[tuple[float, float]]]:
    """Bring each recording's evidence to the median mean and deviation, as a warm-up would."""
    parts = [part for part in parts if part.shape[1] >= 2 * BLOCK_SIZE] or [np.hstack(parts)]
    baselines = np.array([[measure_baseline(row) for row in part] for part in parts])
    medians = np.median(baselines, axis=0)
    gains = np.minimum(medians[:, 1] / baselines[..., 1], 1)
    normalised = [
        (part - means[:, None]) * gain[:, None] + medians[:, :1]
        for part, means, gain in zip(parts, baselines[..., 0], gains, strict=True)
    ]
    return np.hstack(normalised), medians.tolist()
