"""Compute the moments of windows of samples."""

from collections.abc import Sequence

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.kernels.linear import moments
from streamdet.models.moments import Moments


def unpack_moments(sums: Floats, channels: int) -> Moments:
    """Convert the accumulators of kernels/linear/moments.py."""
    count, size = len(sums), sums.shape[1] - 5
    result = Moments(sums[:, -1, 0].copy(), np.empty((count, size)), np.empty((count, size, size)))
    moments.extract_moments(sums, channels, result.means, result.covariances)
    return result


def compute_moments(samples: Floats, order: int, groups: Sequence[Ints]) -> Moments:
    """Each group lists the indices at which its windows end. `samples` has a Corpus's padding."""
    channels = samples.shape[1]
    sums = moments.allocate_sums(len(groups), (order + 1) * channels)
    for ends, group_sums in zip(groups, sums, strict=True):
        moments.add_unweighted(samples.ravel(), (ends - order) * channels, group_sums)
    return unpack_moments(sums, channels)
