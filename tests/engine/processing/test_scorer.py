"""The scorer's batches give transforms and features the sample indexes and times they require."""

import numpy as np
import pytest

from streamdet import AR, Detector
from streamdet.detection.features.contract import Feature
from streamdet.engine.config.schema import DetectorBinding
from streamdet.engine.counters import EngineCounters
from streamdet.engine.processing import scorer, workers
from streamdet.engine.processing.stream_table import StreamTable
from streamdet.plugin import Message
from streamdet.preprocessing.contract import Transform
from streamdet.preprocessing.decimation import Decimator
from support.examples import NORMAL_AR, summarise_events

RATE, START_TIME = 8, 1000.0


class TimeRecorder:
    name, uses_time = "time-recorder", True

    def record_times(self, batch):
        self.times.update(zip(batch.start_indices.tolist(), batch.start_times, strict=True))


class TimedTransform(TimeRecorder, Transform):
    channels = 1

    def advance(self, table, batch, output):
        self.record_times(batch)
        output[:] = batch.samples

    def arrays(self):
        return {}


class TimedFeature(TimeRecorder, Feature):
    def advance(self, table, inputs, values):
        self.record_times(inputs.batch)
        values[:] = 0


@pytest.mark.parametrize("keyword", ["transforms", "features"])
def test_start_times_are_filled_for_a_component_that_uses_time(keyword, monkeypatch):
    monkeypatch.setattr(scorer, "_BATCH_SAMPLES", 64)  # splits the first message
    component = TimedTransform() if keyword == "transforms" else TimedFeature(NORMAL_AR)
    component.times = {}
    detector = Detector(background=NORMAL_AR, threshold=30, rate=RATE, **{keyword: [component]})
    table = StreamTable(DetectorBinding(detector), EngineCounters())
    for index, count, time in (0, 100, START_TIME), (110, 5, START_TIME + 20), (115, 5, None):
        table.process(
            [Message.of("a", NORMAL_AR.sample(count, seed=index), index=index, time=time)]
        )
        table.flush()
    gap_time = START_TIME + 20 - 10 / RATE
    expected = {0: START_TIME, 64: START_TIME + 64 / RATE, 100: gap_time, 110: START_TIME + 20}
    np.testing.assert_equal(component.times, expected | {115: np.nan})


@pytest.mark.parametrize("max_size", [3, 50, 3000])
@pytest.mark.parametrize("factor", [3, 8])
def test_decimating_detector_gives_the_events_of_detect(factor, max_size, monkeypatch):
    monkeypatch.setattr(workers, "_MIN_THREAD_SECONDS", 1e-12)  # every batch is partitioned
    quiet, loud = (AR(intercept=0, coefficients=[], variance=v / factor) for v in (1, 100))
    detector = Detector(
        background=quiet, targets={"loud": loud}, transforms=[Decimator(factor)], threshold=20
    )
    rng, sent, expected = np.random.default_rng([factor, max_size]), [], {}
    for name in "abc":
        samples = rng.normal(size=4000) * np.tile(np.repeat([1, 10, 1], [500, 700, 800]), 2)
        gap_lengths = 1, factor + 1, detector.long_gap + rng.integers(1, 50)
        recording = np.empty(0)
        parts = np.split(samples, rng.integers(100, size=3) + np.array([300, 800, 2800]))
        for part, gap_length in zip(parts, (0, *gap_lengths), strict=True):
            recording = np.concatenate([recording, np.full(gap_length, np.nan), part])
            start = len(recording) - len(part)
            while start < len(recording):
                end = start + int(rng.integers(1, max_size + 1))
                sent.append(Message.of(name, recording[start:end], index=start))
                start = end
        expected[name] = summarise_events(detector.detect(recording))
    sent.sort(key=lambda message: message.index)
    pool = workers.WorkerPool(2)
    table = StreamTable(DetectorBinding(detector), EngineCounters(), None, pool)
    batches = (sent[start : start + 200] for start in range(0, len(sent), 200))
    events = [event for batch in batches for event in table.process(batch)] + table.flush()
    pool.close()
    assert sum(event.event == "gap" for event in events) == 9
    for name, expected_events in expected.items():
        actual = summarise_events(
            event for event in events if event.stream == name and event.event != "gap"
        )
        assert actual == expected_events and len(actual) >= 3  # start, end, start
