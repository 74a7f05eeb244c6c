"""Transforms that filter each channel and lower its sample rate.

>>> from streamdet.preprocessing.pipeline import Pipeline
>>> carrier = np.sin(2 * np.pi * 0.25 * np.arange(400))[:, None]
>>> Pipeline([EnvelopeDemodulator(0.2, 0.3)], 1).apply(3 * carrier)[-2:, 0].round(2)
array([3., 3.])
"""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from streamdet.arrays import Floats
from streamdet.errors import StreamdetError
from streamdet.io.batch import Batch
from streamdet.kernels.jit.call_graph import call, traceable
from streamdet.kernels.preprocessing.decimation import FILTER_HEADER_WIDTH, filter_and_decimate
from streamdet.models.regressions import check_size
from streamdet.preprocessing.contract import MAX_DECIMATION, Transform

# The filter spans this many output samples. With this Kaiser window it is flat to 0.7 of the new
# Nyquist frequency, and 50 dB down from 1.3 of it, so little is aliased into the flat part.
_SPAN, _KAISER_BETA = 12, 5.0


class Decimator(Transform):
    """Low-pass filters each of `channels` channels, and keeps one sample in `factor`."""

    name = "decimation"

    def __init__(self, factor: int, channels: int = 1) -> None:
        if factor not in range(2, MAX_DECIMATION + 1):
            raise StreamdetError(
                f"the decimation must be an integer from 2 to {MAX_DECIMATION}; got {factor!r}"
            )
        check_size(0, channels)
        self.decimation, self.channels, length = int(factor), int(channels), _SPAN * int(factor)
        self.memory = length - 1
        self.state_size = self.channels * (FILTER_HEADER_WIDTH + 2 * length)
        self._taps = self._design_low_pass(1 / factor)[None]

    def _design_low_pass(self, bandwidth: float) -> Floats:
        """A windowed sinc with unit gain, whose two-sided `bandwidth` is in cycles per sample."""
        lags = np.arange(self.memory + 1) - self.memory / 2
        taps = np.sinc(bandwidth * lags) * np.kaiser(len(lags), _KAISER_BETA)
        return np.asarray(taps / taps.sum())

    @traceable
    def advance(self, table: Floats, batch: Batch, output: Floats) -> None:
        segments = batch.rows, batch.offsets, batch.start_indices, batch.samples
        call(filter_and_decimate, self._taps, self.decimation, table, *segments, output)

    def arrays(self) -> dict[str, NDArray[Any]]:
        # The taps are stored because their last bits depend on the machine that computed them.
        values = {"factor": self.decimation, "channels": self.channels, "taps": self._taps}
        return {name: np.array(value) for name, value in values.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        transform = cls(**{name: array.item() for name, array in arrays.items() if name != "taps"})
        taps = np.array(arrays["taps"], float, order="C")
        if taps.shape != transform._taps.shape or not np.all(np.abs(taps) <= 2):
            raise StreamdetError(f"the taps of {cls.name} do not fit its other parameters")
        transform._taps = taps
        return transform

    def describe(self, rate: float | None) -> str:
        return f"decimation by {self.decimation}"


class EnvelopeDemodulator(Decimator):
    """The amplitude of each channel in the band from `low` to `high` cycles per sample.

    Its output has the lowest rate that holds the band.
    """

    name = "envelope"

    def __init__(self, low: float, high: float, channels: int = 1) -> None:
        if not (0 < low < high <= 0.5 and high - low >= 1 / MAX_DECIMATION):
            raise StreamdetError(
                f"an envelope's band must lie between 0 and half the sample rate, and be at least "
                f"1/{MAX_DECIMATION} of the rate wide; got {low:.4g} to {high:.4g} of the rate"
            )
        super().__init__(int(1 / (high - low) + 1e-9), channels)  # 1 / 0.1 must give 10
        self.low, self.high = float(low), float(high)
        window = self._design_low_pass(high - low)
        carrier = np.exp(1j * np.pi * (low + high) * np.arange(len(window)))
        taps = 2 * window * (carrier - window @ carrier)  # no gain at 0 Hz, so offsets cancel
        self._taps = np.array([taps.real, taps.imag])

    def arrays(self) -> dict[str, NDArray[Any]]:
        arrays = super().arrays() | {"low": np.array(self.low), "high": np.array(self.high)}
        del arrays["factor"]
        return arrays

    def describe(self, rate: float | None) -> str:
        scale, unit = (rate, "Hz") if rate else (1, "cycles per sample")
        band = f"{self.low * scale:.6g} to {self.high * scale:.6g} {unit}"
        return f"the envelope of {band}, with {super().describe(rate)}"
