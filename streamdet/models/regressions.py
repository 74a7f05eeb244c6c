"""Gaussian regressions on past samples: the parameters that AR models and HFHMMs have in common."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamdet.arrays import Floats, Ints
from streamdet.errors import StreamdetError
from streamdet.kernels.linear.gaussians import MIN_VARIANCE
from streamdet.kernels.preprocessing.validity import MAX_SAMPLE

MAX_ORDER = 200
MAX_CHANNELS = 64
MAX_LAGS = 1024  # order × channels


class Regressions(NamedTuple):
    """Under regression r, x_t ~ N(intercepts[r] + coefficients[r] @ lags, covariances[r]).

    The lags are x_t-1, x_t-2, ... concatenated.
    """

    intercepts: Floats  # (count, channels)
    coefficients: Floats  # (count, channels, order × channels)
    covariances: Floats  # (count, channels, channels)

    @property
    def channels(self) -> int:
        return int(self.intercepts.shape[1])

    @property
    def order(self) -> int:
        return int(self.coefficients.shape[2]) // self.channels

    def select(self, index: slice | Ints) -> Regressions:
        return Regressions(*(part[index] for part in self))

    def has_independent_channels(self) -> bool:
        """Whether, under the last regression, each channel depends on its own past alone."""
        is_cross_term = np.tile(~np.eye(self.channels, dtype=bool), self.order + 1)
        return not np.hstack([self.coefficients[-1], self.covariances[-1]])[is_cross_term].any()

    def pack_rows(self) -> Floats:
        """The layout that kernels/linear/gaussians.py describes."""
        oldest_first = reverse_lags(self.coefficients, self.channels)
        parts = [self.intercepts[..., None], oldest_first, self.covariances]
        return np.ascontiguousarray(np.concatenate(parts, axis=2))

    def compute_level(self, weights: Floats) -> Floats:
        """The constant signal with the least prediction error, averaged with `weights`."""
        deviations = np.sqrt(np.diagonal(self.covariances, axis1=1, axis2=2))
        scales = deviations.max(0)
        row_weights = np.sqrt(weights)[:, None] / deviations
        by_lag = self.coefficients.reshape(*self.intercepts.shape, self.order, self.channels)
        gains = (np.eye(self.channels) - by_lag.sum(2)) * row_weights[..., None] * scales
        targets = (self.intercepts * row_weights).ravel()
        level = np.linalg.lstsq(gains.reshape(-1, self.channels), targets)[0] * scales
        return np.asarray(np.clip(np.nan_to_num(level), -MAX_SAMPLE, MAX_SAMPLE))

    def squeeze_channels(self) -> tuple[Floats, Floats, Floats]:
        """The three arrays, without channel axes if the samples are scalar."""
        if self.channels > 1:
            return self
        return self.intercepts[:, 0], self.coefficients[:, 0], self.covariances[:, 0, 0]


def read_regressions(arrays: Mapping[str, NDArray[Any]]) -> Regressions:
    """A file's regressions, not yet validated. They need all axes: expanding one costs memory."""
    stored = Regressions(*(arrays[name] for name in Regressions._fields))
    if [part.ndim for part in stored] != [2, 3, 3]:
        raise StreamdetError("intercepts, coefficients and covariances need their channel axes")
    return stored


def reverse_lags(coefficients: Floats, channels: int) -> Floats:
    """Reverse the order of the lags on the last axis, keeping the order of the channels."""
    order = coefficients.shape[-1] // channels
    by_lag = coefficients.reshape(*coefficients.shape[:-1], order, channels)
    return by_lag[..., ::-1, :].reshape(coefficients.shape)


def validate_array(name: str, values: ArrayLike, limit: float) -> Floats:
    """A read-only float64 copy of `values`, whose magnitudes must not exceed `limit`."""
    try:
        array = np.array(values, np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise StreamdetError(f"{name} must be an array of numbers: {error}") from None
    if not (np.abs(array) <= limit).all():
        raise StreamdetError(f"{name} must be finite and no larger than {limit:g}")
    array.flags.writeable = False
    return array


def get_max_order(channels: int) -> int:
    return min(MAX_ORDER, MAX_LAGS // channels)


def check_size(order: int, channels: int) -> None:
    if not 0 <= order <= MAX_ORDER:
        raise StreamdetError(f"the order must be from 0 to {MAX_ORDER}, not {order}")
    if not 1 <= channels <= MAX_CHANNELS:
        raise StreamdetError(
            f"there must be from 1 to {MAX_CHANNELS} channels, not {channels} "
            "(samples go in rows, channels in columns)"
        )
    if order * channels > MAX_LAGS:
        raise StreamdetError(
            f"order × channels may be at most {MAX_LAGS}, not {order} × {channels}"
        )


def validate_regressions(
    intercepts: ArrayLike, coefficients: ArrayLike, variances: ArrayLike
) -> Regressions:
    """Validate parameters with a leading axis of regressions, and give them channel axes."""
    means = validate_array("intercepts", intercepts, 1e100)
    slopes = validate_array("coefficients", coefficients, 1e50)
    noise = validate_array("variances", variances, 1e200)
    if means.ndim not in (1, 2) or means.size == 0:
        raise StreamdetError("intercepts need one number, or one for each channel, in each state")
    count, channels = len(means), means.size // len(means)
    if slopes.size and (slopes.shape[:-1] != means.shape or slopes.shape[-1] % channels):
        raise StreamdetError(
            f"coefficients need a row of order × {channels} numbers for each of the "
            f"{means.size} intercept(s), but their shape is {slopes.shape}"
        )
    check_size(slopes.size // means.size // channels, channels)
    if noise.shape == means.shape:
        noise = validate_array("variances", noise.reshape(count, -1, 1) * np.eye(channels), 1e200)
    if noise.shape != (count, channels, channels):
        raise StreamdetError(
            "variances need one number for each intercept, or a covariance matrix for each state, "
            f"but their shape is {noise.shape}"
        )
    diagonals = np.diagonal(noise, axis1=1, axis2=2)
    if (diagonals < MIN_VARIANCE).any():
        raise StreamdetError(f"variances must be positive (at least {MIN_VARIANCE})")
    correlations = noise / np.sqrt(diagonals)[:, None] / np.sqrt(diagonals)[..., None]
    is_symmetric = np.allclose(correlations, correlations.mT)
    if not is_symmetric or np.linalg.eigvalsh(correlations).min() < 1e-14:
        raise StreamdetError("covariance matrices must be symmetric and positive definite")
    slopes = slopes.reshape(count, channels, slopes.size // means.size)
    return Regressions(means.reshape(count, channels), slopes, noise)
