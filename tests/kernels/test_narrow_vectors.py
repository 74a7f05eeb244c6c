"""The kernels that depend on the vector width, compiled for 8 lanes as on AVX2 and ARM."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from scipy.stats import norm

from streamdet import HFHMM, KDE
from streamdet.kernels.hmm import e_step, emissions
from streamdet.kernels.linear import moments
from streamdet.kernels.simd.vectors import LANES
from support import reference
from support.examples import assert_within_tolerance, make_random_hfhmm, make_random_kde

pytestmark = pytest.mark.slow


def get_lane_count():
    return LANES


@pytest.fixture(scope="module")
def worker():
    """A process that compiles for a generic CPU. It runs only the kernels under test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NUMBA_CPU_NAME", "generic")
        patch.setenv("NUMBA_CPU_FEATURES", "")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            assert pool.submit(get_lane_count).result() == 8
            patch.undo()
            yield pool


def score_samples(model_class, arrays, x):
    """Models are sent as arrays, because their packed form depends on the vector width."""
    return model_class.from_arrays(arrays).score(x)


def draw_samples(channels):
    x = np.random.default_rng(0).normal(size=(60, channels))
    x[30, -1], x[-1, -1] = 1e4, np.nan
    return x


@pytest.mark.parametrize("states", [1, 2, 8, 16, 17, 30, 33, 64, 200])
@pytest.mark.parametrize(("order", "channels", "successors"), [(0, 1, 1), (20, 1, None), (3, 3, 3)])
def test_forward_filter_matches_reference(worker, states, order, channels, successors):
    model, x = make_random_hfhmm(states, order, channels, successors), draw_samples(channels)
    x[[3, 7], 0] = np.nan
    scores = worker.submit(score_samples, HFHMM, model.arrays(), x).result()
    assert_within_tolerance(scores, reference.score_hfhmm(model, x))


@pytest.mark.parametrize(("statistics", "count"), [(1, 1), (2, 9), (3, 70), (4, 20), (5, 600)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"hidden": [20, 3]},
        {"difference": True, "duration": 30.0},
        {"channels": 2},
        {"channels": 3, "given": [0, 1], "appended": [1]},
    ],
)
def test_kde_matches_reference(worker, statistics, count, options):
    model = make_random_kde(4 * statistics, statistics, count, **options)
    x = draw_samples(model.channels)
    x[10, list(model.given)] = np.nan
    scores = worker.submit(score_samples, KDE, model.arrays(), x).result()
    assert_within_tolerance(scores, reference.score_kde(model, x))


def compute_expectations(arrays, x):
    model = HFHMM.from_arrays(arrays)
    filters = emissions.pack_across_states(model.regressions.pack_rows())
    chain = model.transitions, model.leak, *e_step.build_layout(model.transitions)
    counts, sums = np.zeros((model.states, model.states)), moments.allocate_sums(model.states, 2)
    buffer, runs = np.pad(x, (0, 2 * LANES)), np.array([[0, len(x) - 1]])
    return e_step.run_e_step(*filters, *chain, buffer, runs, counts, sums), counts, sums


@pytest.mark.parametrize(("states", "length"), [(3, 6), (7, 4), (12, 3), (18, 3), (40, 2)])
def test_e_step_matches_path_enumeration(worker, states, length):
    model = make_random_hfhmm(states, 1)
    x = np.random.default_rng(0).normal(size=length + 1)
    means = model.intercepts + x[:-1, None] * model.coefficients.T
    logs = norm.logpdf(x[1:, None], means, np.sqrt(model.variances))
    joint = reference.enumerate_paths(np.full(states, 1 / states), model.transitions, logs)
    paths, likelihood = np.array(list(joint)), sum(joint.values())
    weights = np.array(list(joint.values()))[:, None] / likelihood
    expected_counts, posteriors = np.zeros((states, states)), np.zeros((length, states))
    np.add.at(expected_counts, (paths[:, :-1], paths[:, 1:]), weights)
    np.add.at(posteriors, (np.arange(length), paths), weights)
    windows = np.column_stack([x[:-1], x[1:]])
    products = np.einsum("ts,ti,tj->sij", posteriors, windows, windows)

    log_likelihood, counts, sums = worker.submit(compute_expectations, model.arrays(), x).result()
    assert log_likelihood == pytest.approx(np.log(likelihood), abs=1e-4)
    np.testing.assert_allclose(counts, expected_counts, atol=1e-5)
    np.testing.assert_allclose(sums[:, -1, 0], posteriors.sum(0), atol=1e-4)
    np.testing.assert_allclose(sums[:, -2, :2], posteriors.T @ windows, atol=1e-4)
    np.testing.assert_allclose(np.triu(sums[:, :2, :2]), np.triu(products), atol=2e-4)
