"""`calibrate`: set a detector's thresholds on normal data that its models have not seen."""

import numpy as np
from numpy.typing import ArrayLike

from streamdet.detection.detector import Detector
from streamdet.detection.rules.brief import Brief
from streamdet.detection.rules.multiscale import Multiscale
from streamdet.errors import StreamdetError
from streamdet.preprocessing.pipeline import Pipeline
from streamdet_tools.calibration.brief import calibrate_brief_detector
from streamdet_tools.calibration.delays import record_delays
from streamdet_tools.calibration.goals import ThresholdGoal
from streamdet_tools.calibration.scales import add_lasting_change_monitor, add_scale_monitor
from streamdet_tools.calibration.thresholds import GOAL_KEYS, set_thresholds
from streamdet_tools.conversion import RecordingConverter
from streamdet_tools.durations import Duration
from streamdet_tools.inputs import prepare_inputs
from streamdet_tools.labelling import Labels, split_labelled
from streamdet_tools.modes.stops import attach_modes, hide_modes
from streamdet_tools.training.corpus import Recordings, as_recordings, mask_outliers


def calibrate(
    detector: Detector,
    normal: Recordings,
    *,
    labels: Labels | None = None,
    false_alarm_every: Duration | None = None,
    costs: ArrayLike | None = None,
    prior: float | None = None,
    threshold: float | None = None,
    rate: float | None = None,
) -> Detector:
    """A copy of `detector` with the same models, and its thresholds set on new normal data.

    Parameters
    ----------
    normal : a recording, (T,) or (T, channels), or a list of them.
    labels : intervals of `normal` to leave out.
    false_alarm_every, costs, prior, threshold : as for `learn`; by default, the detector's own.
    rate : samples per second; by default, the detector's own.
    """
    if not isinstance(detector, Detector):
        raise StreamdetError(f"only a detector can be calibrated, not {detector!r}")
    if detector.rule == Multiscale.name:
        raise StreamdetError("a self-starting detector sets its own thresholds, from each stream")
    converter = RecordingConverter.for_detector(detector, rate)
    normal, labels = converter.convert_normal(normal, labels)
    recordings, rate = as_recordings(normal), converter.rate
    if (channels := recordings[0].shape[1]) != detector.channels:
        raise StreamdetError(f"the recording has {channels} channel(s), not {detector.channels}")
    modes, detector = detector.modes, detector.replace(modes=())
    front_end, back_end = detector.split_front_end()
    recordings = hide_modes(modes, recordings, detector.pipeline)
    inputs = prepare_inputs(recordings, None, labels, detector.pipeline)
    recordings, _ = split_labelled(inputs.normal, labels, front_end)
    has_goal = any(x is not None for x in (false_alarm_every, costs, prior, threshold))
    if not has_goal and not detector.record.get("maximises_f1"):
        false_alarm_every, costs, prior, threshold = map(detector.record.get, GOAL_KEYS)
    transforms, outputs = [], recordings
    for transform in back_end.transforms:
        transforms.append(transform.refit([mask_outliers(np.concatenate(outputs))]))
        outputs = list(map(Pipeline(transforms, back_end.channels).apply, recordings))
    detector = detector.replace(
        rate=rate or detector.rate, transforms=front_end.transforms + transforms
    )
    goal = ThresholdGoal.from_options(false_alarm_every, costs, prior, threshold, detector.rate)
    if detector.rule == Brief.name:
        calibrated = calibrate_brief_detector(goal, detector.replace(scales=None), recordings)
        if detector.scales:
            calibrated = add_lasting_change_monitor(calibrated, inputs.normal, labels)
        return attach_modes(calibrated, modes)
    calibrated = set_thresholds(goal, detector.replace(scales=None, min_duration=None), recordings)
    if detector.end_threshold != detector.replace(threshold=detector.threshold).end_threshold:
        ratio = calibrated.threshold / detector.threshold if detector.threshold > 0 else 1
        calibrated = calibrated.replace(end_threshold=detector.end_threshold * ratio)
    if detector.scales:
        calibrated = add_scale_monitor(
            calibrated, recordings, detector.min_duration, converter.start_times
        )
    calibrated.record |= {"recalibrated": True, "calibration_exclusions": inputs.exclusions}
    return attach_modes(record_delays(calibrated, recordings), modes)
