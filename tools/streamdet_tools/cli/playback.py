"""Clients of the engine: publish a recording, and receive events."""

import logging
import threading
import time
from collections.abc import AsyncGenerator
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from streamdet.arrays import Floats
from streamdet.io.batch import Batch
from streamdet.publisher import Publisher
from streamdet.transports.contract import Source
from streamdet.transports.payloads import ENCODINGS

log = logging.getLogger(__name__)

_MAX_CHUNK_SIZE, _CHUNK_SECONDS = 256, 0.05
_CONNECTION_NOTICE_SECONDS = 2
_MAX_BROKER_MESSAGE_RATE = 2000  # Per second. A broker drops what a slow subscriber misses.


def play_recording(
    samples: Floats,
    publisher: Publisher,
    *,
    chunk: int | None = None,
    rate: float | None = None,
    flat_out: bool = False,
    times: Floats | None = None,
) -> None:
    """Send `samples`, in real time if `rate` is given, and block until all are sent.

    `times` are the samples' Unix times. By default they count from now.
    """
    send_rate, start_time = None if flat_out else rate, time.time()
    default_size = max(int(send_rate * _CHUNK_SECONDS), 1) if send_rate else _MAX_CHUNK_SIZE
    chunk = chunk or min(default_size, _MAX_CHUNK_SIZE)
    if not (send_rate or publisher.sink.pushes_back):
        send_rate = chunk * _MAX_BROKER_MESSAGE_RATE
    bounds = np.append(np.arange(0, len(samples), chunk), len(samples))
    if times is not None:  # A message has one time, from which the others follow at the rate.
        bounds = np.union1d(bounds, Batch.from_timed_samples(samples, 0, times, rate).offsets)
    sink, start_clock = publisher.sink, time.monotonic()

    def log_if_disconnected() -> None:
        if not sink.connected:
            log.info("waiting for %s", sink.address)

    timer = threading.Timer(_CONNECTION_NOTICE_SECONDS, log_if_disconnected)
    timer.start()
    try:
        with publisher:
            for index, end in pairwise(bounds.tolist()):
                block = samples[index:end]
                if send_rate:
                    deadline = start_clock + (index + len(block)) / send_rate
                    time.sleep(max(deadline - time.monotonic(), 0))
                if times is not None:
                    publisher.send(block, float(times[index]))
                else:
                    publisher.send(block, None if rate is None else start_time + index / rate)
            publisher.close(None)
    finally:
        timer.cancel()


async def receive_events(source: Source) -> AsyncGenerator[Any]:
    """Yield each decoded payload of an open source. Closing the generator closes `source`."""
    try:
        await source.listening()
        log.info("listening on %s", source.address)
        while True:
            await source.wait()
            for _, payload in source.drain():
                try:
                    yield ENCODINGS[source.settings.format].decode(payload)
                except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                    log.warning("skipped a message; is --format right? %s", error)
    finally:
        source.close()
