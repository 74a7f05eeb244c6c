"""The base class of AR models and HFHMMs, which calls the forward-filter kernel."""

from abc import abstractmethod

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.kernels.hmm import emissions, forward, marginals
from streamdet.kernels.hmm.recursion import Transitions
from streamdet.kernels.jit.call_graph import call, traceable
from streamdet.kernels.linear import kalman, sampling
from streamdet.kernels.linear.lags import HEADER, LAGS_START
from streamdet.models.contract import NO_EXCESS, Model
from streamdet.models.mixture import Mixture, build_mixture
from streamdet.models.regressions import Regressions

_NO_INNOVATIONS = np.empty((0, 0))
# The missing lags whose covariance a stream holds, since its size and cost grow with their square.
# A single channel needs fewer if a restart or a wait after a longer gap is cheap.
_CAPACITY, _CHANNEL_CAPACITY = 32, 16


def design_kalman_layout(
    order: int, channels: int, is_separable: bool = False, has_lower_orders: bool = False
) -> kalman.Layout:
    """With `is_separable`, each channel has a small covariance of its own."""
    if is_separable:
        return kalman.Layout(min(order, _CHANNEL_CAPACITY), channels, 1, has_lower_orders)
    capacity = min(order * channels, max(_CAPACITY, channels))
    return kalman.Layout(capacity, 1, channels, has_lower_orders)


class FilterModel(Model):
    marginalises = True

    def __init__(
        self, regressions: Regressions, initial: Floats, transitions: Transitions, level: Floats
    ) -> None:
        super().__init__()
        self.channels = regressions.channels
        self.order = self.memory = regressions.order
        has_lower_orders = len(regressions.intercepts) > len(initial)
        self.settling = 0 if has_lower_orders else self.order
        is_separable = len(initial) == 1 and regressions.has_independent_channels()
        is_separable &= self.channels > 1 or self.settling == 0
        layout = design_kalman_layout(self.order, self.channels, is_separable, has_lower_orders)
        self._kalman_start = LAGS_START + self.order * self.channels + len(initial)
        self.version_1_state_size = self._kalman_start
        self.state_size = self._kalman_start + kalman.get_state_size(layout)
        packed = regressions.pack_rows()
        pack = emissions.pack_across_states if len(initial) > 1 else emissions.pack_across_lags
        log_initial = np.full(len(initial), emissions.LOG_ZERO)
        np.log2(initial, out=log_initial, where=initial > 0)
        log_scales = np.log(np.diagonal(regressions.covariances, axis1=1, axis2=2)) / 2
        filters = pack(packed)
        self._filter = marginals.Filter(
            packed, log_initial, level, log_scales, filters, transitions, layout
        )

    @traceable
    def advance(
        self, table: Floats, rows: Ints, offsets: Ints, samples: Floats, scores: Floats
    ) -> None:
        call(self.advance_with_excess, table, rows, offsets, samples, scores, NO_EXCESS)

    @traceable
    def advance_with_excess(
        self,
        table: Floats,
        rows: Ints,
        offsets: Ints,
        samples: Floats,
        scores: Floats,
        excess: Floats,
    ) -> None:
        batch = rows, offsets, samples
        call(forward.run_filter, self._filter, table, 0, *batch, scores, _NO_INNOVATIONS, excess)

    @abstractmethod
    def _get_weights(self, position: int, predicted: Floats) -> Floats:
        """The probability of each regression for the next sample."""

    @abstractmethod
    def _draw_path(self, start: int, count: int, generator: np.random.Generator) -> Ints:
        """The regression index for each of `count` samples, starting with `start`."""

    def _read_state(self, state: Floats) -> tuple[Floats, Floats]:
        """The next sample's weights and lags."""
        end = LAGS_START + self.order * self.channels
        position = int(state[:LAGS_START].view(HEADER)[0]["sample_count"])
        lags = state[LAGS_START:end] if position else np.tile(self._filter.level, self.order)
        weights = self._get_weights(position, state[end : self._kalman_start])
        return weights / weights.sum(), lags

    def forecast(self, state: Floats, sample: Floats) -> Mixture:
        (weights, lags), packed = self._read_state(state), self._filter.regressions
        means = packed[..., 0] + packed[..., 1 : -self.channels] @ lags
        covariances, slopes = packed[..., -self.channels :], packed[..., 1 : -self.channels]
        if (lag_covariance := self._read_lag_covariance(state)) is not None:
            covariances = covariances + slopes @ lag_covariance @ slopes.mT
        return build_mixture(weights, means, covariances)

    def _read_lag_covariance(self, state: Floats) -> Floats | None:
        lag_count = self.order * self.channels
        return kalman.read_covariance(self._filter.layout, state[self._kalman_start :], lag_count)

    def draw(self, state: Floats, samples: Floats, generator: np.random.Generator) -> None:
        self.draw_from_noise(state, samples, generator, None)

    def draw_from_noise(
        self, state: Floats, samples: Floats, generator: np.random.Generator, noise: Floats | None
    ) -> None:
        """`draw`, driven by the standardised residuals `noise` unless that is None."""
        weights, lags = self._read_state(state)
        if (covariance := self._read_lag_covariance(state)) is not None:
            lags = generator.multivariate_normal(lags, covariance, check_valid="ignore")
        start = int(generator.choice(len(weights), p=weights))
        path = self._draw_path(start, len(samples), generator)
        buffer = np.concatenate([lags, samples.ravel()])
        noise = generator.standard_normal(samples.shape) if noise is None else noise
        sampling.draw_samples(self._filter.regressions, path, noise, buffer)
        samples[:] = buffer[len(lags) :].reshape(samples.shape)
