"""Channels stay aligned and on their grid despite loss, delay and wrong timestamps."""

import json

import msgspec
import numpy as np
import pytest

from streamdet.engine.alignment import joiner
from streamdet.engine.alignment.joiner import Joiner, JoinerState
from streamdet.engine.config.limits import Limits
from streamdet.engine.counters import EngineCounters
from streamdet.engine.ingest.decoder import Decoder
from support.ingestion import build_source

EPOCH = 1.8e9
each_seed = pytest.mark.parametrize("seed", range(3))


class JoinerHarness:
    """Tests send each sample's index as its value in every channel, so misalignment is visible."""

    def __init__(self, channels="xyz", limits=None, **keys):
        topic = "pumps/{stream}/{channel}" if channels else "pumps/{stream}"
        source = build_source(topic=topic, channels=list(channels), **keys)
        self.counters, self.now, self.output = EngineCounters(), EPOCH, []
        self.decoder = Decoder(source, self.counters, limits or Limits())

    def send(self, channel, samples, stream="1", **fields):
        payload = json.dumps({"samples": samples} | fields).encode()
        self.output += self.decoder.decode([(f"pumps/{stream}/{channel}", payload)], self.now)

    def advance_clock(self, seconds):
        self.now += float(seconds)
        self.decoder.joiner.stop_waiting(self.now)
        self.output += self.decoder.joiner.collect()

    def save_and_restore(self, **changes):
        saved = msgspec.msgpack.decode(self.decoder.joiner.save(), type=JoinerState)
        layout = msgspec.structs.replace(saved.layout, **changes)
        self.decoder.joiner = Joiner(layout, self.counters, Limits())
        self.decoder.joiner.restore(saved, self.now)

    def flush_output(self):
        """Flush the joiner, and return the indexes and the rows of all output."""
        self.decoder.joiner.flush(self.now)
        self.output += self.decoder.joiner.collect()
        assert self.decoder.joiner.size == 0
        rows = [np.frombuffer(m.values).reshape(-1, m.width) for m in self.output]
        indexes = [m.index + np.arange(len(r)) for m, r in zip(self.output, rows, strict=True)]
        return np.concatenate(indexes), np.concatenate(rows)

    @property
    def dropped_count(self):
        counts = self.counters.counts
        return counts["repeated or late samples"] + counts["stray samples"]


def is_misaligned(rows):
    return np.nanmax(rows, 1) != np.nanmin(rows, 1)


def count_present(rows):
    return np.isfinite(rows).sum()


@each_seed
def test_indexed_channels_are_joined_despite_loss_repeats_and_reordering(seed):
    rng, harness, sent = np.random.default_rng(seed), JoinerHarness(), []
    expected = np.full((2000, 3), np.nan)
    for channel_index, channel in enumerate("xyz"):
        for block in np.split(np.arange(2000), np.sort(rng.choice(1990, 300, replace=False)) + 5):
            if block[0] == 0 or rng.random() > 0.05:
                expected[block, channel_index] = block
                delays = rng.uniform(0, 20, 1 + (rng.random() < 0.05)) * (block[0] > 0)
                sent += [(block[0] + delay, channel, block) for delay in delays]
    for send_time, channel, block in sorted(sent, key=lambda each: each[0]):
        harness.advance_clock(EPOCH + send_time / 100 - harness.now)
        harness.send(channel, block.tolist(), index=int(block[0]))
        if rng.random() < 0.01:
            harness.save_and_restore()
    indexes, rows = harness.flush_output()
    np.testing.assert_array_equal(indexes, np.flatnonzero(np.isfinite(expected).any(1)))
    np.testing.assert_array_equal(rows, expected[indexes])
    assert harness.dropped_count == sum(len(block) for *_, block in sent) - count_present(rows)
    assert harness.counters.counts["missing readings"] == rows.size - count_present(rows)


@pytest.mark.parametrize("has_time", [True, False])
@pytest.mark.parametrize("drift", [0, 1e-3, -0.01])
def test_the_grid_follows_a_drifting_clock_through_jitter_and_loss(drift, has_time):
    rng, harness = np.random.default_rng(1), JoinerHarness(interval=0.1)
    steps, channel_indexes = np.nonzero(
        (rng.random((1500, 3)) > 0.05) | (np.arange(1500) == 0)[:, None]
    )
    times = EPOCH + 0.1 * (steps * (1 + drift) + rng.uniform(-0.2, 0.2, len(steps)))
    for i in times.argsort():
        harness.advance_clock(times[i] - harness.now)
        harness.send(
            "xyz"[channel_indexes[i]], int(steps[i]), **{"time": times[i]} if has_time else {}
        )
    indexes, rows = harness.flush_output()
    assert not is_misaligned(rows).any() and count_present(rows) == len(steps)
    np.testing.assert_array_equal(indexes, np.nanmax(rows, 1))


def test_skew_of_independent_clocks_stays_below_one_sample():
    harness = JoinerHarness("xy", interval=1)
    sent = [(step, "x") for step in range(1000)] + [(0.4 + n * 1.01, "y") for n in range(990)]
    for time, channel in sorted(sent):
        harness.send(channel, time, time=EPOCH + time)
    _, rows = harness.flush_output()
    assert np.nanmax(abs(rows[:, 0] - rows[:, 1])) < 1 and count_present(rows) == len(sent)


@pytest.mark.parametrize("width", [1, 2])
def test_blocks_with_large_jitter_are_contiguous_unless_one_is_lost(width):
    rng, harness = np.random.default_rng(0), JoinerHarness("", interval=0.001)
    for first in sorted(set(range(0, 20_000, 100)) - {5000, 5100, 9000}):
        block = np.repeat(first + np.arange(100), width).reshape(100, width)
        harness.send("", block.tolist(), time=EPOCH + first * 0.001002 + rng.uniform(-0.02, 0.02))
    indexes, rows = harness.flush_output()
    assert len(rows) == 19_700 and (indexes[:, None] == rows).all()


def test_burst_of_delayed_readings_is_backdated():
    harness = JoinerHarness("xy", interval=10)
    for step in range(300):
        if not 100 <= step < 250:
            harness.advance_clock(EPOCH + 10 * step - harness.now)
            for value in range(100, 251) if step == 250 else [step]:
                harness.send("x", value)
                harness.send("y", value)
    indexes, rows = harness.flush_output()
    assert (rows == np.arange(300)[:, None]).all() and (indexes == np.arange(300)).all()


def test_a_sender_far_faster_than_the_interval_is_reported_and_not_held():
    harness = JoinerHarness("", interval=60)
    for step in range(100):
        harness.send("", step)
        harness.advance_clock(10)
    assert harness.output and harness.dropped_count


def test_without_an_interval_equal_times_are_joined_and_bare_values_refused():
    harness = JoinerHarness("xy")
    for step in range(200):
        for channel in "y" if step == 7 else "xy":
            harness.send(channel, step, time=EPOCH + step**1.5)
    harness.send("x", 1)
    _, rows = harness.flush_output()
    assert len(rows) == 200 and count_present(rows) == 399 and not is_misaligned(rows).any()
    assert harness.counters.counts["bad messages"] == 1


def test_stopped_channel_delays_the_others_by_the_timeout_and_can_resume():
    harness = JoinerHarness("xy", wait=3)
    for step in range(300):
        for channel in "x" if 10 <= step < 200 else "xy":
            harness.send(channel, step, index=step)
        assert len(harness.output) >= step - 3 and harness.decoder.joiner.size < 4000
        harness.advance_clock(1)
    assert len(harness.output) == 300 and harness.counters.counts["missing readings"] == 190


@pytest.mark.parametrize("jump", [-1e9, -3600, 3600, 1e9, 1e17])
@pytest.mark.parametrize("is_permanent", [False, True])
def test_time_jump_misaligns_no_channel(jump, is_permanent):
    harness = JoinerHarness(interval=1)
    for step in range(100):
        for channel in "xyz":
            has_jumped = (
                step >= 50 if is_permanent and jump < 1e17 else (step, channel) == (50, "y")
            )
            harness.send(channel, step, time=EPOCH + step + jump * has_jumped)
        harness.advance_clock(1)
    indexes, rows = harness.flush_output()
    assert not is_misaligned(rows).any() and (np.diff(indexes) > 0).all() and len(rows) == 100
    assert count_present(rows) == 300 - harness.dropped_count >= 299


@pytest.mark.parametrize("length", [10, 500])
def test_restart_at_index_zero_is_forwarded(length):
    harness, order = JoinerHarness(), [*range(length), *range(100)]
    for index in order:
        for channel in "xyz":
            harness.send(channel, index, index=index)
    indexes, rows = harness.flush_output()
    assert indexes.tolist() == order and (rows == indexes[:, None]).all()


def test_channel_that_jumps_ahead_and_stops_does_not_stall_the_others():
    harness = JoinerHarness("xy")
    for step in range(300):
        harness.send("x", step, index=step)
        if step < 12:
            harness.send("y", step, index=step + 10**9 * (step >= 10))
        harness.advance_clock(1)
    assert harness.flush_output()[0][-200:].tolist() == list(range(100, 300))


@each_seed
@pytest.mark.parametrize("interval", [None, 0.5])
def test_every_value_is_output_or_counted_for_arbitrary_input(seed, interval):
    rng, harness, sent = np.random.default_rng(seed), JoinerHarness(interval=interval), 0
    for step in range(1500):
        index = abs(step // 3 + int(rng.choice([0, 0, 0, 0, 1, -3, 100, -400, 2**51])))
        fields = [{"index": index}, {"time": index / 2}, {}][(step // 100) % (3 if interval else 2)]
        count = int(rng.integers(1, 4)) if interval or "index" in fields else 1
        harness.send(rng.choice(list("xyz")), [1.0] * count, **fields)
        sent += count
        harness.advance_clock(rng.choice([0, 0, 0.1, 0.5, 9, -9]))
        if rng.random() < 0.05:
            harness.save_and_restore()
    indexes, rows = harness.flush_output()
    assert (
        count_present(rows) + harness.dropped_count == sent
        and not harness.counters.counts["bad messages"]
    )
    assert 0 <= indexes.min() <= indexes.max() < 2**52 + 4


def test_saved_state_for_other_channels_is_flushed():
    harness = JoinerHarness()
    harness.send("y", 5, index=0)
    harness.save_and_restore(channels=("a", "b", "c"))
    np.testing.assert_array_equal(harness.flush_output()[1], [[np.nan, 5, np.nan]])


def test_memory_and_streams_are_bounded(monkeypatch):
    monkeypatch.setattr(joiner, "MAX_HELD_BYTES", 50_000)
    harness = JoinerHarness(limits=Limits(streams=30, expire_seconds=100))
    for step in range(1100):
        harness.send("x", 1, stream=step % 11, index=step // 11)
        assert harness.decoder.joiner.size <= 50_000
    assert (
        harness.counters.counts["joins cut short"]
        and harness.counters.counts["refused messages"] == 100
    )
    harness.advance_clock(200)
    harness.send("x", 1, stream="new", index=0)
    assert len(harness.flush_output()[1]) == 1001


@pytest.mark.parametrize("overlap", [5, 100])
def test_resume_from_an_older_index_is_forwarded(overlap):
    harness, order = JoinerHarness(), [*range(500), *range(500 - overlap, 600)]
    for step, index in enumerate(order):
        for channel in "xyz":
            harness.send(channel, step, index=index, time=EPOCH + step)
    indexes, rows = harness.flush_output()
    assert indexes.tolist() == order and (rows == np.arange(len(order))[:, None]).all()


@pytest.mark.parametrize("interval", [None, 1])
def test_backfill_is_dropped_from_every_channel(interval):
    harness = JoinerHarness(interval=interval)
    for step in [*range(100), *range(-5000, -4800), *range(100, 200)]:
        for channel in "xyz":
            harness.send(channel, step, time=EPOCH + step)
        harness.advance_clock(0.001 if step < 0 else 1)
    indexes, rows = harness.flush_output()
    assert (indexes == np.arange(200)).all() and (rows == indexes[:, None]).all()
    assert harness.dropped_count == 600


@pytest.mark.parametrize("interval", [None, 1])
def test_channel_that_missed_a_clock_set_back_rejoins(interval):
    harness = JoinerHarness(interval=interval)
    for step in range(200):
        for channel in "xy" if 45 <= step < 100 else "xyz":
            harness.send(channel, step, time=EPOCH + step - 5000 * (step >= 50))
        harness.advance_clock(1)
        if step % 7 == 0:
            harness.save_and_restore()
    indexes, rows = harness.flush_output()
    assert (indexes == np.arange(200)).all() and not is_misaligned(rows).any()
    assert count_present(rows) == 600 - 55 and harness.output[-1].time == EPOCH + 199 - 5000


def test_missing_channels_cannot_expand_a_batch_without_bound(monkeypatch):
    monkeypatch.setattr(joiner, "MAX_HELD_BYTES", 10_000)
    monkeypatch.setattr(joiner, "MAX_READY_BYTES", 100_000)
    harness = JoinerHarness([f"c{number}" for number in range(100)])
    payloads = [json.dumps({"samples": 1, "index": index}).encode() for index in range(1000)]
    ready = harness.decoder.decode([("pumps/1/c0", payload) for payload in payloads], EPOCH)
    assert sum(len(message.values) for message in ready) < 120_000
    assert len(ready) + harness.counters.counts["bad messages"] == 1000
