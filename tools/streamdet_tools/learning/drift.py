"""Fit the drift compensator: how fast it follows each channel's gain and level."""

from collections.abc import Mapping

import numpy as np

from streamdet.arrays import Floats
from streamdet.detection.features import Feature, Gain, SlowLevel
from streamdet.detection.rules.likelihood_ratio import CLIP, get_rungs
from streamdet.detection.settings import Settings
from streamdet.io.samples import find_complete
from streamdet.kernels.preprocessing import drift
from streamdet.models import AR, Model
from streamdet.preprocessing.drift import DriftCompensator, measure_references
from streamdet.preprocessing.pipeline import Pipeline
from streamdet.preprocessing.wander import measure_block_noise, measure_wander
from streamdet_tools.training.corpus import mask_outliers

# A fast average spans drift.BASE_TIME_CONSTANT samples, within these durations in seconds. A
# shorter one would follow mains ripple, and a longer one would lag a daily cycle.
_MIN_DURATION, _MAX_DURATION = 0.01, 3600.0
_MIN_TIME_CONSTANT = drift.BASE_TIME_CONSTANT / 2  # samples; a faster average is mostly noise
_DOUBLING_COUNT = 9  # of a time constant, for a noisy channel
# The noise that a fast average may have: a fraction of the gain, and in deviations.
_GAIN_NOISE, _LEVEL_NOISE = 0.08, 0.2
_DISCRETE_REPEATS = 0.1  # the fraction of repeated values above which a channel is discrete
_MIN_BLOCK_COUNT = 8  # from which the noise of an average is estimated
_MAX_EXTRAPOLATION = 4  # the longest time constant, in lengths of the recording
_SLOWDOWNS = (1, 2, 8)  # tried in turn, until the compensator does no harm
_MAX_LOSS = 0.03  # nats per sample and channel of the background's fit
_MIN_KEPT_FRACTION = 0.3  # of each target's evidence
_LEVEL_SHIFT = 4  # deviations of a channel, for which its slow-level charts are designed
_MIN_LEVEL_SAMPLES = 20  # effectively independent ones, from which a channel has a normal level
_CHECKED_SAMPLES, _CHECKED_RECORDINGS = 50_000, 100  # these bound the cost of the checks


def compute_time_constant(rate: float | None) -> float:
    """The samples in a fast average, for a channel of which only the sample rate is known."""
    if rate is None:
        return drift.BASE_TIME_CONSTANT
    length = np.clip(drift.BASE_TIME_CONSTANT, _MIN_DURATION * rate, _MAX_DURATION * rate)
    return max(float(length), _MIN_TIME_CONSTANT)


def extend_warm_up(length: int | None) -> int:
    """The compensator's own warm-up withstands any burst. Detection does not wait for it."""
    return max(length, drift.MIN_VERIFIED_WARM_UP) if length else 0


def fit_drift_compensator(
    background: Model,
    normal: list[Floats],
    targets: Mapping[str, Model],
    examples: Mapping[str, list[Floats]],
    settings: Settings,
) -> DriftCompensator | None:
    """The fastest that neither spoils the background's fit nor absorbs a target, if any."""
    samples = mask_outliers(np.concatenate(normal))
    references, rates = measure_references(samples), np.zeros((background.channels, 2))
    time_constant, wander = compute_time_constant(settings.rate), measure_wander(samples)
    warm_up = extend_warm_up(settings.warm_up)
    for channel in background.scored:
        values, (_, step, deviation) = samples[:, channel], references[channel]
        values = values[np.isfinite(values)]
        # A discrete channel's gain and level are exact, and a change in them is a change of rate.
        if step and np.mean(np.diff(values) == 0) <= _DISCRETE_REPEATS:
            steps = np.minimum(np.abs(np.diff(values)) / step, drift.CLIP)
            shortest = _MIN_TIME_CONSTANT if wander[channel] else time_constant
            rates[channel, 0] = _choose_rate(steps, _GAIN_NOISE, shortest)
            shortest = max(time_constant, drift.BASE_TIME_CONSTANT)
            rates[channel, 1] = _choose_rate(values / deviation, _LEVEL_NOISE, shortest)
    for parts in examples.values():  # any correction would move a target's constant value
        target_samples = np.concatenate(parts)
        rates[np.fmin.reduce(target_samples) == np.fmax.reduce(target_samples)] = 0
    recorded = [(get_rungs(targets[name])[None], parts) for name, parts in examples.items()]
    # A fast compensator would absorb part of a faint target in the time that it takes to find one.
    has_faint_rungs = any(len(get_rungs(target)) > 1 for target in targets.values())
    for slowdown in _SLOWDOWNS[-1 if has_faint_rungs else 0 :] if rates.any() else ():
        compensator = DriftCompensator(references, rates / slowdown)
        before, after = _compare_evidence(background, None, normal, compensator)
        pairs = (_compare_evidence(model, background, x, compensator) for model, x in recorded)
        if before - after < _MAX_LOSS * background.channels and all(
            kept > _MIN_KEPT_FRACTION * whole for whole, kept in pairs
        ):
            return DriftCompensator(references, compensator.rates, warm_up, wander=wander)
    if targets and wander.any():  # it corrects nothing, but makes the thresholds allow for wander
        return DriftCompensator(references, 0 * rates, wander=wander)
    return None


def fit_slow_change_features(
    background: Model, whitener: AR, normal: list[Floats]
) -> list[Feature]:
    """The features that make a change at the compensator's bound visible to typicality."""
    count = background.channels
    samples = np.ma.masked_invalid(np.concatenate(normal))
    followed = np.reshape(whitener.coefficients, (count, -1)).sum(1)  # of a change in level
    residual_deviations = np.sqrt(np.reshape(whitener.variance, (count, -1)).diagonal())
    # The residual's shift, for a change in level of one of the channel's own deviations.
    responses = samples.std(0).filled(0) * np.abs(1 - followed) / residual_deviations
    shifts = _LEVEL_SHIFT * responses * (samples.count(0) * responses**2 >= _MIN_LEVEL_SAMPLES)
    shifts *= shifts < min(SlowLevel.shifts)  # the residual-mean charts find a larger one
    return [Gain(background), *[SlowLevel(background, shifts)] * bool(shifts.any())]


def _compare_evidence(
    model: Model, background: Model | None, recordings: list[Floats], compensator: DriftCompensator
) -> tuple[float, float]:
    """The mean score, or clipped ratio to `background`, without and with the compensator."""
    plain = [mask_outliers(x[:_CHECKED_SAMPLES]) for x in recordings[:_CHECKED_RECORDINGS]]

    def measure_later_half(x: Floats) -> Floats:
        scores = model.score(x)
        scores = np.clip(scores - background.score(x), -CLIP, CLIP) if background else scores
        return scores[len(x) // 2 :][find_complete(x)[len(x) // 2 :]]

    compensated = list(map(Pipeline([compensator], model.channels).apply, plain))
    values = [np.concatenate([[], *map(measure_later_half, xs)]) for xs in (plain, compensated)]
    before, after = (float(part.mean()) if len(part) else 0.0 for part in values)
    if background is None and len(values[0]):  # a change of gain has a Jacobian
        after += _sum_log_steps(compensated) - _sum_log_steps(plain)
    return before, after


def _sum_log_steps(recordings: list[Floats]) -> float:
    """Over the channels, the log of the mean absolute step in the recordings' later halves."""
    steps = np.abs(np.concatenate([np.diff(x[len(x) // 2 :], axis=0) for x in recordings]))
    totals = np.nansum(steps, axis=0)
    return float(np.log(totals[totals > 0]).sum())


def _choose_rate(values: Floats, max_noise: float, min_time_constant: float) -> float:
    """That of the fastest average with at most `max_noise`, or zero.

    Below the base time constant, the kernel's tolerance widens as fast as the noise grows.
    """
    for time_constant in min_time_constant * 2.0 ** np.arange(_DOUBLING_COUNT):
        length = max(time_constant, drift.BASE_TIME_CONSTANT)
        block = min(int(length), len(values) // _MIN_BLOCK_COUNT)
        if not block or length > _MAX_EXTRAPOLATION * len(values):
            break
        if np.sqrt(measure_block_noise(values, block) * block / (2 * length)) < max_noise:
            return float(1 / time_constant)
    return 0.0
