"""Detectors that need no recording: each stream learns all the time, or once in a warm-up."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from scipy.signal import lfilter

from streamdet.detection.detector import Detector
from streamdet.detection.features.slow_change import Gain, SlowLevel
from streamdet.detection.self_starting import (
    build_detector,
    design_self_starting_monitor,
    get_default_interval,
)
from streamdet.detection.settings import MIN_WARM_UP
from streamdet.errors import StreamdetError
from streamdet.models import AdaptiveAR
from streamdet.preprocessing import DriftCompensator
from streamdet.preprocessing.pipeline import Pipeline
from streamdet_tools.calibration.delays import record_delays
from streamdet_tools.calibration.goals import ThresholdGoal
from streamdet_tools.calibration.thresholds import set_thresholds
from streamdet_tools.learning.drift import compute_time_constant, extend_warm_up
from streamdet_tools.learning.features import fit_named_features

log = logging.getLogger(__name__)

_MAX_LAGS, _SAMPLES_PER_LAG = 32, 40  # the fit then adds about 1/40 to the prediction variance
_STREAM_COUNT, _STREAM_LENGTH = 8, 20_000  # of simulated noise
_DEGREES_OF_FREEDOM = 3  # its tails are Student's, since real noise is seldom Gaussian
_AUTOCORRELATION = 0.7  # at lag 1
# Nothing is known of the noise, so the level, whose average may be very noisy, is followed slowly.
_LEVEL_SLOWDOWN = 4
# Of the simulated samples. A stream that repeats its values up to about this often keeps its test
# for sticking, and the warm-up scales that test down for a coarser one.
_REPEAT_PROBABILITY = 0.05
_MIN_GAIN_WEIGHT = 1 / 2  # the lowest threshold over that of a gain chart


def build_self_starting_detector(
    goal: ThresholdGoal,
    settings: dict[str, Any],
    pipeline: Pipeline,
    state_bytes: int | None,
) -> Detector:
    """Each stream's scale monitor learns from its own past, for as long as it runs."""
    channels, rate = pipeline.output_channels, settings["rate"]
    interval = (goal.interval or get_default_interval(rate)) / pipeline.decimation
    model_rate = rate and rate / pipeline.decimation
    detector = build_detector(
        design_self_starting_monitor(channels, model_rate, interval, state_bytes),
        pipeline.transforms,
        threshold=goal.threshold or 1,
        record=goal.record | {"held_out_samples": 0},
        **settings,
    )
    log.info(
        "each stream learns from its own past, in %s bytes", f"{8 * sum(detector.state_sizes):,}"
    )
    return detector


def build_warm_up_detector(
    goal: ThresholdGoal,
    settings: dict[str, Any],
    pipeline: Pipeline,
    features: Sequence[str],
    *,
    seed: int,
    follow_drift: bool,
    order: int | None = None,
    **others: Any,
) -> Detector:
    """Half of the warm-up fits the background, and half measures how well it fits."""
    if others.pop("kind", "ar") != "ar" or others:
        raise StreamdetError(
            f"with no recording the background is AR, so leave out {min(others, default='kind')}"
        )
    channels, decimation = pipeline.output_channels, pipeline.decimation
    if (half := (settings["warm_up"] or 0) // (2 * decimation)) < MIN_WARM_UP:
        raise StreamdetError(
            f"with no recording, warm_up must be {2 * MIN_WARM_UP * decimation} samples or more; "
            "or leave it out, and each stream learns all the time"
        )
    if order is None:
        order = max(min(_MAX_LAGS, half // _SAMPLES_PER_LAG) // max(channels, 1), 1)

    time_constant = compute_time_constant(settings["rate"] and settings["rate"] / decimation)
    level_time_constant = _LEVEL_SLOWDOWN * max(time_constant, compute_time_constant(None))
    drift_rates = 1 / time_constant, 1 / level_time_constant

    def build_stages(length: int) -> dict[str, Any]:
        background = AdaptiveAR(order=order, samples=length, channels=channels)
        references, rates = np.zeros((channels, 3)), [drift_rates] * channels
        compensator = DriftCompensator(references, rates, extend_warm_up(2 * length))
        transforms = pipeline.transforms + [compensator] * follow_drift
        return {"background": background, "transforms": transforms, "warm_up": length * decimation}

    stages, features = build_stages(half), [*features, Gain.name, SlowLevel.name]
    # A longer warm-up can only fit better than the one that is simulated.
    simulated = min(half, max(_STREAM_LENGTH, _SAMPLES_PER_LAG * order * channels))
    shape = _STREAM_COUNT, simulated + _STREAM_LENGTH, channels
    generator = np.random.default_rng(seed)
    innovations = generator.standard_t(_DEGREES_OF_FREEDOM, shape)
    streams = lfilter([1], [1, -_AUTOCORRELATION * (order > 0)], innovations, axis=1)
    indices = np.arange(shape[1])[:, None] * (generator.random(shape) >= _REPEAT_PROBABILITY)
    noise = list(np.take_along_axis(streams, np.maximum.accumulate(indices, axis=1), axis=1))
    draft = Detector(
        features=fit_named_features(features, stages["background"], noise),
        threshold=1,
        record={"seed": seed},
        **settings | build_stages(simulated),
    )
    return record_delays(
        _limit_gain_thresholds(set_thresholds(goal, draft, noise)), noise, is_real=False
    ).replace(**stages)


def _limit_gain_thresholds(detector: Detector) -> Detector:
    """The gain charts have their margin in the gain that they tolerate. With a second margin for
    bursts in their thresholds, a fast ramp would double before its alarm."""
    calibration = detector.calibration
    if not (calibration.test_weights and calibration.charts):
        return detector
    weights = [
        max(weight, _MIN_GAIN_WEIGHT) if weight and chart.feature == Gain.name else weight
        for weight, chart in zip(calibration.test_weights, calibration.charts, strict=True)
    ]
    return detector.replace(calibration=replace(calibration, test_weights=weights))
