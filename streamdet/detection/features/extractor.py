"""Computes a list of features, and the inputs that they share."""

from collections.abc import Mapping, Sequence

import numpy as np

from streamdet.arrays import Floats
from streamdet.detection.features.charts import PART_COUNT, NormalValues
from streamdet.detection.features.contract import Feature, FeatureInputs
from streamdet.detection.settings import ControlChart
from streamdet.io.batch import Batch
from streamdet.kernels.features.likelihoods import score_residuals
from streamdet.kernels.features.valid_runs import mark_valid_samples
from streamdet.kernels.jit.call_graph import call
from streamdet.models import Model
from streamdet.models.contract import Whitener


class FeatureExtractor:
    """`whitener` gives the residuals. If it is the background, they give the scores too."""

    def __init__(self, background: Model, whitener: Whitener, features: Sequence[Feature]) -> None:
        self.features = [feature for feature in features if feature.outputs]
        self.models = [] if whitener is background else [background]  # type: ignore[comparison-overlap]
        self.memory = max(background.memory, whitener.memory, 1)
        self.outputs = {(f.name, output): f for f in self.features for output in f.outputs}
        """The feature behind each row of values, by its name and output number."""
        self.state_sizes = [background.channels + 1, whitener.state_size]
        self.state_sizes += [feature.state_size for feature in self.features]
        self._whitener = whitener
        # An approximation would distort the channels' correlations, on which a score depends.
        is_score_valid = background.marginalises and (
            background.channels == 1 or background.has_exact_marginals
        )
        skipped_counts = (self.memory * (not x) for x in (whitener.marginalises, is_score_valid))
        self._memories = self.memory, *skipped_counts

    def advance(
        self, tables: Sequence[Floats], batch: Batch, model_scores: Floats
    ) -> tuple[Floats, Floats]:
        """The background's scores, (T,), and the features' values, (outputs, T)."""
        segments = batch.rows, batch.offsets, batch.samples
        count, channels = batch.samples.shape
        is_valid = np.empty((channels + 1, count), bool)
        call(mark_valid_samples, self._memories, tables[0], *segments, is_valid)
        residuals, _ = self._whitener.whiten(tables[1], 0, *segments)
        if self.models:
            scores = model_scores[0]
        else:
            call(score_residuals, residuals, scores := np.empty(count))
        inputs = FeatureInputs(batch, scores, residuals, is_valid)
        values, row = np.empty((len(self.outputs), count)), 0
        for feature, table in zip(self.features, tables[2:], strict=False):
            call(feature.advance, table, inputs, values[row : (row := row + len(feature.outputs))])
        return scores, values

    def extract_values(self, recordings: Sequence[Floats]) -> Floats:
        """(outputs, T) for whole recordings, at the samples that the background can score."""
        parts = [np.zeros((len(self.outputs), 0))]
        for samples in recordings:
            tables = [np.zeros((1, size)) for size in self.state_sizes]
            model_scores = np.array([x.compute_standardised_scores(samples) for x in self.models])
            scores, values = self.advance(tables, Batch.from_samples(samples), model_scores)
            parts.append(values[:, ~np.isnan(scores)])
        return np.hstack(parts)

    def design_charts(
        self, held_out: Floats, training: Floats, part_count: int = PART_COUNT
    ) -> list[ControlChart]:
        """Every feature's control charts, from (outputs, T) values as in `NormalValues`."""
        rows = zip(held_out, training, strict=True)
        normal: Mapping[tuple[str, int], NormalValues] = {
            key: NormalValues(unseen[np.isfinite(unseen)], seen[np.isfinite(seen)], part_count)
            for key, (unseen, seen) in zip(self.outputs, rows, strict=True)
        }
        return [
            ControlChart(name, output, *map(float, coefficients))
            for (name, output), feature in self.outputs.items()
            if len(normal[name, output].held_out) > 1
            for coefficients in feature.design_charts(output, normal)
        ]
