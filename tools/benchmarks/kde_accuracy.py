"""The experiments of Ihler's thesis, scored on held-out samples."""

import os
import time
from functools import partial
from pathlib import Path

import numpy as np

from streamdet_tools import enroll, fit
from streamdet_tools.reproduction.laser import read_laser
from streamdet_tools.reproduction.signatures import compute_equal_error_rate, read_signature
from streamdet_tools.reproduction.telegraph_density import (
    WARM_UP,
    compute_true_scores,
    simulate_test_waves,
)
from streamdet_tools.simulation.simulators import simulate

SEEDS = range(1000, 1010)


def print_spread(name: str, values: object, digits: int = 3) -> None:
    print(
        f"{name}: min, median, max", np.percentile(values, [0, 50, 100]).round(digits), flush=True
    )


def measure_telegraph() -> None:
    test_waves = simulate_test_waves(100_000)
    for objective in "leave-one-out", "ise":
        for memory, wave in test_waves.items():
            truth, excess = compute_true_scores(wave, memory).mean(), []
            for seed in SEEDS:
                train = simulate("telegraph", 10_000, memory=memory, seed=seed)
                model = fit(train, "kde", history=25, objective=objective)
                excess.append((truth - model.score(wave)[WARM_UP:].mean()) / np.log(2))
            print_spread(
                f"M = {memory}, {objective}: bits above the true {-truth / np.log(2):.3f}", excess
            )
    accuracies = []
    for seed in SEEDS:
        trains = [
            simulate("telegraph", 1000, memory=memory, seed=seed + 10 * memory)
            for memory in test_waves
        ]
        short, long = (
            fit(train, "kde", history=25, statistics=1, examples=200) for train in trains
        )
        sums = [
            (short.score(wave) - long.score(wave)).reshape(-1, 100).sum(1)
            for wave in test_waves.values()
        ]
        accuracies.append([np.mean(sums[0] > 0), np.mean(sums[1] < 0)])
    for name, rates in zip(
        ("M = 4", "M = 20", "both"),
        [*np.transpose(accuracies), np.mean(accuracies, 1)],
        strict=True,
    ):
        print_spread(f"100-sample windows classified correctly, {name}", rates)


def measure_laser(data_directory: Path) -> None:
    samples = read_laser(data_directory)
    print(
        "laser, AR(25):",
        round(-fit(samples[:1000], "ar", order=25).score(samples)[1000:].mean(), 3),
    )
    changes = [
        {"statistics": 3},
        {"bandwidth": "per-dimension"},
        {"bandwidth": "global"},
        {"objective": "ise"},
    ]
    for options in {}, *changes:
        start_time = time.perf_counter()
        models = [fit(samples[:1000], "kde", seed=seed, **options) for seed in range(5)]
        fit_seconds = (time.perf_counter() - start_time) / len(models)
        print_spread(
            f"laser, {options}, {fit_seconds:.1f} s per fit",
            [-model.score(samples)[1000:].mean() for model in models],
        )


def compute_error_rate(similarities: np.ndarray) -> float:
    """The first 10 columns are genuine, and the rest forged."""
    return compute_equal_error_rate(similarities[..., :10], similarities[..., 10:])


def measure_signatures(data_directory: Path) -> None:
    read = partial(read_signature, data_directory)
    for name, columns in {
        "x, y": [0, 1],
        "x, y, pressure": [0, 1, 6],
        "all but time": [0, 1, 3, 4, 5, 6],
    }.items():
        table, thresholds = [], []
        for user in range(1, 21):
            enrolment = enroll([read(user, number, columns) for number in range(1, 6)])
            table.append(
                [enrolment.similarity(read(user, number, columns)) for number in range(11, 41)]
            )
            thresholds.append([enrolment.threshold])
        for users, part in {"1-10": slice(10), "11-20": slice(10, 20), "1-20": slice(20)}.items():
            rows, accepted = np.array(table)[part], (np.array(table) >= thresholds)[part]
            print(
                f"signatures, {name}, users {users}: "
                f"EER {np.mean([*map(compute_error_rate, rows)]):.1%} per user, "
                f"{compute_error_rate(rows):.1%} global; at its own threshold it rejects "
                f"{1 - accepted[:, :10].mean():.1%} of genuine "
                f"and accepts {accepted[:, 10:].mean():.1%} of forged"
            )


def main() -> None:
    measure_telegraph()
    if data_directory := os.environ.get("STREAMDET_DATA"):
        measure_laser(Path(data_directory))
        measure_signatures(Path(data_directory))
    else:
        print("set STREAMDET_DATA for the laser and signature figures")
