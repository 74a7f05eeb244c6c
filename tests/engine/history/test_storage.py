"""The rings against NumPy, and the store against its budget."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamdet import Detector
from streamdet.engine.history.records import Chunks, Series
from streamdet.engine.history.rings import Rings
from streamdet.engine.history.store import HistoryStore
from streamdet.engine.history.stretches import Stretch
from streamdet.io.batch import Batch
from support.examples import make_random_ar
from support.in_process import build_event

DETECTOR = Detector(background=make_random_ar(1, 2), threshold=9, rate=1)
BUDGET = 2**22


def fill_rings(samples, cuts, length=4096):
    rings = Rings(DETECTOR)
    rings.extend_rows(1)
    rings.resize(1, length)
    offsets = np.unique([0, *cuts, len(samples)])
    starts = offsets[:-1].copy()
    batch = Batch(0 * starts, offsets, starts, starts + 1.0, samples)
    rings.append(batch, batch.start_times, np.arange(len(samples), dtype=float), 0.0)
    return rings


@given(st.lists(st.integers(0, 1024), max_size=20), st.integers(0, 99))
def test_coarse_points_are_the_extremes_and_means_of_their_samples(cuts, seed):
    samples = (generator := np.random.default_rng(seed)).normal(size=(1024, 2))
    samples[generator.random(1024) < 0.1, 1] = np.nan
    rings = fill_rings(samples, cuts)
    np.testing.assert_array_equal(rings.get_points(0, 0)[:, 3:], samples)
    for level, size in (1, 16), (2, 256):
        points, blocks = rings.get_points(0, level), samples.reshape(-1, size, 2)
        np.testing.assert_array_equal(points[:, 6::3], np.nanmin(blocks, 1))
        np.testing.assert_array_equal(points[:, 8::3], np.nanmax(blocks, 1))
        np.testing.assert_allclose(points[:, 7], blocks[..., 0].mean(1), atol=1e-12)
        np.testing.assert_array_equal(points[:, 2], np.arange(size - 1, 1024, size))


@given(st.integers(1, 60_000), st.sampled_from([64, 256, 4096]))
def test_a_stretch_counts_each_sample_once_and_keeps_any_spike(count, length):
    samples = np.zeros((count, 2))
    samples[count // 3, 1] = 7
    rings = fill_rings(samples, [], length)
    levels = {level: rings.get_points(0, level) for level in range(5)}
    stretch = Stretch.from_levels(levels, 0, np.inf)
    assert stretch.sample_counts.sum() == count and (np.diff(stretch.times) > 0).all()
    assert max(stretch.reduce(0, count, 50)["channels"][1][1]) == 7


def write_points(store, tier, series_ids, length, first):
    points = np.tile(first + np.arange(length, dtype=float)[:, None], (len(series_ids), 4))
    lengths = np.full(len(series_ids), length)
    store.write_chunks(Chunks(0, tier, np.array(series_ids), lengths, 0 * lengths, points))


def read_times(store, series_id):
    series = Series(id=series_id, detector="d", stream="s", channels=1)
    return np.sort(store.read_points(series, 0, -np.inf, np.inf, 10**6)[:, 1])


def count_bytes(directory):
    return sum(path.stat().st_size for path in directory.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(("series_count", "length"), [(1, 20_000), (400, 10)])
def test_the_files_stay_within_the_budget_and_fast_streams_do_not_displace_slow_ones(
    series_count, length, tmp_path
):
    store = HistoryStore(tmp_path / "history", BUDGET)
    for step in range(40):
        write_points(store, 9, [9999], 1, step)
        write_points(store, 3, range(1, series_count + 1), length, step * length)
        store.write_events([build_event("start", 100 * step + k) for k in range(100)])
        assert count_bytes(tmp_path) <= BUDGET
    assert count_bytes(tmp_path) > BUDGET * 0.7
    assert read_times(store, 9999).tolist() == list(range(40))
    times = read_times(store, 1)
    assert times[0] > 0 and times.tolist() == list(range(int(times[0]), 40 * length))
    assert [event.index for event in store.read_events(None, 10**4)] == list(range(3999, 3487, -1))


def test_a_lower_budget_shrinks_the_file(tmp_path):
    store = HistoryStore(tmp_path / "history", 4 * BUDGET)
    write_points(store, 3, [1], 300_000, 0)
    store.close()
    assert count_bytes(tmp_path) > 2 * BUDGET
    store = HistoryStore(tmp_path / "history", BUDGET)
    assert count_bytes(tmp_path) <= BUDGET and read_times(store, 1)[-1] == 299_999
