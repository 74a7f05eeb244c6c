"""Keeps chunks that a stream has overtaken by more than a `ReorderBuffer` allows.

A sender that reconnects may send a new message ahead of its whole queue. Such a chunk cannot be
told from one with a corrupt index, so it never causes a gap, and is scored only if the stream
supplies no other samples for its index.
"""

from bisect import bisect_left, insort
from operator import attrgetter

from streamdet.engine.alignment.ordering import WINDOW, Action, Actions, Chunk, ReorderBuffer

MAX_EARLY_CHUNKS = 256  # per stream
MAX_EARLY_DISTANCE = 2**17  # in messages; twice the number of MQTT packet ids

_get_index = attrgetter("index")


class EarlyChunks:
    """Wraps the operations of `buffer`, and updates `chunks`, sorted by index, in place."""

    def __init__(self, buffer: ReorderBuffer, chunks: list[Chunk]) -> None:
        self._buffer, self._chunks = buffer, chunks

    def admit(self, chunk: Chunk, matches_tail: bool | None) -> Actions:
        buffer = self._buffer
        if chunk.index > buffer.next_index and len(buffer.held or ()) >= WINDOW:
            self._fill_gaps()
        yield from self._retain_strays(buffer.admit(chunk, matches_tail))
        yield from self._release_due(has_timed_out=False)

    def release_held(self, is_final: bool = False) -> Actions:
        self._fill_gaps()
        yield from self._retain_strays(self._buffer.release_held(is_final))
        yield from self._release_due(has_timed_out=True)

    def drop_all(self) -> Actions:
        while self._chunks:
            yield Action.STRAY, self._chunks.pop()

    def _fill_gaps(self) -> None:
        """Return to the buffer the chunks within the gaps that it is about to skip."""
        if held := self._buffer.held:
            count = bisect_left(self._chunks, held[-1].index, key=_get_index)
            for chunk in self._chunks[:count]:
                if chunk.index > self._buffer.next_index:
                    self._chunks.remove(chunk)
                    insort(held, chunk, key=_get_index)

    def _retain_strays(self, actions: Actions) -> Actions:
        for action, chunk in actions:
            if action is Action.RESTART:
                yield from self.drop_all()
            distance = chunk.index - self._buffer.next_index
            if action is not Action.STRAY or distance > MAX_EARLY_DISTANCE * chunk.count:
                yield action, chunk
            elif chunk not in self._chunks:
                insort(self._chunks, chunk, key=_get_index)
                if len(self._chunks) > MAX_EARLY_CHUNKS:
                    yield Action.STRAY, self._chunks.pop()

    def _release_due(self, has_timed_out: bool) -> Actions:
        """Drop passed chunks. Accept a due one once a later message has arrived, or at timeout."""
        buffer, chunks = self._buffer, self._chunks
        while chunks and chunks[0].index <= buffer.next_index:
            if chunks[0].index < buffer.next_index:
                yield Action.STRAY, chunks.pop(0)
            elif has_timed_out or (buffer.held and buffer.held[-1].index > buffer.next_index):
                yield from self._retain_strays(buffer.admit(chunks.pop(0)))
            else:
                return
