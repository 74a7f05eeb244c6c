"""What the engine relies on in `Detector.step`: threads, and fast kernel loading."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numba
import numpy as np
import pytest

from streamdet.io.batch import Batch
from support.factories import DETECTORS, build_detector, draw_eventful_samples

THREADS, STREAMS = 4, 8


def draw_recordings(detector):
    """They end in the last target, so that every rule has something to find."""
    recordings = np.array(
        [draw_eventful_samples(detector.channels, seed) for seed in range(STREAMS)]
    )
    if detector.targets:
        recordings[:, -90:] = detector.models[-1].sample(90, seed=0).reshape(90, -1)
    return recordings


def run_steps(detector, tables, recordings, rows):
    """Ragged batches with empty segments. Gives each step's crossings and trace."""
    cuts = [np.sort([0, 0, *np.random.default_rng(row).integers(900, size=9), 900]) for row in rows]
    results = []
    for firsts, ends in zip(np.transpose(cuts)[:-1], np.transpose(cuts)[1:], strict=True):
        segments = zip(recordings[rows], firsts, ends, strict=True)
        samples = np.concatenate([x[first:end] for x, first, end in segments])
        offsets = np.append(0, np.cumsum(ends - firsts))
        times = np.full(len(rows), np.nan)
        result = detector.step(tables, Batch(rows.copy(), offsets, firsts.copy(), times, samples))
        results.append((result.crossings, result.trace.tobytes()))
    return results


@pytest.mark.parametrize(("kind", "rule"), DETECTORS)
def test_threads_give_identical_results(kind, rule):
    detector = build_detector(kind, rule)
    row_groups = [np.arange(first, STREAMS, THREADS) for first in range(THREADS)]
    serial, threaded = detector.create_tables(STREAMS), detector.create_tables(STREAMS)
    recordings = draw_recordings(detector)
    expected = [run_steps(detector, serial, recordings, rows) for rows in row_groups]
    with ThreadPoolExecutor(THREADS) as pool:
        assert (
            list(pool.map(partial(run_steps, detector, threaded, recordings), row_groups))
            == expected
        )
    assert [table.tobytes() for table in threaded] == [table.tobytes() for table in serial]
    assert any(crossings for steps in expected for crossings, _ in steps)


@pytest.fixture
def kernel_calls(monkeypatch):
    """The kernels that Python calls, each with its signature."""
    signatures = set()

    def spy(kernel):
        def call(*arguments):
            signatures.add((kernel, tuple(map(numba.typeof, arguments))))
            return kernel(*arguments)

        return call

    for module in [module for name, module in sys.modules.items() if name.startswith("streamdet.")]:
        for name, value in list(vars(module).items()):
            # Kernels call the inlined and the private ones, and could not call a spy.
            is_public = numba.extending.is_jitted(value) and not name.startswith("_")
            if is_public and not value.targetoptions.get("forceinline"):
                monkeypatch.setattr(module, name, spy(value))
    return signatures


@pytest.mark.parametrize(("kind", "rule"), DETECTORS)
def test_one_sample_calls_every_kernel_and_none_holds_the_gil(kernel_calls, kind, rule):
    detector = build_detector(kind, rule)
    recordings = draw_recordings(detector)
    kernel_calls.clear()
    detector.detect(np.zeros((1, detector.channels)))
    first_calls = set(kernel_calls)
    run_steps(detector, detector.create_tables(3), recordings, np.arange(3))
    assert kernel_calls == first_calls
    assert {kernel.targetoptions["nogil"] for kernel, _ in first_calls} == {True}


def test_cached_kernels_load_without_numbas_compiler(tmp_path):
    for number, parameters in enumerate(DETECTORS):
        detector = build_detector(*parameters)
        detector.save(tmp_path / str(number))
        np.save(tmp_path / f"{number}.npy", x := draw_eventful_samples(detector.channels))
        (tmp_path / f"{number}.txt").write_text(repr(detector.trace(x).tolist()))
    script = f"""
import sys, numpy as np, streamdet
for number in range({len(DETECTORS)}):
    stem = sys.argv[1] + f"/{{number}}"
    trace = streamdet.load(stem).trace(np.load(stem + ".npy"))
    assert repr(trace.tolist()) == open(stem + ".txt").read()
print([name for name in ("scipy.linalg", "numba.np.linalg") if name in sys.modules])
"""
    process = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True
    )
    assert process.stdout == "[]\n", process.stderr


@pytest.mark.parametrize(("kind", "rule"), DETECTORS)
def test_short_chunks_are_replayed_to_the_same_result(kind, rule):
    detector = build_detector(kind, rule)
    x = draw_eventful_samples(detector.channels)
    x[50:53] = np.nan
    singles = x.ravel().tolist() if detector.channels == 1 else list(x)
    for owner, expected in (detector, detector.detect(x)), (detector.background, None):
        stream = owner.stream()
        outputs = [stream.update(sample) for sample in singles[:100]] + [stream.update(x[100:120])]
        copied = copy.deepcopy(stream, {id(owner): owner})
        outputs += [copied.update(sample) for sample in singles[120:150]]
        outputs += [copied.update(x[first : first + 7]) for first in range(150, len(x), 7)]
        if expected is None:
            np.testing.assert_array_equal(np.concatenate(outputs), owner.score(x))
            np.testing.assert_array_equal(stream.update(singles[120]), outputs[101])
        else:
            assert [event for events in outputs for event in events] == expected
