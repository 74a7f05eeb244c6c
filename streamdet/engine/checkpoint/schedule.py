"""Decides when checkpoints are taken."""

import asyncio
import time
from collections.abc import Mapping

from streamdet.engine.checkpoint.checkpointer import Checkpointer
from streamdet.engine.delivery.journal import MAX_UNSAVED_EVENTS, Journal
from streamdet.engine.ingest.consumer import SourceConsumer

_POLL_SECONDS = 0.02
_RETRY_SECONDS = 1.0
_SPACING_FACTOR = 200  # times as long as the last checkpoint paused scoring
_MAX_SPACING_SECONDS = 60.0  # so that one stall of the machine cannot delay the next for long
_EVENT_SPACING_SECONDS = 0.05  # after an event that follows a checkpoint without events


async def schedule_checkpoints(
    checkpointer: Checkpointer, journal: Journal, consumers: Mapping[str, SourceConsumer]
) -> None:
    """Take checkpoints periodically, soon after an event, and when a source or memory needs one."""
    last_time, spacing, had_events = time.monotonic(), 0.0, False
    while True:
        await asyncio.sleep(_RETRY_SECONDS if checkpointer.is_failing else _POLL_SECONDS)
        event_count = journal.end - journal.saved_count
        is_first_event = event_count and not had_events
        period = _EVENT_SPACING_SECONDS if is_first_event else checkpointer.interval_seconds
        is_urgent = event_count > MAX_UNSAVED_EVENTS // 4 or any(
            consumer.source.pressed() for consumer in consumers.values()
        )
        if is_urgent or time.monotonic() - last_time > max(spacing, period):
            last_time, had_events = time.monotonic(), event_count > 0
            earlier_pauses = checkpointer.total_pause_seconds
            try:
                await asyncio.shield(asyncio.create_task(checkpointer.try_checkpoint()))
            finally:
                pause = checkpointer.total_pause_seconds - earlier_pauses
                spacing = min(_SPACING_FACTOR * pause, _MAX_SPACING_SECONDS)
