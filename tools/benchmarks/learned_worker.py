"""Time one detector of the section `learned`. It uses only names that the first release has too.

`python learned_worker.py CASE.pickle OUTPUT.detector` prints the measurements as JSON. If the
detector and its learning time are there from an earlier run, they are reused.
"""

import json
import pickle
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numba.core import event

import streamdet
import streamdet_tools

SINGLE_SAMPLE_COUNT = 1000


class CompilerTimer(event.Listener):
    """The CPU seconds in which numba compiles kernels or loads them from its cache."""

    depth, seconds = 0, 0.0

    def on_start(self, _: event.Event) -> None:
        self.seconds -= time.process_time() * (self.depth == 0)
        self.depth += 1

    def on_end(self, _: event.Event) -> None:
        self.depth -= 1
        self.seconds += time.process_time() * (self.depth == 0)


def measure_cpu_seconds(function: Callable[[], object], repeats: int = 1) -> float:
    """Return the shortest CPU time of `repeats` runs, less that of compiling."""
    times = []
    for _ in range(repeats):
        with event.install_listener("numba:compiler_lock", CompilerTimer()) as compiler:
            start_time = time.process_time()
            function()
            times.append(time.process_time() - start_time - compiler.seconds)
    return min(times)


def measure_detector(options: dict, samples: np.ndarray, path: Path) -> dict[str, float]:
    if not (time_path := path.with_suffix(".seconds")).exists():
        seconds = measure_cpu_seconds(lambda: streamdet_tools.learn(**options).save(path))
        time_path.write_text(str(seconds))
    detector = streamdet.load(path)
    stream, chunks = detector.stream(), np.split(samples, len(samples))[:SINGLE_SAMPLE_COUNT]
    bulk_seconds = measure_cpu_seconds(lambda: detector.detect(samples), 5)
    single_seconds = measure_cpu_seconds(lambda: list(map(stream.update, chunks)), 5)
    return {
        "sample_seconds": bulk_seconds / len(samples),
        "update_seconds": single_seconds / len(chunks),
        "state_bytes": 8 * int(sum(detector.state_sizes)),
        "learning_seconds": float(time_path.read_text()),
    }


if __name__ == "__main__":
    case_path, detector_path = map(Path, sys.argv[1:])
    print(json.dumps(measure_detector(*pickle.loads(case_path.read_bytes()), detector_path)))
