"""Conditional KDE scoring beside four peers, and the cost of training."""

import os
import time
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import gaussian_kde
from sklearn.neighbors import KernelDensity
from statsmodels.nonparametric.kernel_density import KDEMultivariateConditional

from streamdet import KDE
from streamdet_tools import fit
from streamdet_tools.simulation.simulators import simulate
from streamdet_tools.training.kde import bandwidths, fitting
from timing import measure_peak_memory, measure_seconds, print_comparison


def time_peers(train: np.ndarray, test: np.ndarray) -> dict[str, float]:
    """Return each peer's seconds per sample for a plain conditional KDE.

    A point is the statistics, then the output. streamdet does more: it also computes the
    statistics, and shifts and scales each kernel.
    """
    # The peers' cost is proportional to the example count, so fewer points suffice.
    width, test = 0.05, test[: max(20_000_000 // len(train), 256)]
    subset = test[: min(300, 1_000_000 // len(train))]
    naive_count = min(2000, 2_000_000 // len(train))
    columns = jnp.asarray(train.T / width)

    def score_point(point: jax.Array) -> jax.Array:
        gates = -0.5 * sum((point[k] - columns[k]) ** 2 for k in range(len(columns) - 1))
        return jax.nn.logsumexp(gates - 0.5 * (point[-1] - columns[-1]) ** 2) - jax.nn.logsumexp(
            gates
        )

    @jax.jit
    def score_naively(points: jax.Array) -> jax.Array:
        squares = -0.5 * (points[:, None] - columns.T) ** 2
        return jax.nn.logsumexp(squares.sum(2), 1) - jax.nn.logsumexp(squares[..., :-1].sum(2), 1)

    points = jnp.asarray(test / width)
    variants = [
        jax.jit(lambda p, n=n: jax.lax.map(score_point, p, batch_size=n))
        for n in (None, 16, 128, 2000)
    ]
    scipy = gaussian_kde(train.T, width), gaussian_kde(train[:, :-1].T, width)
    trees = [KernelDensity(bandwidth=width, rtol=1e-4).fit(part) for part in (train, train[:, :-1])]
    kinds = "c", "c" * (train.shape[1] - 1)
    conditional = KDEMultivariateConditional(
        train[:, -1], train[:, :-1], *kinds, bw=[width] * train.shape[1], rng=0
    )
    library_peers = {
        "SciPy": lambda: scipy[0](subset.T) / scipy[1](subset[:, :-1].T),
        "scikit-learn": lambda: (
            trees[0].score_samples(subset) - trees[1].score_samples(subset[:, :-1])
        ),
        "statsmodels": lambda: conditional.pdf(subset[:, -1], subset[:, :-1]),
    }
    naive_time = measure_seconds(lambda: score_naively(points[:naive_count]).block_until_ready(), 3)
    fastest = min(
        measure_seconds(lambda variant=variant: variant(points).block_until_ready(), 3)
        for variant in variants
    )
    return {"JAX, tuned": fastest / len(test), "JAX, plain": naive_time / naive_count} | {
        name: measure_seconds(function, 3) / len(subset) for name, function in library_peers.items()
    }


def fit_model(examples: int, statistics: int) -> tuple[KDE, np.ndarray]:
    """Return a model and its training recording."""
    train = simulate("double-scroll", examples + 25, snr_db=30)
    options = {"history": 25, "statistics": statistics, "coordinates": "level"}
    with ExitStack() as patches:
        if examples > 10_000:  # the usual 4,000 queries in 5 folds would take a minute
            patches.enter_context(patch.object(fitting, "_QUERIES", 300))
            patches.enter_context(patch.object(bandwidths, "_FOLDS", 2))
        return fit(train, "kde", examples=examples, **options), train


def compare_scoring(model: KDE, train: np.ndarray) -> float:
    """Print a row for each peer, and return our seconds per sample."""
    test = simulate("double-scroll", 20_025, snr_db=30, seed=1)

    def compute_points(samples: np.ndarray) -> np.ndarray:
        windows = np.lib.stride_tricks.sliding_window_view((samples - model.mean) / model.scale, 26)
        activations = windows @ model.layers[0][:, :-1].T + model.layers[0][:, -1]
        return np.column_stack([np.tanh(activations), windows[:, -1]])

    ours = measure_seconds(lambda: model.score(test)) / len(test)
    for name, peer in time_peers(compute_points(train), compute_points(test)).items():
        size = f"{len(train) - 25:,} examples, {model.statistics} statistics"
        print_comparison(f"per sample: {size}, {name}", ours, peer, "ns")
    return ours


def measure_headline() -> None:
    compare_scoring(*fit_model(1000, 3))


def measure_scoring() -> None:
    sizes, times = (200, 1000, 10_000, 100_000), []
    for examples in sizes:
        times.append(compare_scoring(*fit_model(examples, 3)))
    for (fewer, before), (more, after) in pairwise(zip(sizes, times, strict=True)):
        print(f"from {fewer:,} to {more:,} examples, ×{more // fewer}: time ×{after / before:.1f}")


def measure_other_statistics() -> None:
    compare_scoring(*fit_model(200, 1))
    compare_scoring(*fit_model(10_000, 5))


def measure_training() -> None:
    if data := os.environ.get("STREAMDET_DATA"):
        laser = np.loadtxt(Path(data) / "laser/laser.txt")[:1000]
        print(f"training on the laser: {measure_seconds(lambda: fit(laser, 'kde'), 1):.1f} s")
    for length in 10_000, 100_000, 1_000_000:
        samples = simulate("double-scroll", length, snr_db=30)
        start_time = time.perf_counter()
        model = fit(samples, "kde", statistics=3)
        elapsed = time.perf_counter() - start_time
        peak = measure_peak_memory(partial(fit, samples, "kde", statistics=3))
        sample_ns = measure_seconds(partial(model.score, samples[:10_000])) / 1e-5
        cost = f"{elapsed:.1f} s, {peak:.0f} MB"
        print(f"training on {length:,}: {cost}; {model} scores in {sample_ns:.0f} ns")


def main() -> None:
    measure_scoring()
    measure_other_statistics()
    measure_training()
