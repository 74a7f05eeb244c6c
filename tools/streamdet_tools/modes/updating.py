"""`update_detector`: accept changes as normal, or name them, without the original recordings."""

import logging
from collections.abc import Mapping

import numpy as np

from streamdet.arrays import Floats
from streamdet.detection.descriptions import UNKNOWN
from streamdet.detection.detector import Detector
from streamdet.detection.rules.contract import ATYPICAL, DRAW_COUNT
from streamdet.errors import StreamdetError
from streamdet.preprocessing import ChannelMask, StuckValueMask, ValidRange
from streamdet_tools.conversion import RecordingConverter
from streamdet_tools.modes.descriptions import describe_mode
from streamdet_tools.modes.fitting import Change, Fit, Role, fit_mode
from streamdet_tools.modes.locating import Span, find_contrast, find_episodes
from streamdet_tools.modes.stops import is_waveform
from streamdet_tools.training.corpus import Recordings, as_recordings, find_runs

log = logging.getLogger(__name__)

_MASKS = ValidRange, StuckValueMask, ChannelMask
_MAX_MODES_PER_RECORDING = 6
_MIN_CONTEXT = 1024  # normal samples, with fewer of which draws from the background are added
_MAX_OVERLAP = 0.95  # of the usual windows; a mode that matches more would hide everything
_MAX_SILENT_OVERLAP = 0.25  # the same, for a recording that is too short to raise an alarm
_MIN_ALARM_FRACTION = 0.5  # of a part that is in alarm, for it to be a change


def update_detector(
    detector: Detector,
    normal: Recordings | None = None,
    targets: Mapping[str, Recordings] | None = None,
    *,
    episode: Span | None = None,
) -> Detector:
    """A copy of `detector` with further operating modes. Its models and thresholds are unchanged.

    Parameters
    ----------
    normal : recordings of changes that are to raise no alarm.
    targets : recordings of changes that are to get a name, by that name.
    episode : the first and end index of the change's episode in each recording, if that is known.

    A recording may have normal samples around its change. A detector whose streams learn their own
    baseline takes the opening of a recording for normal, unless all of it is alike.
    """
    if not isinstance(detector, Detector):
        raise StreamdetError(f"only a detector can be updated, not {detector!r}")
    if targets is not None and not isinstance(targets, Mapping):
        raise StreamdetError("targets must map each name to its recordings")
    if normal is None and not targets:
        raise StreamdetError("an update needs normal recordings, or targets")
    for name in targets or ():
        if not isinstance(name, str) or name in ("", UNKNOWN, ATYPICAL):
            raise StreamdetError(
                f"a target needs a name, other than {UNKNOWN} and {ATYPICAL}; got {name!r}"
            )
    converter, updated = RecordingConverter.for_detector(detector), detector.replace()
    classes = ([("", normal)] if normal is not None else []) + list((targets or {}).items())
    for name, recordings in classes:
        for number, samples in enumerate(as_recordings(converter.convert_samples(recordings)), 1):
            try:
                updated = _add_recording(
                    updated, _validate_samples(detector, samples), name, episode
                )
            except StreamdetError as error:
                subject = f"target {name!r}" if name else "normal"
                raise StreamdetError(f"{subject}, recording {number}: {error}") from None
    return updated


def _validate_samples(detector: Detector, samples: Floats) -> Floats:
    if samples.shape[1] != detector.channels:
        raise StreamdetError(f"it has {samples.shape[1]} channel(s), not {detector.channels}")
    is_valid = np.isfinite(samples)
    for transform in detector.transforms[:1]:
        is_valid = transform.find_valid_inputs(samples)
    if not is_valid.any():
        raise StreamdetError("it has no valid sample")
    return np.where(is_valid, samples, np.nan)


def _add_recording(
    detector: Detector, samples: Floats, name: str, episode: Span | None
) -> Detector:
    """An empty `name` accepts the recording."""
    role: Role = "named" if name else "accepted"
    # Such a detector has no opinion on a recording that lacks the stream's past.
    is_learning = bool(detector.warm_up or detector.background.learning_samples)
    judge = detector.replace(modes=()) if name else detector
    episodes = [] if is_learning else find_episodes(judge, samples)
    draws = [] if is_learning else _draw_normal_samples(detector)
    span = _locate_change(samples, episodes, draws)
    if episode and not _is_within_episode(span, episode, len(samples)):
        span = episode
    usual = _collect_usual(samples, [span, *episodes], draws)
    for _ in range(_MAX_MODES_PER_RECORDING):
        change = Change(
            samples[slice(*span)], usual, is_waveform(detector.rate), span[1] < len(samples)
        )
        fit = fit_mode(change, role, name)
        if not (is_learning or name or episodes or (fit and fit.overlap < _MAX_SILENT_OVERLAP)):
            log.info("the detector already takes the recording for normal")
            return detector
        mode = _check_fit(fit, len(change.samples)).mode
        detector = detector.replace(modes=[*detector.modes, mode])
        log.info("%s", describe_mode(mode, detector))
        if is_learning or name or not (episodes := find_episodes(detector, samples)):
            return detector
        span = max(episodes, key=lambda episode: episode[1] - episode[0])
    raise StreamdetError(
        f"it still raises an alarm at sample {span[0]:,} after {_MAX_MODES_PER_RECORDING} modes "
        "were fitted to it; accept its changes one at a time, or include it in `learn`"
    )


def _locate_change(samples: Floats, episodes: list[Span], draws: list[Floats]) -> Span:
    """A detector's onsets are coarse, and an episode outlasts its change, so a contrast wins."""
    contrast = find_contrast(samples)
    if not episodes:
        return contrast or (0, len(samples))
    if not contrast and draws:  # all of it is alike, and the detector's onset may only be late
        prefix = draws[0][: len(samples)]
        if joint := find_contrast(np.concatenate([prefix, samples])):
            first, end = (max(index - len(prefix), 0) for index in joint)
            return (first, end) if end > first else (0, len(samples))
    is_in_alarm = np.zeros(len(samples), bool)
    for episode in episodes:
        is_in_alarm[slice(*episode)] = True
    if contrast and not is_in_alarm[: contrast[0]].mean() > _MIN_ALARM_FRACTION:
        if is_in_alarm[slice(*contrast)].any():
            return contrast
    elif contrast and is_in_alarm[slice(*contrast)].mean() <= _MIN_ALARM_FRACTION:
        return 0, contrast[0]
    return max(episodes, key=lambda episode: episode[1] - episode[0])


def _is_within_episode(span: Span, episode: Span, sample_count: int) -> bool:
    """Whether `span` is the episode's change, and not its recovery or the normal samples too."""
    return span != (0, sample_count) and span[0] <= sum(episode) / 2 and span[1] > episode[0]


def _draw_normal_samples(detector: Detector) -> list[Floats]:
    """Empty unless the background describes the detector's input."""
    transforms = detector.pipeline.get_front_end().transforms
    if detector.background.given or not all(isinstance(x, _MASKS) for x in transforms):
        return []
    return [detector.background.sample(DRAW_COUNT, seed=0).reshape(DRAW_COUNT, -1)]


def _collect_usual(samples: Floats, changes: list[Span], draws: list[Floats]) -> list[Floats]:
    is_usual = np.ones(len(samples), bool)
    for span in changes:
        is_usual[slice(*span)] = False
    usual = [samples[slice(*run)] for run in find_runs(is_usual)]
    is_short = max(map(len, usual), default=0) < max(_MIN_CONTEXT, len(samples) // 4)
    return usual + draws * is_short


def _check_fit(fit: Fit | None, sample_count: int) -> Fit:
    if fit is None:
        raise StreamdetError(
            f"its change has {sample_count:,} sample(s), too few to be recognised again; give a "
            "longer recording, with normal samples before the change"
        )
    if fit.overlap > _MAX_OVERLAP:
        raise StreamdetError(
            "its level, amplitude and spectrum are too like those of normal running for a mode to "
            "tell them apart; give a longer recording, or include it in `learn`"
        )
    if fit.separation < 1 and fit.mode.design.role == "accepted":
        log.warning(
            "%.0f%% of normal running also matches the accepted change, so smaller changes than "
            "that may be missed; a longer recording would tell them apart",
            100 * fit.overlap,
        )
    return fit
