"""Set the thresholds of a detector with brief targets, and record the results to expect."""

import logging
from collections.abc import Mapping

import msgspec
import numpy as np
from msgspec.structs import replace

from streamdet.arrays import Floats
from streamdet.detection.detector import Detector
from streamdet.detection.rules.brief import extract_lasting, split_targets
from streamdet.detection.settings import Calibration
from streamdet.errors import StreamdetError
from streamdet.models import BriefTarget
from streamdet_tools.calibration.delays import record_delays
from streamdet_tools.calibration.goals import ThresholdGoal
from streamdet_tools.calibration.peaks import (
    MIN_RATIO,
    Peaks,
    choose_threshold,
    match_peaks,
    maximise_f1,
)
from streamdet_tools.calibration.thresholds import GOAL_KEYS, set_thresholds
from streamdet_tools.durations import describe_duration

log = logging.getLogger(__name__)

_MIN_F1 = 0.5  # below which a target cannot be told from normal
_FEW_EXAMPLES = 5
_MIN_WINDOWS = 4  # of normal data, to set a threshold


class Expectation(msgspec.Struct):
    """A brief target's cross-validated results at its threshold: `record["expected"][name]`."""

    examples: int
    recall: float | None
    """None with one example."""
    false_alarms: int
    samples: int
    """The normal input samples that gave `false_alarms`."""


class ExampleRecord(msgspec.Struct):
    """A brief target's own record: what `calibrate` needs of its examples."""

    statistics: str
    examples: int
    example_peaks: list[float]
    normal_samples: int
    prior_threshold: float


def record_examples(target: BriefTarget, statistics: str, count: int, peaks: Peaks) -> None:
    values = peaks.examples.tolist(), peaks.sample_count, peaks.prior_threshold
    target.record = msgspec.to_builtins(ExampleRecord(statistics, count, *values))


def describe_expectation(expected: Expectation, rate: float | None) -> str:
    recall = "unknown recall, from 1 example"
    if expected.recall is not None:
        recall = f"a recall of {expected.recall:.0%} on {expected.examples:,} examples"
    length = describe_duration(expected.samples, rate)
    return f"{recall}, and {expected.false_alarms:,} false alarm(s) in {length}"


def set_brief_thresholds(
    goal: ThresholdGoal, draft: Detector, peaks: Mapping[str, Peaks], lasting: Detector | None
) -> Detector:
    """`lasting` is the calibrated detector of the draft's lasting targets, if it has any."""
    _, targets = split_targets(draft.targets)
    scale = 1 / (draft.decimation * len(targets))  # the targets share the false alarms evenly
    thresholds = np.array([choose_threshold(peaks[name], goal, scale) for name in targets])
    record = {key: value for key, value in draft.record.items() if key not in GOAL_KEYS}
    record |= ({} if goal.is_default else goal.record) | {"maximises_f1": goal.is_default}
    record |= {"expected": {}, "delays": list(lasting.record["delays"]) if lasting else []}
    for (name, target), threshold in zip(targets.items(), thresholds, strict=True):
        expected = _report_expectation(draft, name, target, peaks[name], threshold)
        record["expected"][name] = msgspec.to_builtins(expected)
        record["held_out_samples"] = expected.samples
        delay = draft.pipeline.map_index(target.density.onset_lag) + draft.pipeline.memory // 2
        record["delays"].append({"label": name, "snr_db": None, "delay": delay})
    calibration, end_threshold = Calibration(), None
    if lasting:
        keys = (*GOAL_KEYS, "held_out_samples")
        record |= {key: lasting.record[key] for key in keys if key in lasting.record}
        weights = lasting.calibration.test_weights or [1.0] * len(lasting.decision_rule.tests)
        with np.errstate(divide="ignore"):
            own = lasting.threshold / np.array(weights)
        if goal.threshold is None:  # a brief event must not start a lasting episode
            own += record.get("brief_evidence", 0)
        calibration, end_threshold = lasting.calibration, max(lasting.end_threshold, 2 * own.min())
        thresholds = np.append(own, thresholds)
    return draft.replace(
        threshold=float(thresholds.min()),
        end_threshold=end_threshold and float(end_threshold),
        calibration=replace(calibration, test_weights=(thresholds.min() / thresholds).tolist()),
        record=record,
    )


def _report_expectation(
    detector: Detector, name: str, target: BriefTarget, peaks: Peaks, threshold: float
) -> Expectation:
    hit_count, count = int((peaks.examples > threshold).sum()), target.record["examples"]
    expected = Expectation(
        examples=count,
        recall=hit_count / len(peaks.examples) if len(peaks.examples) else None,
        false_alarms=int((peaks.false > threshold).sum()),
        samples=peaks.sample_count * detector.decimation,
    )
    window = describe_duration(target.window * detector.decimation, detector.rate)
    log.debug("%s: by its %s, above %.1f nats", name, target.record["statistics"], threshold)
    expectation = describe_expectation(expected, detector.rate)
    log.info("%s: a brief target of %s; expect %s", name, window, expectation)
    f1 = 2 * hit_count / (count + hit_count + expected.false_alarms * peaks.false_weight)
    if expected.recall is not None and f1 < _MIN_F1:
        has_better = maximise_f1(peaks)[1] >= _MIN_F1
        log.warning(
            "%s cannot be told from normal%s: cross-validation gives %s",
            name,
            " at this threshold; the default one does better" if has_better else "",
            describe_expectation(expected, detector.rate),
        )
    elif count < _FEW_EXAMPLES:
        log.warning("%s has %d example(s), so its threshold is uncertain; give 10", name, count)
    return expected


def calibrate_brief_detector(
    goal: ThresholdGoal, detector: Detector, normal: list[Floats]
) -> Detector:
    """`normal` has been through the detector's front end."""
    lasting_targets, targets = split_targets(detector.targets)
    (_, back_end), lasting = detector.split_front_end(), None
    outputs = list(map(back_end.pipeline.apply, normal))
    peaks = {name: _measure_peaks(x, outputs, back_end.hold_off) for name, x in targets.items()}
    if lasting_targets:
        settings, calibration = extract_lasting(
            detector.settings, detector.calibration, len(targets)
        )
        lasting = detector.replace(
            targets=lasting_targets, calibration=calibration, **msgspec.structs.asdict(settings)
        )
        lasting = record_delays(set_thresholds(goal, lasting, normal), normal)
    calibrated = set_brief_thresholds(goal, detector, peaks, lasting)
    calibrated.record["recalibrated"] = True
    return calibrated


def _measure_peaks(target: BriefTarget, normal: list[Floats], hold_off: int) -> Peaks:
    try:
        record = msgspec.convert(target.record, ExampleRecord)
    except msgspec.ValidationError as error:
        raise StreamdetError(f"a brief target's record is damaged: {error}") from None
    sample_count = int(sum(np.isfinite(x).any(1).sum() for x in normal))
    if sample_count < _MIN_WINDOWS * target.window:
        raise StreamdetError(
            f"the normal recording is too short to set a threshold: it has {sample_count} "
            f"samples, and {_MIN_WINDOWS * target.window} are needed"
        )
    density, no_examples = target.density, np.zeros(0, np.int64)
    false = [
        match_peaks(ratios, no_examples, density.lookahead, 0, hold_off // density.block_size)[1]
        for ratios in (target.compute_ratios(x, MIN_RATIO) for x in normal)
    ]
    return Peaks(
        np.array(record.example_peaks),
        np.concatenate(false),
        sample_count,
        record.prior_threshold,
        false_weight=record.normal_samples / sample_count,
    )
