"""`streamdet demo`: simulate, learn, stream through the engine over ZeroMQ, and compare."""

import asyncio
import itertools
import os
import threading
import webbrowser
from contextlib import suppress

import numpy as np

from streamdet import Detector, Engine, Event, Publisher
from streamdet.arrays import Floats
from streamdet_tools import update_detector
from streamdet_tools.cli import playback
from streamdet_tools.learning.learner import learn
from streamdet_tools.simulation.simulators import simulate

_SNR_DB = 15
_SEGMENT_LENGTHS = [4000, 3000, 5000, 1500, 3500, 4000, 3000]  # Noise and target alternate.
_TIMELINE_WIDTH = 72
_STREAM_COUNT, _CHUNK_SIZE = 6, 50


def run_demo(seed: int, page: bool = False) -> bool:
    """Return whether each episode was detected once, with no false alarm."""
    seeds = iter(np.random.default_rng(seed).integers(2**31, size=20).tolist())

    def simulate_segment(count: int, has_target: bool) -> Floats:
        if has_target:
            return simulate("double-scroll", count, snr_db=_SNR_DB, seed=next(seeds))
        return simulate("noise", count, seed=next(seeds))

    print(f"The target is a chaotic circuit, the double scroll, at {_SNR_DB} dB in noise.")
    print(
        "Noise alone has the same power and spectrum, so no level or spectrum alarm can detect it."
    )
    print("\nLearning from one recording of each (the first run also compiles) ...", flush=True)
    normal, target = simulate_segment(20_000, False), simulate_segment(40_000, True)
    detector = learn(normal, {"double-scroll": target}, states=30, order=10, seed=seed)

    segments = [
        simulate_segment(count, index % 2 == 1) for index, count in enumerate(_SEGMENT_LENGTHS)
    ]
    print(f"\nStreaming {sum(_SEGMENT_LENGTHS):,} new samples through the engine ...", flush=True)
    events = asyncio.run(_detect_with_engine(detector, np.concatenate(segments)))
    is_correct = _print_report(segments, events)
    if page:
        with suppress(KeyboardInterrupt):
            asyncio.run(_serve_live_page(detector, np.concatenate(segments)))
    return is_correct


async def _detect_with_engine(detector: Detector, samples: Floats) -> list[Event]:
    config = {"source": [{"type": "zmq", "bind": "tcp://127.0.0.1:*"}]}
    async with Engine(config, detectors={"scroll": detector}) as engine:
        await asyncio.to_thread(
            playback.play_recording, samples, Publisher(engine.addresses[0], "circuit")
        )
    return [event async for event in engine.events()]


async def _serve_live_page(detector: Detector, samples: Floats) -> None:
    """Send `samples` in a loop to several streams, each from a different offset."""
    config = {"http": {"port": 0}, "sink": [{"type": "file", "path": os.devnull}]}
    detectors = {"scroll": detector}
    async with Engine(config, detectors=detectors, update_detector=update_detector) as engine:
        print(f"\nThe live page is at {engine.url}. Ctrl-C stops it.", flush=True)
        # A text-mode browser blocks, so the thread is a daemon.
        threading.Thread(target=webbrowser.open, args=[engine.url], daemon=True).start()
        for step in itertools.count():
            for index in range(_STREAM_COUNT):
                start = step * _CHUNK_SIZE + index * len(samples) // _STREAM_COUNT
                chunk = samples.take(range(start, start + _CHUNK_SIZE), mode="wrap")
                await engine.send(f"circuit-{index + 1}", chunk)
            await asyncio.sleep(0.05)


def _print_report(segments: list[Floats], events: list[Event]) -> bool:
    edges = np.cumsum([0, *map(len, segments)])
    indexes = [event.index for event in events]
    columns = (np.arange(_TIMELINE_WIDTH) + 0.5) * edges[-1] / _TIMELINE_WIDTH
    print()
    for name, changes in ("truth", edges[1:]), ("detected", indexes):
        print(f"{name:>8}  " + "".join(".#"[n % 2] for n in np.searchsorted(changes, columns)))
    print("\n    from  truth            rms   event     at  delay  onset")
    is_correct = True
    for index, segment in enumerate(segments):
        segment_events = [
            event for event in events if edges[index] <= event.index < edges[index + 1]
        ]
        expected = ["start" if index % 2 else "end"][:index]
        is_correct &= [event.event for event in segment_events] == expected
        cells = "".join(
            f"   {e.event:<5} {e.index:>6} {e.index - edges[index]:>6} {e.onset:>6}"
            for e in segment_events
        )
        truth = "double scroll" if index % 2 else "noise"
        print(f"{edges[index]:>8}  {truth:<14} {np.sqrt(np.mean(segment**2)):>5.0f}{cells}")
    if is_correct:
        print(f"\nFound all {len(segments) // 2} episodes, with no false alarm.")
    return is_correct
