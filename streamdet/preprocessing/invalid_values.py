"""Transforms that treat values which are no measurement as missing."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamdet.arrays import Bools, Floats
from streamdet.errors import StreamdetError
from streamdet.io.batch import Batch
from streamdet.kernels.jit.call_graph import call, traceable
from streamdet.kernels.jit.records import get_width
from streamdet.kernels.preprocessing import invalid_values
from streamdet.preprocessing.contract import Transform

_LARGEST = np.finfo(float).max  # stands for no limit, since files hold only finite numbers


class ValidRange(Transform):
    """Values outside their channel's range are missing.

    Parameters
    ----------
    limits : (channels, 2), the lowest and the highest valid value. Either may be infinite.
    """

    name = "valid-range"

    def __init__(self, limits: ArrayLike) -> None:
        self.limits = _parse_limits(limits, 2)
        self.channels = len(self.limits)

    @traceable
    def advance(self, table: Floats, batch: Batch, output: Floats) -> None:
        call(invalid_values.mask_out_of_range, self.limits, batch.samples, output)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {"limits": self.limits}

    def describe(self, rate: float | None) -> str:
        limits = np.where(np.abs(self.limits) < _LARGEST, self.limits, [-np.inf, np.inf])
        ranges = [f"{low:g} to {high:g}" for low, high in limits]
        return f"a valid range of {', '.join(ranges if len(set(ranges)) > 1 else ranges[:1])}"

    def find_valid_inputs(self, samples: Floats) -> Bools:
        return np.asarray((self.limits[:, 0] <= samples) & (samples <= self.limits[:, 1]))


class StuckValueMask(Transform):
    """A value that repeats for longer than in any training recording is missing.

    A likelihood ratio would otherwise give a stuck or zero-filled stretch to the broadest model.

    Parameters
    ----------
    limits : (channels, 3), the lowest and the highest recorded value, and the longest run of one
        value between them that passes. Outside them, 2 equal values pass.
    """

    name = "stuck-values"
    preserves_signal = True

    def __init__(self, limits: ArrayLike) -> None:
        self.limits = _parse_limits(limits, 3)
        self.channels = len(self.limits)
        if (self.limits[:, 2] < invalid_values.MIN_RUN_LIMIT).any():
            raise StreamdetError(f"a run limit must be at least {invalid_values.MIN_RUN_LIMIT}")
        self.state_size = get_width(invalid_values.RUN_STATE) * self.channels

    @traceable
    def advance(self, table: Floats, batch: Batch, output: Floats) -> None:
        segments = batch.rows, batch.offsets, batch.samples
        call(invalid_values.mask_stuck_runs, self.limits, table, *segments, output)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {"limits": self.limits}

    def describe(self, rate: float | None) -> str:
        return "a mask for stuck values"

    def refit(self, recordings: Sequence[Floats]) -> Self:
        """The range widens to include a new site's values."""
        samples, limits = np.concatenate(recordings), self.limits.copy()
        limits[:, 0] = np.fmin.reduce([limits[:, 0], np.fmin.reduce(samples, initial=np.inf)])
        limits[:, 1] = np.fmax.reduce([limits[:, 1], np.fmax.reduce(samples, initial=-np.inf)])
        return type(self)(limits)


def _parse_limits(limits: ArrayLike, width: int) -> Floats:
    parsed = np.clip(np.array(limits, float, order="C"), -_LARGEST, _LARGEST)
    if parsed.ndim != 2 or parsed.shape[1] != width:
        raise StreamdetError(f"limits must be (channels, {width}); got shape {parsed.shape}")
    if np.isnan(parsed).any() or (parsed[:, 0] > parsed[:, 1]).any():
        raise StreamdetError(f"each range must have low <= high; got {parsed[:, :2].tolist()}")
    return np.asarray(parsed)
