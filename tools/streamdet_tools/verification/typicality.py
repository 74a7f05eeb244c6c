"""Ihler's single-hypothesis test (section 5.2.1) on a recording's mean log-likelihood."""

from typing import Any

import numpy as np
from scipy.stats import t as student

from streamdet.arrays import Floats
from streamdet.models import Model
from streamdet_tools.training.fitting import fit

_MAX_FOLDS = 8  # Each leave-one-out fold costs one fit.
_CONFIDENCE = 0.995
_MARGIN_RANGE = 0.02, 1.0  # Nats per sample. Few folds give an unreliable standard deviation.


def compute_prediction_margin(values: Floats) -> float:
    """Return the half-width of Student's prediction interval for one more value."""
    standard_error = values.std(ddof=1) * np.sqrt(1 + 1 / len(values))
    return float(student.ppf(_CONFIDENCE, len(values) - 1) * standard_error)


class TypicalityVerifier:
    """The test is two-sided, because a stuck sensor has an unusually high likelihood."""

    def __init__(self, recordings: list[Floats]) -> None:
        self._model = model = fit(recordings)
        size: dict[str, Any] = {name: getattr(model, name, None) for name in ("states", "order")}
        fold_models = [
            fit(recordings[:index] + recordings[index + 1 :], model.kind, **size)
            for index in range(min(len(recordings), _MAX_FOLDS))
        ]
        scores = np.array([*map(_compute_mean_score, fold_models, recordings, strict=False)])
        self._enrolled_mean = scores.mean()
        self.left_out = np.exp(-np.abs(scores - self._enrolled_mean))
        self.threshold = float(np.exp(-np.clip(compute_prediction_margin(scores), *_MARGIN_RANGE)))

    def compute_similarity(self, recording: Floats) -> float:
        # The 1 / distance tail keeps distant recordings ordered where exp would underflow to 0.
        distance = abs(_compute_mean_score(self._model, recording) - self._enrolled_mean)
        return float(np.exp(-distance) if distance < 1 else np.exp(-1) / distance)


def _compute_mean_score(model: Model, recording: Floats) -> float:
    return float(model.score(recording)[min(model.memory, len(recording) // 2) :].mean())
