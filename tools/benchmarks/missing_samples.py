"""Delays and false alarms when samples are lost, with `learn`'s default settings."""

import numpy as np

from false_alarms import NORMAL_LENGTH, simulate_fault, simulate_noise
from streamdet_tools import learn
from timing import find_data_directory, find_start_indices

LOSSES = {"none": 0, "3%": 0.03, "10%": 0.1, "30%": 0.3, "1 in 32": 32}
LEAD_IN, FAULT_LENGTH, TRIAL_COUNT = 2000, 3000, 20
INTERVAL, FIT_COUNT, ALARM_COUNT = 100_000, 10, 10


def drop_samples(x, loss, seed):
    """`loss` is a probability or, above 1, a period."""
    generator = np.random.default_rng([seed, 7])
    if loss > 1:
        return np.where(np.arange(len(x)) % loss == generator.integers(loss), np.nan, x)
    return np.where(generator.random(len(x)) < loss, np.nan, x)


def measure_delays(detector, normal, fault, loss):
    """The delay in each trial, infinite for a miss, and the starts before the faults."""
    delays, early_count = [], 0
    for k in range(TRIAL_COUNT):
        lead_in = normal[k * (len(normal) - LEAD_IN) // TRIAL_COUNT :][:LEAD_IN]
        onset = fault[k * (len(fault) - FAULT_LENGTH) // TRIAL_COUNT :][:FAULT_LENGTH]
        starts = find_start_indices(detector, drop_samples(np.append(lead_in, onset), loss, k))
        delays.append(next((index - LEAD_IN for index in starts if index >= LEAD_IN), np.inf))
        early_count += sum(index < LEAD_IN for index in starts)
    return np.array(delays), early_count


def measure_bearings(training_loss=0):
    """Trained on the first halves of load 0, and tested on the second halves."""
    if not (directory := find_data_directory("bearings")):
        return
    normal, fault = (
        np.array_split(np.load(directory / f"{name}_0.npy").astype(float), 2)
        for name in ("Normal", "IR007")
    )
    examples = [drop_samples(x[0], training_loss, 100) for x in (normal, fault)]
    for name, targets in ("a target", {"IR007": examples[1]}), ("no target", None):
        detector = learn(examples[0], targets, rate=12_000)
        for label, loss in LOSSES.items():
            delays, early_count = measure_delays(detector, normal[1], fault[1], loss)
            false_count = len(find_start_indices(detector, drop_samples(normal[1], loss, 0)))
            print(
                f"{name}, loss {label}: {np.isfinite(delays).sum()} of {TRIAL_COUNT} found, in a "
                f"median of {np.median(delays):g} and at most {delays.max():g} samples; "
                f"{early_count} early starts, and {false_count} in the normal half",
                flush=True,
            )


def measure_lossy_training():
    print("trained with 30% loss")
    measure_bearings(training_loss=0.3)


def measure_false_alarms():
    for rule in "cusum", "typicality":
        for dof in None, 3:
            counts = np.zeros((FIT_COUNT, len(LOSSES)))
            for k, seed in enumerate(range(7000, 7000 + FIT_COUNT)):
                fault = simulate_fault(4000, [seed, 1], dof)
                detector = learn(
                    simulate_noise(NORMAL_LENGTH, seed, dof),
                    {"fault": fault} if rule == "cusum" else None,
                    false_alarm_every=INTERVAL,
                )
                x = simulate_noise(ALARM_COUNT * INTERVAL, [seed, 2], dof)
                lossy = (drop_samples(x, loss, seed) for loss in LOSSES.values())
                counts[k] = [len(find_start_indices(detector, each)) for each in lossy]
            ratios = zip(LOSSES, counts.T / ALARM_COUNT, strict=True)
            figures = "; ".join(f"{name} {x.mean():.2f}, {x.max():.1f}" for name, x in ratios)
            print(
                f"{rule}, {'t3' if dof else 'Gaussian'}: mean and worst multiple of the requested "
                f"rate, by loss: {figures}",
                flush=True,
            )


def main():
    measure_bearings()
    measure_lossy_training()
    measure_false_alarms()
