"""Inputs and round trips that the model checks and the rule checks share."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from streamdet.arrays import Floats
from streamdet.detection.detector import Detector
from streamdet.detection.loading import load
from streamdet.io.batch import Batch
from streamdet.models import Model

_EXTREMES = np.array([0, 1, 5e-324, 1e-200, 1e9, 1e154, 1e300, 1.7e308, np.inf, np.nan])


def split_chunks(samples: Floats, size: int) -> list[Floats]:
    return [samples[start : start + size] for start in range(0, len(samples), size)]


def interleave_recordings(recordings: list[Floats]) -> Batch:
    """One batch with all of each recording, in shuffled segments of which some are empty."""
    generator, segments = np.random.default_rng(0), []
    for row, recording in enumerate(recordings):
        cuts = np.sort([0, 0, *generator.integers(len(recording), size=40), len(recording)])
        sort_keys = np.sort(generator.random(len(cuts) - 1))
        segments += [(key, row, *cuts[n : n + 2]) for n, key in enumerate(sort_keys)]
    rows, starts, ends = np.array([segment[1:] for segment in sorted(segments)]).T.copy()
    parts = [recordings[row][a:b] for row, a, b in zip(rows, starts, ends, strict=True)]
    samples = np.concatenate(parts)
    offsets = np.append(0, np.cumsum(ends - starts))
    times = np.full(len(rows), np.nan)
    return Batch(rows, offsets, starts, times, samples.reshape(len(samples), -1))


def draw_extremes(length: int, channels: int, seed: int) -> Floats:
    """Extreme float64 values, in runs whose length depends on `seed`."""
    generator, shape = np.random.default_rng(seed), (length, channels)
    values = generator.choice(_EXTREMES, shape) * generator.choice([-1, 1], shape)
    return np.repeat(values, 1 + seed % 8, axis=0)[:length]


def save_and_load(saved: Model | Detector) -> Any:
    with TemporaryDirectory() as directory:
        saved.save(path := Path(directory, getattr(saved, "name", "model") + ".saved"))
        return load(path)
