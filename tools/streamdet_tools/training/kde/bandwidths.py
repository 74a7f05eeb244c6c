"""Bandwidths by leave-one-out likelihood (Ihler, 2.4.1 and 4.3).

Each example's parameters are linear in a few shared parameters, which L-BFGS optimises:

    global         one bandwidth for all coordinates and outputs, relative to their deviations
    per-dimension  one for each
    variable       those, times a power of the distance to the example's neighbours. Its slopes,
                   output and deviation also move toward a local regression on those neighbours.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.spatial import KDTree

from streamdet.arrays import Floats, Ints
from streamdet_tools.training.kde import likelihood
from streamdet_tools.training.kde.dataset import Dataset
from streamdet_tools.training.kde.likelihood import LogExamples, SharedParameters

type Terms = list[tuple[str, Floats]]
"""For each weight of a variable bandwidth, a field of `LogExamples` and its change per unit."""

_FOLDS, _BLOCKS_PER_FOLD = 5, 4
_NEIGHBOURS_PER_COEFFICIENT = 6
_MIN_DISTANCE = 0.05  # In bandwidths; keeps the distances between tied points positive.
_RIDGE = 1e-3
_LOG_BACKGROUND, _MIN_LOG_BACKGROUND = -5.0, np.log(1e-4)  # The initial value, and its bound.
_LBFGS_OPTIONS: Any = {"maxiter": 40, "ftol": 1e-5}
# In the order of `_compute_local_terms`.
_INITIAL_WEIGHTS = [0.5, 0, 0, 0.5, 0.5, 0]
_WEIGHT_BOUNDS = [(0.0, 1.5), (0, 4), (-1, 1.5), (0, 1.5), (0, 1), (0, 1)]


class PointSet(NamedTuple):
    indices: Ints
    points: Floats


def _compute_local_terms(
    dataset: Dataset, examples: Floats, others: Floats, shared: SharedParameters
) -> Terms:
    """Fit a weighted linear regression to each example's nearest neighbours among `others`."""
    size = len(shared.log_widths)
    widths = np.minimum(np.exp(shared.log_widths), 1e3)
    count = min(_NEIGHBOURS_PER_COEFFICIENT * (size + 1), len(others))
    # Without jitter, tied examples would all have the same few neighbours.
    jitter = np.random.default_rng(0).uniform
    scaled = (points[:, :size] / widths for points in (others, examples))
    data, queries = (points + jitter(0, 1e-3, points.shape) for points in scaled)
    distances, nearest = KDTree(data).query(queries, range(1, count + 1))
    distances = np.asarray(distances)
    radius = distances[:, -1:] + _MIN_DISTANCE
    weights = np.exp(-2 * (distances / radius) ** 2)[..., None]
    weights /= weights.sum(1, keepdims=True)
    offsets = others[nearest] - examples[:, None]
    x = offsets[..., :size] / widths / radius[..., None]
    y = offsets[..., size:] - offsets[..., :size] @ shared.slopes.T
    design = np.concatenate([np.ones_like(weights), x], axis=2)
    ridge = np.diag([0, *[_RIDGE] * size])
    solution = np.linalg.solve((design * weights).mT @ design + ridge, (design * weights).mT @ y)
    variances = (weights * (y - design @ solution) ** 2).sum(1) + dataset.min_deviations**2
    log_deviations = np.log(variances) / 2
    log_distances = np.log(distances[:, count // 3, None] + _MIN_DISTANCE)
    log_distances -= log_distances.mean()
    return [
        ("log_widths", log_distances),
        ("log_weights", log_distances[:, 0]),
        ("log_deviations", log_distances),
        ("log_deviations", log_deviations - log_deviations.mean(0)),
        ("slopes", solution[:, 1:].mT / widths / radius[..., None]),
        ("outputs", solution[:, 0].copy()),
    ]


def fit_bandwidths(
    dataset: Dataset, examples: PointSet, queries: PointSet, initial: SharedParameters, mode: str
) -> tuple[float, LogExamples, float]:
    """Return the best mean score of `queries`, its examples, and its background's log weight."""
    size, outputs = len(initial.log_widths), len(initial.log_deviations)
    variable, count = mode == "variable", len(queries.points)
    # A query must not influence the examples that score it, so each fold's regressions exclude it.
    folds = np.arange(count) * _BLOCKS_PER_FOLD * _FOLDS // count % _FOLDS * variable
    fold_masks = [folds == fold for fold in np.unique(folds)]
    left_out = dataset.find_overlaps(queries.indices, examples.indices)

    def compute_terms(others: Floats) -> Terms:
        return _compute_local_terms(dataset, examples.points, others, initial) if variable else []

    log_scales = np.log(examples.points.std(0) + 1e-3)
    log_bandwidths = np.concatenate([initial.log_widths, initial.log_deviations]) - log_scales
    tying = np.ones((size + outputs, 1)) if mode == "global" else np.eye(size + outputs)
    log_widths = np.minimum(initial.log_widths, log_scales[:size])
    slope_units = np.exp(initial.log_deviations[:, None] - log_widths)
    offsets = np.cumsum([tying.shape[1], initial.slopes.size, 1])

    def build_examples(parameters: Floats, terms: Terms) -> tuple[LogExamples, float]:
        tied, slope_changes, background, weights = np.split(parameters, offsets)
        logs = log_scales + tying @ tied
        slopes = initial.slopes + slope_changes.reshape(outputs, size) * slope_units
        shared = SharedParameters(logs[:size], logs[size:], slopes, background)
        fields = shared.to_examples(examples.points)._asdict()
        for weight, (name, term) in zip(weights, terms, strict=True):
            fields[name] = fields[name] + weight * term
        return LogExamples(**fields), float(background[0])

    fold_terms = [compute_terms(queries.points[~mask]) for mask in fold_masks]

    def compute_loss(parameters: Floats) -> tuple[float, Floats]:
        loss, gradient = 0.0, np.zeros_like(parameters)
        for mask, terms in zip(fold_masks, fold_terms, strict=True):
            score, by_examples, by_background, _ = likelihood.compute_objective(
                dataset, *build_examples(parameters, terms), queries.points[mask], left_out[mask]
            )
            partials: list[Any] = [
                np.hstack([by_examples.log_widths, by_examples.log_deviations]).sum(0) @ tying,
                by_examples.slopes.sum(0) * slope_units,
                by_background,
                [(getattr(by_examples, name) * term).sum() for name, term in terms],
            ]
            loss -= score * mask.mean()
            gradient -= np.concatenate(partials, axis=None) * mask.mean()
        return loss, gradient

    tied = np.linalg.lstsq(tying, np.clip(log_bandwidths, -9, 2))[0]
    slope_count = initial.slopes.size
    x0 = np.hstack([tied, np.zeros(slope_count), _LOG_BACKGROUND, _INITIAL_WEIGHTS * variable])
    bounds = [(-12.0, 3.0)] * len(tied) + [(-1e3, 1e3)] * slope_count + [(_MIN_LOG_BACKGROUND, 0.0)]
    bounds += _WEIGHT_BOUNDS * variable
    best = minimize(compute_loss, x0, jac=True, bounds=bounds, options=_LBFGS_OPTIONS)
    return -float(best.fun), *build_examples(best.x, compute_terms(queries.points))
