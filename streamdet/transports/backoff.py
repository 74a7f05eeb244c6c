"""Exponential backoff, for everything that retries."""

from collections.abc import Iterator

REFUSAL_STATUSES = {400, 409, 413, 422}  # of HTTP, and permanent; any other is retried


def generate_retry_delays(max_seconds: float) -> Iterator[float]:
    """Yield delays indefinitely: 0.1 s, doubling up to `max_seconds`."""
    delay = 0.1
    while True:
        yield delay
        delay = min(2 * delay, max_seconds)
