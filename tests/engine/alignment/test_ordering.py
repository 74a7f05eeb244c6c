"""Repeats, late messages, gaps, silence and expiry in a stream table, on a simulated clock."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamdet.engine.alignment.ordering import WINDOW
from streamdet.engine.config.limits import Limits
from streamdet.engine.config.schema import DetectorBinding
from streamdet.engine.counters import EngineCounters
from streamdet.engine.processing.savepoint import Savepoint
from streamdet.engine.processing.stream_table import StreamTable
from streamdet.engine.processing.watcher import Watcher
from streamdet.engine.processing.workers import WorkerPool
from support.examples import NORMAL_AR, summarise_events
from support.ingestion import decode_messages, score_messages
from support.processes import make_messages

SEEDS = st.integers(0, 2**32)


def create_table(detector, workers=1, **limits):
    counters = EngineCounters()
    return StreamTable(
        DetectorBinding(detector), counters, Limits(**limits), WorkerPool(workers)
    ), counters.counts


def get_kinds(events):
    return [event.event for event in events]


@given(SEEDS, st.integers(1, 300), st.integers(0, WINDOW // 2))
def test_shuffled_and_repeated_messages_give_the_events_of_a_clean_stream(
    detector, episode, seed, size, lateness
):
    rng, sent = np.random.default_rng(seed), make_messages("a", episode, size)
    indexes = np.repeat(range(len(sent)), rng.choice([1, 1, 1, 2], len(sent)))
    order = indexes[np.argsort(indexes + rng.uniform(0, lateness, len(indexes)))]
    events, counts = score_messages(detector, [sent[number] for number in order])
    assert events == detector.stream("a").update(episode)
    assert counts["samples"] == len(episode) and not counts["restarts"]


@given(SEEDS, st.integers(1, 300))
def test_lost_messages_are_missing_samples_and_each_is_counted(detector, episode, seed, size):
    rng, sent = np.random.default_rng(seed), make_messages("a", episode, size)
    kept = rng.random(len(sent)) > 0.1
    kept[[0, -1]] = True
    with_gaps = np.where(np.repeat(kept, size)[: len(episode)], episode, np.nan)
    events, counts = score_messages(
        detector, [m for m, keep in zip(sent, kept, strict=True) if keep]
    )
    gaps = [event for event in events if event.event == "gap"]
    assert [e for e in events if e not in gaps] == detector.stream("a").update(with_gaps)
    lost = np.isnan(with_gaps).sum()
    assert sum(gap.index - gap.onset for gap in gaps) == lost == counts["samples lost in gaps"]


@given(st.lists(st.tuples(st.integers(0, 400) | st.just(2**50), st.integers(1, 9)), max_size=150))
def test_every_sample_is_counted_for_arbitrary_indexes(detector, spans):
    rng = np.random.default_rng(0)
    sent = [
        {"stream": "a", "index": index, "samples": rng.normal(size=count).tolist()}
        for index, count in spans
    ]
    _, counts = score_messages(detector, sent)
    counted = counts["samples"] + counts["repeated or late samples"] + counts["stray samples"]
    assert counted == sum(count for _, count in spans)


def test_gap_is_reported_after_the_reorder_timeout(detector, episode):
    table, _ = create_table(detector)
    first, _, *rest = decode_messages(make_messages("a", episode))
    assert table.process([first, *rest], 5.0) == table.stop_waiting(5.9) == []
    assert get_kinds(table.stop_waiting(6.0)) == ["gap", "degraded", "restored", "start", "end"]


def test_one_outlier_index_is_dropped(detector, episode):
    sent = make_messages("a", episode, 10)
    events, counts = score_messages(detector, [*sent[:9], sent[9] | {"index": 10**12}, *sent[9:]])
    assert events == detector.stream("a").update(episode) and counts["stray samples"] == 10


@given(st.sets(st.integers(1, 499), min_size=1, max_size=WINDOW))
def test_far_early_messages_give_the_events_of_a_clean_stream(detector, episode, early):
    sent = make_messages("a", episode[:2000], 4)
    order = [0, *early, *(number for number in range(1, 500) if number not in early)]
    events, counts = score_messages(detector, [sent[number] for number in order])
    assert events == detector.stream("a").update(episode[:2000])
    assert (counts["samples"], counts["stray samples"]) == (2000, 0)


def test_far_early_message_has_no_deadline_until_due_and_is_saved(detector, episode):
    first, *middle, last = decode_messages(make_messages("a", episode[:2000], 4))
    watcher = Watcher(detector, "a")
    events = watcher.take([first, last, *middle[:200]]) + watcher.stop_waiting()
    watcher = Watcher(detector, "a", watcher.save())
    assert watcher.deadline == np.inf
    events += watcher.take(middle[200:], 50.0)
    assert watcher.deadline == 51.0
    events += watcher.stop_waiting(51.0)
    events += watcher.take(decode_messages(make_messages("a", episode[2000:], 100, 2000)))
    assert events == detector.stream("a").update(episode) and not watcher.troubles()


def test_far_early_message_is_scored_inside_a_gap_after_a_rollback(detector, episode):
    table, _ = create_table(detector)
    sent = decode_messages(make_messages("a", episode[:2000], 4))
    table.process([sent[0], sent[300], *sent[1:299]])
    savepoint = Savepoint(table, {"a"})
    table.process(sent[299:302])
    assert savepoint.roll_back()
    events = table.process(sent[302:]) + table.flush()
    gaps = [(event.onset, event.index) for event in events if event.event == "gap"]
    assert gaps == [(1196, 1200), (1204, 1208)] and table.save_deadlines(()).held_bytes == 0


@pytest.mark.parametrize("index", [1600, 1601, 100_000])
def test_plausible_outlier_index_replaces_no_samples_and_is_counted(detector, episode, index):
    table, counts = create_table(detector)
    first, *rest = make_messages("a", episode, 4)
    events = table.process(decode_messages([first, first | {"index": index}, *rest]))
    events += table.stop_waiting(100.0) + table.drop_streams([table.states.streams["a"]])
    assert events == detector.stream("a").update(episode)
    assert (counts["stray samples"], counts["repeated or late samples"]) == (4, 0)


def test_far_early_messages_are_bounded(detector):
    table, counts = create_table(detector)
    for start in range(0, 1000, 200):
        indexes = [start, *range(9000 + start, 9060 + start), *range(start + 1, start + 200)]
        table.process(decode_messages({"stream": "a", "index": i, "samples": 0} for i in indexes))
    assert (len(table.states.streams["a"].early), counts["stray samples"]) == (256, 44)


def test_stopped_stream_is_silent_once_and_then_resumes(detector, episode):
    table, _ = create_table(detector)
    sent = decode_messages(make_messages("a", episode[:900], 100))
    for second, message in enumerate(sent[:-1]):
        assert table.process([message], second) + table.sweep(second + 0.9) == []
    (silent,) = table.sweep(18) + table.sweep(30)
    (resumed,) = table.process(sent[-1:], 40)
    assert (silent.event, silent.index, resumed.event) == ("silent", 800, "resumed")


def test_silence_timeout_adapts_to_a_slow_stream(detector, episode):
    table, _ = create_table(detector)
    events = []
    for step, message in enumerate(decode_messages(make_messages("a", episode[:20], 1))):
        events = table.sweep(300 * step) + table.process([message], 300 * step)
    assert events == [] and get_kinds(table.sweep(300 * 23)) == ["silent"]


def test_an_expired_stream_ends_its_episode(detector, episode):
    table, counts = create_table(detector, expire_seconds=60)
    table.process(decode_messages(make_messages("a", episode[:1500])))
    assert get_kinds(table.sweep(61)) == ["silent", "end"] and counts["streams expired"] == 1
    assert table.process(decode_messages(make_messages("a", episode)), 62) == detector.stream(
        "a"
    ).update(episode)


def test_unique_names_use_bounded_memory_and_evict_no_active_stream(detector, episode):
    table, counts = create_table(detector, streams=100)
    events = []
    for second, message in enumerate(make_messages("a", episode, 10)):
        new_streams = [{"stream": f"{second}-{n}", "samples": 0} for n in range(30)]
        events += table.process(decode_messages([message, *new_streams]), second) + table.sweep(
            second
        )
    assert len(table.states.tables[0]) <= 128 and counts["streams expired"] > 300
    assert counts["refused messages"] > 0
    assert [e for e in events if e.stream == "a"] == detector.stream("a").update(episode)


@pytest.mark.parametrize("workers", [2, 5])
def test_workers_change_no_event(detector, episode, workers):
    queues = [make_messages(f"s{n}", episode[n * 7 :], 100) for n in range(40)]
    sent = decode_messages(sorted((m for queue in queues for m in queue), key=lambda m: m["index"]))
    events = create_table(detector, workers)[0].process(sent)
    assert len(events) == 80 and events == create_table(detector)[0].process(sent)


@pytest.mark.parametrize("outlier_index", [1400, 10**9])
def test_slow_stream_is_scored_after_one_outlier_index(detector, episode, outlier_index):
    table, counts = create_table(detector)
    sent, events = make_messages("a", episode, 100), []
    sent[8]["index"] = outlier_index
    for step, message in enumerate(decode_messages(sent)):
        events += table.process([message], 2 * step) + table.stop_waiting(2 * step + 1.5)
    assert get_kinds(events) == ["gap", "degraded", "restored", "start", "end"]
    assert [e.index for e in events[3:]] == [e.index for e in detector.detect(episode)]
    assert counts["samples"] == len(episode)


def build_timed_messages(samples, size, first_index, first_time):
    sent = make_messages("a", samples, size, first_index)
    return [each | {"time": first_time + (each["index"] - first_index) / 100} for each in sent]


@pytest.mark.parametrize("size", [1, 10, 256])
@pytest.mark.parametrize("overlap", [1, 100, 800])
def test_resume_from_an_older_index_is_a_restart(detector, episode, size, overlap):
    before = build_timed_messages(NORMAL_AR.sample(40_000, seed=9), 250, 0, 1000)
    first_index = 40_000 - overlap
    events, counts = score_messages(
        detector, before + build_timed_messages(episode, size, first_index, 2000)
    )
    assert [e.index - first_index for e in events] == [e.index for e in detector.detect(episode)]
    assert (counts["restarts"], counts["samples"]) == (1, 40_000 + len(episode))


@pytest.mark.parametrize("resent_count", [1, 2, 40])
def test_resend_with_new_timestamps_is_a_repeat(detector, episode, resent_count):
    sent = build_timed_messages(episode, 10, 0, 1000)
    resent = [each | {"time": each["time"] + 60} for each in sent[150 - resent_count :]]
    events, counts = score_messages(detector, sent[:150] + resent)
    assert (
        summarise_events(events) == summarise_events(detector.detect(episode))
        and not counts["restarts"]
    )
    assert counts["repeated or late samples"] == 10 * resent_count
