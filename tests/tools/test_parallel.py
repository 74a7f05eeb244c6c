import os
import signal
import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest

from streamdet_tools import fit, learn
from streamdet_tools.parallel import map_parallel, raise_if_cancelled
from support.examples import NORMAL_AR, TARGET_HMM

pytestmark = pytest.mark.slow

TIMEOUT = 20


@pytest.fixture
def set_core_count(monkeypatch):
    return lambda count: monkeypatch.setattr(os, "process_cpu_count", lambda: count)


def test_items_run_concurrently_and_results_keep_their_order(set_core_count):
    set_core_count(3)
    barrier = threading.Barrier(3, timeout=TIMEOUT)
    assert map_parallel(lambda k: (barrier.wait(), k)[1], iter(range(3))) == [0, 1, 2]
    assert map_parallel(lambda k: map_parallel(str, range(k)), range(3)) == [[], ["0"], ["0", "1"]]


def test_one_core_starts_no_thread(set_core_count):
    set_core_count(1)
    assert set(map_parallel(lambda _: threading.get_ident(), range(9))) == {threading.get_ident()}


def test_first_items_error_is_raised_even_if_it_occurs_last(set_core_count):
    set_core_count(2)
    second_item_failed = threading.Event()

    def parse_integer(text):
        if text == "first":
            assert second_item_failed.wait(TIMEOUT)
        elif text == "third":  # It runs in the second item's thread, after that one has failed.
            second_item_failed.set()
        return int(text)

    with pytest.raises(ValueError, match="first"):
        map_parallel(parse_integer, ["first", "second", "third"])


def test_nested_items_inherit_numpy_error_state(set_core_count):
    set_core_count(2)
    with np.errstate(over="raise"):
        states = map_parallel(lambda _: map_parallel(lambda _: np.geterr()["over"], "ab"), "ab")
    assert states == [["raise"] * 2] * 2


def test_iterator_is_consumed_lazily(set_core_count):
    set_core_count(2)
    items = iter(range(1000))
    with pytest.raises(ZeroDivisionError):
        map_parallel(lambda k: 1 / k, items)
    assert next(items) < 10


def test_interrupt_returns_at_once_and_cancels_nested_items(set_core_count):
    set_core_count(2)
    interrupted, cancelled = threading.Event(), threading.Event()

    def interrupt_and_block(_):
        # Repeated, since a signal that arrives just before the caller blocks does not wake it.
        for _ in range(10 * TIMEOUT):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            if interrupted.wait(0.1):
                with pytest.raises(CancelledError):
                    raise_if_cancelled()
                return cancelled.set()

    def interrupt_once(*_):
        signal.signal(signal.SIGINT, lambda *_: None)
        raise KeyboardInterrupt

    previous_handler = signal.signal(signal.SIGINT, interrupt_once)
    try:
        with pytest.raises(KeyboardInterrupt):
            map_parallel(lambda _: map_parallel(interrupt_and_block, [0]), [0])
        interrupted.set()
        assert cancelled.wait(TIMEOUT)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert map_parallel(str, [0]) == ["0"]


@pytest.mark.parametrize(
    "train",
    [
        lambda: fit(TARGET_HMM.sample(40_000, seed=0), states=2, order=32),
        lambda: learn(
            NORMAL_AR.sample(2000, seed=0), {"rough": TARGET_HMM.sample(1500, seed=1)}, states=2
        ),
    ],
    ids=["fit", "learn"],
)
def test_results_are_independent_of_core_count(train, set_core_count, tmp_path):
    for core_count in 1, 3:
        set_core_count(core_count)
        train().save(tmp_path / str(core_count))
    assert (tmp_path / "1").read_bytes() == (tmp_path / "3").read_bytes()
