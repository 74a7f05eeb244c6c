"""Rolls back a failed attempt to score some streams."""

from collections.abc import Collection

import msgspec
from msgspec.structs import replace

from streamdet.engine.processing.state_table import StreamState
from streamdet.engine.processing.stream_table import StreamTable


class Savepoint:
    def __init__(self, table: StreamTable, names: Collection[str]) -> None:
        self._table, self._names, states = table, names, table.states
        streams = [stream for name in names if (stream := states.streams.get(name))]
        self._row_indexes = [stream.row for stream in streams]
        # Encoding is the cheapest deep copy. Held chunks are large and never change.
        self._held = {stream.name: stream.held.copy() for stream in streams if stream.held}
        self._early = {stream.name: stream.early.copy() for stream in streams if stream.early}
        self._encoded_streams = msgspec.msgpack.encode(
            [replace(s, held=None, early=None) if s.held or s.early else s for s in streams]
        )
        self._values = [a.take(self._row_indexes, 0) for a in (*states.tables, states.is_silent)]
        self._deadlines = table.save_deadlines(names)

    def roll_back(self) -> bool:
        """Restore the streams. False if the attempt has changed more than was saved."""
        table, states = self._table, self._table.states
        have_arrays_grown = len(states.by_row) <= len(states.page)
        if not (have_arrays_grown and table.restore_deadlines(self._names, self._deadlines)):
            return False
        table.scorer.discard_pending()
        streams = msgspec.msgpack.decode(self._encoded_streams, type=list[StreamState])
        for name in set(self._names).difference(stream.name for stream in streams):
            if new_stream := states.streams.get(name):
                for observer in table.scorer.observers:
                    observer.forget_stream(table.detector.name, name)
                table.rates.reset_stream(new_stream)
                states.remove(new_stream)
        for saved in streams:
            saved.held, saved.early = self._held.get(saved.name), self._early.get(saved.name)
            states.streams[saved.name] = states.by_row[saved.row] = saved
            states.update_flags(saved)
            table.rates.update_status(saved)
        for array, values in zip((*states.tables, states.is_silent), self._values, strict=True):
            array[self._row_indexes] = values
        return True
