"""A buffer for streams that get short chunks of one length, whose steps can then be replayed."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from streamdet.arrays import Floats
from streamdet.io.samples import as_samples
from streamdet.kernels.jit.call_graph import CallGraph, record_calls

_MIN_REPEATS = 3  # consecutive chunks of one length before their step is recorded
_MAX_BUFFER_SIZE = 1024  # numbers; for longer chunks the Python overhead is negligible
_EMPTY = np.zeros((0, 0))


class ChunkReplayer:
    """Holds a chunk of the stream's usual length, and the calls that a step makes on it."""

    def __init__(self, channels: int) -> None:
        self._channels, self._last_length = channels, 0
        self._repeat_count, self._min_repeats = 0, _MIN_REPEATS
        self.samples = _EMPTY
        self.calls: CallGraph = []
        self._scalar_view: Any = None  # of the buffer, if it holds one number
        self._array_type: tuple[Any, ...] = ()  # the shape and dtype of a chunk that fits it

    def __reduce__(self) -> Any:
        """A copy of a stream has other arrays, so it needs its own recording."""
        return ChunkReplayer, (self._channels,)

    def load_chunk(self, chunk: ArrayLike) -> Floats | None:
        """The samples of `chunk`, or None if they were put in the buffer.

        After None, run `calls`, or `record_step` if there are none.
        """
        if self._scalar_view is not None and isinstance(chunk, float):
            self._scalar_view[0] = chunk
            return None
        if type(chunk) is np.ndarray and (chunk.shape, chunk.dtype) == self._array_type:
            self._array_view[...] = chunk
            return None
        samples = as_samples(chunk, self._channels)
        if len(samples) == len(self.samples) > 0:
            self.samples[...] = samples
            return None
        self._repeat_count = self._repeat_count * (len(samples) == self._last_length) + 1
        self._last_length = len(samples)
        if self._repeat_count <= self._min_repeats or not 0 < samples.size <= _MAX_BUFFER_SIZE:
            return samples
        self._min_repeats *= 4  # so that lengths that keep changing cost few recordings
        self.samples, self.calls, self._repeat_count = samples.copy(), [], 0
        self._array_view: Floats = self.samples.reshape(-1) if 1 in samples.shape else self.samples
        self._scalar_view = self._array_view.data if samples.size == 1 else None
        self._array_type = self._array_view.shape, self._array_view.dtype
        return None

    def record_step[T](self, step: Callable[..., T], *arguments: Any) -> T:
        """Run a step on `samples`, and fill `calls`."""
        result, self.calls = record_calls(step, *arguments)
        return result
