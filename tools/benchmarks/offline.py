"""Fitting, calibrating, sampling and reading, from Python."""

import jax
import numpy as np
import pandas as pd
import soundfile
from dynamax.hidden_markov_model import LinearAutoregressiveHMM
from scipy.signal import lfilter
from statsmodels.regression.linear_model import burg

import harness
import streamdet_tools as tools
from timing import compare_scaling


def measure_fitting() -> None:
    x, signal, detector = harness.get_noise(), harness.get_signal(), harness.get_detector()
    for order in 10, 200:
        pair = (
            (lambda n, k=order: tools.fit(x[:n], "ar", order=k)),
            lambda n, k=order: burg(x[:n], k),
        )
        compare_scaling(f"fit AR({order}), beside statsmodels' Burg", 100_000, *pair, "ms", 3)
    # `calibrate` and `learn` have no peer, so they are compared with one pass of `detect`.
    functions = {
        "calibrate": lambda n: tools.calibrate(detector, x[:n]),
        "learn, no target": lambda n: tools.learn(x[:n]),
        "learn, one target": lambda n: tools.learn(x[:n], {"t": signal[: n // 4]}),
    }
    for name, function in functions.items():
        compare_scaling(
            f"{name}, beside detect", 20_000, function, lambda n: detector.detect(x[:n]), "ms", 1
        )


def measure_sampling() -> None:
    noise, target = harness.get_detector().models
    taps, generator = np.append(1, -noise.coefficients), np.random.default_rng(0)
    compare_scaling(
        "sample AR(10), beside SciPy",
        100_000,
        noise.sample,
        lambda n: lfilter([1], taps, generator.normal(size=n)),
    )
    peer = LinearAutoregressiveHMM(30, 1, num_lags=10)
    parameters, _ = peer.initialize(key := jax.random.key(0))
    draw = jax.jit(lambda: peer.sample(parameters, key, 20_000))
    compare_scaling(
        "sample 30 states, beside dynamax",
        20_000,
        target.sample,
        lambda _: jax.block_until_ready(draw()),
    )


def measure_reading() -> None:
    formats = {  # (writer, the library's own reader)
        "csv": (lambda path, x: pd.DataFrame({"a": x}).to_csv(path, index=False), pd.read_csv),
        "parquet": (lambda path, x: pd.DataFrame({"a": x}).to_parquet(path), pd.read_parquet),
        "wav": (lambda path, x: soundfile.write(path, x / abs(x).max(), 8000), soundfile.read),
        "npy": (np.save, np.load),
    }
    for suffix, (write, read) in formats.items():
        paths = {
            size: harness.TEMPORARY_DIRECTORY / f"{size}.{suffix}" for size in (100_000, 1_000_000)
        }
        for size, path in paths.items():
            write(path, harness.get_noise()[:size])
        ours, peer = (lambda n, p=paths: tools.read(p[n])), lambda n, p=paths, r=read: r(p[n])
        compare_scaling(f"read .{suffix}, beside its library", 100_000, ours, peer)


def main() -> None:
    measure_fitting()
    measure_sampling()
    measure_reading()
