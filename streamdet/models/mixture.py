"""The distribution of a stream's next sample."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from streamdet.arrays import Floats
from streamdet.io.samples import as_samples

_MAX_PAIRS = 2**20  # of a point and a component, per block of `density`
_CANDIDATES, _STARTS, _MAX_STEPS = 256, 16, 500  # of the mode search
_TOLERANCE = 1e-5  # on the mode, in the smallest standard deviation
_MIN_WEIGHT = 1e-15  # relative to the largest weight


class Mixture(NamedTuple):
    """A Gaussian mixture over the scored channels.

    Parameters
    ----------
    weights : ndarray, (components,)
    means : ndarray, (components, channels)
    covariances : ndarray, (components, channels, channels)
    """

    weights: Floats
    means: Floats
    covariances: Floats

    def mean(self) -> Floats:
        """The mean: a float for one channel, otherwise (channels,)."""
        return _squeeze_channel(self.weights @ self.means)

    def extent(self) -> Floats:
        """(2, channels): a low and a high value, which enclose 99.9% of the probability."""
        order = np.argsort(self.weights)
        kept = order[np.cumsum(self.weights[order]) > 5e-4]
        radius = 4 * np.sqrt(np.diagonal(self.covariances[kept], axis1=1, axis2=2))
        return np.array([(self.means[kept] - radius).min(0), (self.means[kept] + radius).max(0)])

    def density(self, grid: ArrayLike) -> Floats:
        """Evaluate the probability density.

        Parameters
        ----------
        grid : array_like, (points,) or (points, channels)

        Returns
        -------
        ndarray, (points,)
        """
        points = as_samples(grid, self.means.shape[1])
        blocks = np.array_split(points, 1 + points.size * len(self.weights) // _MAX_PAIRS)
        return np.concatenate([np.exp(self._score(block)).sum(1) for block in blocks])

    def most_likely(self) -> Floats:
        """The highest mode, shaped like `mean`, by ascent from the best means (Ihler, A.2.1)."""
        log_peaks = np.log(self.weights) - np.linalg.slogdet(self.covariances)[1] / 2
        points = self.means[np.argsort(-log_peaks)[:_CANDIDATES]]
        points = points[np.argsort(-np.logaddexp.reduce(self._score(points), 1))[:_STARTS]]
        precisions = np.linalg.inv(self.covariances)
        weighted_means = (precisions @ self.means[..., None])[..., 0]
        tolerance = _TOLERANCE * np.sqrt(np.diagonal(self.covariances, axis1=1, axis2=2).min(0))
        for _ in range(_MAX_STEPS):  # EM steps, so the density never decreases
            logs = self._score(points)
            posteriors = np.exp(logs - logs.max(1, keepdims=True))
            precision = np.tensordot(posteriors, precisions, 1)
            updated = np.linalg.solve(precision, (posteriors @ weighted_means)[..., None])
            points, previous = np.asarray(updated[..., 0]), points
            if (np.abs(points - previous) <= tolerance).all():
                break
        return _squeeze_channel(points[np.argmax(np.logaddexp.reduce(self._score(points), 1))])

    def _score(self, points: Floats) -> Floats:
        """(points, components) log weighted densities."""
        factors = np.linalg.cholesky(self.covariances)
        z = np.einsum("kab,pkb->pka", np.linalg.inv(factors), points[:, None] - self.means)
        log_norms = np.log(np.diagonal(factors, axis1=1, axis2=2) * np.sqrt(2 * np.pi)).sum(1)
        with np.errstate(over="ignore"):
            return np.asarray(np.log(self.weights) - log_norms - 0.5 * (z * z).sum(2))


def build_mixture(weights: Floats, means: Floats, covariances: Floats) -> Mixture:
    """Normalise `weights`, and drop the negligible components."""
    kept = weights > _MIN_WEIGHT * weights.max()
    return Mixture(weights[kept] / weights[kept].sum(), means[kept], covariances[kept])


def _squeeze_channel(sample: Floats) -> Floats:
    return sample[0] if len(sample) == 1 else sample
