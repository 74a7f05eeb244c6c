"""One EM step on the double scroll, beside jitted float32 dynamax, and whole fits."""

import os
import time
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from dynamax.hidden_markov_model import LinearAutoregressiveHMM

from streamdet_tools import calibrate, fit, fit_in_noise, learn
from streamdet_tools.simulation.simulators import simulate
from streamdet_tools.training import baum_welch, initialisation
from streamdet_tools.training.corpus import Corpus
from timing import find_data_directory, measure_seconds, print_comparison


def compare_em_step(states: int, order: int, length: int, snr_db: float | None) -> None:
    samples = simulate("double-scroll", length, snr_db=snr_db)
    corpus = Corpus(samples)
    usable = corpus.find_usable(order)
    runs = baum_welch.split_runs(usable, order)
    # A first step is the slowest: the transitions are still dense, and the states overlap.
    initial_models = initialisation.generate_models(
        corpus, np.flatnonzero(usable), states, order, np.random.default_rng(0)
    )
    model = next(initial_models)

    peer = LinearAutoregressiveHMM(states, 1, num_lags=order)
    emissions = jnp.asarray((samples - samples.mean()) / samples.std())[:, None]
    inputs = peer.compute_inputs(emissions)
    parameters, properties = peer.initialize(
        jax.random.key(0), method="kmeans", emissions=emissions
    )
    m_step_state = peer.initialize_m_step_state(parameters, properties)

    @jax.jit
    def run_peer_step(parameters: object) -> object:
        statistics, _ = jax.vmap(peer.e_step, (None, 0, 0))(
            parameters, emissions[None], inputs[None]
        )
        return peer.m_step(parameters, properties, statistics, m_step_state)

    noise = "" if snr_db is None else f", {snr_db} dB"
    print_comparison(
        f"an EM step: {states} states, order {order}, {length:,}{noise}",
        measure_seconds(
            lambda: baum_welch.run_m_step(corpus, baum_welch.run_e_step(corpus, runs, model), model)
        ),
        measure_seconds(lambda: jax.block_until_ready(run_peer_step(parameters))),
        "ms",
    )


def compare_core_counts(name: str, function: Callable[[], object]) -> None:
    one_core, times = os.sched_getaffinity(0), []
    two_cores = one_core | {int(os.environ.get("SPARE_CORE", min(one_core)))}
    for cores in two_cores, one_core, two_cores:  # the first run compiles
        os.sched_setaffinity(0, cores)
        start_time = time.perf_counter()
        function()
        times.append(time.perf_counter() - start_time)
    os.sched_setaffinity(0, one_core)
    serial, parallel = times[1], min(times[::2])
    print(f"{name:<52} {serial:>9.2f} s    on two {parallel:>7.2f} s    {serial / parallel:>5.1f}×")


def measure_fits() -> None:
    scroll, noise = simulate("double-scroll", 25_000), simulate("noise", 400_000)
    detector = learn(noise[:20_000], {"scroll": scroll[:5000]}, states=8)
    jobs: dict[str, Callable[[], object]] = {
        "fit: 30 states, order 5, 25,000": partial(fit, scroll, states=30, order=5),
        "fit: KDE, 2,000": partial(fit, scroll[:2000], "kde", history=5, statistics=2),
        "fit_in_noise: 512 states, 25,000": partial(fit_in_noise, scroll, noise, -5, states=512),
        "calibrate: 400,000": partial(calibrate, detector, noise),
    }
    if directory := find_data_directory("bearings"):
        normal, fault = (np.load(directory / f"{name}_0.npy") for name in ("Normal", "IR007"))
        jobs["fit: a bearing, 4,000"] = partial(fit, fault[:4000])
        jobs["fit: a bearing, 100,000"] = partial(fit, fault[:100_000])
        jobs["learn: a bearing and a fault, 20,000 each"] = partial(
            learn, normal[:20_000], {"fault": fault[:20_000]}
        )
    for name, function in jobs.items():
        compare_core_counts(name, function)


def measure_headline() -> None:
    compare_em_step(30, 10, 25_000, None)


def measure_em_steps() -> None:
    measure_headline()
    compare_em_step(30, 10, 25_000, 0)
    compare_em_step(30, 10, 250_000, None)
    compare_em_step(8, 32, 25_000, 0)
    compare_em_step(4, 2, 2000, 0)


def main() -> None:
    measure_em_steps()
    measure_fits()
