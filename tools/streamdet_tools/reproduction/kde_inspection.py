"""Quantities that the thesis plots for a fitted single-channel, single-layer KDE."""

from typing import Any, cast

import numpy as np
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import sliding_window_view

from streamdet.arrays import Floats
from streamdet.models import KDE
from streamdet_tools.training.corpus import Recordings
from streamdet_tools.training.fitting import fit


def fit_kde(recordings: Recordings, **options: Any) -> KDE:
    return cast(KDE, fit(recordings, "kde", **options))


def create_panels(shape: tuple[int, int], height: float, **options: Any) -> tuple[Figure, Any]:
    """Return a figure of the width used in the docs, and its 2-D array of axes."""
    figure = Figure((9, height), layout="constrained")
    return figure, figure.subplots(*shape, squeeze=False, **options)


def get_normalized_weights(model: KDE) -> Floats:
    """Return shape (statistics, history), by delay from 1, each row scaled to a peak of ±1."""
    by_delay = model.layers[0][:, : model.history][:, ::-1]
    return np.asarray(by_delay / np.abs(by_delay).max(1, keepdims=True))


def compute_statistics(model: KDE, samples: Floats) -> Floats:
    """Return the statistics that predict each sample after the first `model.history`."""
    windows = sliding_window_view((samples - model.mean) / model.scale, model.history + 1)
    return np.asarray(np.tanh(windows @ model.layers[0][:, :-1].T + model.layers[0][:, -1]))


def compute_densities(model: KDE, samples: Floats, grid: Floats) -> Floats:
    """Return the predictive density on `grid` for each sample after the first `model.history`."""
    histories = sliding_window_view(samples[:-1], model.history)
    return np.array([model.predict(history).density(grid) for history in histories])
