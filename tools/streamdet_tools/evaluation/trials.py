"""Trials: disjoint blocks of a recording, each scored as a new stream and summed to one number.

A statistic is NaN where under half of a trial gives evidence. The `roc` functions skip NaN.
"""

from numbers import Integral

import numpy as np

from streamdet import Detector, Model
from streamdet.arrays import Bools, Floats
from streamdet.errors import StreamdetError
from streamdet.io.samples import find_complete, find_contiguous
from streamdet.models import BriefTarget
from streamdet_tools.training.corpus import Recordings, as_recordings
from streamdet_tools.training.mixing import mix

_MAX_BATCH_STATE = 2**20  # float64 values in the state table of one batch


def cut(recordings: Recordings, length: int) -> Floats:
    """Split recordings into trials. The remainder of each recording is discarded.

    Parameters
    ----------
    recordings : a recording, (T,) or (T, channels), or a list of them.
    length : samples per trial.

    Returns
    -------
    (trials, length, channels)
    """
    if not isinstance(length, Integral) or length < 1:
        raise StreamdetError(f"a trial's length must be a positive integer, not {length!r}")
    arrays = as_recordings(recordings)
    if (max_length := max(map(len, arrays))) < length:
        raise StreamdetError(
            f"a trial takes {length} samples, and a recording has only {max_length}"
        )
    truncated = (x[: len(x) - len(x) % length] for x in arrays)
    return np.concatenate([x.reshape(-1, length, x.shape[1]) for x in truncated])


def mixed(clean: Floats, noise: Floats, snr_db: float, *, equal_power: bool = False) -> Floats:
    """Add each clean trial to a noise trial, and return as many as the smaller set has.

    Parameters
    ----------
    clean, noise : (trials, length, channels)
    snr_db : the ratio of their powers, over all the trials.
    equal_power : scale the mixture to the power of `noise`.
    """
    count = min(len(clean), len(noise))
    clean_samples, noise_samples = (x[:count].reshape(-1, x.shape[2]) for x in (clean, noise))
    mixture = mix(clean_samples, noise_samples, snr_db, equal_power=equal_power)
    return mixture.reshape(count, -1, noise.shape[2])


def score_trials(model: Model, trials: Floats) -> Floats:
    """(trials, length): each sample's score."""
    if np.ndim(trials) != 3 or trials.shape[2] != model.channels:
        raise StreamdetError(
            f"trials must be (trials, length, {model.channels}) for this model, "
            f"not {np.shape(trials)}"
        )
    scores = np.empty(trials.shape[:2])
    batch_size = max(_MAX_BATCH_STATE // max(model.state_size, 1), 1)
    for first in range(0, len(trials), batch_size):
        batch = np.require(trials[first : first + batch_size], np.float64, ["C", "A", "W"])
        row_indices = np.arange(len(batch) + 1)
        model.advance(
            np.zeros((len(batch), model.state_size)),
            row_indices[:-1],
            row_indices * trials.shape[1],
            batch.reshape(-1, model.channels),
            scores[first : first + batch_size].reshape(-1),
        )
    return scores


def ratio_statistics(background: Model, targets: Model | list[Model], trials: Floats) -> Floats:
    """Each trial's log-likelihood ratio (Fraser, eq. 8), or the largest of several targets'.

    Scores that depend on imputed lags are excluded: the first `settling`, and as in the rules, a
    missing sample and the `memory` after it.

    Parameters
    ----------
    trials : (trials, length, channels)

    Returns
    -------
    (trials,), in nats.
    """
    targets = [targets] if isinstance(targets, Model) else targets
    models, background_scores = [background, *targets], score_trials(background, trials)
    settling = max(model.settling for model in models)
    if trials.shape[1] <= settling:
        raise StreamdetError(
            f"a trial of {trials.shape[1]} samples is too short: the models settle in {settling}"
        )
    gap_memory = max(model.memory * (not model.marginalises) for model in models)
    is_valid = _compute_valid_mask(trials, gap_memory)[:, settling:]
    ratios = (score_trials(target, trials) - background_scores for target in targets)
    sums = [ratio[:, settling:].sum(1, where=is_valid) for ratio in ratios]
    return _mask_sparse_trials(is_valid, np.max(sums, axis=0))


def compute_detector_statistics(
    detector: Detector, trials: Floats, label: str | None = None
) -> Floats:
    """The ratio for the target `label`, or the largest. Without targets, or with a brief one,
    the peak of the trace."""
    if label is not None and label not in detector.targets:
        names = ", ".join(detector.targets) or "none"
        raise StreamdetError(f"the detector has no target {label!r}; it has {names}")
    pipeline = detector.pipeline
    targets = [model for name, model in detector.targets.items() if label in (None, name)]
    if targets and not any(isinstance(model, BriefTarget) for model in targets):
        settling = max(model.settling for model in [detector.background, *targets])
        _check_length(detector, trials.shape[1], pipeline.memory + settling * detector.decimation)
        if detector.transforms:
            transient = pipeline.memory // pipeline.decimation  # outputs before the filter is full
            trials = np.array([pipeline.apply(x.astype(float))[transient:] for x in trials])
        return ratio_statistics(detector.background, targets, trials)
    if detector.background.learning_samples:
        raise StreamdetError(
            "a self-starting detector would fit its background to each trial; "
            "evaluate it on one long recording with --labels, or `evaluate_events`"
        )
    _check_length(detector, trials.shape[1], detector.memory)
    if detector.warm_up:  # it would fit its baselines to each target trial
        detector = detector.replace(warm_up=None)
    peaks = np.array([detector.trace(trial)[pipeline.memory :].max() for trial in trials])
    is_valid = _compute_valid_mask(trials, detector.decision_rule.tracker.parameters.gap_memory)[
        :, pipeline.memory :
    ]
    return _mask_sparse_trials(is_valid, peaks)


def energy_statistics(trials: Floats, normal: Floats) -> Floats:
    """Each trial's mean square, (trials,), after standardising each channel.

    Parameters
    ----------
    trials, normal : (trials, length, channels). `normal` gives the means and the variances.
    """
    reference = np.ma.masked_invalid(normal.reshape(-1, normal.shape[2]))
    squares = ((np.ma.masked_invalid(trials) - reference.mean(0)) / reference.std(0)) ** 2
    energies = np.ma.filled(squares.mean((1, 2)), 0.0)
    return _mask_sparse_trials(_compute_valid_mask(trials, 0), energies)


def _check_length(detector: Detector, length: int, start_up: int) -> None:
    """Refuse trials in which the front end has no output after `start_up` input samples."""
    min_length = (start_up // detector.decimation + 1) * detector.decimation
    if (detector.pipeline.memory or detector.decimation > 1) and length < min_length:
        raise StreamdetError(
            f"a trial of {length} samples is too short for the detector's filter and models to "
            f"settle; length must be at least {min_length}"
        )


def _compute_valid_mask(trials: Floats, memory: int) -> Bools:
    """(trials, length): which samples are neither missing nor within `memory` after one that is."""
    is_valid = find_complete(trials.reshape(-1, trials.shape[2])).reshape(trials.shape[:2])
    for row in np.flatnonzero(~is_valid.all(1)):
        padded = np.pad(is_valid[row], (memory, 0), constant_values=True)
        is_valid[row] = find_contiguous(padded, memory)[memory:]
    return is_valid


def _mask_sparse_trials(is_valid: Bools, statistics: Floats) -> Floats:
    return np.where(is_valid.mean(1) >= 0.5, statistics, np.nan)
