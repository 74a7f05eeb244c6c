"""The candidate statistics of a brief target, and the filters that are fitted for them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.linalg import eigh

from streamdet.arrays import Floats, Singles
from streamdet.kernels.brief.blocks import FILTER_COUNT, FILTER_ORDER, BlockParameters
from streamdet.kernels.brief.peaks import extract_blocks
from streamdet_tools.learning.brief.timeline import compute_median

_WAVEFORM_BLOCKS, _POWER_BLOCKS = 32, 12  # in a target's length
_LOOKAHEAD_FRACTION = 8  # the last 1/8 of an event confirms the peak, so that it adds no delay
_FILTER_RIDGE = 1e-3  # of the power, which bounds a filter's gain where the data have none
_COVARIANCE_PARTS, _MAX_COVARIANCE_SAMPLES = 64, 1024
_SAMPLES_PER_TAP = 32  # of the examples; with fewer, their filters would fit their noise
_POWER_FLOOR = 1e-3  # of the 1% quantile, so that a constant block has a finite log power


class Candidate(NamedTuple):
    name: str
    uses_power: bool
    ignores_offset: bool
    """Of each series within a window. The offset of a log power is the gain."""
    wander: float = 0.0
    """The kernel's covariance is that of white noise plus a random walk with this step variance."""
    context: float = 0.25
    """The length of the window before the event, as a fraction of the event's."""
    min_weight: float = 1.0
    """Of a time course that the examples lack. Less suppresses noise, but hides differences."""


_STATISTICS = (
    Candidate("waveform", uses_power=False, ignores_offset=True, wander=1.0),
    Candidate("waveform in white noise", uses_power=False, ignores_offset=True),
    Candidate("relative log power", uses_power=True, ignores_offset=True, context=1.0),
    Candidate("log power", uses_power=True, ignores_offset=False),
)
CANDIDATES = tuple(x._replace(min_weight=weight) for x in _STATISTICS for weight in (1.0, 0.3))
"""Of two that validate equally well, the earlier is taken: it ignores wander, or gain."""


class Window(NamedTuple):
    """Lengths other than `block_size` count blocks."""

    block_size: int
    context: int
    span: int
    """From the event's first sample to the window's end."""
    lookahead: int


def plan_window(candidate: Candidate, length: int, has_context: bool) -> Window:
    block_size = get_block_size(candidate.uses_power, length)
    count = max(round(length / block_size), 1)
    context = max(round(candidate.context * count), 2) if has_context or count < 2 else 0
    lookahead = count // _LOOKAHEAD_FRACTION
    return Window(block_size, context, count - lookahead, max(lookahead, 1))


def get_block_size(uses_power: bool, length: int) -> int:
    return -(-length // (_POWER_BLOCKS if uses_power else _WAVEFORM_BLOCKS))


def compute_whitening(candidate: Candidate, block_count: int) -> Floats:
    """W such that W Wᵀ is the kernel's precision."""
    steps = np.arange(block_count)
    covariance = np.eye(block_count) + candidate.wander * np.minimum.outer(steps, steps)
    whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T
    if candidate.ignores_offset:
        offset = whitening.sum(0)
        whitening = whitening - np.outer(whitening @ offset, offset) / (offset @ offset)
    return np.ascontiguousarray(whitening)


def learn_projection(candidate: Candidate, whitening: Floats, points: Singles) -> Floats:
    """`whitening`, with each principal time course of the examples' `points` weighted by its
    amplitude, and scaled so that a typical example has norm 1."""
    series = points.reshape(-1, len(whitening)).astype(float)
    powers, directions = np.linalg.eigh(series.T @ series)
    weights = np.sqrt(np.maximum(powers / powers.max(), candidate.min_weight**2))
    projection = (directions * weights) @ directions.T
    norms = np.linalg.norm((series @ projection).reshape(points.shape), axis=1)
    return np.asarray(whitening @ projection / np.median(norms[norms > 0]))


def has_smooth_waveform(examples: Sequence[Floats], length: int) -> bool:
    """Whether block means keep most of the examples' variance."""
    size, fractions = get_block_size(False, length), []
    for example in examples:
        centred = np.nan_to_num(example - compute_median(example), posinf=0, neginf=0)
        blocks = centred[: len(centred) // size * size].reshape(-1, size, centred.shape[1])
        if len(blocks) and (is_varying := np.ptp(blocks, axis=(0, 1)) > 0).any():
            blocks = blocks[..., is_varying]
            fractions.append((blocks.mean(1).var(0) / blocks.var((0, 1))).max())
    return bool(fractions and np.median(fractions) > 0.5)


def fit_block_parameters(
    normal: Floats, examples: Sequence[Floats], uses_power: bool, length: int
) -> BlockParameters:
    """For windows of one block. `normal` has the examples missing."""
    stride = len(normal) // (_COVARIANCE_PARTS * _MAX_COVARIANCE_SAMPLES) + 1
    centres, joined = compute_median(normal[::stride]), np.concatenate(examples)
    scales = _measure_scales(normal[::stride] - centres)
    scales = np.where(scales > 0, scales, _measure_scales(joined - centres))
    gains, channel_count = 1 / np.where(scales > 0, scales, 1), len(centres)
    filters = np.zeros((channel_count, FILTER_COUNT * uses_power, FILTER_ORDER + 1))
    floors = np.full(filters.shape[:2], 1e-30)
    parameters = BlockParameters(
        get_block_size(uses_power, length), 1, centres, gains, filters, floors
    )
    if not uses_power:
        return parameters
    parts = np.array_split(normal, np.clip(len(normal) // 256, 1, _COVARIANCE_PARTS))
    parts = [part[np.isfinite(part).any(1).argmax() :][:_MAX_COVARIANCE_SAMPLES] for part in parts]
    for channel, (centre, gain) in enumerate(zip(centres, gains, strict=True)):
        standardised = (
            [(x[:, channel] - centre) * gain for x in group] for group in (parts, examples)
        )
        filters[channel] = _fit_filters(*standardised)
    log_powers, is_observed = extract_blocks(parameters, normal)
    log_powers = np.where(is_observed & (log_powers > np.log(1e-20)), log_powers, np.nan)
    for series, column in enumerate(log_powers.T):
        column = column[np.isfinite(column)]
        if len(column) < is_observed[:, series].sum() / 2 or not len(column):  # digital silence
            column = np.log([_POWER_FLOOR])
        floors.flat[series] = _POWER_FLOOR * np.exp(np.quantile(column, 0.01))
    return parameters


def _measure_scales(deviations: Floats) -> Floats:
    """A mean absolute deviation, in which a few gross outliers count no more than large values."""
    columns = (np.abs(column[np.isfinite(column)]) for column in deviations.T)
    return np.array([np.minimum(x, np.quantile(x, 0.99)).mean() if len(x) else 0 for x in columns])


def _fit_filters(normal: Sequence[Floats], examples: Sequence[Floats]) -> Floats:
    """The whitening filter of the normal data, that of the examples, and the filter with the
    highest ratio of their powers. The first two together give the ratio of two AR models.

    All are filters of first differences, so they ignore an offset. Normal data have unit output.
    """
    background, power = _estimate_covariance(normal, FILTER_ORDER)
    size = int(np.clip(sum(map(len, examples)) // _SAMPLES_PER_TAP, 1, FILTER_ORDER))
    size = max(min(size, min(map(len, examples)) // 2), 1)
    target, _ = _estimate_covariance(examples, size)
    filters = np.zeros((FILTER_COUNT, FILTER_ORDER))
    filters[0], filters[1, :size] = np.linalg.inv(background)[0], np.linalg.inv(target)[0]
    filters[2, :size] = eigh(target, background[:size, :size])[1][:, -1]
    filters /= np.sqrt(power * np.einsum("fi,ij,fj->f", filters, background, filters))[:, None]
    return np.diff(filters, prepend=0, append=0)


def _estimate_covariance(parts: Sequence[Floats], size: int) -> tuple[Floats, float]:
    """The covariance of `size` consecutive differences, scaled to unit power, and the median power.

    Each part counts equally, whatever its gain.
    """
    covariances, powers = [], []
    for part in (part for part in parts if len(part) > size):
        with np.errstate(invalid="ignore"):
            lags = sliding_window_view(np.diff(part), size)[:, ::-1]
        lags = lags[np.isfinite(lags).all(1)].clip(-1e12, 1e12)
        if len(lags) and (power := np.square(lags).mean()) > 1e-20:
            covariances.append(lags.T @ lags / (len(lags) * power))
            powers.append(power)
    if not powers:
        return np.eye(size), 1.0
    return np.mean(covariances, 0) + _FILTER_RIDGE * np.eye(size), float(np.median(powers))
