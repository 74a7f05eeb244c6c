"""From the statistics of normal and of target trials to detection probabilities."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special, stats

from streamdet.arrays import Floats, Ints
from streamdet.errors import StreamdetError

TAIL = 0.025  # the probability beyond each limit of a 95% confidence interval


@dataclass(frozen=True)
class Point:
    """The probability of `detection` at one of `false_alarms`, within `low` to `high` at 95%."""

    false_alarms: float
    threshold: float
    detection: float
    low: float
    high: float
    gaussian: float
    """The same, under a Gaussian approximation of each class's statistics."""


def sort_valid(statistics: ArrayLike, name: str) -> Floats:
    """The statistics that are not NaN, in ascending order."""
    values = np.asarray(statistics, float).ravel()
    if not len(values := values[~np.isnan(values)]):
        raise StreamdetError(f"there is no {name} trial in which half of the samples give evidence")
    return np.sort(values)


def compute_min_trials(false_alarms: float) -> int:
    if not isinstance(false_alarms, Real) or not 1e-15 <= false_alarms < 1:
        raise StreamdetError(
            f"the false-alarm probability must lie between 0 and 1, not {false_alarms!r}"
        )
    return max(math.ceil(1 / false_alarms - 1e-9) - 1, 1)


def detection(normal: ArrayLike, target: ArrayLike, false_alarms: float = 0.01) -> Point:
    """One point of the ROC. Its interval allows for sampling error in both sets of trials.

    The threshold is the k-th highest of n normal statistics, which a new one passes with
    probability k / (n + 1). The number above the true quantile is binomial, and each such number
    puts that quantile between two neighbours. The interval mixes their Clopper-Pearson limits.

    Parameters
    ----------
    normal, target : (trials,), the statistic of each trial. NaN is skipped.
    false_alarms : the false-alarm probability per trial.
    """
    negatives, positives = sort_valid(normal, "normal"), sort_valid(target, "target")
    if (count := len(negatives)) < (min_count := compute_min_trials(false_alarms)):
        raise StreamdetError(
            f"a false-alarm probability of {false_alarms:g} needs {min_count} normal trials, and "
            f"there are {count}; use more samples, shorter trials or a higher probability"
        )
    thresholds = np.concatenate([[np.inf], negatives[::-1], [-np.inf]])
    hit_counts = len(positives) - np.searchsorted(positives, thresholds, side="right")
    weights = stats.binom.pmf(np.arange(count + 1), count, false_alarms)
    rank = int(np.clip(false_alarms * (count + 1) + 1e-9, 1, count))
    return Point(
        false_alarms=float(false_alarms),
        threshold=float(thresholds[rank]),
        detection=float(hit_counts[rank] / len(positives)),
        low=_compute_lower_limit(hit_counts[:-1], len(positives), weights),
        high=1 - _compute_lower_limit(len(positives) - hit_counts[1:], len(positives), weights),
        gaussian=_approximate_gaussian(negatives, positives, false_alarms),
    )


def compute_curve(normal: ArrayLike, target: ArrayLike) -> list[Point]:
    """About 40 points, starting at 4 false alarms. With fewer, `low` is always zero."""
    count = len(sort_valid(normal, "normal"))
    ends = min(4, count), count
    ranks = np.concatenate([np.geomspace(*ends, 24), np.linspace(*ends, 21)])
    return [detection(normal, target, rank / (count + 1)) for rank in np.unique(ranks.round())]


def compute_area(normal: ArrayLike, target: ArrayLike) -> float:
    """The area under the ROC: how often a target trial outscores a normal one. Ties count half."""
    negatives, positives = sort_valid(normal, "normal"), sort_valid(target, "target")
    below = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(below.mean() / (2 * len(negatives)))


def snr_reaching(snrs: ArrayLike, detections: ArrayLike, level: float = 0.9) -> float | None:
    """The SNR above which detection stays at `level`, by linear interpolation.

    Parameters
    ----------
    snrs, detections : (points,), SNRs in dB and the detection probability at each.

    Returns
    -------
    The SNR in dB, or None unless the measurements bracket it.
    """
    order = np.argsort(snrs)
    decibels, probabilities = np.array([snrs, detections], float)[:, order]
    below_level = np.flatnonzero(probabilities < level)
    if not len(below_level) or below_level[-1] == len(probabilities) - 1:
        return None
    bracket = slice(below_level[-1], below_level[-1] + 2)
    return float(np.interp(level, probabilities[bracket], decibels[bracket]))


def _compute_lower_limit(successes: Ints, n: int, weights: Floats) -> float:
    """The TAIL quantile of a mixture of Beta(s, n − s + 1). With s = 0 that is all at zero."""
    zero_mass = weights[successes == 0].sum()
    if zero_mass >= TAIL:
        return 0.0
    is_relevant = (successes > 0) & (weights > 1e-12)
    counts, weights = successes[is_relevant], weights[is_relevant]

    def compute_cdf_error(limit: float) -> float:
        return float(zero_mass + weights @ special.betainc(counts, n - counts + 1, limit) - TAIL)

    return float(optimize.brentq(compute_cdf_error, 0, 1))


def _approximate_gaussian(negatives: Floats, positives: Floats, false_alarms: float) -> float:
    margin = positives.mean() - negatives.mean() + negatives.std() * special.ndtri(false_alarms)
    return float(special.ndtr(margin / positives.std()) if positives.std() else margin > 0)
