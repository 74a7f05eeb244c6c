"""`evaluate`: a detector's ROC and detection delay on normal and target recordings."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from streamdet import Detector
from streamdet.arrays import Floats
from streamdet.errors import StreamdetError
from streamdet_tools.conversion import RecordingConverter
from streamdet_tools.evaluation import delays, roc, trials
from streamdet_tools.training.corpus import Recordings, as_recordings
from streamdet_tools.training.mixing import check_snr


@dataclass(frozen=True)
class TrialSummary:
    """The statistics of the normal or of the target trials."""

    trials: int
    dropped: int
    """Trials with too many missing samples. They are not counted in `trials`."""
    mean: float
    deviation: float

    @classmethod
    def from_statistics(cls, statistics: Floats, name: str) -> TrialSummary:
        valid = roc.sort_valid(statistics, name)
        return cls(
            len(valid), len(statistics) - len(valid), float(valid.mean()), float(valid.std())
        )


@dataclass(frozen=True)
class Result:
    """The measurements on the unmixed target recordings, or at one SNR."""

    snr_db: float | None
    target: TrialSummary
    point: roc.Point
    energy: roc.Point
    """An energy detector on the same trials, as a control."""
    area: float
    roc: list[roc.Point]
    delays: list[delays.Delay]


@dataclass(frozen=True)
class Evaluation:
    length: int
    normal: TrialSummary
    results: list[Result]
    snr_90: float | None
    """The SNR at which detection reaches 90%, if the given SNRs bracket it."""
    snr_90_low: float | None
    snr_90_high: float | None


def evaluate(
    detector: Detector,
    normal: Recordings,
    target: Recordings,
    *,
    length: int = 500,
    snr_db: float | Sequence[float] | None = None,
    equal_power: bool = False,
    false_alarms: float = 0.01,
    label: str | None = None,
    delay: bool = True,
) -> Evaluation:
    """Measure a detector on recordings that it was not trained on.

    Parameters
    ----------
    normal, target : a recording, (T,) or (T, channels), or a list of them.
    length : input samples per trial. It must cover the detector's filter, if it has one.
    snr_db : if given, `target` is clean, and is mixed into `normal` at each of these SNRs.
    equal_power : scale each mixture to the power of `normal`.
    false_alarms : the false-alarm probability per trial of the reported operating point.
    label : the target that the ROC tests; by default, the likeliest in each trial.
    delay : whether to measure delays with a threshold sweep, which takes most of the time.

    Returns
    -------
    An evaluation with one result per SNR. Its lengths and delays are in input samples.
    """
    if not isinstance(detector, Detector):
        raise StreamdetError(f"evaluate takes a detector, not {type(detector).__name__}")
    snrs = [] if snr_db is None else np.ravel(np.array(snr_db, object)).tolist()
    for snr in snrs:
        check_snr(snr)
    if equal_power and not snrs:
        raise StreamdetError("equal power applies only where an SNR is given")
    roc.compute_min_trials(false_alarms)
    converter = RecordingConverter.for_detector(detector)
    recordings, target = (
        as_recordings(converter.convert_samples(normal)),
        converter.convert_samples(target),
    )
    normal_trials = _cut_trials(detector, recordings, length, "normal")
    target_trials = _cut_trials(detector, target, length, "target")
    baseline = trials.compute_detector_statistics(detector, normal_trials, label)
    roc.detection(baseline, baseline, false_alarms)  # refuse too few trials before the sweep
    normal_energies = trials.energy_statistics(normal_trials, normal_trials)
    sweep = delays.sweep_thresholds(detector, recordings, length) if delay else []

    def mix_trials(clean: Floats, noise: Floats, snr: float | None) -> Floats:
        return clean if snr is None else trials.mixed(clean, noise, snr, equal_power=equal_power)

    def compute_result(snr: float | None) -> Result:
        positives = mix_trials(target_trials, normal_trials, snr)
        statistics = trials.compute_detector_statistics(detector, positives, label)
        energies = trials.energy_statistics(positives, normal_trials)
        valid_trials = positives[~np.isnan(statistics)]
        if sweep and (dead_time := delays.compute_dead_time(detector)):
            sides = as_recordings(target), recordings
            extended = min(length + dead_time, *(max(map(len, side)) for side in sides))
            onsets = mix_trials(trials.cut(target, extended), trials.cut(recordings, extended), snr)
            valid_trials = onsets[~np.isnan(trials.energy_statistics(onsets, normal_trials))]
        return Result(
            snr_db=snr,
            target=TrialSummary.from_statistics(statistics, "target"),
            point=roc.detection(baseline, statistics, false_alarms),
            energy=roc.detection(normal_energies, energies, false_alarms),
            area=roc.compute_area(baseline, statistics),
            roc=roc.compute_curve(baseline, statistics),
            delays=delays.measure_delays(detector, sweep, recordings, valid_trials),
        )

    snrs = sorted(set(map(float, snrs)))
    results = [compute_result(snr) for snr in snrs or [None]]
    snrs_90 = (
        roc.snr_reaching(snrs, [getattr(each.point, curve) for each in results]) if snrs else None
        for curve in ("detection", "high", "low")
    )
    normal_summary = TrialSummary.from_statistics(baseline, "normal")
    return Evaluation(int(length), normal_summary, results, *snrs_90)


def _cut_trials(detector: Detector, recordings: Recordings, length: int, name: str) -> Floats:
    try:
        blocks = trials.cut(recordings, length)
    except StreamdetError as error:
        raise StreamdetError(f"{name} recordings: {error}") from None
    if blocks.shape[2] != detector.channels:
        raise StreamdetError(
            f"the {name} recordings have {blocks.shape[2]} channel(s), "
            f"and the detector takes {detector.channels}"
        )
    return blocks
