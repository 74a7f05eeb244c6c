"""The figures in docs/sensors.md that are not event benchmarks: drift, onsets, classification."""

from itertools import product

import numpy as np
from scipy.signal import lfilter

from events.tasks import seismic as seismic_task
from false_alarms import (
    ALARM_COUNT,
    FIT_COUNT,
    INTERVAL,
    NORMAL_LENGTH,
    simulate_fault,
    simulate_noise,
)
from streamdet_tools import fit, learn
from timing import find_data_directory, find_start_indices

RAMP_LEAD_IN = 4000  # samples, longer than the warm-up
FIRING_COUNT = 4  # seismic noise windows above each method's threshold


def simulate_gain_drift(count, seed, tau):
    """The gain has a standard deviation of 10%, and a time constant of `tau` samples."""
    innovations = np.random.default_rng([seed, 9]).standard_normal(count) * (2 / tau) ** 0.5
    first = np.random.default_rng([seed, 8]).standard_normal(1)
    gain, _ = lfilter([1], [1, 1 / tau - 1], innovations, zi=first)
    return simulate_noise(count, seed) * np.exp(0.1 * gain)


def measure_drift(fits=FIT_COUNT):
    fault = simulate_fault(4000, 1)
    targets = {"typicality": None, "cusum": fault, "cusum, loud": 4 * fault}
    for tau in 2000, 50_000:
        for name, target in targets.items():
            ratios = []
            for seed in range(8000, 8000 + fits):
                normal = simulate_gain_drift(NORMAL_LENGTH, seed, tau)
                held_out = simulate_gain_drift(ALARM_COUNT * INTERVAL // 2, seed + 100, tau)
                detector = learn(
                    normal, None if target is None else {"f": target}, false_alarm_every=INTERVAL
                )
                ratios.append(2 * len(find_start_indices(detector, held_out)) / ALARM_COUNT)
            print(
                f"gain drifting over {tau:,} samples, {name}: median {np.median(ratios):.2f} "
                f"and worst {np.max(ratios):.2f}",
                flush=True,
            )


def measure_ramps(fits=FIT_COUNT // 4):
    """The gain at the first start, on ramps to 10 times and to a tenth of the normal gain."""
    ramps = {"2 s": (12_000, 24_000), "60 s": (12_000, 720_000), "a month": (1 / 60, 43_200)}
    for (name, (rate, length)), dof, warm_up in product(ramps.items(), (None, 3), (None, 2000)):
        gains = []
        for seed in range(9000, 9000 + fits):
            normal = None if warm_up else simulate_noise(NORMAL_LENGTH, seed, dof)
            detector = learn(normal, rate=rate, warm_up=warm_up, seed=seed)
            noise = simulate_noise(RAMP_LEAD_IN + length // 2, seed + 100, dof)
            exponents = np.maximum(np.arange(len(noise)) - RAMP_LEAD_IN, 0) / length
            for gain in 10.0**exponents, 0.1**exponents:
                starts = find_start_indices(detector, gain * noise)
                gains.append(gain[starts[0]] if len(starts) else gain[-1])
        up, down = np.reshape(gains, (-1, 2)).T
        print(
            f"ramp over {name}, {'t3' if dof else 'Gaussian'}, {'no' if warm_up else 'a'} "
            f"recording: gain at the first start, median and worst: up {np.median(up):.2f}, "
            f"{up.max():.2f}; down {np.median(down):.2f}, {down.min():.2f}",
            flush=True,
        )


def measure_seismic(directory):
    """Onsets found when each method's threshold is set so that as many noise windows fire."""
    noise_peaks, onset_traces = [], []
    for name in seismic_task.list_recordings(directory):
        recording = seismic_task.load_recording(directory, name)
        detector = seismic_task.learn_detector(recording)
        traces = np.array(
            [
                detector.trace(recording.samples) / detector.threshold,
                seismic_task.compute_sta_lta(recording.vertical),
                seismic_task.compute_sta_lta(seismic_task.filter_band(recording.vertical)),
            ]
        )
        noise_traces, onset_trace = (
            traces[:, first : last + 1]
            for first, last in (recording.noise_window, recording.onset_window)
        )
        noise_peaks.append(noise_traces.max(1))
        onset_traces.append(onset_trace)
    thresholds = np.sort(noise_peaks, axis=0)[-FIRING_COUNT - 1]
    for index, name in enumerate(["streamdet", "STA/LTA", "band-passed STA/LTA"]):
        is_alarm = np.array(onset_traces)[:, index] > thresholds[index]
        delay = np.median(is_alarm[is_alarm.any(1)].argmax(1) - 50) * 10
        print(
            f"seismic, {FIRING_COUNT} noise windows firing, {name}: "
            f"{is_alarm.any(1).sum()} of {len(is_alarm)}, after {delay:.0f} ms"
        )


def measure_eeg(directory):
    """Half of each class's recordings train. Each one-second window of the rest is a new stream."""
    classes = [np.load(directory / f"{name}.npy").astype(float) for name in "ABCDE"]
    windows = np.array([each[25:, : 23 * 174].reshape(-1, 174) for each in classes])
    for name, options in {"streamdet": {}, "AR(16)": {"kind": "ar", "order": 16}}.items():
        models = [fit(list(each[:25]), **options) for each in classes]
        skip = max(model.settling for model in models)
        sums = np.array([[[m.score(x) for x in group] for group in windows] for m in models])
        accuracy = [
            np.mean(sums[..., k:].sum(3).argmax(0) == np.arange(5)[:, None]) for k in (0, skip)
        ]
        print(
            f"EEG, {name}: {accuracy[0]:.1%} correct; {accuracy[1]:.1%} after {skip} samples",
            models,
            flush=True,
        )


def main():
    measure_drift()
    measure_ramps()
    tasks = {"seismic": measure_seismic, "eeg": measure_eeg}
    for name, measure in tasks.items():
        if directory := find_data_directory(name):
            measure(directory)
