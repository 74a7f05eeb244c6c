"""`update` and `detect` from Python, at 30 states against AR. Times are per sample."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from obspy.signal.trigger import recursive_sta_lta

import baseline
import harness
from streamdet_tools import learn
from timing import compare_scaling


def _split_chunks(samples: np.ndarray, size: int) -> list:
    return samples.tolist() if size == 1 else list(samples.reshape(-1, size))


def _build_feeder(update: Callable, chunks: list, size: int) -> Callable[[int], None]:
    def feed_chunks(count: int) -> None:
        for chunk in chunks[: count // size]:
            update(chunk)

    return feed_chunks


def _build_peer() -> Callable:
    """The baseline script's jitted step, which reads its CUSUM only after each chunk."""
    parameters = {
        name: jnp.asarray(array) for name, array in harness.get_baseline_parameters().items()
    }
    step, states = baseline.make_step(parameters), [baseline.make_initial_state(parameters)]

    def update(chunk: np.ndarray) -> float:
        states[0] = step(states[0], chunk)
        return float(states[0][2])

    return update


def measure_chunks() -> None:
    detector = harness.get_detector()
    for size, length in (1, 2000), (16, 16_000), (256, 102_400), (1_000_000, 1_000_000):
        samples = np.resize(harness.get_noise(), 10 * length)
        peer_chunks = list(samples[:length].astype(np.float32).reshape(-1, size))
        subjects = {"detector": detector} | ({"model": detector.models[1]} if size == 1 else {})
        for name, subject in subjects.items():
            ours = _build_feeder(subject.stream().update, _split_chunks(samples, size), size)
            compare_scaling(
                f"a {name}, in chunks of {size:,}",
                length,
                ours,
                _build_feeder(_build_peer(), peer_chunks, size),
            )


def measure_typicality() -> None:
    """No peer does this, so the baseline is the level alarm that it replaces: ObsPy's STA/LTA."""
    samples, detector = harness.get_noise(), learn(harness.get_noise()[:30_000])
    ours, peer = (
        (lambda n: detector.detect(samples[:n])),
        lambda n: recursive_sta_lta(samples[:n], 50, 1000),
    )
    compare_scaling("a learned detector with no target, beside STA/LTA", 100_000, ours, peer)


def main() -> None:
    measure_chunks()
    measure_typicality()
