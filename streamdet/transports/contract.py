"""The interfaces of sources and sinks. Each is built from `Settings`, a config table."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import msgspec

from streamdet.errors import StreamdetError
from streamdet.transports.filtering import EventFilter
from streamdet.transports.layout import Layout
from streamdet.transports.payloads import ENCODINGS, FORMATS, MAX_PAYLOAD, Format

log = logging.getLogger(__name__)

type Delivery = tuple[str | None, bytes]
"""The topic, if any, and the payload."""

BATCH_MESSAGES = 1024
BATCH_BYTES = 2**19


def _log_trouble(kind: str, cause: str, count: int) -> None:
    log.warning("%s: %s", kind, cause)


def _log_refusal(payload: bytes, cause: str) -> None:
    log.warning("a payload of %d bytes was refused: %s", len(payload), cause)


class Host(NamedTuple):
    """The callbacks and parameters that a transport receives when it is opened."""

    trouble: Callable[[str, str, int], None] = _log_trouble
    """Counts and logs a loss or a fault, given its kind, cause and count. Thread-safe."""
    max_bytes: int = MAX_PAYLOAD
    """A source rejects larger payloads, and counts them as "bad messages"."""
    identity: str | None = None
    """An id that is stable across restarts. None if there are no checkpoints."""
    receipt: bytes | None = None
    """This source's receipt in the last checkpoint."""
    detectors: Callable[[], Sequence[str]] = tuple
    """Returns the current detector names."""
    episodes: Callable[[], Sequence[Any]] = tuple
    """Returns the latest event of each open episode."""
    report_refusal: Callable[[bytes, str], None] = _log_refusal
    """A sink calls it with a payload that the peer rejects permanently, and the cause. The sink
    then treats the payload as delivered. Thread-safe."""
    state_path: Path | None = None
    """The state file, if there is one. A source may keep files whose names extend its name."""
    degradations: Callable[[], Sequence[Any]] = tuple
    """Returns the latest `degraded` event of each stream that has not been restored."""
    silences: Callable[[], Sequence[Any]] = tuple
    """Returns a `silent` event for each stream that has not resumed."""
    stream_conditions: Callable[[str, Collection[str], int], Mapping[str, str | None]] = (
        lambda detector, names, limit: {}
    )
    """Given a detector, stream names and a limit, returns "silent", "warming_up" or None for each
    of those streams, and for the detector's others until there are `limit`."""


ALONE = Host()


class RetryAfterError(OSError):
    """The peer has requested a delay of `delay_seconds` before the next attempt."""

    def __init__(self, message: str, delay_seconds: float) -> None:
        super().__init__(message)
        self.delay_seconds = delay_seconds


class Settings(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    format: str = "json"

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            known = ", ".join(FORMATS.list_names())
            raise StreamdetError(f"format must be one of {known}, not {self.format!r}")


class Transport(ABC):
    """The constructor validates the settings and reads secrets. It opens no socket or output."""

    settings_type: ClassVar[type[Settings]]
    address: str
    """The address for logs. It must contain no secret."""
    connected: bool = True
    """False while the transport is known to be disconnected from its peer."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    def same_as(self, other: Transport) -> bool:
        """Whether a reload may keep this transport open instead of opening `other`."""
        return type(self) is type(other) and bool(self.settings == other.settings)

    @abstractmethod
    def open(self, host: Host = ALONE) -> None:
        """Open the socket or file without waiting for the peer. A closed transport can reopen.

        Parameters
        ----------
        host : Host
            The callbacks, limits and restored receipt to use until `close`.
        """


class Source(Transport):
    pushes_back: bool = True
    """Whether senders get backpressure while nothing is drained. If not, messages are dropped."""
    layout: Layout = Layout()

    @cached_property
    def format(self) -> Format:
        """The payload format. `build_transport` sets it and `layout` from the config table."""
        return FORMATS[self.settings.format]()

    def same_as(self, other: Transport) -> bool:
        return (
            isinstance(other, Source)
            and super().same_as(other)
            and (self.format, self.layout) == (other.format, other.layout)
        )

    async def listening(self) -> None:
        """Wait until the subscription is active, as far as the transport can detect."""

    @abstractmethod
    async def wait(self) -> None:
        """Wait until `drain` has a payload to return."""

    @abstractmethod
    def drain(self) -> list[Delivery]:
        """Remove the received payloads without blocking.

        Returns
        -------
        list of Delivery
            In order of arrival, up to about BATCH_MESSAGES items and BATCH_BYTES bytes.
        """

    def receipt(self) -> bytes | None:
        """Encode the position after the last `drain`, for a checkpoint. None if not tracked."""
        return None

    def acknowledge(self, receipt: bytes) -> None:
        """Acknowledge the messages that `receipt` covers, since its checkpoint is on disk."""

    def pressed(self) -> bool:
        """Whether the peer will soon stop sending unless messages are acknowledged."""
        return False

    def stop(self) -> None:
        """Stop receiving, if possible. `drain`, `receipt` and `acknowledge` remain usable."""

    @abstractmethod
    def close(self) -> None:
        """Send pending acknowledgements and release resources. It may block briefly."""


class Sink(Transport):
    pushes_back: ClassVar[bool] = True
    """Whether a slow receiver applies backpressure to `send`."""
    outlasts_reader: ClassVar[bool] = True
    """Whether a new reader can attach after a broken pipe. If not, the engine stops."""
    is_cancellable: ClassVar[bool] = False
    """Whether a cancelled `deliver` has sent nothing. If so, a detection can preempt a health
    event that is blocked in it."""
    default_event_kinds: ClassVar[frozenset[str] | None] = None
    """For a table without `event_kinds`. None selects every event."""
    event_filter: EventFilter = EventFilter()
    """`build_transport` sets it from the config table, and the engine applies it."""

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        if settings.format not in ENCODINGS:
            raise StreamdetError(f"a sink's format must be one of {', '.join(ENCODINGS)}")
        self.format = ENCODINGS[settings.format]

    def same_as(self, other: Transport) -> bool:
        is_same_filter = isinstance(other, Sink) and self.event_filter == other.event_filter
        return is_same_filter and super().same_as(other)

    @abstractmethod
    async def send(self, payload: bytes) -> None:
        """Send `payload`, waiting while the peer is disconnected or its queue is full.

        After an OSError the payload counts as unsent, and is retried, possibly after others.
        """

    async def deliver(self, event: Any) -> None:
        """Encode `event` and send it, with the guarantees of `send`."""
        await self.send(self.format.encode(event))

    def unconfirmed(self) -> int:
        """Count the most recent payloads or events that a process crash could still lose."""
        return 0

    def sync(self) -> None:
        """Make the confirmed payloads durable. It runs in another thread, and may block."""

    @abstractmethod
    async def close(self, timeout: float | None) -> bool:
        """Flush the pending payloads and close.

        Parameters
        ----------
        timeout : float or None
            The maximum wait in seconds. None waits indefinitely.

        Returns
        -------
        bool
            Whether all were sent. If not, `unconfirmed` counts those that may be lost.
        """
