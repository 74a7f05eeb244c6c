"""The engine's counters, and a rate-limited log of its faults."""

import logging
import threading
import time
from collections import Counter

log = logging.getLogger(__name__)

_MAX_LOG_LINES, _LOG_WINDOW_SECONDS = 5, 10.0  # the rate limit, per trouble kind
_MAX_CAUSE_LENGTH = 400
_ALWAYS_LOGGED = "messages", "samples", "events", "bad messages"

TROUBLE_KINDS = (
    "bad messages",
    "broker limits",
    "connection faults",
    "connections refused",
    "episodes not recorded",
    "episodes without a sensor",
    "events lost",
    "events refused",
    "failed checkpoints",
    "failed reads",
    "failed reloads",
    "failed writes",
    "feed jumps",
    "feedback not applied",
    "history lost",
    "ignored messages",
    "ignored readings",
    "joins cut short",
    "messages lost",
    "messages set aside",
    "messages shed",
    "missing readings",
    "missing samples",
    "rate mismatches",
    "recordings cut short",
    "refused messages",
    "repeated or late samples",
    "restarts",
    "samples lost in gaps",
    "sessions lost",
    "stray samples",
    "streams without a rate",
    "streams without history",
    "subscribers stalled",
    "unwatched messages",
)
"""Each starts at 0, so that a monitor sees its first increase. A plugin may add others."""


class EngineCounters:
    def __init__(self) -> None:
        self.counts = Counter(dict.fromkeys((*_ALWAYS_LOGGED, *TROUBLE_KINDS), 0))
        self._line_counts: Counter[str] = Counter()
        self._window_start, self._lock = time.monotonic(), threading.Lock()

    def report_trouble(self, kind: str, cause: str, count: int = 1) -> None:
        """Add `count` to the counter `kind`, and log `cause`. Thread-safe."""
        with self._lock:
            self.counts[kind] += count
            self._line_counts[kind] += 1
        if self._line_counts[kind] <= _MAX_LOG_LINES:
            # Escape senders' text, which could inject log lines or terminal control codes.
            cause = cause[:_MAX_CAUSE_LENGTH]
            text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in cause)
            log.warning("%s (%d so far): %s", kind, self.counts[kind], text)

    def tick(self) -> None:
        """If the rate-limit window has ended, log the suppressed line counts and start another."""
        if time.monotonic() - self._window_start < _LOG_WINDOW_SECONDS:
            return
        with self._lock:
            line_counts, self._line_counts = self._line_counts, Counter()
            self._window_start = time.monotonic()
        for kind, line_count in line_counts.items():
            if (excess := line_count - _MAX_LOG_LINES) > 0:
                log.warning("%s (%d so far): %d not shown", kind, self.counts[kind], excess)

    def __str__(self) -> str:
        counts = dict(self.counts).items()
        return ", ".join(
            f"{count} {kind}" for kind, count in counts if count or kind in _ALWAYS_LOGGED
        )
