"""What a detector reports."""

import hashlib

import msgspec


class Event(msgspec.Struct, frozen=True, kw_only=True):
    """docs/engine.md describes the fields."""

    id: str
    detector: str
    stream: str
    event: str
    label: str | None = None
    index: int
    onset: int
    time: float | None = None
    row: int | None = None
    score: float | None = None
    threshold: float | None = None
    snr_db: float | None = None
    channel: int | None = None
    channel_name: str | None = None
    severity: float | None = None
    feature: str | None = None
    direction: str | None = None
    time_scale: int | None = None
    reason: str | None = None
    summary: str | None = None


def compute_event_id(*facts: str | float) -> str:
    """An id that the same facts always give, and no others do."""
    return hashlib.blake2b(msgspec.msgpack.encode(facts), digest_size=12).hexdigest()
