"""A sensor that reports only changes gives one sample per interval, as its exported file does."""

import json

import msgspec
import numpy as np
import pandas as pd
import pytest

from streamdet import StreamdetError
from streamdet.engine.alignment.joiner import Joiner, JoinerState
from streamdet.engine.config.limits import Limits
from streamdet.engine.counters import EngineCounters
from streamdet.engine.ingest.decoder import Decoder
from support.in_process import ReplayingSource, build_engine
from support.ingestion import Pipeline, build_source

EPOCH = 1.8e9
KEYS = {"format": "json-paths", "paths": ["x"], "time_path": "time", "interval": 5, "hold": True}


class Feed:
    def __init__(self, limits=None, **keys):
        self.counters, self.now, self.output = EngineCounters(), EPOCH, []
        self.decoder = Decoder(build_source(**keys), self.counters, limits or Limits())

    def send(self, payload, topic="a"):
        self.output += self.decoder.decode([(topic, json.dumps(payload).encode())], self.now)

    def advance_clock(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.decoder.joiner.stop_waiting(self.now)
        self.output += self.decoder.joiner.collect()

    def save_and_restore(self):
        saved = msgspec.msgpack.decode(self.decoder.joiner.save(), type=JoinerState)
        self.decoder.joiner = Joiner(saved.layout, self.counters, Limits())
        self.decoder.joiner.restore(saved, self.now)

    def get_samples(self):
        rows = [np.frombuffer(m.values).reshape(-1, m.width) for m in self.output]
        assert [m.index for m in self.output] == np.cumsum([0, *map(len, rows)])[:-1].tolist()
        return np.concatenate(rows)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_live", [True, False])
def test_samples_equal_pandas_forward_fill(seed, is_live):
    generator, feed = np.random.default_rng(seed), Feed(**KEYS)
    steps = generator.choice([1, 2, 5, 5, 20, 600], 60)
    seconds, values = np.cumsum([0, *steps[:-1]]), generator.normal(size=60)
    for second, step, value in zip(seconds.tolist(), steps, values, strict=True):
        feed.send({"time": EPOCH - 1000 + second, "x": value})
        feed.advance_clock(step if is_live else 0)
        feed.save_and_restore()
    feed.advance_clock(30)
    changes = pd.Series(values).groupby(np.rint(seconds / 5).astype(int)).last()
    samples = feed.get_samples()[:, 0]
    assert len(samples) > changes.index[-1] + 3
    assert samples.tolist() == changes.reindex(range(len(samples))).ffill().tolist()
    assert all(m.time == EPOCH - 1000 + 5 * m.index for m in feed.output)


def test_channels_without_times_are_held_separately():
    keys = {"format": "number", "topic": "{stream}/{channel}", "channels": ["x", "y"]}
    feed = Feed(interval=10, hold=True, **keys)
    for topic, value, pause in ("x", 1, 10), ("y", 2, 20), ("x", "unavailable", 10), ("x", 3, 19):
        feed.output += feed.decoder.decode([(f"a/{topic}", str(value).encode())], feed.now)
        feed.advance_clock(pause)
    expected = [[1, np.nan], [1, 2], [1, 2], [np.nan, 2], [3, 2], [3, 2]]
    np.testing.assert_array_equal(feed.get_samples(), expected)


def test_old_reading_is_dropped_and_a_wrong_timestamp_is_bounded():
    feed = Feed(**KEYS)
    for offset, value in (0, 1), (0, 1), (-86_400, 7), (1e9, 2), (0, 3):
        feed.send({"time": feed.now + offset, "x": value})
        feed.advance_clock(20)
    values = np.concatenate([np.frombuffer(m.values) for m in feed.output])
    assert 7 not in values and values[-1] == 3 and len(values) < 25


def test_sensor_that_never_sends_again_expires():
    feed = Feed(Limits(expire_seconds=100), **KEYS)
    feed.send({"time": EPOCH, "x": 1})
    feed.advance_clock(300)
    assert len(feed.get_samples()) == 20 and not feed.decoder.joiner.has_deadlines


@pytest.mark.parametrize(("hold", "expected"), [(True, []), (False, ["silent"])])
def test_held_sensor_is_not_silent(detector, hold, expected):
    pipeline = Pipeline(detector.replace(rate=1 / 60), **KEYS | {"interval": 60, "hold": hold})
    pipeline.send({"time": pipeline.now, "x": 0.1})
    for _ in range(120):
        pipeline.advance_clock(5)
        pipeline.events += pipeline.table.sweep(pipeline.now)
    assert [event.event for event in pipeline.events if event.event == "silent"] == expected


def test_detector_trained_on_held_data_sets_the_default(detector):
    held = detector.replace(rate=0.2, record={"is_held": True})
    for subject, expected in (held, (True, 5)), (detector, (None, None)):
        build_engine(subject, source=(source := ReplayingSource()))
        assert (source.layout.hold, source.layout.interval) == expected
    source.layout = msgspec.structs.replace(source.layout, hold=True)
    with pytest.raises(StreamdetError, match="`hold` needs `interval`"):
        build_engine(detector, source=source)
