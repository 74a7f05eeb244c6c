"""False alarms on new background data, as a multiple of the requested rate."""

import numpy as np
from scipy.signal import lfilter

from streamdet_tools import learn
from timing import find_start_indices

NORMAL_LENGTH = 8000  # `learn` holds out 2,000 of these samples.
INTERVAL, FIT_COUNT, ALARM_COUNT = 200_000, 20, 20
PUMP_COUNT, WARM_UP, RUN_LENGTH, PUMP_INTERVAL = 500, 2000, 20_000, 100_000


def simulate_noise(count, seed, dof=None, radius=0.8, angle=0.6, gain=1.0):
    """A resonance driven by Gaussian or Student's noise."""
    generator = np.random.default_rng(seed)
    innovations = generator.standard_t(dof or 1e9, count + 200)
    return lfilter([gain], [1, -2 * radius * np.cos(angle), radius**2], innovations)[200:]


def simulate_fault(count, seed, dof=None):
    return simulate_noise(count, seed, dof, angle=0.75, gain=1.3)


def measure_delay(detector, dof):
    lead_in = simulate_noise(500, 1, dof)
    trials = (
        find_start_indices(detector, np.append(lead_in, simulate_fault(5000, k, dof)))
        for k in range(40)
    )
    return np.median([next((s for s in trial if s >= 500), 5500) for trial in trials]) - 500


def measure_calibration(rule, dof):
    ratios, delays = [], []
    for seed in range(7000, 7000 + FIT_COUNT):
        targets = {"fault": simulate_fault(4000, [seed, 1], dof)} if rule == "cusum" else None
        detector = learn(
            simulate_noise(NORMAL_LENGTH, seed, dof), targets, false_alarm_every=INTERVAL
        )
        held_out = simulate_noise(ALARM_COUNT * INTERVAL, [seed, 2], dof)
        ratios.append(len(find_start_indices(detector, held_out)) / ALARM_COUNT)
        if seed % 4 == 0:
            delays.append(
                [measure_delay(d, dof) for d in (detector, detector.replace(scales=None))]
            )
    print(
        f"{rule}, {'t3' if dof else 'Gaussian'}: median {np.median(ratios):.2f}, worst "
        f"{max(ratios):.2f}; delay, and that of the rule alone {np.median(delays, 0)}",
        flush=True,
    )


def simulate_pump(pump_id, count, fault_length=0):
    """Gain, resonance and damping differ by 10%, 3% and 1%."""
    gain, angle, radius = np.exp(np.random.default_rng(pump_id).normal(0, [0.1, 0.03, 0.01]))
    parameters = {"radius": 0.8 * radius, "angle": 0.6 * angle, "gain": gain}
    fault_parameters = parameters | {"angle": 0.75 * angle, "gain": 1.3 * gain}
    return np.append(
        simulate_noise(count, [pump_id, 1], **parameters),
        simulate_noise(fault_length, [pump_id, 2], **fault_parameters),
    )


def measure_fleet():
    normal = [simulate_pump(pump_id, 6000) for pump_id in range(9000, 9016)]
    targets = {"fault": [simulate_pump(pump_id, 0, 2000) for pump_id in range(9100, 9104)]}
    one_pump = simulate_pump(9000, 40_000)
    configurations = {
        "typicality, one baseline": {"normal": normal},
        "typicality, warm-up": {"normal": normal, "warm_up": WARM_UP},
        "typicality, warm-up, from one pump": {"normal": one_pump, "warm_up": WARM_UP},
        "cusum, one baseline": {"normal": normal, "targets": targets},
        "cusum, warm-up": {"normal": normal, "targets": targets, "warm_up": WARM_UP},
        "no recording": {"warm_up": WARM_UP},
    }
    fault_onset = WARM_UP + RUN_LENGTH
    for name, options in configurations.items():
        detector = learn(**options, false_alarm_every=PUMP_INTERVAL)
        start_lists = [
            find_start_indices(detector, simulate_pump(pump_id, fault_onset, 2000))
            for pump_id in range(10_000, 10_000 + PUMP_COUNT)
        ]
        count = sum(WARM_UP <= index < fault_onset for indices in start_lists for index in indices)
        ratio = count / (PUMP_COUNT * RUN_LENGTH / PUMP_INTERVAL)
        delays = [
            next((index for index in indices if index >= fault_onset), np.inf) - fault_onset
            for indices in start_lists
        ]
        print(
            f"{PUMP_COUNT} pumps, {name}: {ratio:.2f} times the rate; "
            f"{np.isfinite(delays).mean():.0%} of faults found, in a median of {np.median(delays)}",
            flush=True,
        )


def main():
    for rule in "cusum", "typicality":
        for dof in None, 3:
            measure_calibration(rule, dof)
    measure_fleet()
