"""The interface of payload formats, and their result types. See docs/payloads.md."""

from collections.abc import Iterable

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from streamdet.errors import BadMessage

MAX_PAYLOAD = 2**25
"""The default limit in bytes. Sources enforce it, before they copy a payload."""
MAX_NAME = 1024
MAX_INDEX = 2**52  # positions are kept in float64
MAX_TIME = 1e18

FLAT = 0
INTERLEAVED = -1
MISSING = -2  # one missing sample, of any channel count
UNKNOWN_FOLD = -1.0  # a local time in an unknown time zone


class Message(msgspec.Struct, gc=False, omit_defaults=True):
    """Consecutive samples of one stream."""

    stream: str
    values: bytes
    """The numbers, as native float64."""
    width: int
    """The row length if the sender sent rows, or else FLAT, INTERLEAVED or MISSING."""
    index: int | None
    time: float | None
    fold: float = 0.0
    """If `time` is from a local time that occurs twice, the seconds until its second occurrence."""
    channels: tuple[str, ...] = ()
    """The name of each number in a row, if the source has names."""
    arrival_time: float = 0.0
    """The Unix time at which the engine read it, if it then had to wait. Otherwise 0."""

    @classmethod
    def of(
        cls, stream: str, samples: ArrayLike, *, index: int | None = None, time: float | None = None
    ) -> Message:
        """Build a message from an array.

        Parameters
        ----------
        stream : str
        samples : array_like of shape (T,) or (T, channels)
            NaN and None are missing values.
        index, time : optional
            The index and the Unix time of the first sample.
        """
        array = np.asarray(samples, np.float64)
        return cls(stream, array.tobytes(), array.shape[1] if array.ndim > 1 else FLAT, index, time)


class Reading(msgspec.Struct, gc=False):
    """One number, which the source's `channels` may join with others into a sample."""

    stream: str
    value: float
    """NaN is missing."""
    channel: str = ""
    time: float | None = None
    """Unix time, in seconds."""
    fold: float = 0.0
    """As in `Message`."""


Decoded = Message | Reading | BadMessage


class Format(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A payload format. A subclass's fields are the keys that it adds to a [[source]] table.

    It may check them in `__post_init__`, by raising ValueError.
    """

    def read(self, topic: str, payload: bytes) -> Iterable[Decoded]:
        """Decode a payload. The caller validates names, times and indices.

        Parameters
        ----------
        topic : str
            The stream name, if the source knows it, or else empty.
        payload : bytes

        Returns
        -------
        iterable of Message, Reading or BadMessage
            In order, and empty for an unrelated payload. A BadMessage replaces an invalid part;
            raise it to reject the whole payload.
        """
        raise NotImplementedError
