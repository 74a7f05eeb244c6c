"""Ihler's Tables 3.1 and 3.2, from the exact density of the telegraph wave."""

from collections.abc import Iterator

import numpy as np
from scipy.stats import norm

from streamdet.arrays import Floats
from streamdet_tools.reproduction.exhibits import Exhibit, Row
from streamdet_tools.simulation.simulators import simulate

OTHER_MEMORY = {4: 20, 20: 4}
"""Maps each of the two memory lengths in the thesis to the other."""
WARM_UP = 50
"""From this sample index on, scores do not depend on padded lags."""

# The entropy, and the divergence from the other wave, in bits.
TABLE_3_1 = {4: (-0.589, 0.556), 20: (-0.644, 0.760)}
_TABLE_3_2 = {4: (-0.400, 0.054), 20: (-0.548, 0.050)}


def simulate_test_waves(count: int) -> dict[int, Floats]:
    """Simulate one wave per memory length, with a seed that is not used in training."""
    return {m: simulate("telegraph", count, memory=m, seed=2000) for m in OTHER_MEMORY}


def compute_true_scores(wave: Floats, memory: int) -> Floats:
    """Return the exact log-likelihood in nats of each sample after the warm-up, given `memory`."""
    return _compute_scores(wave, _compute_switch_rates(wave, memory))


def compute_mean_bits(scores: Floats) -> float:
    """Convert `scores` in nats to their mean in bits."""
    return float(scores.mean() / np.log(2))


def _compute_switch_rates(wave: Floats, memory: int) -> Floats:
    """Return the probability that the level switches at each sample."""
    means = np.convolve(wave, np.ones(memory) / memory)[WARM_UP - 1 : len(wave) - 1]
    return np.minimum(0.75 * np.abs(means), 1)


def _compute_scores(wave: Floats, switch_rates: Floats | float) -> Floats:
    """The previous level is the previous sample's sign; an error needs 8σ of noise."""
    level = 0.8 * np.sign(wave[WARM_UP - 1 : -1])
    stay, switch = (norm.pdf(wave[WARM_UP:], mean, 0.1) for mean in (level, -level))
    return np.asarray(np.log((1 - switch_rates) * stay + switch_rates * switch))


def build_exhibits(quick: bool) -> Iterator[Exhibit]:
    waves = simulate_test_waves(100_000 if quick else 2_000_000)
    mean_rates = {m: float(_compute_switch_rates(wave, m).mean()) for m, wave in waves.items()}
    exact_rows, first_order_rows = list[Row](), list[Row]()
    for memory, wave in waves.items():
        other_rates = _compute_switch_rates(wave, OTHER_MEMORY[memory])
        # Equation 3.9 assumes that the other model's switch rate is independent of the next sample.
        shuffled = np.random.default_rng(0).permutation(other_rates)
        exact = compute_mean_bits(compute_true_scores(wave, memory))
        rates = other_rates, shuffled, mean_rates[memory], mean_rates[OTHER_MEMORY[memory]]
        scores = (compute_mean_bits(_compute_scores(wave, r)) for r in rates)
        other, independent, *first_order = scores
        exact_rows.append(_build_row(memory, TABLE_3_1[memory], exact, other))
        exact_rows[-1]["divergence, ours by equation 3.9"] = round(exact - independent, 3)
        first_order_rows.append(_build_row(memory, _TABLE_3_2[memory], *first_order))
    title = "Table 3.1: entropy rates and divergences, in bits"
    yield Exhibit("ihler-table-3-1", title, exact_rows)
    title = "Table 3.2: the same for first-order models, in bits"
    yield Exhibit("ihler-table-3-2", title, first_order_rows)


def _build_row(memory: int, published: tuple[float, float], score: float, other: float) -> Row:
    return {
        "M": memory,
        "entropy, published": published[0],
        "entropy, ours": round(-score, 3),
        "divergence, published": published[1],
        "divergence, ours": round(score - other, 3),
    }
