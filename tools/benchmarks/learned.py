"""The speed and size of what `learn` makes with default settings, beside PEER_CHECKOUT's.

Each detector scores normal data that it has not learned from. Times are CPU times.
"""

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from river import anomaly

from bearings import FAULTS
from events.tasks import heartbeats, process
from harness import PEER_CHECKOUT, TEMPORARY_DIRECTORY
from learned_worker import measure_cpu_seconds
from streamdet.kernels.simd.vectors import LANES
from timing import find_data_directory, print_comparison

DETECTOR_DIRECTORY = Path(os.environ.get("DETECTOR_DIRECTORY", TEMPORARY_DIRECTORY)).resolve()
"""Where the detectors are saved. A later run reuses those that it finds there."""
BEARING_RATE, BEARING_TRAINING_LENGTH = 12_000, 20_000
PEER_WARM_UP = 2000  # samples; the first release's self-starting detector needs a warm-up
COLUMNS = (
    ("sample_seconds", "ns per sample", 1e9, ",.0f"),
    ("update_seconds", "µs per update of one sample", 1e6, ".1f"),
    ("state_bytes", "kB per stream", 1e-3, ".1f"),
    ("learning_seconds", "s to learn", 1, ".2f"),
)


class Case(NamedTuple):
    name: str
    options: dict  # of `learn`
    samples: np.ndarray


def generate_fitted_cases(data_directory: Path) -> Iterator[Case]:
    def load_bearing(name: str) -> list[np.ndarray]:
        samples = np.load(data_directory / f"bearings/{name}_0.npy").astype(float)
        return np.split(samples, [BEARING_TRAINING_LENGTH])

    normal, held_out = load_bearing("Normal")
    for names in [], ["IR007"], ["IR007", "OR007"], FAULTS:
        targets = {name: load_bearing(name)[0] for name in names} or None
        options = {"normal": normal, "targets": targets, "rate": BEARING_RATE}
        yield Case(f"bearing, {len(names)} target(s)", options, held_out)
    ecg = heartbeats.load_recording(data_directory / heartbeats.DIRECTORY, "100")
    options = {"normal": ecg.training, "rate": heartbeats.RATE}
    yield Case("ECG, no target", options, ecg.test[: len(ecg.training)])
    runs = np.load(data_directory / process.DIRECTORY / process.FILE_NAME)
    options = {"normal": runs["normal_train"], "rate": 1 / 180}
    yield Case("52 channels, no target", options, runs["normal_test"])


def run_worker(case: Case, root: Path, version: str) -> dict[str, float]:
    """Measure `case` with the source tree at `root`."""
    case_path = TEMPORARY_DIRECTORY / "case.pickle"
    case_path.write_bytes(pickle.dumps((case.options, case.samples)))
    stem = "".join(filter(str.isalnum, case.name))
    command = [sys.executable, Path(__file__).with_name("learned_worker.py"), case_path]
    command.append(DETECTOR_DIRECTORY / f"{stem}-{version}.detector")
    search_path = os.pathsep.join([str(root), str(root / "tools"), os.getenv("PYTHONPATH", "")])
    return json.loads(
        subprocess.check_output(command, env=os.environ | {"PYTHONPATH": search_path})
    )


def compare_versions(case: Case, **peer_options: int) -> dict[str, float]:
    results = [run_worker(case, Path(__file__).resolve().parents[2], "present")]
    if PEER_CHECKOUT:
        peer_case = case._replace(options=case.options | peer_options)
        results.append(run_worker(peer_case, Path(PEER_CHECKOUT).resolve(strict=True), "peer"))
    cells = [
        f"{'; peer '.join(format(result[key] * scale, spec) for result in results)} {unit}"
        for key, unit, scale, spec in COLUMNS
    ]
    print(f"{case.name:<28}", " | ".join(cells), flush=True)
    return results[0]


def measure_half_space_trees(samples: np.ndarray) -> float:
    """Return the seconds to score and learn a sample, with river's defaults and no scaler."""
    trees = anomaly.HalfSpaceTrees(seed=0)
    rows = [{"x": value} for value in ((samples - samples.min()) / np.ptp(samples)).tolist()]

    def run_trees() -> None:
        for row in rows:
            trees.score_one(row)
            trees.learn_one(row)

    return measure_cpu_seconds(run_trees, 5) / len(rows)


def measure_self_starting() -> None:
    noise = np.random.default_rng(0).normal(size=500_000)
    for label, rate in ("12 kHz", BEARING_RATE), ("1 per minute", 1 / 60):
        case = Case(f"self-starting, {label}", {"rate": rate}, noise)
        seconds = compare_versions(case, warm_up=PEER_WARM_UP)["sample_seconds"]
        peer_seconds = measure_half_space_trees(noise[:5000])
        print_comparison("  beside HalfSpaceTrees", seconds, peer_seconds, "ns")


def measure_fitted() -> None:
    if directory := find_data_directory("bearings"):
        for case in generate_fitted_cases(directory.parent):
            compare_versions(case)


def main() -> None:
    print(f"vectors of {32 * LANES} bits")
    measure_self_starting()
    measure_fitted()
