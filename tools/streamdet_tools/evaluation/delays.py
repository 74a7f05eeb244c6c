"""Delay against false-alarm interval, by running the detector's own rule at several thresholds."""

import copy
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import stats

from streamdet import Detector
from streamdet.arrays import Floats
from streamdet.errors import StreamdetError
from streamdet.io.samples import find_complete
from streamdet.models import Ladder, Model
from streamdet_tools.evaluation.roc import TAIL
from streamdet_tools.evaluation.trials import cut

_THRESHOLD_COUNT = 5
_MIN_FALSE_STARTS = 5  # with fewer, the estimate of an interval is too uncertain
_MAX_ONSETS = 200


@dataclass(frozen=True)
class FalseAlarms:
    """The starts on normal recordings at one threshold. Intervals are in input samples."""

    threshold: float
    false_starts: int
    interval: float | None
    """None where the starts are too few to verify it."""
    interval_low: float
    interval_high: float | None


@dataclass(frozen=True)
class Delay(FalseAlarms):
    """The input samples from an onset until an episode starts, at the same threshold."""

    onsets: int
    already_alarmed: int
    """Onsets during a false episode. They are not counted in `onsets`."""
    missed: int
    median: float | None
    """A miss counts as an infinite delay, so this is None if over half were missed."""
    ninetieth_percentile: float | None


def sweep_thresholds(detector: Detector, normal: list[Floats], length: int) -> list[FalseAlarms]:
    """False alarms at the detector's threshold, and at others that `normal` often exceeds."""
    peaks = np.sort(cut([detector.trace(each) for each in normal], length).max((1, 2)))[::-1]
    min_rank = 2 * _MIN_FALSE_STARTS
    ranks = np.geomspace(min_rank, max(len(peaks) / 4, min_rank), _THRESHOLD_COUNT)
    thresholds = peaks[np.minimum(ranks.astype(int), len(peaks) - 1)]
    if detector.window is None:
        thresholds = thresholds[thresholds > 0]  # a cumulative sum is never below zero
    return [
        _count_false_alarms(_replace_threshold(detector, float(threshold)), normal)
        for threshold in np.unique([*thresholds, detector.threshold])
    ]


def compute_dead_time(detector: Detector) -> int:
    """The samples after the separator that do not count towards a filtered detector's delay.

    The separator suppresses evidence for the models' memory, which a front end makes a large part
    of a trial. A real onset is delayed only by the filter's group delay.
    """
    filter_memory = detector.pipeline.memory
    return detector.memory - filter_memory if filter_memory else 0


def _disable_marginalisation(model: Model) -> Model:
    """A copy whose scores are no evidence while a missing sample is among its lags."""
    if isinstance(model, Ladder):
        return Ladder({snr: _disable_marginalisation(x) for snr, x in model.rungs.items()})
    model = copy.copy(model)
    model.marginalises = False
    return model


def measure_delays(
    detector: Detector, sweep: list[FalseAlarms], normal: list[Floats], trials: Floats
) -> list[Delay]:
    """Run each target trial after a lead-in of normal samples, at each threshold of `sweep`.

    A gap separates the two, and no prediction across it counts, so that the discontinuity is not
    detected.
    """
    detector = detector.replace(
        background=_disable_marginalisation(detector.background),
        targets={name: _disable_marginalisation(x) for name, x in detector.targets.items()},
    )
    start_up, max_length = (detector.warm_up or 0) + detector.pipeline.memory, max(map(len, normal))
    if sweep and max_length <= start_up:
        raise StreamdetError(
            f"delays need a normal recording longer than the warm-up and any filter, "
            f"{start_up} samples; the longest has {max_length}"
        )
    segments = cut(normal, min(start_up + max(trials.shape[1], detector.window or 0), max_length))
    separator = np.full((1 + detector.pipeline.memory, trials.shape[2]), np.nan)
    indices = np.linspace(0, len(trials) - 1, min(len(trials), _MAX_ONSETS)).astype(int)
    lead_ins = [np.concatenate([segments[(n - 1) % len(segments)], separator]) for n in indices]
    rows = []
    for false_alarms in sweep:
        measure = partial(_measure_delay, _replace_threshold(detector, false_alarms.threshold))
        outcomes = np.array(list(map(measure, lead_ins, trials[indices], strict=True)))
        delays = outcomes[~np.isnan(outcomes)]
        rows.append(
            Delay(
                **vars(false_alarms),
                onsets=len(delays),
                already_alarmed=len(outcomes) - len(delays),
                missed=int(np.isinf(delays).sum()),
                median=_compute_quantile(delays, 0.5),
                ninetieth_percentile=_compute_quantile(delays, 0.9),
            )
        )
    return rows


def _replace_threshold(detector: Detector, threshold: float) -> Detector:
    return detector if threshold == detector.threshold else detector.replace(threshold=threshold)


def _count_false_alarms(detector: Detector, normal: list[Floats]) -> FalseAlarms:
    start_count = exposure = 0
    for recording in normal:
        edges, is_monitored = _find_episode_edges(detector, recording), find_complete(recording)
        start_count += len(edges[::2])
        # Exclude the time in which nothing can start: before the filter is full, and in episodes.
        is_monitored[: detector.pipeline.memory] = False
        segments = np.split(is_monitored, [index + 1 for index in edges])[::2]
        exposure += sum(int(segment.sum()) for segment in segments)
    is_verified = start_count >= _MIN_FALSE_STARTS
    return FalseAlarms(
        threshold=detector.threshold,
        false_starts=start_count,
        interval=exposure / start_count if is_verified else None,
        # The exact limits for a Poisson count.
        interval_low=float(exposure / stats.gamma.isf(TAIL, start_count + 1)),
        interval_high=float(exposure / stats.gamma.ppf(TAIL, start_count)) if is_verified else None,
    )


def _find_episode_edges(detector: Detector, samples: Floats) -> list[int]:
    """The indices of starts and ends, alternating."""
    events = detector.stream().update(samples)
    return [event.index for event in events if event.event in ("start", "end")]


def _measure_delay(detector: Detector, lead_in: Floats, trial: Floats) -> float:
    """Infinite for a miss, and NaN if an episode was open when the trial began."""
    edges = np.array(_find_episode_edges(detector, np.concatenate([lead_in, trial]))) - len(lead_in)
    if (edges < 0).sum() % 2:
        return np.nan
    return float(max(min(edges[edges >= 0] + 1, default=np.inf) - compute_dead_time(detector), 1))


def _compute_quantile(delays: Floats, probability: float) -> float | None:
    quantile = np.quantile(delays, probability, method="inverted_cdf") if len(delays) else np.inf
    return float(quantile) if np.isfinite(quantile) else None
