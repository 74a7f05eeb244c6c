"""`score`, beside jitted float32 dynamax, or SciPy for one state. Times are per sample."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from dynamax.hidden_markov_model import hmm_filter
from scipy.signal import lfilter

from baseline import compute_log_densities
from streamdet import AR, HFHMM
from streamdet_tools import fit_in_noise
from streamdet_tools.simulation.simulators import simulate, simulate_matched_noise
from timing import compare_scaling, make_random_hfhmm


def build_peer(model: HFHMM) -> Callable[[jax.Array], jax.Array]:
    """The peer returns only the total, so XLA stores nothing per sample."""
    names = "initial", "transitions", "intercepts", "coefficients", "variances"
    initial, transitions, *emissions = (jnp.asarray(getattr(model, name)) for name in names)
    transitions = (1 - model.leak) * transitions + model.leak / model.states
    if emissions[2].ndim == 3:
        emissions[2] = jnp.diagonal(emissions[2], axis1=1, axis2=2)

    def compute_log_likelihood(samples: jax.Array) -> jax.Array:
        padded = jnp.concatenate([jnp.repeat(samples[:1], model.order, 0), samples])
        return hmm_filter(
            initial, transitions, compute_log_densities(padded, *emissions)
        ).marginal_loglik

    return compute_log_likelihood


def compare_hfhmm(
    states: int, order: int, length: int, successors: int | None = None, channels: int = 1
) -> None:
    model = make_random_hfhmm(states, order, successors, channels)
    samples, peer = model.sample(10 * length, seed=1), jax.jit(build_peer(model))
    inputs = jnp.asarray(samples[:length])
    np.testing.assert_allclose(model.score(samples[:length]).sum(), peer(inputs), rtol=1e-3)
    name = f"{states} states, order {order}, {channels} channel(s)" + ", sparse" * bool(successors)
    compare_scaling(name, length, lambda n: model.score(samples[:n]), lambda _: peer(inputs).item())


def compare_batch(streams: int, length: int) -> None:
    model = make_random_hfhmm(30, 10)
    samples = model.sample(10 * streams * length, seed=1)
    peer = jax.jit(jax.vmap(build_peer(model)))
    inputs = jnp.asarray(samples[: streams * length].reshape(streams, -1))

    def score_batch(size: int) -> None:
        rows = np.arange(size // length)
        table, offsets = np.zeros((len(rows), model.state_size)), np.arange(0, size + 1, length)
        model.advance(table, rows, offsets, samples[:size, None], np.empty(size))

    name = f"30 states, order 10, {streams} streams (vmap)"
    compare_scaling(name, streams * length, score_batch, lambda _: peer(inputs).block_until_ready())


def compare_ar(order: int, length: int) -> None:
    weights = np.random.default_rng(0).normal(size=order) * 0.5 / max(order, 1)
    model = AR(intercept=0, coefficients=weights, variance=1)
    samples, taps = model.sample(10 * length, seed=1), np.append(1, -weights)

    def score_with_scipy(size: int) -> np.ndarray:
        return -0.5 * (lfilter(taps, 1, samples[:size]) ** 2 + np.log(2 * np.pi))

    compare_scaling(
        f"AR, order {order}", length, lambda n: model.score(samples[:n]), score_with_scipy
    )


def compare_trellis() -> None:
    """The peer gets the samples already whitened."""
    clean = simulate("double-scroll", 200_000)
    model = fit_in_noise(
        clean, simulate_matched_noise(clean, 200_000), -5, equal_power=True, states=1024
    )
    samples, whitened = model.sample(20_000, seed=1), jnp.asarray(model.inner.sample(2000, seed=1))
    peer = jax.jit(build_peer(model.inner))
    name = f"a trellis of {model.inner.states} states"
    compare_scaling(name, 2000, lambda n: model.score(samples[:n]), lambda _: peer(whitened).item())


def measure_headlines() -> None:
    compare_hfhmm(30, 10, 100_000)
    compare_batch(256, 100)  # The peer is fastest while a batch fits in the CPU cache.
    compare_batch(256, 1000)


def main() -> None:
    measure_headlines()
    compare_hfhmm(30, 10, 2000)
    for order in 0, 10, 200:
        compare_ar(order, 100_000)
    for states, order in (4, 2), (8, 32), (16, 10), (30, 0), (30, 200), (64, 10), (128, 5):
        compare_hfhmm(states, order, 20_000)
    compare_hfhmm(30, 10, 20_000, channels=4)
    compare_hfhmm(8, 4, 20_000, channels=16)
    compare_hfhmm(1024, 1, 2000, successors=6)
    compare_hfhmm(4096, 1, 100, successors=6)
    compare_trellis()
