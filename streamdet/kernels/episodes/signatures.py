"""Score an interval under each test's signature: a linear model whose gain is profiled out.

With z the window of samples less the background's mean, a signature says that the innovations
e = filter @ z / gain − strength × offset are standard normal. `gain` scales the whole signal, and
`strength` is the size of the target's level shift relative to its noise.
"""

import math
from typing import NamedTuple

from streamdet.arrays import Floats
from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.linear import online_regression

# With a lower minimum, a target that is a level shift would explain any change of gain.
_MIN_STRENGTH, _MAX_STRENGTH = 0.5, 8.0
_TINY = 1e-300


class Signatures(NamedTuple):
    """Each array has a row for each test. `Signature` in detection/settings.py describes them."""

    filters: Floats
    offsets: Floats
    offset_slacks: Floats
    max_gains: Floats
    tolerances: Floats
    margins: Floats


@inline
def score_signature(signatures: Signatures, k: int, factorised_sums: Floats) -> float:
    """The mean log-likelihood of the summed windows, at the gain and strength that fit them."""
    filters, offsets = signatures.filters[k], signatures.offsets[k]
    channels, size = filters.shape
    variance = cross = offset_power = 0.0
    for channel in range(channels):
        mean = online_regression.measure_output_mean(factorised_sums, channels, filters[channel])
        variance += online_regression.measure_output_variance(
            factorised_sums, channels, filters[channel]
        )
        cross, offset_power = cross + mean * offsets[channel], offset_power + offsets[channel] ** 2
    max_gain = signatures.max_gains[k]
    gain = min(max(math.sqrt(variance / channels), 1 / max_gain), max_gain)
    strength = min(max(cross / gain / max(offset_power, _TINY), _MIN_STRENGTH), _MAX_STRENGTH)
    score = -variance / gain**2 / 2
    for channel in range(channels):
        mean = online_regression.measure_output_mean(factorised_sums, channels, filters[channel])
        error = (
            abs(mean / gain - strength * offsets[channel]) - signatures.offset_slacks[k, channel]
        )
        precision = abs(filters[channel, size - channels + channel]) / gain
        score += math.log(precision / math.sqrt(2 * math.pi)) - max(error, 0.0) ** 2 / 2
    return score
