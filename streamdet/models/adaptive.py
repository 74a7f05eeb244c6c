"""A background that needs no recording: each stream fits an AR model to its own first samples.

>>> from streamdet import AR
>>> noise = AR(intercept=5.0, coefficients=[0.9], variance=1.0)
>>> x = noise.sample(3000, seed=0)
>>> adaptive = AdaptiveAR(order=2, samples=2000)
>>> bool(abs(adaptive.score(x) - noise.score(x))[2100:].mean() < 0.05)
True
"""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from streamdet.arrays import Floats, Ints
from streamdet.errors import StreamdetError
from streamdet.io.samples import SINGLE_ROW, make_single_offsets
from streamdet.kernels.jit.call_graph import call, traceable
from streamdet.kernels.linear import adaptive_ar, online_regression
from streamdet.models.contract import Model, Whitener
from streamdet.models.filtering import design_kalman_layout
from streamdet.models.mixture import Mixture
from streamdet.models.regressions import check_size

MAX_LAGS = 128  # order × channels; a stream's state grows with its square
MAX_SAMPLES = 2**52  # they are counted in float64


class AdaptiveAR(Model):
    """An AR model that each stream fits once, to its own first samples.

    Until then each channel is normal with its running mean and variance. The fit persists through
    a gap of any length, since a fault may have started during the gap. A stream that loses
    many samples fits a lower order, and one with dead channels fits the others.

    Parameters
    ----------
    order : int
    samples : int
        The number of complete windows to fit to.
    channels : int
    """

    kind = "adaptive-ar"
    learns = marginalises = True

    def __init__(self, *, order: int, samples: int, channels: int = 1) -> None:
        super().__init__()
        if not all(isinstance(value, Integral) for value in (order, samples, channels)):
            raise StreamdetError("order, samples and channels must be integers")
        check_size(order, channels)
        if order * channels > MAX_LAGS:
            raise StreamdetError(f"order × channels may be at most {MAX_LAGS} in an adaptive model")
        if samples < (minimum := 4 * (order + 1) * channels + 4):  # 4 per regression parameter
            raise StreamdetError(f"this adaptive model needs at least {minimum} samples")
        if samples > MAX_SAMPLES:
            raise StreamdetError(f"an adaptive model learns from at most {MAX_SAMPLES} samples")
        self.order, self.samples, self.channels = int(order), int(samples), int(channels)
        self.learning_samples = self.samples
        self.memory = self.settling = self.order
        regression_size = self.channels * (1 + (self.order + 1) * self.channels)
        start = adaptive_ar.REGRESSION_START + regression_size
        self._lags = slice(start, start + self.order * self.channels)
        sums_size = online_regression.get_state_size(self.order, self.channels)
        self._layout = design_kalman_layout(self.order, self.channels)
        self.version_1_state_size = self._lags.stop + sums_size
        self.state_size = self.version_1_state_size + adaptive_ar.get_trailer_size(self.channels)

    def __repr__(self) -> str:
        return f"AdaptiveAR(order={self.order}, samples={self.samples}, channels={self.channels})"

    def get_channel_whitener(self) -> Whitener:
        return self

    def limit_learning(self, max_samples: int) -> Self:
        samples = min(self.samples, max_samples)
        return type(self)(order=self.order, samples=samples, channels=self.channels)

    @traceable
    def advance(
        self, table: Floats, rows: Ints, offsets: Ints, samples: Floats, scores: Floats
    ) -> None:
        call(np.copyto, scores, self.whiten(table, 0, rows, offsets, samples)[1])

    def whiten(
        self, table: Floats, column: int, rows: Ints, offsets: Ints, samples: Floats
    ) -> tuple[Floats, Floats]:
        """Standardised residuals, which are NaN until the stream is fitted, and the scores."""
        innovations, scores = np.empty(samples.shape), np.empty(len(samples))
        sizes, batch = (self.order, self.samples, self._layout), (rows, offsets, samples)
        call(adaptive_ar.fit_and_score, *sizes, table, column, *batch, scores, innovations)
        return innovations, scores

    def forecast(self, state: Floats, sample: Floats) -> Mixture:
        header = state[: adaptive_ar.REGRESSION_START].view(adaptive_ar.HEADER)[0]
        channels = self.channels
        regression = state[adaptive_ar.REGRESSION_START : self._lags.start].reshape(channels, -1)
        mean = regression[:, :-channels] @ np.append(1, state[self._lags])
        covariance = regression[:, -channels:] if header["sample_count"] else np.eye(channels)
        return Mixture(np.ones(1), mean[None], covariance[None].copy())

    def draw(self, state: Floats, samples: Floats, generator: np.random.Generator) -> None:
        table, score = state[None].copy(), np.empty(1)
        for sample in samples[:, None]:
            _, (mean,), (covariance,) = self.forecast(table[0], sample)
            noise = generator.standard_normal(self.channels)
            sample[:] = mean + np.linalg.cholesky(covariance) @ noise
            self.advance(table, SINGLE_ROW, make_single_offsets(sample), sample, score)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: np.array(getattr(self, name)) for name in ("order", "samples", "channels")}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        return cls(**{name: array.item() for name, array in arrays.items()})
