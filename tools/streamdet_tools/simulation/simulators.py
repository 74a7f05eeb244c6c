"""Signals with known properties, for demonstrations, tests and benchmarks."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from streamdet.arrays import Floats
from streamdet.errors import StreamdetError
from streamdet.kernels.jit.decorators import kernel
from streamdet.models import AR
from streamdet.models.contract import Seed
from streamdet_tools.simulation.flows import FLOWS, TRANSIENT_SAMPLES, Flow, integrate_flow
from streamdet_tools.training.corpus import Recordings
from streamdet_tools.training.levinson import fit_spectrum_model
from streamdet_tools.training.mixing import compute_gains

_MAX_MEMORY = 10**6
_SPECTRUM_SAMPLES = 500_000  # Enough to estimate an AR(200) model's spectrum accurately.


def simulate(
    signal: str,
    count: int,
    *,
    snr_db: float | None = None,
    seed: int = 0,
    memory: int | None = None,
) -> Floats:
    """Generate one of SIGNALS, alone or in Gaussian noise with the same spectrum.

    The mixture is Fraser's (section 4), which has the same power at any SNR. `memory` applies
    to the telegraph wave only, and defaults to 4.
    """
    if signal not in SIGNALS:
        raise StreamdetError(f"unknown signal {signal!r}; the signals are {', '.join(SIGNALS)}")
    if count < 0:
        raise StreamdetError(f"count must not be negative; got {count}")
    signal_rng, noise_rng = np.random.default_rng(seed).spawn(2)
    if memory is not None and (signal != "telegraph" or not 1 <= memory <= _MAX_MEMORY):
        raise StreamdetError(f"only the telegraph wave has a memory, of 1 to {_MAX_MEMORY} samples")
    options = (memory or 4,) if signal == "telegraph" else ()
    clean = SIGNALS[signal](count, signal_rng, *options)
    if snr_db is None:
        return clean
    signal_gain, noise_gain = compute_gains(snr_db, equal_power=True)
    noise = _fit_noise_model(signal, *options).sample(count, noise_rng)
    return np.asarray(noise_gain * noise + signal_gain * clean)


def simulate_matched_noise(recordings: Recordings, count: int, *, seed: Seed = 0) -> Floats:
    """Generate Gaussian noise with the mean and the spectrum of `recordings`."""
    return fit_spectrum_model(recordings).sample(count, seed)


def simulate_flow(flow: Flow, count: int, generator: np.random.Generator) -> Floats:
    """Return a flow's first coordinate, rounded to ADC counts."""
    start = flow.start + 0.01 * generator.standard_normal(3)
    points = integrate_flow(flow, start, count + TRANSIENT_SAMPLES)
    return np.round(flow.gain * points[TRANSIENT_SAMPLES:, 0])


def _simulate_noise(count: int, generator: np.random.Generator) -> Floats:
    return _fit_noise_model("double-scroll").sample(count, generator)


def _simulate_telegraph(count: int, generator: np.random.Generator, memory: int) -> Floats:
    """Generate Ihler's random telegraph wave (3.1): ±0.8 plus noise with σ = 0.1.

    It switches with probability min(0.75 |mean of the last `memory` samples|, 1). Equations 3.1 and
    3.2 misprint this, with max for min and staying for switching.
    """
    total = count + TRANSIENT_SAMPLES + memory
    noise = 0.1 * generator.standard_normal(total)
    return _add_telegraph_levels(noise, generator.random(total), memory)[total - count :]


@kernel
def _add_telegraph_levels(wave: Floats, uniforms: Floats, memory: int) -> Floats:
    level, window_sum = 0.8, 0.0
    for t in range(len(wave)):
        level = -level if uniforms[t] < 0.75 * abs(window_sum) / memory else level
        wave[t] += level
        window_sum += wave[t] - (wave[t - memory] if t >= memory else 0.0)
    return wave


SIGNALS: dict[str, Callable[..., Floats]] = {
    **{name: partial(simulate_flow, flow) for name, flow in FLOWS.items()},
    "noise": _simulate_noise,
    "telegraph": _simulate_telegraph,
}


@cache
def _fit_noise_model(signal: str, *options: int) -> AR:
    return fit_spectrum_model(
        SIGNALS[signal](_SPECTRUM_SAMPLES, np.random.default_rng(0), *options)
    )
