"""The brief rule's kernels against a slow reference, and its contract."""

import numpy as np
import pytest
from scipy.signal import lfilter

from streamdet import Detector, StreamdetError, testing
from streamdet.models import BriefTarget
from support.brief_events import make_random_brief_target
from support.examples import NORMAL_AR, make_random_ar


def compute_reference_statistics(density, x):
    """(blocks, series), with NaN where a block has no sample."""
    series = list(((x - density.centres) * density.gains).T)
    if density.filters.size:
        series = [
            np.where(np.arange(len(x)) >= 16, lfilter(taps, [1], values) ** 2, np.nan)
            for values, filters in zip(series, density.filters, strict=True)
            for taps in filters
        ]
    size = density.block_size
    blocks = np.array(series).T[: len(x) // size * size].reshape(-1, size, len(series))
    means = np.ma.masked_invalid(blocks).mean(1).filled(np.nan)
    return np.log(means + density.power_floors.ravel()) if density.filters.size else means


def compute_reference_ratio(density, window):
    """Marginalises by dropping rows and columns of the kernel's covariance."""
    values, count = window.T.ravel(), window.shape[1]
    whitening, is_observed = np.kron(np.eye(count), density.whitening), np.isfinite(values)
    covariance = np.linalg.inv(whitening @ whitening.T)[np.ix_(is_observed, is_observed)]
    factor = np.linalg.cholesky(np.linalg.inv(covariance))

    def compress(raw):
        points = raw[..., is_observed] @ factor
        return points / (np.square(points).sum(-1, keepdims=True) + 0.01) ** 0.25

    def estimate_density(points, weights):
        distances = np.square(compress(points @ np.linalg.inv(whitening)) - compress(values)).sum(1)
        return np.average((density.bandwidth**2 + distances) ** -8, weights=weights)

    denominator = estimate_density(density.counterexamples, density.counterexample_weights)
    return np.log(estimate_density(density.examples, None) / denominator)


@pytest.mark.parametrize(
    ("channels", "uses_power", "loss"), [(1, False, 0), (2, False, 0.4), (2, True, 0)]
)
def test_ratios_match_the_reference(channels, uses_power, loss):
    target, generator = make_random_brief_target(channels, uses_power), np.random.default_rng(0)
    x = generator.normal(size=(300, channels))
    x[generator.random(x.shape) < loss] = np.nan
    x[200:, 1:] *= np.nan if loss else 1
    statistics, count = (
        compute_reference_statistics(target.density, x),
        len(target.density.whitening),
    )
    windows = [statistics[end - count : end] for end in range(count, len(statistics) + 1)]
    expected = [
        compute_reference_ratio(target.density, window)
        if np.isfinite(window).mean() >= 0.25
        else -99
        for window in windows
    ]
    np.testing.assert_allclose(target.compute_ratios(x, -99.0), expected, atol=1e-3)


def test_the_trace_holds_the_positive_local_maxima():
    target, x = make_random_brief_target(1, False), NORMAL_AR.sample(900, seed=0)[:, None]
    detector = Detector(
        background=NORMAL_AR, targets={"a": target}, rule="brief", hold_off=5, threshold=1e9
    )
    size, count = target.density.block_size, len(target.density.whitening)
    ratios, expected = target.compute_ratios(x, -99.0), np.zeros(len(x))
    for k in range(2, len(ratios) - 2):
        if ratios[k] == ratios[k - 2 : k + 3].max():
            expected[(k + count + 2) * size - 1] = max(ratios[k], 0)
    assert np.count_nonzero(expected) > 20
    np.testing.assert_array_equal(detector.trace(x)[100:], expected[100:])


@pytest.mark.parametrize("check", testing.RULE_CHECKS)
def test_filters_and_channels_keep_the_contract(check):
    background = make_random_ar(1, 2)
    targets = {"a": make_random_brief_target(2, True), "b": make_random_brief_target(2, False)}
    detector = Detector(
        background=background, targets=targets, rule="brief", hold_off=9, threshold=1
    )
    check(detector, background.sample(300, seed=0))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("block_size", 0),
        ("lookahead", -1),
        ("bandwidth", 0),
        ("centres", np.zeros(2)),
        ("filters", np.ones((1, 2, 17))),
        ("whitening", np.ones((5, 4))),
        ("examples", np.zeros((0, 5))),
        ("examples", np.full((2, 5), 1e30)),
        ("counterexamples", np.zeros((3, 5))),
        ("counterexample_weights", np.full(40, np.nan)),
    ],
)
def test_damaged_arrays_are_refused(name, value):
    arrays = make_random_brief_target(1, False).arrays() | {name: np.asarray(value)}
    with pytest.raises(StreamdetError, match=name):
        BriefTarget.from_arrays(arrays)


def test_the_rule_needs_a_brief_target():
    with pytest.raises(StreamdetError, match="a brief target"):
        Detector(background=NORMAL_AR, targets={"a": NORMAL_AR}, rule="brief", threshold=3)
