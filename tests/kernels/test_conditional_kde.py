"""The conditional KDE's kernels against independent implementations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from statsmodels.nonparametric.kernel_density import KDEMultivariateConditional

from streamdet import KDE, StreamdetError
from streamdet.kernels.kde import information
from streamdet.models.kde import Examples
from streamdet_tools.training.corpus import Corpus
from streamdet_tools.training.kde import likelihood, statistics
from streamdet_tools.training.kde.dataset import Dataset
from streamdet_tools.training.kde.networks import Network
from support import reference
from support.examples import TARGET_HMM, assert_within_tolerance, make_random_kde

ARCHITECTURES = [
    {},
    {"hidden": [20, 3]},
    {"difference": True, "duration": 30.0},
    {"channels": 2},
    {"channels": 3, "given": [0, 2], "appended": [2]},
    {"channels": 3, "given": [1], "appended": [1], "difference": True},
]


@given(
    st.sampled_from(ARCHITECTURES),
    st.integers(1, 20),
    st.integers(1, 5),
    st.integers(1, 70),
    st.integers(0, 99),
)
def test_scores_match_reference(options, history, statistic_count, count, seed):
    model = make_random_kde(history, statistic_count, count, seed=seed, **options)
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(90, model.channels))
    for channel in model.given:
        x[generator.integers(1, 90, 4), channel] = np.nan
    x[-1, model.scored[-1]] = np.nan
    x[generator.integers(89), model.scored[0]] = 10 ** generator.uniform(0, 6)
    assert_within_tolerance(model.score(x), reference.score_kde(model, x))


@pytest.mark.parametrize("statistic_count", [1, 3, 5])
@pytest.mark.parametrize("width_factor", [0.3, 0.01])
def test_pruning_is_within_tolerance(statistic_count, width_factor):
    arrays = make_random_kde(3, statistic_count, 1500).arrays()
    model = KDE.from_arrays(arrays | {"widths": arrays["widths"] * width_factor})
    x = np.random.default_rng(0).standard_t(2, size=150)
    assert_within_tolerance(model.score(x), reference.score_kde(model, x))


@pytest.mark.parametrize("options", [{}, {"hidden": [20]}, {"channels": 2}])
def test_multi_branch_tree_is_within_tolerance_and_chunk_invariant(options):
    arrays = make_random_kde(3, 2, 5000, **options).arrays()
    widths, deviations = arrays["widths"] * 0.03, arrays["deviations"] ** 3
    widths[-3:] = deviations[-3:] = 3
    overrides = {"widths": widths, "deviations": deviations, "background": np.array(3)}
    model = KDE.from_arrays(arrays | overrides)
    x = np.random.default_rng(0).standard_t(2, size=(100, model.channels))
    scores, stream = model.score(x), model.stream()
    assert_within_tolerance(scores, reference.score_kde(model, x))
    chunk_scores = [stream.update(chunk) for chunk in np.split(x, [1, 2, 3, 5, 12, 29, 94])]
    np.testing.assert_array_equal(np.concatenate(chunk_scores), scores)


def test_plain_kde_matches_statsmodels():
    train, test = TARGET_HMM.sample(301, seed=0), TARGET_HMM.sample(50, seed=1)
    centres, ones = np.tanh(0.1 * train[:-1, None]), np.ones((300, 1))
    model = KDE(
        mean=[0],
        scale=[1],
        opening=[[0]],
        layers=[[[0.1, 0, 0]]],
        examples=Examples(
            np.zeros(300), centres, 0.1 * ones, train[1:, None], 0 * ones[..., None], 0.7 * ones
        ),
        limits=[[-99], [99]],
        background=0,
        rounding=[0],
    )
    peer = KDEMultivariateConditional(train[1:], centres, "c", "c", bw=[0.7, 0.1], rng=0)
    assert_within_tolerance(
        model.score(test)[1:], np.log(peer.pdf(test[1:], np.tanh(0.1 * test[:-1])))
    )


def test_missing_appended_channel_is_marginalised():
    model = make_random_kde(2, 1, 20, channels=2, given=[1], appended=[1])
    layer = model.layers[0].copy()
    layer[:, 5] = 0  # the statistic must not read it
    model = KDE.from_arrays(model.arrays() | {"layer0": layer})
    past, grid = np.ones((3, 2)), np.linspace(-6, 6, 601)
    statistic = np.tanh(layer @ np.append(np.tile((1 - model.mean) / model.scale, 3), 1))
    gates = [
        reference.compute_kde_logs(model.examples, np.append(statistic, g), np.array([np.nan]))[0]
        for g in grid
    ]
    prior = np.exp(gates).sum(1)
    densities = [
        model.predict(past, given=model.mean[1] + model.scale[1] * g).density(0.5)[0] for g in grid
    ]
    assert model.predict(past).density(0.5)[0] == pytest.approx(
        prior @ densities / prior.sum(), rel=1e-3
    )


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("part", range(7))
def test_likelihood_gradient_matches_finite_differences(channels, part):
    generator = np.random.default_rng(part)
    weights, centres, widths, outputs, slopes, deviations = make_random_kde(
        1, 2, 37, channels
    ).examples
    points = generator.normal(size=(25, 2 + channels)) * 0.7
    excluded = np.arange(25)[:, None] + [0, 3]
    values = [weights, centres, np.log(widths), outputs, slopes, np.log(deviations), points[:, :2]]

    def compute_objective(v):
        examples = v[0], v[1], np.exp(v[2]), v[3], v[4], np.exp(v[5])
        return reference.score_kde_leave_out(
            examples, np.hstack([v[6], points[:, 2:]]), excluded
        ).mean()

    examples = Examples(weights, centres, widths, outputs, slopes, deviations)
    score, by_examples, by_points = likelihood.compute_gradients(examples, points, excluded)
    direction = [generator.normal(size=v.shape) * (k == part) for k, v in enumerate(values)]
    assert score == pytest.approx(compute_objective(values), abs=1e-4)
    actual = ([*by_examples, by_points][part] * direction[part]).sum()
    assert actual == pytest.approx(
        reference.estimate_derivative(compute_objective, values, direction), abs=1e-4, rel=1e-3
    )


@pytest.mark.parametrize("depth", [1, 3])
def test_network_gradient_matches_finite_differences(depth):
    generator = np.random.default_rng(0)
    pairs = Dataset(Corpus(TARGET_HMM.sample(200, seed=0)), 4, ["level"], [], [])
    network = Network(pairs, depth)
    for _ in range(2):
        network = network.add_statistic(0.4 * generator.normal(size=4), generator)
    shared = likelihood.SharedParameters(
        np.log([0.3, 0.2]), np.log([0.5]), np.array([[0.3, -0.2]]), np.array(-20.0)
    )
    indices = pairs.indices[:80]

    def compute_objective(values):
        perturbed = network.with_values(values)
        points = perturbed.compute_points(indices)
        examples = likelihood.build_examples(pairs, shared.to_examples(points), -20.0)
        score = reference.score_kde_leave_out(
            examples, points, pairs.find_overlaps(indices, indices)
        ).mean()
        return score - perturbed.penalty * perturbed.compute_l1_norm()[0]

    direction = [generator.normal(size=layer.shape) for layer in network.values]
    gradient = statistics.compute_batch_gradient(pairs, network, shared, indices)[1][4:]
    actual = sum((part * step).sum() for part, step in zip(gradient, direction, strict=True))
    assert actual == pytest.approx(
        reference.estimate_derivative(compute_objective, network.values, direction), rel=5e-3
    )


def test_ise_matches_quadrature_and_finite_differences():
    generator = np.random.default_rng(0)
    points, direction = generator.uniform(-1, 1, (2, 12, 2))
    value, gradient = information.compute_ise(points, 0.2)
    axis = np.arange(-2.5, 2.5, 0.01) + 0.005
    density = (
        norm.pdf(axis[:, None], points[:, 0], 0.2)
        @ norm.pdf(axis[:, None], points[:, 1], 0.2).T
        / 12
    )
    uniform = np.outer(np.abs(axis) < 1, np.abs(axis) < 1) / 4
    assert value == pytest.approx(2 * ((density - uniform) ** 2).sum() * 0.01**2, rel=1e-3)
    slope = reference.estimate_derivative(
        lambda v: information.compute_ise(v[0], 0.2)[0], [points], [direction]
    )
    assert (gradient * direction).sum() == pytest.approx(slope, rel=1e-6)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"layer0": np.ones((2, 5))}, "cannot read the sample"),
        ({"layer0": np.zeros((2, 9))}, "is needed"),
        ({"centres": np.zeros((9, 3))}, "is needed"),
        ({"widths": np.zeros((9, 2))}, "positive"),
        ({"given": np.array([0])}, "given"),
        ({"appended": np.array([7])}, "appended"),
        ({"background": np.array(9)}, "background"),
    ],
)
def test_invalid_parameter_is_named_in_error(override, message):
    with pytest.raises(StreamdetError, match=message):
        KDE.from_arrays(make_random_kde(3, 2, 9).arrays() | override)
