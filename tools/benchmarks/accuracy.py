"""Held-out cross-entropy of models fitted with default settings."""

import numpy as np

from streamdet_tools import fit
from streamdet_tools.simulation.simulators import simulate


def main() -> None:
    test_samples = simulate("double-scroll", 100_000, seed=1000)
    recordings = [simulate("double-scroll", 25_000, seed=seed) for seed in range(10)]
    for options in {"kind": "hfhmm", "states": 30, "order": 5}, {"kind": "ar", "order": 200}:
        nats = [-fit(recording, **options).score(test_samples).mean() for recording in recordings]
        print(
            f"double scroll, {options}: min, median, max",
            np.percentile(nats, [0, 50, 100]).round(3),
        )
