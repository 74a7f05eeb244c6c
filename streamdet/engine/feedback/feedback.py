"""Takes operators' requests, and keeps the engine's tables and sinks in line with the decisions."""

import asyncio
import logging
import secrets
import time
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Annotated, Any, Literal, Protocol

import msgspec

from streamdet.detection.events import Event
from streamdet.engine.counters import EngineCounters
from streamdet.engine.delivery.dispatcher import Dispatcher
from streamdet.engine.feedback.decisions import Decision, DecisionStore, Scope
from streamdet.engine.feedback.muting import Muter
from streamdet.engine.feedback.recordings import build_recording
from streamdet.engine.feedback.revisions import DetectorUpdater, Reviser
from streamdet.engine.history.history import History, NotFoundError
from streamdet.engine.history.records import Episode
from streamdet.engine.history.samples import CONTEXT_SAMPLES
from streamdet.engine.processing.stream_table import StreamTable
from streamdet.errors import StreamdetError
from streamdet.transports.payloads import Message

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_MAX_MUTE_SECONDS = 366 * 86_400
_MAX_OTHER_EPISODES = 10_000  # of the stream, among which the preceding ones are sought


class _EpisodeRequest(msgspec.Struct, tag_field="action", forbid_unknown_fields=True):
    episode: Annotated[str, msgspec.Meta(min_length=1)]


class Acknowledge(_EpisodeRequest, tag="acknowledge"):
    pass


class Accept(_EpisodeRequest, tag="accept"):
    scope: Scope = "stream"


class Name(_EpisodeRequest, tag="name"):
    label: Annotated[str, msgspec.Meta(min_length=1, max_length=100)]
    scope: Scope = "stream"


class _StreamRequest(msgspec.Struct, tag_field="action", forbid_unknown_fields=True):
    stream: str


class Mute(_StreamRequest, tag="mute"):
    seconds: Annotated[float, msgspec.Meta(gt=0, le=_MAX_MUTE_SECONDS)]


class Retire(_StreamRequest, tag="retire"):
    pass


type Request = Acknowledge | Accept | Name | Mute | Retire


class TableOwner(Protocol):
    tables: list[StreamTable]
    counters: EngineCounters
    dispatcher: Dispatcher

    def edit_tables(self) -> AbstractAsyncContextManager[None]:
        """Within it, `tables` may be replaced and their streams changed."""


class Feedback:
    def __init__(
        self,
        engine: TableOwner,
        history: History,
        store: DecisionStore,
        update_detector: DetectorUpdater | None,
    ) -> None:
        self._engine, self._history, self.store = engine, history, store
        self.reviser = Reviser(store, update_detector, engine.counters)
        self.muter, self._lock = Muter(store.withheld), asyncio.Lock()
        self.retired_streams: set[str] = set()
        self._select_streams()

    def route_events(self, events: Sequence[Event]) -> Sequence[Event]:
        """Record `events`, and return those for the sinks."""
        self._history.add_events(events)
        return self.muter.select_events(events)

    def select_messages(self, messages: Sequence[Message]) -> Sequence[Message]:
        retired = self.retired_streams
        return [x for x in messages if x.stream not in retired] if retired else messages

    async def decide(self, request: Request) -> Decision:
        async with self._lock:
            if isinstance(request, _StreamRequest):
                decision = self._create_stream_decision(request)
            else:
                episode = await self._history.find_episode(request.episode)
                if isinstance(request, Acknowledge):
                    await self._history.set_acknowledged(episode, True)
                    fields: dict[str, Any] = {"stream": episode.start.stream, "episode": episode.id}
                    return Decision(id=episode.id, action="acknowledge", time=time.time(), **fields)
                decision = await self._learn_episode(episode, request)
            subject = decision.action, decision.stream, None
            kept = [x for x in self.store.decisions if (x.action, x.stream, x.episode) != subject]
            self._save([*kept, decision])
            log.info("feedback %s: %s on %a", decision.id, decision.action, decision.stream)
            await self._apply_decisions()
        return decision

    async def undo(self, decision_id: str) -> None:
        """An episode's id undoes its acknowledgement."""
        async with self._lock:
            kept = [x for x in self.store.decisions if x.id != decision_id]
            if len(kept) < len(self.store.decisions):
                self._save(kept)
                log.info("feedback %s is undone", decision_id)
                return await self._apply_decisions()
            try:
                episode = await self._history.find_episode(decision_id)
            except NotFoundError:
                raise NotFoundError(f"no decision or episode has the id {decision_id!r}") from None
            await self._history.set_acknowledged(episode, False)

    async def synchronise(self) -> None:
        async with self._lock:
            await self._apply_decisions()

    async def synchronise_periodically(self) -> None:
        """Mutes end, and streams that decisions apply to come and go."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            await self.synchronise()

    def save_withheld(self) -> None:
        if self.muter.has_changed:
            try:
                self._save(self.store.decisions)
            except StreamdetError as error:
                self._engine.counters.report_trouble("failed writes", str(error))

    def _create_stream_decision(self, request: Mute | Retire) -> Decision:
        name, now = request.stream, time.time()
        if not any(name in table.states.streams for table in self._engine.tables):
            raise NotFoundError(f"the engine has no stream named {name!r}")
        if isinstance(request, Retire):
            return Decision(id=_create_id(), action="retire", time=now, stream=name)
        until = now + request.seconds
        return Decision(id=_create_id(), action="mute", time=now, stream=name, until=until)

    async def _learn_episode(self, episode: Episode, request: Accept | Name) -> Decision:
        if earlier := next((x for x in self.store.decisions if x.episode == episode.id), None):
            raise StreamdetError(
                f"episode {episode.id} has the decision {earlier.id}; undo it first"
            )
        # The samples from the recovery to the `end` event are normal, and show that it ended.
        end = episode.end
        after = (
            min(end.index - end.onset, CONTEXT_SAMPLES) if end and end.reason == "recovered" else 0
        )
        series, stretch = await self._history.read_episode(episode, after=after)
        is_within = stretch.positions >= episode.onset.position
        if not (stretch.is_exact & is_within & (stretch.positions < episode.end_position)).any():
            remainder = "only coarse values" if len(stretch.times) else "no samples"
            raise StreamdetError(f"the history has {remainder} of episode {episode.id}")
        action: Literal["accept", "name"] = "name" if isinstance(request, Name) else "accept"
        decision = Decision(
            id=_create_id(),
            action=action,
            time=time.time(),
            stream=series.stream,
            episode=episode.id,
            detector=series.detector,
            scope=request.scope,
            label=request.label if isinstance(request, Name) else None,
            channels=series.channels,
            rate=series.rate,
        )
        tables = (x for x in self._engine.tables if x.is_scoring)
        if not (
            table := next(
                (x for x in tables if decision.applies_to(x.detector, series.stream)), None
            )
        ):
            raise StreamdetError(
                f"the episode's detector, {series.detector!r}, is no longer in use"
            )
        episodes = await self._history.read_episodes(series.stream, _MAX_OTHER_EPISODES)
        others = [x for x in episodes if x.series_id == series.id and x.id != episode.id]
        detector = await asyncio.to_thread(self.reviser.build_stream_detector, table, series.stream)
        samples, span = await asyncio.to_thread(build_recording, stretch, episode, others, detector)
        decision = msgspec.structs.replace(decision, span=span)
        await asyncio.to_thread(self.store.save_samples, decision, samples)
        await asyncio.to_thread(self.reviser.try_decision, table, decision)
        await self._history.set_acknowledged(episode, True)
        return decision

    def _save(self, decisions: list[Decision]) -> None:
        current = [x for x in decisions if x.is_in_force]
        self.store.save(current, self.muter.list_withheld())
        self.muter.has_changed = False

    def list_decisions(self) -> list[Decision]:
        return [x for x in self.store.decisions if x.is_in_force]

    def _select_streams(self) -> None:
        decisions = self.list_decisions()
        self.muter.muted_streams = {x.stream for x in decisions if x.action == "mute"}
        self.retired_streams = {x.stream for x in decisions if x.action == "retire"}

    async def _apply_decisions(self) -> None:
        engine = self._engine
        self._select_streams()
        for table in engine.tables:
            if self.retired_streams & table.states.streams.keys():
                await self._drop_retired_streams()
                break
        engine.dispatcher.deliver(self.muter.release_events())
        self.save_withheld()
        while move := next(self.reviser.find_moves(engine.tables), None):
            await asyncio.to_thread(self.reviser.prepare_move, move)
            async with engine.edit_tables():
                # A reload may have replaced the tables meanwhile.
                if move == next(self.reviser.find_moves(engine.tables), None):
                    for name in move.list_streams():
                        self._history.samples.release_stream((move.table.detector.name, name))
                    engine.tables = self.reviser.apply_move(engine.tables, move) or engine.tables

    async def _drop_retired_streams(self) -> None:
        async with self._engine.edit_tables():
            for table in self._engine.tables:
                streams = filter(None, map(table.states.streams.get, self.retired_streams))
                self._engine.dispatcher.publish(table.drop_streams(list(streams)))


def _create_id() -> str:
    return f"f{secrets.token_hex(4)}"
