"""Autoregressive models (Fraser, section 2).

>>> noise = AR(intercept=0.0, coefficients=[0.6], variance=0.64)
>>> noise.score([0.0, 0.0]).round(3)  # the first sample has the stationary variance, 1
array([-0.919, -0.696])
"""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamdet.arrays import Floats, Ints
from streamdet.errors import StreamdetError
from streamdet.kernels.hmm import forward, recursion
from streamdet.kernels.jit.call_graph import call
from streamdet.models.contract import NO_EXCESS, Whitener
from streamdet.models.filtering import FilterModel
from streamdet.models.moments import Moments
from streamdet.models.regressions import (
    Regressions,
    read_regressions,
    reverse_lags,
    validate_regressions,
)

_ONE_STATE, _ = recursion.pack_sparse(np.zeros(1, int), np.zeros(1, int), np.ones(1), 1, 0.0)
_MAX_DOUBLINGS = 45  # a memory longer than 2^45 samples counts as not stationary
_DIVERGED, _CONVERGED = 1e30, 1e-12  # thresholds on the largest entry of the companion power


class AR(FilterModel):
    """An autoregressive model: x_t is normal with mean intercept + coefficients · (x_t-1, ...).

    The first `order` samples are scored exactly, by the lower-order models of the same stationary
    process. If the process is not stationary, the lags before the first sample equal that sample.

    Parameters
    ----------
    intercept : float or array_like, (channels,)
    coefficients : array_like, (order,) or (channels, order × channels)
        The newest lag comes first.
    variance : float or array_like, (channels,) or (channels, channels)
    """

    kind = "ar"
    has_exact_marginals = True

    def __init__(self, *, intercept: ArrayLike, coefficients: ArrayLike, variance: ArrayLike):
        stacked: Any = [intercept], [coefficients], [variance]
        self._initialise(_add_lower_orders(validate_regressions(*stacked)))

    def _initialise(self, orders: Regressions) -> None:
        self._orders = orders
        parameters = orders.squeeze_channels()
        self.intercept, self.coefficients, self.variance = (part[-1] for part in parameters)
        self._full_order = orders.select(slice(-1, None))
        super().__init__(orders, np.ones(1), _ONE_STATE, self._full_order.compute_level(np.ones(1)))

    def __repr__(self) -> str:
        return f"AR(order={self.order}, channels={self.channels})"

    def drop_correlations(self) -> AR:
        """The same predictions, with no correlation between the channels' errors."""
        diagonals = self._orders.covariances * np.eye(self.channels)
        return self.from_arrays(self.arrays() | {"covariances": diagonals})

    def get_channel_whitener(self) -> Whitener | None:
        return self.drop_correlations() if self.channels == 1 else None

    def whiten(
        self,
        table: Floats,
        column: int,
        rows: Ints,
        offsets: Ints,
        samples: Floats,
        excess: Floats = NO_EXCESS,
    ) -> tuple[Floats, Floats]:
        """`Whitener.whiten`, returning the log Jacobians. The channels must be uncorrelated.

        `excess` is as in `advance_with_excess`. With it, no present value has a NaN residual.
        """
        innovations, jacobians = np.empty(samples.shape), np.empty(len(samples))
        batch = rows, offsets, samples
        call(
            forward.run_filter, self._filter, table, column, *batch, jacobians, innovations, excess
        )
        return innovations, jacobians

    def compute_moments(self, order: int) -> Moments:
        """The exact moments of the process's windows of `order` + 1 samples."""
        last, size = self._full_order, (order + 1) * self.channels
        padding = max(size - self.order * self.channels, 0)
        padded = np.pad(last.coefficients, [(0, 0), (0, 0), (0, padding)])
        factor = _factorise_stationary_covariance(last._replace(coefficients=padded))
        if factor is None:
            raise StreamdetError("this AR model is not stationary, so its power is unbounded")
        newest_first = reverse_lags(factor[:size].T, self.channels)
        means = np.tile(self._filter.level, (1, order + 1))
        return Moments(np.ones(1), means, (newest_first.T @ newest_first)[None])

    def _get_weights(self, position: int, predicted: Floats) -> Floats:
        orders = np.arange(len(self._orders.intercepts))
        return np.asarray(orders == min(position, orders[-1]), float)

    def _draw_path(self, start: int, count: int, generator: np.random.Generator) -> Ints:
        return np.minimum(start + np.arange(count), len(self._orders.intercepts) - 1)

    def arrays(self) -> dict[str, NDArray[Any]]:
        # The lower orders are stored because their last bits depend on the BLAS that computed them.
        return self._orders._asdict()

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        orders = validate_regressions(*read_regressions(arrays))
        if len(orders.intercepts) not in (1, orders.order + 1):
            raise StreamdetError("an AR model needs all of its lower orders, or none")
        model = cls.__new__(cls)
        model._initialise(orders)
        return model


def _add_lower_orders(model: Regressions) -> Regressions:
    """The regressions of x_t on 0, 1, ... `order` lags, or `model` alone if not stationary."""
    order, channels = model.order, model.channels
    factor = _factorise_stationary_covariance(model) if order else None
    if factor is None:
        return model
    # Samples are `factor` times white noise, so each block row of its inverse is one regression.
    scales = np.abs(np.diagonal(factor))
    whitener = np.linalg.inv(factor / scales[:, None]) / scales
    coefficients = np.zeros((order, channels, order * channels))
    covariances = np.empty((order, channels, channels))
    for lag_count in range(order):
        start = lag_count * channels
        past, current = slice(start), slice(start, start + channels)
        oldest_first = -factor[current, current] @ whitener[current, past]
        coefficients[lag_count, :, past] = reverse_lags(oldest_first, channels)
        covariances[lag_count] = factor[current, current] @ factor[current, current].T
    mean = model.compute_level(np.ones(1))
    lower = mean - coefficients @ np.tile(mean, order), coefficients, covariances
    try:
        return validate_regressions(*map(np.concatenate, zip(lower, model, strict=True)))
    except StreamdetError:  # too close to a unit root for float64
        return model


def _factorise_stationary_covariance(model: Regressions) -> Floats | None:
    """The Cholesky factor of the covariance of `order` consecutive samples, oldest first.

    The covariance is the sum over k of A^k Q A^kT, for the companion matrix A. Each pass doubles
    the number of terms. Iterating on the factor keeps the precision that a peaked spectrum needs.
    """
    channels, size = model.channels, model.order * model.channels
    scales = np.tile(np.sqrt(np.diagonal(model.covariances[0])), model.order)
    power = np.eye(size, k=channels)
    oldest_first = reverse_lags(model.coefficients[0], channels)
    power[-channels:] = oldest_first * scales / scales[:channels, None]
    upper: Any = np.zeros((channels, size))
    upper[:, -channels:] = np.linalg.cholesky(model.covariances[0]).T / scales[:channels]
    for _ in range(_MAX_DOUBLINGS):
        upper = np.linalg.qr(np.vstack([upper, upper @ power.T]), mode="r")
        power = power @ power
        largest = np.abs(power).max()
        if largest > _DIVERGED:
            break
        if largest < _CONVERGED and len(upper) == size:
            return np.asarray(upper.T * scales[:, None])
    return None
