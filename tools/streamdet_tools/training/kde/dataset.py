"""A KDE's training set: the network's inputs, the appended coordinates and the outputs."""

from collections.abc import Sequence

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.models.kde import KDE, Examples
from streamdet_tools.training.corpus import Corpus

_SCALING_SAMPLES = 20_000  # Enough to estimate the inputs' covariance.
_MIN_SAMPLES, _MIN_SPLIT_SIZE = 30, 5
_MIN_DEVIATION = 1e-4


def count_lags_and_padding(history: int, coordinates: Sequence[str]) -> tuple[int, int]:
    """Return the lags in a window, and the copies of its first sample that pad each recording.

    With a time coordinate the first samples are unique, so they are padded as in scoring.
    """
    lags = history + ("difference" in coordinates and "level" not in coordinates)
    return lags, lags - 1 if "time" in coordinates else 0


class Dataset:
    """Rows are computed on demand from corpus indices, so memory is independent of `history`."""

    def __init__(
        self,
        corpus: Corpus,
        history: int,
        coordinates: Sequence[str],
        given: Sequence[int],
        appended: Sequence[int],
    ) -> None:
        self.corpus, self.given, self.appended = corpus, list(given), list(appended)
        self.scored = [channel for channel in range(corpus.channels) if channel not in given]
        self.difference = "difference" in coordinates
        self.lags, self._padding = count_lags_and_padding(history, coordinates)
        corpus.check_sample_count(self.lags, _MIN_SAMPLES)
        self.indices = np.flatnonzero(corpus.find_usable(self.lags))
        held_out = corpus.held_out[self.indices]
        self.train_indices, self.held_out_indices = self.indices[~held_out], self.indices[held_out]
        if min(len(self.train_indices), len(self.held_out_indices)) < _MIN_SPLIT_SIZE:
            self.train_indices = self.held_out_indices = self.indices
        mean_length = float(np.diff(corpus.offsets).mean()) - self._padding
        self.duration = mean_length if "time" in coordinates else 0.0
        self.extra_coordinate_count = len(self.appended) + bool(self.duration)

        # Each input is a linear function of the window: a lag, or the difference of two.
        window_size = (self.lags + 1) * corpus.channels
        basis = np.eye(window_size).reshape(self.lags + 1, corpus.channels, -1)
        past = np.diff(basis[:-1], axis=0) if self.lags > history else basis[:-1]
        side_inputs = [channel for channel in given if channel not in appended]
        blocks = [past[::-1, self.scored], basis[::-1, side_inputs][: history + 1]]
        self._projection = np.concatenate([block.reshape(-1, window_size) for block in blocks]).T
        subset = sample_strata(self.indices, _SCALING_SAMPLES)
        self._projection /= np.maximum(self.get_inputs(subset).std(0), 1e-6)
        inputs = self.get_inputs(subset)
        self.input_mean, self.covariance = inputs.mean(0), np.atleast_2d(np.cov(inputs.T))

        self.output_scale = np.ones(len(self.scored))
        steps = np.sqrt(12 * corpus.variance_floors[self.scored])
        self.output_scale = np.maximum(self._get_outputs(subset).std(0), steps)
        self.output_mean = self._get_outputs(subset).mean(0)
        # Kernels narrower than half the quantisation step would make the likelihood unbounded.
        self.min_deviations = np.maximum(steps / 2 / self.output_scale, _MIN_DEVIATION)

    def get_inputs(self, indices: Ints) -> Floats:
        windows = self.corpus.samples[indices[:, None] + np.arange(-self.lags, 1)]
        return np.asarray(windows.reshape(len(indices), -1) @ self._projection)

    def _get_outputs(self, indices: Ints) -> Floats:
        samples = self.corpus.samples
        values = samples[indices] - samples[indices - 1] if self.difference else samples[indices]
        return np.asarray(values[:, self.scored] / self.output_scale)

    def assemble_points(self, indices: Ints, statistics: Floats) -> Floats:
        """Return rows of coordinates followed by outputs."""
        columns = [statistics, self.corpus.samples[indices][:, self.appended]]
        if self.duration:
            starts = self.corpus.offsets + self._padding
            elapsed = indices - starts[np.searchsorted(starts, indices, "right") - 1]
            columns.append(elapsed[:, None] / self.duration)
        return np.hstack([*columns, self._get_outputs(indices)])

    def find_overlaps(self, queries: Ints, examples: Ints) -> Ints:
        """For each query, return the range of the sorted `examples` whose windows overlap it."""
        radius = min(self.lags, len(self.indices) // 20)  # At most a tenth of the data is excluded.
        return np.searchsorted(examples, queries[:, None] + [-radius, radius + 1])

    def build_model(self, layers: list[Floats], examples: Examples, background_count: int) -> KDE:
        """`layers` act on the centred inputs."""
        first, corpus, scale = layers[0], self.corpus, self.output_scale
        biases = first[:, -1] - first[:, :-1] @ self.input_mean
        initial_lags = corpus.samples[self.indices[0] - self.lags : self.indices[0]]
        outputs = self._get_outputs(self.indices)
        return KDE(
            mean=corpus.mean,
            scale=corpus.scale,
            opening=initial_lags * corpus.scale + corpus.mean,
            layers=[np.column_stack([first[:, :-1] @ self._projection.T, biases]), *layers[1:]],
            examples=examples._replace(
                outputs=examples.outputs * scale,
                slopes=examples.slopes * scale[:, None],
                deviations=examples.deviations * scale,
            ),
            limits=np.array([outputs.min(0), outputs.max(0)]) * scale,
            background=background_count,
            rounding=self.min_deviations * scale,
            given=self.given,
            appended=self.appended,
            difference=self.difference,
            duration=self.duration,
        )

    def to_entropy(self, mean_score: float) -> float:
        """Convert a mean score of scaled outputs to nats per sample in the data's units."""
        return float(np.log(self.corpus.scale[self.scored] * self.output_scale).sum() - mean_score)


def sample_strata(indices: Ints, count: int) -> Ints:
    """Take at most `count` indices, one per stratum; a fixed stride would alias periodic data."""
    if len(indices) <= count:
        return indices
    edges = np.linspace(0, len(indices), count + 1).astype(int)
    return np.asarray(indices[np.random.default_rng(0).integers(edges[:-1], edges[1:])])
