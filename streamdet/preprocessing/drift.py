"""The drift compensator. kernels/preprocessing/drift.py describes the method."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamdet.arrays import Floats
from streamdet.errors import StreamdetError
from streamdet.io.batch import Batch
from streamdet.kernels.jit.call_graph import call, traceable
from streamdet.kernels.jit.records import get_width
from streamdet.kernels.preprocessing.burst_gate import CHECK_LENGTH
from streamdet.kernels.preprocessing.drift import (
    CLIP,
    CLIPPING_PASSES,
    DRIFT_STATE,
    WARM_UP_STATE,
    compensate_drift,
)
from streamdet.preprocessing.contract import Transform
from streamdet.preprocessing.pipeline import Pipeline
from streamdet.preprocessing.wander import measure_wander, simulate_wander

_MAX_REFERENCE = 1e200  # leaves room for products before float64 overflows
_GAIN_LAG = 1.03  # the factor by which the compensator trails a drifting gain
_WANDER_MARGIN = 2.0  # a few correlation times understate wander, and misplace its centre
_SIMULATED_VALUES = 2**18  # about 130 correlation times of one channel's wander
_MAX_WARM_UP = 2**52  # samples are counted in float64


class DriftCompensator(Transform):
    """Removes slow changes of each channel's gain and level, up to a bound.

    Parameters
    ----------
    references : (channels, 3), as `measure_references` gives them.
    rates : (channels, 2), per sample, of the fast averages of gain and level. Zero disables one.
    warm_up : if not zero, each stream measures its own references in this many samples.
    preserves_repeats : whether a repeated input repeats its output, although gain and level move.
        Without that, stuck and coarsely quantised channels look as if they varied.
    wander : (channels,), as `measure_wander` gives it. Thresholds allow for the part that remains.
    """

    name = "drift"
    preserves_signal = True

    def __init__(
        self,
        references: ArrayLike,
        rates: ArrayLike,
        warm_up: ArrayLike = 0,
        preserves_repeats: ArrayLike = True,
        wander: ArrayLike = 0.0,
    ) -> None:
        self.preserves_repeats = bool(preserves_repeats)
        self.references, self.rates = np.array(references, float), np.array(rates, float)
        self.channels, self.warm_up = len(self.rates), int(np.asarray(warm_up).item())
        if (self.references.shape, self.rates.shape) != ((self.channels, 3), (self.channels, 2)):
            raise StreamdetError("drift compensation needs 3 references and 2 rates per channel")
        is_valid = np.all(np.abs(self.references) <= _MAX_REFERENCE)
        is_valid &= np.all(self.references[:, 1:] >= 0) & np.all(np.abs(self.rates - 0.5) <= 0.5)
        self.wander = np.array(wander, float) + np.zeros(self.channels)
        is_valid &= self.wander.shape == (self.channels,) and np.all(np.abs(self.wander) <= CLIP)
        if not (is_valid and 0 <= self.warm_up <= _MAX_WARM_UP):
            raise StreamdetError("a drift reference, rate, wander or warm_up is out of range")
        self._parameters = np.hstack([self.references, self.rates])
        self._warm_up_length = self.warm_up and max(self.warm_up, CHECK_LENGTH)
        width = get_width(DRIFT_STATE) + get_width(WARM_UP_STATE) * bool(self.warm_up)
        self.state_size = width * self.channels

    @traceable
    def advance(self, table: Floats, batch: Batch, output: Floats) -> None:
        segments = batch.rows, batch.offsets, batch.samples
        parameters = self._parameters, self._warm_up_length, self.preserves_repeats
        call(compensate_drift, *parameters, table, *segments, output)

    def arrays(self) -> dict[str, NDArray[Any]]:
        names = "references", "rates", "warm_up", "preserves_repeats", "wander"
        return {name: np.array(getattr(self, name)) for name in names}

    def refit(self, recordings: Sequence[Floats]) -> Self:
        """Without new references, the gain of another site would be taken for drift."""
        samples = np.concatenate(recordings)
        has_samples = np.isfinite(samples).sum(0) > 1
        references = self.references.copy()
        references[has_samples] = measure_references(samples[:, has_samples])
        options = self.warm_up, self.preserves_repeats, measure_wander(samples)
        return type(self)(references, self.rates, *options)

    def simulate_errors(self, outputs: Sequence[Floats]) -> list[list[Floats]]:
        gains = (_GAIN_LAG, 1 / _GAIN_LAG) if self.rates[:, 0].any() else ()
        mean = self.references[:, 0]
        versions = [[mean + gain * (x - mean) for x in outputs] for gain in gains]
        normal = np.concatenate([y for x in outputs for y in (x, np.full_like(x[:1], np.nan))])
        if self.wander.any() and len(normal):  # a short recording shows few of its extremes
            count = _SIMULATED_VALUES // self.channels
            wandering = simulate_wander(
                _WANDER_MARGIN * self.wander, count, np.random.default_rng(0)
            )
            # The outputs may be from a quiet stretch, so they are brought to the reference's gain.
            steps = self.refit([normal]).references[:, 1]
            wandering *= np.divide(
                self.references[:, 1], steps, np.ones(len(steps)), where=steps > 0
            )
            samples = mean + wandering * (np.resize(normal, wandering.shape) - mean)
            versions.append([Pipeline([self], self.channels).apply(samples)])
        return versions


def measure_references(samples: Floats) -> Floats:
    """(channels, 3): the mean, mean absolute first difference and mean absolute deviation."""
    references = np.zeros((samples.shape[1], 3))
    for reference, column in zip(references, samples.T, strict=True):
        values = column[np.isfinite(column)]
        steps, mean = np.abs(np.diff(values)), values.mean()
        step = steps.mean()
        for _ in range(
            CLIPPING_PASSES
        ):  # the kernel clips steps at a multiple of their clipped mean
            step = np.minimum(steps, CLIP * step).mean()
        reference[:] = mean, step, np.abs(values - mean).mean() if step else 0
    return references
