"""Training input: validated, standardised, and split into training and held-out samples."""

import itertools
import logging
from collections.abc import Sequence
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from streamdet.arrays import Bools, Floats, Ints
from streamdet.errors import StreamdetError
from streamdet.io.samples import find_complete, find_contiguous
from streamdet.kernels.preprocessing.validity import MAX_OUTLIER_LENGTH
from streamdet.kernels.simd.vectors import LANES
from streamdet.models.moments import Moments
from streamdet.models.regressions import Regressions, check_size
from streamdet_tools.conversion import RecordingConverter

log = logging.getLogger(__name__)

type Recordings = ArrayLike | Sequence[ArrayLike]

HOLD_OUT_PERIOD = 6  # One block in this many is held out.
_MAX_BLOCK_LENGTH = 2048
_MIN_VARIANCE = 1e-10  # Relative to the data's variance.
_OUTLIER_MARGIN = 10  # An outlier's distance from the inter-quantile range, in units of that range.
_MIN_SCALE, _MAX_MAGNITUDE = 1e-40, 1e40  # Products of variances must stay within float64.


def check_integer(name: str, value: object, low: int = 0, high: float = np.inf) -> None:
    if not isinstance(value, Integral) or not low <= int(value) <= high:
        limits = f"of at least {low}" if high == np.inf else f"from {low} to {high}"
        raise StreamdetError(f"{name} must be an integer {limits}, not {value!r}")


def as_recordings(recordings: Recordings) -> list[Floats]:
    """Return one (T, channels) array per recording. A list of scalars is one recording."""
    if not (arrays := RecordingConverter().convert_samples(recordings)):
        raise StreamdetError("no recordings were given")
    if len(counts := {array.shape[1] for array in arrays}) > 1:
        raise StreamdetError(f"the recordings differ in their number of channels: {sorted(counts)}")
    check_size(0, arrays[0].shape[1])
    return arrays


def find_runs(mask: Bools) -> Ints:
    """Return the (start, end) of each run of True."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


class Corpus:
    """Concatenated recordings, with zero mean and unit variance in each channel.

    A missing sample separates consecutive recordings, so no window spans two of them.
    """

    def __init__(
        self,
        recordings: Recordings,
        must_vary: Sequence[int] = (),
        *,
        keep_outliers: bool = False,
        quiet: bool = False,
    ) -> None:
        arrays = as_recordings(recordings)
        self.channels = arrays[0].shape[1]
        separator = np.full((1, self.channels), np.nan)
        padding = np.repeat(separator, LANES + 4, axis=0)  # Kernels load whole SIMD vectors.
        joined = np.concatenate([*(x for array in arrays for x in (separator, array)), padding])
        self.offsets = 1 + np.cumsum([0, *(len(array) + 1 for array in arrays)])
        """Recording i is samples[offsets[i] : offsets[i + 1] - 1]."""
        all_missing = ~np.isfinite(joined).any(0)  # Such a channel is treated as constant.
        joined[np.ix_(np.isfinite(joined).any(1), all_missing)] = 0.0
        self.complete = find_complete(joined if keep_outliers else mask_outliers(joined))
        self.count = int(self.complete.sum())
        if (outlier_count := find_complete(joined).sum() - self.count) and not quiet:
            log.warning("training treats %d isolated outlier(s) as missing", outlier_count)
        if self.count < 2:
            raise StreamdetError(f"the recording is too short: {self.count} complete sample(s)")
        valid = joined[self.complete]
        self.mean, self.scale, self.is_constant = _compute_mean_and_scale(valid, must_vary)
        # Rounding removes the low bits in which the same data in different units would differ.
        valid = np.round((valid - self.mean) / self.scale * 2**30) / 2**30
        self.samples = np.zeros_like(joined)
        self.samples[self.complete] = valid
        self.flattened = self.samples.ravel()

        steps = np.array([np.median(np.diff(np.unique(x))) if np.ptp(x) else 0 for x in valid.T])
        self.variance_floors = np.maximum(steps**2 / 12, _MIN_VARIANCE)
        """Each channel's quantisation noise: the minimum variance of a residual."""

        # At least 6 blocks are held out, spread over the data.
        block = int(np.clip(self.count // (6 * HOLD_OUT_PERIOD), 1, _MAX_BLOCK_LENGTH))
        self.held_out = np.cumsum(self.complete) // block % HOLD_OUT_PERIOD == HOLD_OUT_PERIOD - 2

    def get_samples(self) -> Floats:
        """Return the samples in the data's units, with NaN for those that training excludes."""
        return np.where(self.complete[:, None], self.samples * self.scale + self.mean, np.nan)

    def get_recordings(self) -> list[Floats]:
        samples = self.get_samples()
        return [samples[start : end - 1] for start, end in itertools.pairwise(self.offsets)]

    def find_usable(self, order: int) -> Bools:
        """Mark the samples that are complete and follow `order` complete samples."""
        return find_contiguous(self.complete, order)

    def get_min_samples(self, states: int, order: int) -> int:
        """Return the usable samples that a model of this size needs: twice its regressors."""
        return max(2 * states * (order + 1) * self.channels, 8 * states)

    def check_model_size(self, states: int, order: int) -> None:
        self.check_sample_count(order, self.get_min_samples(states, order))

    def check_sample_count(self, order: int, min_count: int) -> None:
        check_size(order, self.channels)
        if (count := int(self.find_usable(order).sum())) < min_count:
            raise StreamdetError(
                f"the recording is too short: this model needs {min_count} samples that each "
                f"follow {order} complete ones, and it has {count}"
            )

    def apply_variance_floors(self, covariances: Floats) -> Floats:
        """Return the maximum-likelihood covariances subject to `variance_floors`."""
        if self.channels == 1:
            return np.asarray(np.maximum(covariances, self.variance_floors))
        units = np.sqrt(np.outer(self.variance_floors, self.variance_floors))
        values, vectors = np.linalg.eigh(covariances / units)
        return np.asarray((vectors * np.maximum(values, 1)[..., None, :]) @ vectors.mT * units)

    def unstandardise(self, standard: Regressions) -> Regressions:
        ratios = self.scale[:, None] / np.tile(self.scale, standard.order)
        coefficients = standard.coefficients * ratios
        intercepts = standard.intercepts * self.scale + self.mean
        return Regressions(
            intercepts - coefficients @ np.tile(self.mean, standard.order),
            coefficients,
            standard.covariances * np.outer(self.scale, self.scale),
        )

    def standardise(self, raw: Regressions) -> Regressions:
        intercepts = raw.intercepts + raw.coefficients @ np.tile(self.mean, raw.order) - self.mean
        return Regressions(
            intercepts / self.scale,
            raw.coefficients * np.tile(self.scale, raw.order) / self.scale[:, None],
            raw.covariances / np.outer(self.scale, self.scale),
        )

    def unstandardise_moments(self, standard: Moments) -> Moments:
        counts, means, covariances = standard
        mean, scale = (np.resize(array, means.shape[1]) for array in (self.mean, self.scale))
        return Moments(counts, means * scale + mean, covariances * np.outer(scale, scale))

    def to_entropy(self, mean_score: float) -> float:
        """Convert a mean score of standardised samples to nats per sample in the data's units."""
        return float(np.log(self.scale).sum() - mean_score)


def mask_outliers(samples: Floats) -> Floats:
    """Replace isolated outliers, such as a logger's -9999, with NaN; they dominate variances."""
    complete = find_complete(samples)
    valid = samples[complete]
    rank = max(3, len(valid) // 200)  # The 0.5% and 99.5% quantiles.
    is_outlier = np.zeros(len(samples), bool)
    if len(valid) > 10 * rank:
        low, high = np.partition(valid, (rank, -rank - 1), axis=0)[[rank, -rank - 1]]
        with np.errstate(over="ignore"):
            margin = np.where(high > low, _OUTLIER_MARGIN * (high - low), np.inf)
            is_outlier[complete] = ((valid < low - margin) | (valid > high + margin)).any(1)
    for start, end in find_runs(is_outlier):
        is_outlier[start:end] = end - start <= MAX_OUTLIER_LENGTH
    return np.where(is_outlier[:, None], np.nan, samples) if is_outlier.any() else samples


def _compute_mean_and_scale(x: Floats, must_vary: Sequence[int]) -> tuple[Floats, Floats, Bools]:
    """Also mark the constant channels, which must not include any of `must_vary`."""
    if np.abs(x).max() > _MAX_MAGNITUDE:
        raise StreamdetError("the recording has values past 1e40; rescale it, or mark them missing")
    constant = np.ptp(x, axis=0) < _MIN_SCALE
    if constant.all():
        raise StreamdetError("the recording is constant, so it has no dynamics to learn")
    if invalid := [channel for channel in must_vary if constant[channel]]:
        raise StreamdetError(f"channel {invalid[0]} (counting from 0) is constant; remove it")
    mean = np.where(constant, x[0], x.mean(0))
    magnitude = np.where(np.abs(mean) > _MIN_SCALE, np.abs(mean), 1)
    return mean, np.where(constant, magnitude, x.std(0)), constant
