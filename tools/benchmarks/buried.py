"""Signals in noise: detection at 1% false alarms on 500 samples, each trial a new stream."""

import resource
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

from streamdet_tools import compose, fit, fit_in_noise, fit_noise, mix
from streamdet_tools.evaluation.roc import detection, snr_reaching
from streamdet_tools.evaluation.trials import cut, energy_statistics, mixed, ratio_statistics
from streamdet_tools.simulation.flows import FLOWS
from streamdet_tools.simulation.simulators import simulate, simulate_flow, simulate_matched_noise
from streamdet_tools.training.levinson import fit_spectrum_model
from timing import find_data_directory

LENGTH, TRIALS, CLEAN = 500, 2000, 500_000


class Experiment:
    """Training data, and trials that share no sample with it."""

    def __init__(self, clean, noise, signal, mix_noise, null_trials, equal_power):
        self.clean, self.noise, self.equal_power = clean, noise, equal_power
        self.signal, self.mix_noise, self.null_trials = signal, mix_noise, null_trials
        self.background = fit_noise(noise)

    @classmethod
    def simulate_data(cls, generate):
        """`generate(count, seed=)` returns the clean signal."""
        source = fit_spectrum_model(generate(1_000_000, seed=3000))
        signal = cut(generate(TRIALS * LENGTH, seed=3001), LENGTH)
        noise_trials = [cut(source.sample(TRIALS * LENGTH, seed), LENGTH) for seed in (3002, 3003)]
        clean, noise = generate(CLEAN, seed=3004), source.sample(CLEAN, 3005)
        return cls(clean, noise, signal, *noise_trials, True)

    def fit_target(self, snr_db, **options):
        return fit_in_noise(
            self.clean, self.background, snr_db, equal_power=self.equal_power, **options
        )

    def mix_trials(self, snr_db):
        return mixed(self.signal, self.mix_noise, snr_db, equal_power=self.equal_power)

    def score(self, model, trials, background=None):
        return ratio_statistics(background or self.background, model, trials)

    def print_curve(self, name, snrs, models, background=None):
        """Print the detection rate at each SNR. `models` is a model, or maps an SNR to one."""
        rates, null_ratios = [], {}
        for snr_db in snrs:
            model = models(snr_db) if callable(models) else models
            if model not in null_ratios:
                null_ratios = {model: self.score(model, self.null_trials, background)}
            ratios = self.score(model, self.mix_trials(snr_db), background)
            rates.append(detection(null_ratios[model], ratios).detection)
        cells = ", ".join(f"{snr:g} dB {rate:.3f}" for snr, rate in zip(snrs, rates, strict=True))
        snr_at_90 = snr_reaching(snrs, rates)
        print(
            f"{name}: {cells}; 90% at {'none' if snr_at_90 is None else round(snr_at_90, 2)}",
            flush=True,
        )
        return rates

    def measure_appendix_b(self, name, snrs):
        signal = fit(self.clean[:25_000], states=30, order=5)
        noise = fit(self.noise, "ar", order=10)
        self.print_curve(
            f"{name}, appendix B",
            snrs,
            lambda snr: compose(signal, self.background, snr_db=snr, equal_power=True, order=10),
            noise,
        )

    def measure_largest_model(self, generate):
        longer = generate(4 * CLEAN, seed=3006)
        model = fit_in_noise(longer, self.background, -6, equal_power=True, states=16_384)
        self.print_curve(
            f"the same from {len(longer):,} samples, {model.states} states", [-6.5, -6], model
        )

    def measure_linear(self, name, snrs):
        spectrum = fit_spectrum_model(self.clean)
        options = {"equal_power": self.equal_power, "order": 200}
        self.print_curve(
            f"{name}, AR ratio",
            snrs,
            lambda snr: compose(spectrum, self.background, snr_db=snr, **options),
        )

    def measure_ladder(self, name, low, high):
        rungs = self.fit_target((low, high)).rungs
        self.print_curve(f"{name}, fit_in_noise", list(rungs), rungs.get)


def fit_once():
    clean = simulate("double-scroll", CLEAN)
    print(fit_in_noise(clean, simulate_matched_noise(clean, CLEAN), -5, equal_power=True))


def measure_cost():
    """Print the time and peak memory of one fit, in a separate process."""
    script = "import buried; buried.fit_once()"
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    print(f"on one core: {time.perf_counter() - start_time:.0f} s and {peak:.0f} MB", flush=True)


def measure_double_scroll(setup):
    setup.measure_appendix_b("double scroll", [-5, -2.5, 0, 1, 2.5])
    setup.print_curve(
        "double scroll, fit_in_noise at -5 dB", [-7, -6.5, -6, -5.5, -5], setup.fit_target(-5)
    )
    setup.measure_largest_model(partial(simulate, "double-scroll"))
    for snr_db in -5, 0:
        classes = setup.null_trials, setup.mix_trials(snr_db)
        linear = fit(mix(setup.clean, setup.noise, snr_db, equal_power=True), "ar", order=200)
        energy = detection(*(energy_statistics(part, setup.null_trials) for part in classes))
        ratio = detection(*(setup.score(linear, part) for part in classes))
        print(
            f"{snr_db} dB, controls: energy {energy.detection:.3f}, AR ratio {ratio.detection:.3f}"
        )


def measure_unknown_snr(setup):
    """The loss is the SNR reduction at which the matched model does equally well.

    They are compared by detection rate or, where that saturates, by mean log-likelihood ratio.
    """
    ladder = setup.fit_target((-10, 5))
    null_ratios = setup.score(ladder, setup.null_trials)
    matched = setup.fit_target((-8.5, 3.5)).rungs | ladder.rungs
    low_snrs = sorted(snr for snr in matched if snr <= -4)
    rates = setup.print_curve("matched models", low_snrs, matched.get)
    high_snrs = sorted(snr for snr in matched if snr >= -4)
    means = [setup.score(matched[snr], setup.mix_trials(snr)[:200]).mean() for snr in high_snrs]
    for snr_db in -8.5, -5.5, -2.5, 0.5, 3.5:  # Between the ladder's SNRs, where loss peaks.
        trials = setup.mix_trials(snr_db)[: TRIALS if snr_db in low_snrs else 200]
        rate = detection(null_ratios, ratios := setup.score(ladder, trials)).detection
        equivalent_snr = (
            np.interp(rate, rates, low_snrs)
            if snr_db in low_snrs
            else np.interp(ratios.mean(), means, high_snrs)
        )
        near_fraction = np.mean([abs(ladder.likeliest(x) - snr_db) < 3 for x in trials[:100]])
        print(
            f"ladder at {snr_db} dB: {rate:.3f}, a loss of {snr_db - equivalent_snr:.2f} dB; "
            f"it estimates an adjacent SNR in {near_fraction:.0%}",
            flush=True,
        )


def measure_lorenz():
    """The gain depends on the sampling interval. `simulate` uses 0.1."""
    for interval, lowest in {0.05: -9, 0.1: -7, 0.2: -6}.items():
        flow = FLOWS["lorenz"]._replace(interval=interval)

        def generate(count, seed, flow=flow):
            return simulate_flow(flow, count, np.random.default_rng(seed))

        setup, name = Experiment.simulate_data(generate), f"Lorenz every {interval}"
        setup.measure_appendix_b(name, np.arange(lowest + 2.5, lowest + 5.5, 0.5))
        setup.print_curve(
            f"{name}, fit_in_noise at -5 dB",
            np.arange(lowest + 0.5, lowest + 2.5, 0.5),
            setup.fit_target(-5),
        )
        if interval == 0.1:
            setup.measure_largest_model(generate)


def draw_trials(recording, seed):
    """A short recording gives overlapping trials."""
    offsets = np.random.default_rng(seed).integers(len(recording) - LENGTH, size=TRIALS)
    return recording[offsets[:, None] + np.arange(LENGTH), None].astype(float)


def measure_laser(directory):
    clean, held_out = np.array_split(np.loadtxt(directory / "laser.txt"), 2)
    noise, *others = np.split(simulate_matched_noise(clean, 3 * TRIALS * LENGTH, seed=3007), 3)
    trials = draw_trials(held_out, 0), *(cut(x, LENGTH) for x in others)
    for equal_power in True, False:
        setup = Experiment(clean, noise, *trials, equal_power)
        name = f"laser, {'equal power' if equal_power else 'added'}"
        setup.measure_linear(name, [-15, -12, -9, -6, -3, 0])
        setup.measure_ladder(name, -15, -3)


def measure_bearings(directory):
    noise, held_out = np.array_split(np.load(directory / "Normal_0.npy"), 2)
    for fault in "B007", "IR007", "OR007":
        clean = np.array_split(np.load(directory / f"{fault}_0.npy"), 2)[0]
        setup = Experiment(
            clean, noise, None, draw_trials(held_out, 1), draw_trials(held_out, 2), False
        )
        rungs = setup.fit_target((-21, -9)).rungs
        for load in 0, 1:
            recording = np.load(directory / f"{fault}_{load}.npy")
            setup.signal = draw_trials(np.array_split(recording, 2)[1], 0)
            setup.measure_linear(f"{fault}, load {load}", list(rungs))
            setup.print_curve(f"{fault}, load {load}, fit_in_noise", list(rungs), rungs.get)


def main():
    measure_cost()
    setup = Experiment.simulate_data(partial(simulate, "double-scroll"))
    measure_double_scroll(setup)
    measure_unknown_snr(setup)
    measure_lorenz()
    for name, measure in {"laser": measure_laser, "bearings": measure_bearings}.items():
        if directory := find_data_directory(name):
            measure(directory)
