"""Verify time-aligned recordings, such as signatures, by their shape.

The features of a sample are its level, velocity and acceleration in each channel. A KDE of the
enrolled features gives their density conditional on the elapsed fraction of the recording.
"""

import numpy as np
from scipy.ndimage import gaussian_filter1d

from streamdet.arrays import Floats, Ints
from streamdet.models.kde import Examples
from streamdet_tools.training.kde import likelihood
from streamdet_tools.training.kde.dataset import sample_strata
from streamdet_tools.verification.typicality import compute_prediction_margin

_MAX_EXAMPLES, _MAX_SCORED_POINTS = 5000, 20_000
_TIME_BANDWIDTHS = 0.05, 0.2, 10.0  # The last effectively ignores time.
_MIN_TIME_GAIN = 0.1  # Nats per sample that conditioning on time gains on aligned recordings.
_INITIAL_BANDWIDTH, _MIN_BANDWIDTH = 0.35, 0.2  # The features have about unit variance.
_BANDWIDTH_SHRINKAGE = 0.8  # Discrimination needs narrower kernels than prediction does.
_LEVEL_BLUR, _MOTION_BLUR = 1.0, 0.3  # Bandwidth added, in quadrature, in the reference model.
# A few recordings from one session underestimate the variation of later ones.
_THRESHOLD_RANGE = 0.65, 0.8


class ShapeVerifier:
    def __init__(self, recordings: list[Floats]) -> None:
        self._channels = recordings[0].shape[1]
        max_count = max(_MAX_EXAMPLES // len(recordings), 8)
        features = [_extract_features(recording, max_count) for recording in recordings]
        self._scales = np.concatenate(features).std(0) + 1e-9
        points = self._compress_motion(np.concatenate(features))
        offsets = np.cumsum([0, *map(len, features)])
        excluded = np.repeat(np.column_stack([offsets[:-1], offsets[1:]]), np.diff(offsets), axis=0)

        blur = np.repeat([_LEVEL_BLUR, _MOTION_BLUR, _MOTION_BLUR], self._channels)
        bandwidths = np.full(len(blur), _INITIAL_BANDWIDTH)
        for _ in range(3):  # EM steps on the leave-one-recording-out likelihood.
            candidates = [_build_kde(points, width, bandwidths) for width in _TIME_BANDWIDTHS]
            scores = [likelihood.score_points(kde, points, excluded).mean() for kde in candidates]
            best = candidates[np.argmax(scores)]
            gradient = likelihood.compute_gradients(best, points, excluded)[1].log_deviations.sum(0)
            bandwidths = _BANDWIDTH_SHRINKAGE * bandwidths * np.sqrt(np.abs(1 + gradient))
            bandwidths = np.maximum(bandwidths, _MIN_BANDWIDTH)
        self.is_time_aligned = bool(max(scores) > scores[-1] + _MIN_TIME_GAIN)
        self._model = _build_kde(points, best.widths[0, 0], bandwidths)
        self._reference = _build_kde(points, 1e3, np.hypot(bandwidths, blur))

        sums = np.add.reduceat(self._compute_log_ratios(points, excluded), offsets[:-1])
        means = sums / np.diff(offsets)
        self._enrolled_mean = float(means.mean())
        self.left_out = means / self._enrolled_mean
        margin = compute_prediction_margin(self.left_out)
        self.threshold = float(np.clip(1 - margin, *_THRESHOLD_RANGE))

    def compute_similarity(self, recording: Floats) -> float:
        points = self._compress_motion(_extract_features(recording, _MAX_SCORED_POINTS))
        return float(self._compute_log_ratios(points, None).mean() / self._enrolled_mean)

    def _compress_motion(self, points: Floats) -> Floats:
        """Compress velocity and acceleration in place, so that peaks do not dominate direction."""
        motion = slice(1 + self._channels, None)
        points[:, motion] = np.arcsinh(3 * points[:, motion] / self._scales[motion]) / np.arcsinh(3)
        return points

    def _compute_log_ratios(self, points: Floats, excluded: Ints | None) -> Floats:
        """Return the softplus of each point's log-likelihood ratio to the blurred reference model.

        The likelihood alone would reward a slow, careful forgery for being predictable.
        """
        scores = likelihood.score_points(self._model, points, excluded)
        reference_scores = likelihood.score_points(self._reference, points, excluded)
        return np.asarray(np.logaddexp(scores - reference_scores, 0) + 1e-12)


def _extract_features(samples: Floats, max_count: int) -> Floats:
    """Return up to `max_count` rows of normalised time, level, velocity and acceleration."""
    levels = samples / np.maximum(np.abs(samples).max(0), 1e-300)
    levels = _normalize_power(levels - levels.mean(0))
    velocities = _normalize_power(np.gradient(gaussian_filter1d(levels, 1.0, axis=0), axis=0))
    times = np.linspace(0, 1, len(samples))
    rows = np.column_stack([times, levels, velocities, np.gradient(velocities, axis=0)])
    return rows[sample_strata(np.arange(len(rows)), max_count)]


def _normalize_power(values: Floats) -> Floats:
    return np.asarray(values / np.maximum(np.sqrt((values**2).mean(0)), 1e-14))


def _build_kde(points: Floats, time_bandwidth: float, bandwidths: Floats) -> Examples:
    times, outputs = points[:, :1], points[:, 1:]
    widths, slopes = np.full_like(times, time_bandwidth), np.zeros((*outputs.shape, 1))
    deviations = np.broadcast_to(bandwidths, outputs.shape)
    return Examples(np.zeros(len(points)), times, widths, outputs, slopes, deviations)
