"""First and second moments of windows of samples, from which regressions follow."""

from typing import NamedTuple

import numpy as np

from streamdet.arrays import Floats
from streamdet.errors import StreamdetError
from streamdet.models.regressions import validate_array


class Moments(NamedTuple):
    """The moments of several sets of windows (x_t, x_t-1, ... x_t-order), channels interleaved."""

    counts: Floats
    means: Floats
    covariances: Floats

    def compute_residuals(self, coefficients: Floats) -> tuple[Floats, Floats]:
        """The mean and covariance of x_t − coefficients @ lags, in each set."""
        sets, channels, _ = coefficients.shape
        identity = np.broadcast_to(np.eye(channels), (sets, channels, channels))
        filters = np.concatenate([identity, -coefficients], axis=2)
        return (filters @ self.means[..., None])[..., 0], filters @ self.covariances @ filters.mT

    def truncate(self, size: int) -> Moments:
        """The moments of each window's newest `size` values."""
        return Moments(self.counts, self.means[:, :size], self.covariances[:, :size, :size])

    def pool_sets(self) -> Moments:
        """The moments of the union of the sets."""
        weights = self.counts / self.counts.sum()
        mean = weights @ self.means
        deltas = self.means - mean
        covariance = np.tensordot(weights, self.covariances, 1) + (weights * deltas.T) @ deltas
        return Moments(self.counts.sum(keepdims=True), mean[None], covariance[None])

    def validate(self, sets: int, channels: int) -> Moments:
        counts, means, covariances = (validate_array("moments", part, 1e200) for part in self)
        size = means.size // sets
        shapes = counts.shape, means.shape, covariances.shape
        if shapes != ((sets,), (sets, size), (sets, size, size)) or size % channels or not size:
            raise StreamdetError(f"moments of shapes {shapes} do not fit {sets} state(s)")
        if counts.min() < 0 or not counts.any():
            raise StreamdetError("the counts of moments must be positive")
        return Moments(counts, means, covariances)
