"""The leave-out conditional likelihood of a set of examples, and its gradient."""

from typing import NamedTuple

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.kernels.kde import examples as tables
from streamdet.kernels.kde import information
from streamdet.kernels.simd.vectors import copy_aligned
from streamdet.models.kde import Examples
from streamdet_tools.parallel import raise_if_cancelled
from streamdet_tools.training.kde.dataset import Dataset

_MIN_WIDTH = 1e-4
_MAX_LOG_WIDTH = 7.0  # Flat over standardised data, and safe to exponentiate.
# The background: three wide examples, with increasing deviations and decreasing weights.
_WIDE_DEVIATIONS, _WIDE_LOG_WEIGHTS = np.array([1.0, 8.0, 300.0]), np.array([0.0, -7.0, -14.0])


class LogExamples(NamedTuple):
    """`Examples` with log widths and log deviations, or a gradient with respect to those."""

    log_weights: Floats
    centres: Floats
    log_widths: Floats
    outputs: Floats
    slopes: Floats
    log_deviations: Floats


class SharedParameters(NamedTuple):
    """Parameters that are the same for every example."""

    log_widths: Floats
    log_deviations: Floats
    slopes: Floats
    background: Floats

    def to_examples(self, points: Floats) -> LogExamples:
        """Make an example of each point."""
        ones, size = np.ones((len(points), 1)), len(self.log_widths)
        return LogExamples(
            np.zeros(len(points)),
            points[:, :size],
            ones * self.log_widths,
            points[:, size:],
            ones[..., None] * self.slopes,
            ones * self.log_deviations,
        )


class Objective(NamedTuple):
    score: float
    """The mean over the points. The other fields are its gradients."""
    by_examples: LogExamples
    by_background: float
    by_coordinates: Floats


def build_examples(dataset: Dataset, logs: LogExamples, background: float) -> Examples:
    """Apply the bandwidth floors, and append the background, whose log weight is `background`.

    The background dominates far from all examples, so an outlier costs tens of nats, not thousands.
    """
    count, ones = len(logs.centres), np.ones((len(_WIDE_DEVIATIONS), 1))
    kernels = Examples(
        logs.log_weights - np.log(count),
        logs.centres,
        np.hypot(np.exp(np.minimum(logs.log_widths, _MAX_LOG_WIDTH)), _MIN_WIDTH),
        logs.outputs,
        logs.slopes,
        np.hypot(np.exp(np.minimum(logs.log_deviations, _MAX_LOG_WIDTH)), dataset.min_deviations),
    )
    wide = Examples(
        background + _WIDE_LOG_WEIGHTS,
        ones * logs.centres.mean(0),
        ones * np.maximum(2 * logs.centres.std(0), kernels.widths.max(0)),
        ones * dataset.output_mean,
        np.zeros((len(ones), *logs.slopes.shape[1:])),
        _WIDE_DEVIATIONS[:, None] * np.ones(len(dataset.scored)),
    )
    return Examples(*map(np.concatenate, zip(kernels, wide, strict=True)))


def score_points(examples: Examples, points: Floats, left_out: Ints | None = None) -> Floats:
    """Return each point's log p(outputs | coordinates), excluding its `left_out` examples."""
    table, size = tables.pack_table(*examples), examples.centres.shape[1]
    left_out = np.zeros((len(points), 2), np.int64) if left_out is None else left_out
    return information.score_leave_out(table, points, size, left_out, table, np.empty((0, size)))


def compute_gradients(
    examples: Examples, points: Floats, left_out: Ints
) -> tuple[float, LogExamples, Floats]:
    """Return the mean score, and its gradients with respect to the examples and the coordinates."""
    table, (count, size) = tables.pack_table(*examples), examples.centres.shape
    sums, by_points = copy_aligned(np.zeros_like(table)), np.empty((len(points), size))
    point_scores = information.score_leave_out(table, points, size, left_out, sums, by_points)
    rows = sums.mT.reshape(-1, table.shape[1])[:count].astype(float) / len(points)
    by_output = rows[:, 1 + 2 * size :].reshape(count, -1, 3 + size)
    gradient = LogExamples(
        rows[:, 0],
        rows[:, 1 : 1 + 2 * size : 2],
        rows[:, 2 : 2 + 2 * size : 2],
        by_output[..., 0],
        by_output[..., 3:],
        by_output[..., 1],
    )
    return float(point_scores.mean()), gradient, by_points / len(points)


def compute_objective(
    dataset: Dataset, logs: LogExamples, background: float, points: Floats, left_out: Ints
) -> Objective:
    """Differentiate through `build_examples`, with the background's centre and width fixed."""
    raise_if_cancelled()
    examples, count = build_examples(dataset, logs, background), len(logs.centres)
    score, gradient, by_points = compute_gradients(examples, points, left_out)
    by_logs = LogExamples(*(array[:count] for array in gradient))
    by_logs.log_widths[:] *= 1 - (_MIN_WIDTH / examples.widths[:count]) ** 2
    by_logs.log_deviations[:] *= 1 - (dataset.min_deviations / examples.deviations[:count]) ** 2
    return Objective(score, by_logs, float(gradient.log_weights[count:].sum()), by_points)
