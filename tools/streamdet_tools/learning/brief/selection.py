"""Which targets are brief events, judged by the lengths and the time course of their examples."""

from collections.abc import Sequence

import numpy as np
from scipy.special import fdtrc

from streamdet.arrays import Floats
from streamdet_tools.learning.brief.timeline import Clip, compute_median

_MAX_LENGTH, _MAX_SECONDS = 1024, 2.0  # a brief event is within either; its alarm waits for its end
_MAX_LENGTH_RATIO = 4  # between the 90% and 10% quantiles, and from the hold-off to the median
_MIN_COUNT = 3  # of examples that show by themselves that a target is brief
_MAX_SHORT_LENGTH = 32  # too few samples for a cumulative sum, so these need no other evidence
_MAX_REGULAR_LENGTH, _MAX_REGULAR_RATIO = 256, 1.25  # short labels of one length mark whole events
_SEGMENT_COUNT, _SIGNIFICANCE = 8, 0.01
_MIN_DECAY = 2  # from the power of a clip's loudest segment to that of its last
_EVENT_LEVEL = 4  # times a clip's median power
# A burst is short within its clip, and has this many times the excess power of any other.
_MAX_BURST_FRACTION, _MIN_BURST_RATIO = 1 / 8, 4


def is_brief_target(
    labelled: Sequence[Floats], clips: Sequence[Clip], hold_off: int | None, rate: float | None
) -> bool:
    """A label says that its event is over. A clip may be part of a lasting condition."""
    examples = [*labelled, *(clip.get_event() for clip in clips)]
    shortest, length, longest = np.quantile(list(map(len, examples)), [0.1, 0.5, 0.9])
    max_length = max(_MAX_LENGTH, _MAX_SECONDS * (rate or 0))
    if not 0 < length <= min(max_length, _MAX_LENGTH_RATIO * (hold_off or np.inf)):
        return False
    if longest > _MAX_LENGTH_RATIO * shortest and not hold_off:
        return False
    if length <= _MAX_SHORT_LENGTH and (hold_off or len(examples) > 1):
        return True
    whole = [clip.samples for clip in clips if len(clip.get_event()) == len(clip.samples)]
    if whole and np.median(list(map(_measure_decay, whole))) < _MIN_DECAY:
        return (bool(hold_off) or length <= _MAX_REGULAR_LENGTH) and _has_time_course(examples)
    if hold_off or len(examples) < _MIN_COUNT:
        return bool(hold_off)
    is_regular = length <= _MAX_REGULAR_LENGTH and longest <= _MAX_REGULAR_RATIO * shortest
    return (not whole and (is_regular or bool(clips))) or _has_time_course(examples)


def locate_events(recordings: Sequence[Floats]) -> list[Clip]:
    """If most recordings have one dominant, short burst, that is the event in each.

    Otherwise each event is its whole recording.
    """
    if not recordings or not all(map(len, recordings)):
        return [Clip(x, 0, len(x)) for x in recordings]
    starts, ends, are_bursts = np.array(list(map(_find_burst, recordings))).T
    if are_bursts.mean() < 0.8:
        return [Clip(x, 0, len(x)) for x in recordings]
    length = int(np.median(ends - starts))  # of the loud part, which a decay follows
    return [
        Clip(x, int(start), min(int(start) + 2 * length, len(x)))
        for x, start in zip(recordings, starts, strict=True)
    ]


def _find_burst(recording: Floats) -> tuple[int, int, bool]:
    """The interval with the most power above the event level, and whether it is a burst."""
    power = _compute_powers(recording, compute_median(recording)).sum(1)
    level = max(_EVENT_LEVEL * np.median(power), power.mean())
    excess = power - level
    start, end = _find_highest_sum(excess)
    margin = end - start
    others = excess[: max(start - margin, 0)], excess[end + 2 * margin :]
    runner_up = max(part[slice(*_find_highest_sum(part))].sum() for part in others)
    is_dominant = excess[start:end].sum() > _MIN_BURST_RATIO * max(runner_up, level)
    return start, end, bool(is_dominant and margin <= _MAX_BURST_FRACTION * len(power))


def _find_highest_sum(values: Floats) -> tuple[int, int]:
    totals = np.append(0, np.cumsum(values))
    end = int((totals - np.minimum.accumulate(totals)).argmax())
    return int(totals[: end + 1].argmin()), end


def _compute_powers(samples: Floats, level: Floats) -> Floats:
    """(T, channels): squared deviations from `level`, with a mean of 1 in each varying channel."""
    deviations = np.nan_to_num(samples - level, posinf=0, neginf=0)
    powers = np.square(deviations / np.maximum(np.abs(deviations).max(0), 1e-300))
    return np.asarray(powers / np.maximum(powers.mean(0), 1e-300))


def _average_segments(values: Floats) -> Floats:
    parts = np.array_split(values, min(_SEGMENT_COUNT, len(values)))
    return np.array([part.mean(0) for part in parts])


def _measure_decay(recording: Floats) -> float:
    if not len(recording):
        return 0.0
    level = compute_median(recording[: len(recording) // _SEGMENT_COUNT + 1])
    profile = _average_segments(_compute_powers(recording, level))
    return float((profile.max(0) / np.maximum(profile[-1], 1e-9)).max())


def _has_time_course(examples: Sequence[Floats]) -> bool:
    """Whether the examples share a profile of mean or of power: an analysis of variance."""
    profiles = []
    for example in (x for x in examples if len(x) >= _SEGMENT_COUNT):
        level = compute_median(example)
        powers = _compute_powers(example, level)
        values = np.sqrt(powers) * np.where(example < level, -1, 1)
        profiles.append(
            np.hstack([_average_segments(values), np.log(_average_segments(powers) + 1e-3)])
        )
    if (count := len(profiles)) < _MIN_COUNT:
        return False
    centred = np.array(profiles) - np.mean(profiles, axis=1, keepdims=True)
    ratios = count * np.square(centred.mean(0)).sum(0) / (centred.var(0, ddof=1).sum(0) + 1e-12)
    # Segments may be correlated, so they count as one degree of freedom (Greenhouse and Geisser).
    return bool(fdtrc(1, count - 1, ratios.max()) < _SIGNIFICANCE)
