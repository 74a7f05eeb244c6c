"""Features of the models' scores."""

import numpy as np

from streamdet.arrays import Bools, Floats
from streamdet.kernels.jit.decorators import kernel


@kernel
def standardise_scores(excess: Floats, scores: Floats) -> None:
    """Add the entropy excess of model 0 to every model's scores, and clear it for the next step.

    The ratios stay the same, and a missing value makes no score look like an outlier's.
    """
    has_excess = False
    for t in range(len(excess)):
        has_excess |= excess[t] != 0
    for t in range(len(excess) if has_excess else 0):
        for k in range(1 if np.isnan(excess[t]) else len(scores)):
            scores[k, t] += excess[t]
        excess[t] = 0.0


@kernel
def compute_clipped_ratios(clip: float, scores: Floats, ratios: Floats) -> None:
    """ratios[k] is the log-likelihood ratio of model k + 1 to model 0, within ±clip."""
    for k in range(len(ratios)):
        for t in range(ratios.shape[1]):
            ratios[k, t] = min(max(scores[k + 1, t] - scores[0, t], -clip), clip)


@kernel
def copy_valid_scores(scores: Floats, is_valid: Bools, values: Floats) -> None:
    for t in range(len(scores)):
        values[t] = scores[t] if is_valid[t] else np.nan


@kernel
def score_residuals(residuals: Floats, scores: Floats) -> None:
    """The log density of standardised residuals, less its constant. NaN if there is none."""
    for t in range(len(scores)):
        squares, has_residual = 0.0, False
        for channel in range(residuals.shape[1]):
            z = residuals[t, channel]
            squares += 0.0 if np.isnan(z) else z * z
            has_residual |= not np.isnan(z)
        scores[t] = -0.5 * squares if has_residual else np.nan
