"""Fill scattered missing values, so that training has complete windows.

This is stochastic EM for an AR model: fit it to the filled samples, and draw the missing values
again from their distribution given the present ones. Draws keep the variance that means would lose.
"""

import itertools
import logging

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import splu

from streamdet.arrays import Bools, Floats
from streamdet.errors import StreamdetError
from streamdet.io.samples import find_complete, find_contiguous
from streamdet.models.regressions import Regressions
from streamdet_tools.training import levinson
from streamdet_tools.training.corpus import Corpus, find_runs, mask_outliers

log = logging.getLogger(__name__)

_MAX_GAP = 8  # samples; a longer gap separates two stretches
_MIN_USABLE_FRACTION = 3 / 4  # of the windows that filling would complete, below which it is done
_ITERATION_COUNT = 20
_MAX_ENTRIES = 2**21  # of the filters on the missing values of one piece, which is drawn by itself


def fill_short_gaps(recordings: list[Floats], seed: int) -> list[Floats]:
    """The same recordings if they already have enough complete windows."""
    masks = list(map(_find_short_gaps, recordings))
    counts = np.zeros(2)
    for x, mask in zip(recordings, masks, strict=True):
        known = find_complete(x), (np.isfinite(x) | mask).all(1)
        counts += [find_contiguous(each, levinson.MAX_AUTO_ORDER).sum() for each in known]
    if counts[0] >= _MIN_USABLE_FRACTION * counts[1]:
        return recordings
    try:
        filled = _run_stochastic_em(recordings, masks, np.random.default_rng(seed))
    except StreamdetError:  # too short or constant, which training reports
        return recordings
    log.debug("training fills %d missing value(s) with draws", sum(mask.sum() for mask in masks))
    return filled


def _find_short_gaps(samples: Floats) -> Bools:
    mask = ~np.isfinite(samples)
    for channel in np.flatnonzero(mask.any(0)):
        runs = find_runs(mask[:, channel])
        is_edge = (runs[:, 0] == 0) | (runs[:, 1] == len(mask))
        for start, end in runs[is_edge | (np.diff(runs)[:, 0] > _MAX_GAP)]:
            mask[start:end, channel] = False
    return mask


def _interpolate_gaps(samples: Floats, mask: Bools) -> Floats:
    filled = samples.copy()
    for channel in np.flatnonzero(mask.any(0)):
        present = np.flatnonzero(np.isfinite(samples[:, channel]))
        missing = np.flatnonzero(mask[:, channel])
        filled[missing, channel] = np.interp(missing, present, samples[present, channel])
    return filled


def _run_stochastic_em(
    recordings: list[Floats], masks: list[Bools], generator: np.random.Generator
) -> list[Floats]:
    pairs = zip(recordings, masks, strict=True)
    corpus = Corpus([_interpolate_gaps(mask_outliers(x), mask) for x, mask in pairs], quiet=True)
    is_drawn = np.zeros(corpus.samples.shape, bool)
    for start, mask in zip(corpus.offsets, masks, strict=False):
        is_drawn[start : start + len(mask)] = mask
    is_filled = is_drawn & corpus.complete[:, None]
    is_drawn = is_filled & ~corpus.is_constant
    order = levinson.find_max_order(corpus, levinson.MAX_AUTO_ORDER)
    is_usable = corpus.find_usable(order)
    piece_count = 1 + is_drawn.sum() * (order + 1) * corpus.channels // _MAX_ENTRIES
    bounds = np.linspace(0, len(is_drawn), piece_count + 1).astype(int)
    for _ in range(_ITERATION_COUNT):
        model = levinson.solve_ar(corpus, order)
        for start, end in itertools.pairwise(bounds):
            piece = slice(max(start - order, 0), end + order)
            is_free = is_drawn[piece].copy()
            is_free[: start - piece.start] = is_free[end - piece.start :] = False
            _draw_values(model, corpus.samples[piece], is_usable[piece], is_free, generator)
    values = np.where(is_filled, corpus.samples * corpus.scale + corpus.mean, np.nan)
    return [
        np.where(mask, _round_to_present(values[start : start + len(x)], x), x)
        for x, mask, start in zip(recordings, masks, corpus.offsets, strict=False)
    ]


def _round_to_present(values: Floats, samples: Floats) -> Floats:
    """To the nearest value that the channel has taken, which keeps a quantised channel so."""
    rounded = values.copy()
    for channel in np.flatnonzero(np.isfinite(values).any(0)):
        levels = np.unique(samples[np.isfinite(samples[:, channel]), channel])
        nearest = np.searchsorted(levels[1:] / 2 + levels[:-1] / 2, values[:, channel])
        rounded[:, channel] = np.where(np.isnan(values[:, channel]), np.nan, levels[nearest])
    return rounded


def _draw_values(
    model: Regressions,
    samples: Floats,
    is_usable: Bools,
    is_free: Bools,
    generator: np.random.Generator,
) -> None:
    """Redraw the free `samples` in place: the least-squares fit of the innovations to white noise.

    A value whose own window is not usable has a standard normal prior.
    """
    if not is_free.any():
        return
    (length, channels), order = samples.shape, model.order
    whitener = np.linalg.inv(np.linalg.cholesky(model.covariances[0]))
    taps = whitener @ np.hstack([np.eye(channels), -model.coefficients[0]])
    taps = taps.reshape(channels, order + 1, channels)
    is_usable = np.append(is_usable & (np.arange(length) >= order), np.zeros(order, bool))
    errors = np.zeros((length + order, channels))
    for lag in range(order + 1):
        errors[lag : lag + length] += samples @ taps[:, lag].T
    errors -= whitener @ model.intercepts[0] + generator.standard_normal(errors.shape)
    times, free_channels = np.nonzero(is_free)
    windows = times[:, None] + np.arange(order + 1)
    entries = taps.transpose(2, 1, 0)[free_channels] * is_usable[windows, None]
    columns = windows[..., None] * channels + np.arange(channels)
    starts = np.arange(len(times) + 1) * (order + 1) * channels
    jacobian = scipy.sparse.csr_array(
        (entries.ravel(), columns.ravel(), starts), shape=(len(times), errors.size)
    )
    priors = 1.0 * ~is_usable[times]
    precision = jacobian @ jacobian.T + scipy.sparse.diags_array(priors)
    gradient = jacobian @ errors.ravel()
    gradient += priors * (samples[is_free] - generator.standard_normal(len(times)))
    factors = splu(precision.tocsc(), permc_spec="NATURAL", diag_pivot_thresh=0)
    samples[is_free] -= factors.solve(gradient)
