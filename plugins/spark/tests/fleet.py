"""Messages of several streams with every transport fault, and the engine's events for them."""

import asyncio
import time
from operator import itemgetter
from tempfile import TemporaryDirectory

import msgspec
import numpy as np

import streamdet

NORMAL_AR = streamdet.AR(intercept=0.0, coefficients=[0.9, -0.4], variance=1.0)
TARGET_HMM = streamdet.HFHMM(
    initial=[0.5, 0.5],
    transitions=[[0.95, 0.05], [0.1, 0.9]],
    intercepts=[0.0, 0.5],
    coefficients=[[-0.5, 0.1], [0.6, 0.0]],
    variances=[2.0, 9.0],
)
DETECTOR = streamdet.Detector(
    background=NORMAL_AR, targets={"rough": TARGET_HMM}, threshold=20, rate=100
)
DETECTOR.name = "pump"
COLUMNS = "stream string, index long, time double, samples array<double>, offset long"


def simulate_stream(stream, seed, start_time=1.7e9):
    """120 messages of 25 samples, with an episode from the 30th to the 80th."""
    parts = (
        NORMAL_AR.sample(750, seed=seed),
        TARGET_HMM.sample(1250, seed=seed),
        NORMAL_AR.sample(1000, seed=seed),
    )
    x = np.concatenate(parts).tolist()
    return [
        {"stream": stream, "index": k, "time": start_time + k / 100, "samples": x[k : k + 25]}
        for k in range(0, len(x), 25)
    ]


def simulate_messages():
    """Return all streams' messages in arrival order."""
    names = "clean", "reordered", "repeated", "gap", "late-gap", "restarted", "joined", "missing"
    streams = {name: simulate_stream(name, seed) for seed, name in enumerate(names)}
    streams["reordered"].insert(45, streams["reordered"].pop(29))
    streams["repeated"][50:50] = streams["repeated"][40:50]
    del streams["gap"][20:23], streams["late-gap"][110], streams["joined"][:10]
    streams["restarted"][50:] = simulate_stream("restarted", 99, start_time=1.8e9)[:70]
    streams["missing"][35]["samples"][3] = None
    interleaved = sorted(
        ((k, message) for stream in streams.values() for k, message in enumerate(stream)),
        key=itemgetter(0),
    )
    return [message for _, message in interleaved]


def detect_with_engine(messages, detector=DETECTOR):
    async def run_engine(state_directory):
        # With a checkpoint, the engine leaves episodes open when it stops, as Spark does.
        limits = {"reorder_seconds": 600, "silent_seconds": 600}
        config = {"limits": limits, "state": {"path": state_directory}}
        async with streamdet.Engine(config, detectors={detector.name: detector}) as engine:
            for message in messages:
                samples = np.array(message["samples"], float)
                await engine.send(
                    message["stream"], samples, index=message["index"], time=message["time"]
                )
        return [event async for event in engine.events()]

    start_time = time.time()
    with TemporaryDirectory() as directory:
        events = list(map(msgspec.structs.asdict, asyncio.run(run_engine(directory))))
    # Only the engine dates an event by its arrival, where the message has no time.
    return sort_by_id(
        event | {"time": None} if start_time <= (event["time"] or 0) <= time.time() else event
        for event in events
    )


def sort_by_id(events):
    return sorted(events, key=itemgetter("id"))


def split_rows(rows):
    """Split Spark's rows into events, in the engine's form, and troubles."""
    fields = streamdet.Event.__struct_fields__
    events = [{name: row[name] for name in fields} for row in rows if row["event"] != "trouble"]
    return sort_by_id(events), [row for row in rows if row["event"] == "trouble"]
