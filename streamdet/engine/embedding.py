"""The engine embedded in an asyncio program. See docs/guides/use-from-python.md."""

import asyncio
import os
from collections import deque
from collections.abc import AsyncIterator, Mapping
from copy import copy
from pathlib import Path
from typing import Any, Self

import msgspec
from numpy.typing import ArrayLike

from streamdet.detection.detector import Detector
from streamdet.detection.events import Event
from streamdet.engine import loop
from streamdet.engine.config.schema import Config, DetectorBinding
from streamdet.engine.config_loader import parse_config, read_toml
from streamdet.engine.delivery.outbox import MAX_HEALTH_BACKLOG
from streamdet.engine.feedback.revisions import DetectorUpdater
from streamdet.errors import StreamdetError
from streamdet.publisher import build_message
from streamdet.transports.contract import ALONE, BATCH_BYTES, Delivery, Host, Settings, Sink, Source
from streamdet.transports.filtering import HEALTH_KINDS

_ADDRESS = "this program"
_MAX_UNREAD_EVENTS = 10_000  # per queue; further events wait in the journal


class _QueueSource(Source):
    settings_type, address = Settings, _ADDRESS

    def open(self, host: Host = ALONE) -> None:
        self._deliveries: list[Delivery] = []
        self._queued_bytes, self._has_data, self._drained = 0, asyncio.Event(), asyncio.Event()
        self.max_bytes, self.is_open = host.max_bytes, True

    async def put(self, payload: bytes) -> None:
        while self.is_open and self._queued_bytes >= BATCH_BYTES:
            self._drained.clear()
            await self._drained.wait()
        if not self.is_open:
            raise StreamdetError("the engine has stopped")
        self._deliveries.append((None, payload))
        self._queued_bytes += len(payload)
        self._has_data.set()

    async def wait(self) -> None:
        await self._has_data.wait()

    def drain(self) -> list[Delivery]:
        deliveries, self._deliveries, self._queued_bytes = self._deliveries, [], 0
        self._has_data.clear()
        self._drained.set()
        return deliveries

    def close(self) -> None:
        self.is_open = False
        self._drained.set()

    stop = close


class _QueueSink(Sink):
    """Queues events for `Engine.events`, with the same priority rule as `Outbox`."""

    settings_type, address, is_cancellable = Settings, _ADDRESS, True

    def __init__(self) -> None:
        super().__init__(Settings())
        self._detections: deque[tuple[int, Event]] = deque()  # (send index, event)
        self._health_events: deque[tuple[int, Event]] = deque()
        self._send_count = 0
        self._changed, self._is_closed, self._is_bounded = asyncio.Event(), False, True

    def open(self, host: Host = ALONE) -> None:
        self._is_closed = False

    def remove_limit(self) -> None:
        """Accept all events: a caller that is awaiting shutdown cannot read any."""
        self._is_bounded = False
        self._changed.set()

    async def send(self, payload: bytes) -> None:
        event = msgspec.json.decode(payload, type=Event)
        unread = self._health_events if event.event in HEALTH_KINDS else self._detections
        while self._is_bounded and len(unread) >= _MAX_UNREAD_EVENTS:
            await self._wait_for_change()
        unread.append((self._send_count, event))
        self._send_count += 1
        self._changed.set()

    async def read(self) -> AsyncIterator[Event]:
        while (unread := self._find_oldest_queue()) or not self._is_closed:
            if self._detections and len(self._health_events) > MAX_HEALTH_BACKLOG:
                unread = self._detections
            if unread:
                self._changed.set()
                yield unread.popleft()[1]
            else:
                await self._wait_for_change()

    def _find_oldest_queue(self) -> deque[tuple[int, Event]] | None:
        queues = filter(None, (self._detections, self._health_events))
        return min(queues, key=lambda queue: queue[0][0], default=None)

    def unconfirmed(self) -> int:
        unread = self._find_oldest_queue()
        return self._send_count - unread[0][0] if unread else 0

    async def close(self, timeout: float | None) -> bool:
        """Unread events remain readable, so they count as delivered."""
        self._is_closed = True
        self._changed.set()
        return True

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


class Engine:
    """An engine that runs inside an `async with` block, and drains its queues on exit.

    It installs no signal handler, and keeps state only if the config has [state].

    Parameters
    ----------
    config : path or dict, optional
        A config file, or its tables.
    detectors : dict of str to Detector, optional
        Additional detectors, by name. Each is applied to every stream.
    events : bool, optional
        Whether `events()` receives events. By default, only if the config has no sink.
    workers : int
        The number of scoring threads.
    update_detector : callable, optional
        `streamdet_tools.update_detector`, which lets operators accept and name episodes.
    """

    def __init__(
        self,
        config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        *,
        detectors: Mapping[str, Detector] | None = None,
        events: bool | None = None,
        workers: int = 1,
        update_detector: DetectorUpdater | None = None,
    ) -> None:
        path = None
        if isinstance(config, str | os.PathLike):
            tables, location, directory = read_toml(path := Path(config)), str(path), path.parent
        elif config is None or isinstance(config, Mapping):
            tables, location, directory = dict(config or {}), "config", Path()
        else:
            raise StreamdetError("`config` must be a path or a dict; pass detectors in `detectors`")
        detectors = detectors or {}
        if not isinstance(detectors, Mapping) or not all(
            isinstance(detector, Detector) for detector in detectors.values()
        ):
            raise StreamdetError('`detectors` must be a dict: {"pump": streamdet.load(path)}')
        self._source, self._sink = _QueueSource(Settings(format="msgpack")), _QueueSink()
        self._has_event_sink = "sink" not in tables if events is None else events
        bindings = []
        for name, detector in detectors.items():
            bindings.append(DetectorBinding(named_detector := copy(detector)))
            named_detector.name = name
        sinks: dict[str, Sink] = {_ADDRESS: self._sink} if self._has_event_sink else {}
        base = Config({_ADDRESS: self._source}, bindings, sinks)
        parsed = parse_config(tables, location, directory.absolute(), base, path)
        self._engine = loop.Engine(parsed, workers, update_detector)
        self._run_task: asyncio.Task[None] | None = None

    @property
    def url(self) -> str | None:
        """The URL of the live page, or None if the config has no [http]."""
        return self._engine.url

    @property
    def addresses(self) -> list[str]:
        """The addresses of the config's sources, with system-assigned ports resolved."""
        return [s.address for s in self._engine.config.sources.values() if s is not self._source]

    @property
    def counts(self) -> dict[str, int]:
        """The work and trouble counters, by the names used in the log."""
        return dict(self._engine.counters.counts)

    async def __aenter__(self) -> Self:
        if self._run_task:
            raise StreamdetError("an Engine can run only once; create another")
        self._run_task = asyncio.create_task(self._engine.run())
        ready = asyncio.create_task(self._engine.ready.wait())
        try:
            await asyncio.wait([self._run_task, ready], return_when=asyncio.FIRST_COMPLETED)
        finally:
            if not ready.done():  # startup failed or was cancelled
                ready.cancel()
                await self.__aexit__()
        return self

    async def __aexit__(self, *_: object) -> None:
        assert self._run_task
        self._engine.stop()
        self._sink.remove_limit()
        await asyncio.shield(self._run_task)

    async def send(
        self,
        stream: str,
        samples: ArrayLike,
        *,
        index: int | None = None,
        time: float | None = None,
    ) -> None:
        """Append samples to a stream. Waits while the engine's input queue is full.

        Parameters
        ----------
        stream : str
            The stream's name.
        samples : array_like, shape (T,) or (T, channels)
        index : int, optional
            The index of the first sample. By default, the samples follow the previous ones.
        time : float, optional
            The Unix time of the first sample, in seconds.
        """
        self._check_started()
        message, _ = build_message(stream, samples, index, time)
        if len(payload := msgspec.msgpack.encode(message)) > self._source.max_bytes:
            raise StreamdetError(f"{len(payload)} bytes exceed [limits] `message_bytes`")
        await self._source.put(payload)

    def events(self) -> AsyncIterator[Event]:
        """Iterate over events, each once, until the engine has stopped and all have been read."""
        self._check_started()
        if not self._has_event_sink:
            raise StreamdetError("the config has its own sinks; pass events=True to use events()")
        return self._sink.read()

    def _check_started(self) -> None:
        if not self._engine.ready.is_set():
            raise StreamdetError("use the engine inside `async with`")
