import json

import numpy as np
import pytest
from click.testing import CliRunner
from scipy import signal, stats
from statsmodels.tsa.ar_model import AutoReg

from streamdet import AR, StreamdetError
from streamdet_tools import bounds
from streamdet_tools.cli import main
from streamdet_tools.simulation.simulators import simulate
from support.examples import NORMAL_AR, make_random_ar

pytestmark = pytest.mark.slow

UNIT_ENTROPY = stats.norm.entropy()


def test_spectrum_matches_scipy():
    x = make_random_ar(2, 2).sample(4096, seed=0)
    x -= x.mean(0)
    options = {"window": "blackmanharris", "nperseg": 256, "detrend": False}
    _, expected = signal.csd(x[:, 1], x[:, 0], return_onesided=False, **options)
    np.testing.assert_allclose(
        bounds.estimate_spectrum(x).matrices[:, 0, 1], expected[:129], atol=1e-7
    )


@pytest.mark.parametrize("channels", [1, 3])
def test_linear_bound_equals_innovation_entropy(channels):
    model = make_random_ar(3, channels)
    expected = stats.multivariate_normal(cov=model.variance).entropy()
    x = model.sample(100_000, seed=0)
    assert bounds.linear_bound(x) == pytest.approx(expected, abs=0.01)


def test_estimates_are_unbiased_on_short_recordings():
    noise = np.random.default_rng(0).normal(size=(100, 2, 600, 3))
    entropy = np.mean([bounds.linear_bound(x) for x, _ in noise])
    assert entropy == pytest.approx(3 * UNIT_ENTROPY, abs=0.02)
    divergence = np.mean([bounds.relative_entropy(2 * x, y) for x, y in noise])
    assert divergence == pytest.approx(3 * (3 - np.log(4)) / 2, rel=0.03)


def test_double_scroll_linear_bound_matches_fraser():
    x = simulate("double-scroll", 300_000)
    assert bounds.linear_bound(x) == pytest.approx(7.74, abs=0.01)
    regression = AutoReg(x[:30_000], 60).fit()
    expected = UNIT_ENTROPY + np.log(regression.sigma2) / 2
    assert bounds.linear_bound(x[:30_000]) == pytest.approx(expected, abs=0.02)


def test_bounds_handle_missing_samples_and_units():
    x = NORMAL_AR.sample(100_000, seed=0)
    x[::150] = np.nan
    assert bounds.linear_bound(x) == pytest.approx(UNIT_ENTROPY, abs=0.01)
    assert bounds.linear_bound(1e-9 * x + 1) - np.log(1e-9) == pytest.approx(UNIT_ENTROPY, abs=0.01)
    assert bounds.cross_entropy(NORMAL_AR, x) == pytest.approx(UNIT_ENTROPY, abs=0.01)


def test_relative_entropy_matches_closed_form_in_both_directions():
    red = AR(intercept=0, coefficients=[0.8], variance=1).sample(200_000, seed=0)
    white = np.random.default_rng(1).normal(size=100_000)
    assert bounds.relative_entropy(red, white) == pytest.approx((1 / 0.36 - 1) / 2, rel=0.03)
    assert bounds.relative_entropy(white, red) == pytest.approx(0.64 / 2, rel=0.03)
    assert bounds.relative_entropy(red[:100_000], red[100_000:]) < 0.001


def test_lorenz_exponents_match_published_values():
    exponents = bounds.lyapunov_exponents("lorenz", 10_000) / 0.1
    np.testing.assert_allclose(exponents, [0.906, 0, -14.572], atol=0.02)
    assert exponents.sum() == pytest.approx(-(10 + 1 + 8 / 3), abs=1e-3)  # the flow's divergence
    assert bounds.ks_entropy(exponents) == exponents[0]


def test_entropy_units_match_fraser_table_1():
    expected = {"nats": 11.09, "bits": 16, "perplexity": 65536, "sigma": 15858}
    assert bounds.convert_entropy(np.log(2**16)) == pytest.approx(expected, rel=1e-4)
    assert bounds.convert_entropy(2 * UNIT_ENTROPY + np.log(4 * 9), 2)["sigma"] == pytest.approx(6)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (bounds.linear_bound, [np.arange(50)], "too short"),
        (bounds.linear_bound, [np.ones(500)], "constant"),
        (bounds.linear_bound, [np.outer(NORMAL_AR.sample(500, 0), [1, 2])], "singular"),
        (bounds.relative_entropy, [np.arange(500), np.eye(500, 2)], "1 channel.*against has 2"),
        (bounds.cross_entropy, [NORMAL_AR, [1, 2]], "no sample follows"),
        (bounds.lyapunov_exponents, ["rossler"], "unknown flow"),
        (bounds.lyapunov_exponents, ["lorenz", 0], "count must be an integer of at least 1"),
    ],
)
def test_invalid_input_raises_descriptive_error(function, arguments, message):
    with pytest.raises(StreamdetError, match=message):
        function(*arguments)


def test_bounds_command_prints_all_estimates(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bounds.lyapunov_exponents, "__defaults__", (5000,))
    NORMAL_AR.save("m")
    np.save("x.npy", NORMAL_AR.sample(20_000, seed=0))
    np.save("y.npy", 2 * NORMAL_AR.sample(20_000, seed=1))
    command = "bounds x.npy --against y.npy --model m --flow double-scroll"
    result = json.loads(CliRunner().invoke(main, command.split(), catch_exceptions=False).stdout)
    assert result["linear"]["sigma"] == pytest.approx(1, abs=0.02)
    assert result["model"]["sigma"] == pytest.approx(1, abs=0.02)
    assert result["relative_entropy"] == pytest.approx((np.log(4) - 0.75) / 2, abs=0.02)
    assert result["ks"]["nats"] == pytest.approx(0.0951, abs=0.015)
    assert CliRunner().invoke(main, ["bounds", "--model", "m"]).exit_code == 2
