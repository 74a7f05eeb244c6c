"""From what users pass to what kernels take."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from streamdet.arrays import Bools, Floats, Ints
from streamdet.errors import StreamdetError

SINGLE_ROW = np.zeros(1, np.int64)


def make_single_offsets(samples: Floats) -> Ints:
    """The offsets of a batch that is one stream."""
    return np.array((0, len(samples)), np.int64)


def find_complete(samples: Floats) -> Bools:
    """Which samples have every channel."""
    return np.asarray(np.isfinite(samples).all(1))


def find_contiguous(known: Bools, count: int) -> Bools:
    """Which samples are known, and follow `count` known samples."""
    positions = np.arange(len(known))
    return np.asarray(positions - np.maximum.accumulate(np.where(known, -1, positions)) > count)


PLAIN_TYPES = float, np.ndarray
"""Testing for these first saves the cost of `is_labelled` on each small chunk."""


def is_labelled(values: object) -> bool:
    """Whether `values` is a DataFrame, a Series or a Recording, which may have names and times."""
    return hasattr(values, "iloc") or hasattr(values, "rate_estimate")


def as_samples(values: ArrayLike, channels: int | None = None) -> Floats:
    """A contiguous (samples, channels) array of float64, with NaN for None and masked values.

    A complex number is two channels. Where several `channels` are expected, a flat list is one row.
    """
    array: Any = values if type(values) is np.ndarray else _as_array(values)
    if array.ndim > 2:
        raise StreamdetError(f"samples must be (T,) or (T, channels), not {array.shape}")
    if array.dtype.kind == "c":
        pairs = np.ascontiguousarray(array, np.complex128)
        flat_row = pairs.ndim == 1 and channels not in (None, 2)
        array = (pairs[:, None] if pairs.ndim == 1 and not flat_row else pairs).view(np.float64)
    elif array.dtype.kind not in "fiubO":
        raise StreamdetError(f"samples must be numbers, not {array.dtype}")
    if array.dtype != np.float64 or not array.flags.carray:
        array = _as_array(array, np.float64)
    if array.ndim < 2:
        is_row = channels not in (None, 1) and array.size > 0
        array = array.reshape(-1, array.size if is_row else channels or 1)
    if channels is not None and array.shape[1] != channels:
        raise StreamdetError(
            f"expected {channels} channel(s) per sample, but these samples have {array.shape[1]}"
        )
    return array  # type: ignore[no-any-return]


def _as_array(values: Any, dtype: Any = None) -> Any:
    try:
        if hasattr(values, "iloc") and np.asarray(values).dtype == object:  # pd.NA is not a float.
            values = values.astype(object).where(values.notna(), np.nan)
        elif isinstance(values, np.ma.MaskedArray):
            values = np.where(np.ma.getmaskarray(values), np.nan, values.data)
        return np.array(values, dtype, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise StreamdetError(f"samples must be numbers, in rows of equal length: {error}") from None
