"""The engine attributes that monitoring uses, so that it need not import the main loop."""

import asyncio
from typing import Protocol

from streamdet.engine.checkpoint.checkpointer import Checkpointer
from streamdet.engine.config.schema import Config
from streamdet.engine.counters import EngineCounters
from streamdet.engine.delivery.dead_letters import DeadLetterStore
from streamdet.engine.delivery.dispatcher import Dispatcher
from streamdet.engine.feedback.feedback import Feedback
from streamdet.engine.history.history import History
from streamdet.engine.ingest.consumer import SourceConsumer
from streamdet.engine.processing.stream_table import StreamTable


class EngineView(Protocol):
    config: Config
    ready: asyncio.Event
    counters: EngineCounters
    consumers: dict[str, SourceConsumer]
    tables: list[StreamTable]
    history: History | None
    feedback: Feedback | None
    dispatcher: Dispatcher
    dead_letters: DeadLetterStore
    checkpointer: Checkpointer | None

    @property
    def is_scoring(self) -> bool: ...
