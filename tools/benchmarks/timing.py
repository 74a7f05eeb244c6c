"""Helpers of the benchmark sections: timers, table rows, data paths and a random model."""

import os
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import streamdet


def measure_seconds(function: Callable[[], object], repeats: int = 7) -> float:
    """Return the shortest time of several runs, after a warm-up run that compiles."""
    function()
    times = []
    # A peer's idle threads spin after its run, so short runs are repeated for 0.3 s.
    while len(times) < repeats or sum(times) < 0.3:
        start_time = time.perf_counter()
        function()
        times.append(time.perf_counter() - start_time)
    return min(times)


def print_comparison(name: str, ours: float, peer: float, unit: str, suffix: str = "") -> None:
    """Print two times, given in seconds."""
    scale = {"ns": 1e9, "µs": 1e6, "ms": 1e3}[unit]
    print(
        f"{name:<52} {ours * scale:>9.1f} {unit}   peer {peer * scale:>9.1f} {unit}"
        f"   {peer / ours:>5.1f}×{suffix}",
        flush=True,
    )


def measure_peak_memory(function: Callable[[], object]) -> float:
    """Return the peak memory that `function` allocates, in MB."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def compare_scaling(
    name: str,
    size: int,
    ours: Callable[[int], object],
    peer: Callable[[int], object],
    unit: str = "ns",
    repeats: int = 7,
) -> None:
    """Print both times at `size`, and the growth of our time and memory at 10 × `size`."""
    elapsed, peer_time = (
        measure_seconds(partial(function, size), repeats) for function in (ours, peer)
    )
    scaled_time = measure_seconds(partial(ours, 10 * size), max(repeats // 2, 1))
    memory = [measure_peak_memory(partial(ours, count)) for count in (size, 10 * size)]
    divisor = size if unit != "ms" else 1
    growth = format_growth(scaled_time / elapsed, *memory)
    print_comparison(f"{name}, {size:,}", elapsed / divisor, peer_time / divisor, unit, growth)


def format_growth(time_ratio: float, memory: float, scaled_memory: float) -> str:
    return f"   ×10: time ×{time_ratio:.1f}, {memory:.3g} → {scaled_memory:.3g} MB"


def measure_process(*arguments: object) -> tuple[float, float]:
    """Return a Python process's wall time in seconds, and its peak memory in MB."""
    # A child inherits its parent's peak, so a small process starts it.
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, *map(str, arguments)]
    elapsed, kilobytes = map(float, subprocess.check_output(command).split())
    return elapsed, kilobytes * 1.024e-3


_LAUNCHER = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def find_data_directory(name: str) -> Path | None:
    """Return a public data set's directory, or None if STREAMDET_DATA is unset."""
    if data := os.environ.get("STREAMDET_DATA"):
        return Path(data) / name
    print(f"set STREAMDET_DATA for the figures on {name}")
    return None


def find_start_indices(detector: streamdet.Detector, samples: np.ndarray) -> list[int]:
    return [event.index for event in detector.stream().update(samples) if event.event == "start"]


def make_random_hfhmm(
    states: int, order: int, successors: int | None = None, channels: int = 1
) -> streamdet.HFHMM:
    """Transitions are dense unless `successors` limits each row."""
    generator = np.random.default_rng(0)
    transitions = generator.dirichlet(np.ones(states), states)
    transitions *= generator.random((states, states)).argsort(1) < (successors or states)
    shape, lags = (states, channels) if channels > 1 else (states,), order * channels
    return streamdet.HFHMM(
        initial=np.full(states, 1 / states),
        transitions=transitions / transitions.sum(1, keepdims=True),
        intercepts=generator.normal(size=shape),
        coefficients=generator.normal(size=(*shape, lags)) * 0.5 / max(lags, 1),
        variances=generator.uniform(0.5, 2, shape),
    )
