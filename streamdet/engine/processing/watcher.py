"""The engine's processing of one stream, for a host that transports messages and stores state.

It does no I/O and reads no clock. `now` is the caller's, in seconds from any fixed origin.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from streamdet.detection.detector import Detector
from streamdet.detection.events import Event
from streamdet.engine.config.limits import Limits
from streamdet.engine.config.schema import DetectorBinding
from streamdet.engine.counters import EngineCounters
from streamdet.engine.ingest.decoder import Decoder
from streamdet.engine.processing.state_table import StreamState
from streamdet.engine.processing.stream_table import StreamTable
from streamdet.errors import StreamdetError
from streamdet.registry import Registry
from streamdet.transports.building import build_transport
from streamdet.transports.contract import Settings, Source
from streamdet.transports.payloads import MAX_PAYLOAD, Message

VERSION = 2  # the first byte of a state


class _TroubleLog(EngineCounters):
    def __init__(self) -> None:
        super().__init__()
        self._troubles: list[Watcher.Trouble] = []

    def report_trouble(self, kind: str, cause: str, count: int = 1) -> None:
        self._troubles.append(Watcher.Trouble(kind, cause, count))

    def drain(self) -> list[Watcher.Trouble]:
        troubles, self._troubles = self._troubles, []
        return troubles


class _SavedState(msgspec.Struct, array_like=True):
    key: str
    stream: StreamState
    deadline: float
    row: bytes


class _StubSource(Source):
    """A stub source that supplies a format to the decoder. It is never opened."""

    settings_type, address = Settings, "the payload"

    def _raise_unsupported(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError

    open = wait = drain = close = _raise_unsupported


class Watcher:
    """Orders and scores one stream's messages, with the engine's events and ids.

    Parameters
    ----------
    detector : the detector that scores the stream.
    stream : the stream's name.
    state : the result of `save`, or None for a new stream. Another detector's state is dropped,
        and its open episode ends.
    wait : the seconds for which an out-of-order message is held for earlier ones.
    """

    class Trouble(NamedTuple):
        """A loss or fault that the engine would count and log."""

        kind: str
        cause: str
        amount: int

    def __init__(
        self, detector: Detector, stream: str, state: bytes | None = None, *, wait: float = 1.0
    ) -> None:
        self.stream, self._trouble_log = stream, _TroubleLog()
        self._table = StreamTable(
            DetectorBinding(detector), self._trouble_log, Limits(reorder_seconds=wait)
        )
        self._end_events: list[Event] = []
        if state:
            self._restore_state(state)

    @property
    def deadline(self) -> float:
        """The time at which to call `stop_waiting`, or infinity if no message is held."""
        return self._table.get_deadline(self.stream)

    def take(self, messages: Iterable[Message], now: float = 0.0) -> list[Event]:
        """Score `messages`, from a `reader` and in arrival order, and return their events."""
        messages = list(messages)
        if others := {message.stream for message in messages} - {self.stream}:
            raise StreamdetError(f"this watches {self.stream!r}, and was given {min(others)!r}")
        return self._prepend_end_events(self._table.process(messages, now))

    def stop_waiting(self, now: float | None = None) -> list[Event]:
        """Score the held messages whose deadline has passed, or all of them if `now` is None."""
        table = self._table
        return self._prepend_end_events(table.flush() if now is None else table.stop_waiting(now))

    def expire(self) -> list[Event]:
        """Score the held messages, end the open episode, and drop the stream's state."""
        streams = list(self._table.states.streams.values())
        return self._prepend_end_events(self._table.drop_streams(streams))

    def troubles(self) -> list[Watcher.Trouble]:
        """Return the kind, cause and amount of each loss or fault since the last call."""
        return self._trouble_log.drain()

    def save(self) -> bytes | None:
        """Return the stream's state, including held messages, or None if it has none."""
        states = self._table.states
        if (stream := states.streams.get(self.stream)) is None:
            return None
        row = np.concatenate([table[stream.row] for table in states.tables], dtype="<f8")
        saved = _SavedState(self._table.key, stream, self.deadline, row.tobytes())
        return bytes([VERSION]) + msgspec.msgpack.encode(saved)

    @staticmethod
    def reader(
        format: str, **keys: Any
    ) -> Callable[[str | None, bytes], tuple[list[Message], list[Watcher.Trouble]]]:
        """Create a decoder for one payload format.

        Parameters
        ----------
        format : the name of a payload format.
        **keys : other keys of a [[source]] table.

        Returns
        -------
        A function from a topic and a payload to the validated messages and the troubles.
        """
        registry = Registry[Source]("", Source, {"": _StubSource})
        source = build_transport(registry, keys | {"type": "", "format": format}, "the format")
        if source.layout.channels or source.layout.interval:
            raise StreamdetError("`channels` and `interval` join payloads, which needs the engine")
        if source.layout.hold:
            raise StreamdetError("`hold` creates samples as time passes, which needs the engine")
        decoder = Decoder(source, trouble_log := _TroubleLog(), Limits())

        def read(topic: str | None, payload: bytes) -> tuple[list[Message], list[Watcher.Trouble]]:
            if len(payload) > MAX_PAYLOAD:
                return [], [Watcher.Trouble("bad messages", f"it has over {MAX_PAYLOAD} bytes", 1)]
            messages, troubles = decoder.decode([(topic, payload)], 0.0), trouble_log.drain()
            if not messages and all(each.kind == "ignored messages" for each in troubles):
                cause = "the format finds nothing in it"
                troubles = [Watcher.Trouble("ignored messages", cause, 1)]
            return messages, troubles

        return read

    def _restore_state(self, state: bytes) -> None:
        subject, table = f"the state of stream {self.stream!r}", self._table
        if not 1 <= state[0] <= VERSION:
            raise StreamdetError(
                f"{subject} has format version {state[0]}, and this streamdet reads up to {VERSION}"
            )
        try:
            saved = msgspec.msgpack.decode(state[1:], type=_SavedState)
        except msgspec.DecodeError as error:
            raise StreamdetError(f"{subject} is damaged: {error}") from None
        if saved.stream.name != self.stream:
            raise StreamdetError(f"{subject} is that of {saved.stream.name!r}")
        if not (layout := table.find_saved_layout(saved.key, state[0])):
            held_count = len(saved.stream.get_buffered_chunks())
            cause = f"{subject}, with {held_count} held message(s), is another detector's"
            self._trouble_log.report_trouble("states reset", cause)
            self._end_events = saved.stream.close_open_events()
            return
        if len(saved.row) != 8 * layout.width:
            raise StreamdetError(f"{subject} does not fit {table.detector.name}")
        table.restore_stream(saved.stream, 0.0, saved.deadline)
        values = layout.convert_rows(np.frombuffer(saved.row, "<f8")[None])
        table.states.load_state([saved.stream.row], values)

    def _prepend_end_events(self, events: list[Event]) -> list[Event]:
        end_events, self._end_events = self._end_events, []
        return end_events + events
