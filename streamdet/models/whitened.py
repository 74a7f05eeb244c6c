"""A model preceded by a whitening filter, which all of its states share.

>>> from streamdet import AR
>>> noise = AR(intercept=0.0, coefficients=[0.6], variance=0.64)
>>> white = AR(intercept=0.0, coefficients=[], variance=1.0)
>>> Whitened(noise, white).score([0.0, 0.0]).round(3)  # the same as noise.score
array([-0.919, -0.696])
"""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from streamdet.arrays import Floats, Ints
from streamdet.errors import StreamdetError
from streamdet.io.parts import nest, unnest
from streamdet.io.samples import SINGLE_ROW, make_single_offsets
from streamdet.kernels.jit.call_graph import call, traceable
from streamdet.kernels.linear import running_scale
from streamdet.models.ar import AR
from streamdet.models.contract import NO_EXCESS, Model
from streamdet.models.hfhmm import HFHMM
from streamdet.models.mixture import Mixture

_INNER_KINDS: dict[str, type[Model]] = {kind.kind: kind for kind in (AR, HFHMM)}


class Whitened(Model):
    """A model of an AR model's standardised prediction errors.

    Channels are not rotated, so that a missing one can still be marginalised. After one, each
    error is standardised by the deviation that the whitener's Kalman filter predicts.

    Parameters
    ----------
    whitener : AR
    inner : AR or HFHMM
        The model of the errors.
    scale_memory : int
        If not 0, each channel's errors are also divided by their standard deviation over about
        this many past samples.
    """

    kind = "whitened"
    marginalises = True

    def __init__(self, whitener: AR, inner: Model, scale_memory: int = 0) -> None:
        super().__init__()
        if not isinstance(whitener, AR) or type(inner) not in _INNER_KINDS.values():
            raise StreamdetError("whitener must be an AR model, and inner an AR model or an HFHMM")
        if whitener.channels != inner.channels:
            raise StreamdetError("the whitener and the inner model differ in number of channels")
        if not (scale_memory == 0 or 2 <= scale_memory <= 10**9):
            raise StreamdetError(f"scale_memory must be 0, or 2 to 1e9, not {scale_memory}")
        self.scale_memory = int(scale_memory)
        self.whitener, self.inner = whitener.drop_correlations(), inner
        self.channels = inner.channels
        self.states: int = getattr(inner, "states", 1)
        self.memory = whitener.memory + inner.memory
        self.settling = whitener.settling + inner.settling
        self._scale_start = inner.state_size + whitener.state_size
        self.state_size = self._scale_start + (self.channels + 1) * (scale_memory > 0)

    def __repr__(self) -> str:
        scale = f", scale_memory={self.scale_memory}" if self.scale_memory else ""
        return f"Whitened({self.whitener}, {self.inner}{scale})"

    def transform(self, samples: Floats) -> tuple[Floats, Floats]:
        """The inner model's input for a recording, and the log Jacobians."""
        table = np.zeros((1, self.state_size))
        offsets, excess = make_single_offsets(samples), np.zeros(len(samples))
        return self._transform(table, SINGLE_ROW, offsets, samples, excess)

    def _transform(
        self, table: Floats, rows: Ints, offsets: Ints, samples: Floats, excess: Floats
    ) -> tuple[Floats, Floats]:
        column = self.inner.state_size
        values, jacobians = self.whitener.whiten(table, column, rows, offsets, samples, excess)
        if self.scale_memory:
            rate, batch = 1 / self.scale_memory, (rows, offsets, values)
            call(running_scale.apply_scale, rate, table, self._scale_start, *batch, jacobians)
        return values, jacobians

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
        # Without an array for the excess, the whitener would mask the residuals that are not valid.
        whitener_excess = excess if len(excess) else np.zeros(len(samples))
        innovations, jacobians = self._transform(table, rows, offsets, samples, whitener_excess)
        call(self.inner.advance_with_excess, table, rows, offsets, innovations, scores, excess)
        call(np.add, scores, jacobians, scores)

    def _split_state(self, state: Floats) -> tuple[Floats, Floats]:
        return state[: self.inner.state_size], state[self.inner.state_size : self._scale_start]

    def draw(self, state: Floats, samples: Floats, generator: np.random.Generator) -> None:
        (inner, outer), innovations = self._split_state(state), np.empty(samples.shape)
        self.inner.draw(inner, innovations, generator)
        if self.scale_memory:
            scales = state[self._scale_start :]
            running_scale.invert_scale(1 / self.scale_memory, scales, innovations)
        self.whitener.draw_from_noise(outer, samples, generator, innovations)

    def forecast(self, state: Floats, sample: Floats) -> Mixture:
        inner, outer = self._split_state(state)
        weights, means, covariances = self.inner.forecast(inner, sample)
        _, (centre,), (covariance,) = self.whitener.forecast(outer, sample)
        scale = np.sqrt(np.diagonal(covariance))
        if self.scale_memory:
            scale = scale * np.sqrt(1 + state[self._scale_start :][: self.channels])
        return Mixture(weights, centre + means * scale, covariances * np.outer(scale, scale))

    def arrays(self) -> dict[str, NDArray[Any]]:
        parts = nest("whitener", self.whitener.arrays())
        parts |= nest(self.inner.kind, self.inner.arrays())
        return parts | {"scale_memory": np.array(self.scale_memory)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        inner = [
            (kind, part) for name, kind in _INNER_KINDS.items() if (part := unnest(name, arrays))
        ]
        if len(inner) != 1:
            raise StreamdetError(f"a whitened model needs one inner model, not {len(inner)}")
        (kind, part), whitener = inner[0], AR.from_arrays(unnest("whitener", arrays))
        return cls(whitener, kind.from_arrays(part), arrays["scale_memory"].item())
