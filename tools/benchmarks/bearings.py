"""`learn` with default settings on the first halves of load 0. All else is test data."""

import time
from collections import Counter
from itertools import compress

import numpy as np
from scipy.signal import butter, sosfilt

from streamdet.detection.settings import Calibration
from streamdet_tools import calibrate, learn, mix
from streamdet_tools.training.corpus import find_runs
from timing import find_data_directory, find_start_indices

FAULTS = [f"{kind}{size}" for kind in ("B", "IR", "OR") for size in ("007", "014", "021")]
LEAD_IN, MAX_DELAY, EPISODE_LENGTH, TRIALS = 1000, 1200, 3000, 20
BANDS = [(low, low + 740) for low in range(30, 5900, 740)]


def measure_glitches(detector, normal):
    generator, start_count = np.random.default_rng(0), 0
    for size in np.geomspace(10, 1e6, 1000):
        first, width = generator.integers(len(normal) - 1000), generator.integers(1, 4)
        x = normal[first : first + 1000].copy()
        x[500 : 500 + width] += size * normal.std() * generator.choice([-1, 1], width)
        start_count += len(find_start_indices(detector, x))
    clean_count = len(find_start_indices(detector, normal))
    print(f"starts in 1,000 outlier bursts: {start_count}; without them: {clean_count}")


def measure_long_episodes(detector, normal, faults):
    before, after = np.array_split(normal, 2)
    counts, delays = Counter(), []
    for fault in faults.values():
        events = detector.detect(np.concatenate([before, fault, after]))
        counts[" ".join(event.event for event in events)] += 1
        delays.append([events[0].index - len(before), events[-1].index - len(before) - len(fault)])
    print(f"long episodes: {dict(counts)}")
    print(
        "samples to start and to end: min, median, max",
        np.percentile(delays, [0, 50, 100], 0).T.tolist(),
    )


def generate_trials(normal, fault, length):
    """Yield (lead-in, normal segment, fault segment). Both segments have `length` samples."""
    for k in range(TRIALS):
        start = k * (len(normal) - LEAD_IN - length) // TRIALS
        lead_in, background = np.split(normal[start : start + LEAD_IN + length], [LEAD_IN])
        yield lead_in, background, fault[k * (len(fault) - length) // TRIALS :][:length]


def compute_power(x, bands):
    """The mean power over each band in the last 600 samples, at each sample."""
    filtered = [sosfilt(butter(4, band, "bandpass", fs=12_000, output="sos"), x) for band in bands]
    cumulative = np.cumsum(np.square(filtered or [x]), axis=1)
    return (cumulative[:, 600:] - cumulative[:, :-600]) / 600


def measure_low_snr(detector, training, normal, faults):
    for snr_db in -10, -15:
        trials = [
            np.append(lead_in, mix(fault, background, snr_db))
            for name in FAULTS
            for lead_in, background, fault in generate_trials(normal, faults[name, 1], MAX_DELAY)
        ]
        rates = {
            "streamdet": np.mean(
                [any(s >= LEAD_IN for s in find_start_indices(detector, x)) for x in trials]
            )
        }
        for name, bands in {"energy": [], "band energy": BANDS}.items():
            # One threshold is the training maximum. The other is Gaussian, for 1e9 samples.
            power = np.log(compute_power(training, bands))
            thresholds = {"": power.max(1), ", 1e9": power.mean(1) + 5.2 * power.std(1)}
            peaks = np.log([compute_power(x, bands)[:, -MAX_DELAY:].max(1) for x in trials])
            for suffix, threshold in thresholds.items():
                rates[name + suffix] = (peaks > threshold).any(1).mean()
            if snr_db == -15:
                is_alarm = (thresholds[""] < np.log(compute_power(normal, bands)).T).any(1)
                print(f"{name}: {len(find_runs(is_alarm))} false starts in {len(normal):,} samples")
        print(f"detected in {MAX_DELAY} at {snr_db} dB:", {k: f"{v:.0%}" for k, v in rates.items()})


def measure_faint_delays(detector, normal, faults):
    delays = []
    for name in FAULTS:
        for lead_in, background, fault in generate_trials(normal, faults[name, 1], 4 * MAX_DELAY):
            starts = find_start_indices(detector, np.append(lead_in, mix(fault, background, -15)))
            delays.append(next((s - LEAD_IN for s in starts if s >= LEAD_IN), np.inf))
    rates = {n * MAX_DELAY: f"{np.less(delays, n * MAX_DELAY).mean():.0%}" for n in (2, 4)}
    print(f"detected at -15 dB within: {rates}; median delay {np.median(delays):.0f}")


def count_labels(detector, normal, fault):
    labels = []
    for lead_in, _, fault_segment in generate_trials(normal, fault, EPISODE_LENGTH):
        events = detector.detect(np.append(lead_in, fault_segment))
        labels.append(next((event.label for event in events if event.event == "label"), None))
    return Counter(labels)


def drop_targets(detector, names, held_out):
    targets = {name: model for name, model in detector.targets.items() if name not in names}
    is_kept = [test.label in targets for test in detector.decision_rule.tests]
    fitted = detector.calibration
    calibration = Calibration(
        outlier_thresholds=[0, *compress(fitted.outlier_thresholds[1:], is_kept)],
        signatures=list(compress(fitted.signatures, is_kept)),
        burst_limit=fitted.burst_limit,
    )
    return calibrate(detector.replace(targets=targets, calibration=calibration), held_out)


def measure_labelling(detector, training, normal, faults):
    for load, gain in (0, 1), (1, 1), (1, 0.5), (1, 4):
        counts = {
            name: count_labels(detector, normal, gain * faults[name, load]) for name in FAULTS
        }
        accuracy = [counts[name][name] / TRIALS for name in FAULTS]
        unknown = np.mean([counts[name]["unknown"] / TRIALS for name in FAULTS])
        print(
            f"load {load}, gain {gain}: correct {np.mean(accuracy):.0%} {accuracy}, "
            f"unknown {unknown:.0%}"
        )
    held_out = training[len(training) * 3 // 4 :]
    for description, groups in {
        "one fault": [[f] for f in FAULTS],
        "all sizes of a kind": np.reshape(FAULTS, (3, 3)).tolist(),
    }.items():
        rates = []
        for group in groups:
            reduced = drop_targets(detector, group, held_out)
            for name in group:
                pair = (count_labels(reduced, normal, faults[name, load]) for load in (0, 1))
                rates.append([counts["unknown"] / TRIALS for counts in pair])
        print(
            f"{description} left out: unknown at loads 0 and 1 {np.mean(rates, 0).round(2)}",
            np.mean(rates, 1).round(2),
        )


def load_recordings(directory):
    def load_halves(name):
        return np.array_split(np.load(directory / f"{name}.npy").astype(float), 2)

    faults = {(name, load): load_halves(f"{name}_{load}")[1] for name in FAULTS for load in (0, 1)}
    targets = {name: load_halves(f"{name}_0")[0] for name in FAULTS}
    return *load_halves("Normal_0"), targets, faults


def print_report(detector, training, normal, faults):
    measure_glitches(detector, normal)
    measure_long_episodes(detector, normal, faults)
    measure_low_snr(detector, training, normal, faults)
    measure_faint_delays(detector, normal, faults)
    measure_labelling(detector, training, normal, faults)


def main():
    if directory := find_data_directory("bearings"):
        training, normal, targets, faults = load_recordings(directory)
        start_time = time.process_time()
        detector = learn(training, targets)
        print(f"learn: {time.process_time() - start_time:.0f} s of CPU time")
        print_report(detector, training, normal, faults)
