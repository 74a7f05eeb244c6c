"""The steps of Baum-Welch for HFHMMs, on standardised samples."""

import math
from functools import reduce
from operator import iadd
from typing import NamedTuple

import numpy as np

from streamdet.arrays import Bools, Floats, Ints
from streamdet.kernels.hmm import e_step, emissions, m_step
from streamdet.kernels.linear import moments
from streamdet.models.moments import Moments
from streamdet.models.regressions import Regressions
from streamdet_tools.parallel import map_parallel, raise_if_cancelled
from streamdet_tools.training.corpus import Corpus, find_runs
from streamdet_tools.training.window_moments import unpack_moments

_MAX_RUN_LENGTH = 2048  # Bounds forward-backward's memory, at a cost of a few nats per run.
# An E step is split into parallel tasks: their count, least run time, and total accumulator size.
_MAX_TASKS, _MIN_TASK_NS, _MAX_ACCUMULATOR_SIZE = 16, 1e6, 2**22
SPLIT_OFFSET = 0.5  # Standard deviations by which each half of a split state moves its mean.


class Parameters(NamedTuple):
    regressions: Regressions
    transitions: Floats
    leak: float
    occupancy: Floats
    """The expected number of training samples in each state."""


class Expectations(NamedTuple):
    score: float
    """The mean log-likelihood, which EM maximises."""
    moments: Moments
    transition_counts: Floats


def split_runs(mask: Bools, order: int) -> Ints:
    """Return (start, end) ranges of window indices that cover the samples in `mask`."""
    runs = [
        (start, min(start + _MAX_RUN_LENGTH, end))
        for first, end in find_runs(mask).tolist()
        for start in range(first, end, _MAX_RUN_LENGTH)
    ]
    return np.array(runs, np.int64).reshape(-1, 2) - order


def run_e_step(
    corpus: Corpus, runs: Ints, model: Parameters, *, smooth: bool = True
) -> Expectations:
    """Run the E step. With `smooth=False`, only the score is computed."""
    states, size = len(model.transitions), (model.regressions.order + 1) * corpus.channels
    weights, biases = emissions.pack_across_states(model.regressions.pack_rows())
    tables = weights, biases, model.transitions, model.leak, *e_step.build_layout(model.transitions)
    row_count = states * smooth

    def accumulate(task_runs: Ints) -> tuple[float, Floats, Floats]:
        raise_if_cancelled()
        counts, sums = np.zeros((row_count, states)), moments.allocate_sums(row_count, size)
        total = e_step.run_e_step(*tables, corpus.flattened, task_runs, counts, sums)
        return total, counts, sums

    sample_count = sum(end - start for start, end in runs.tolist())
    # An empirical cost model. A timer would make the partition, and so the rounding, vary.
    cost_ns = sample_count * (30 + states * (size**2 if smooth else 8 * size) / 80 + states**2 / 20)
    memory_limit = _MAX_ACCUMULATOR_SIZE / (1 + row_count * (size**2 + states))
    task_limit = min(cost_ns / _MIN_TASK_NS, memory_limit, len(runs), _MAX_TASKS)
    if task_limit < 2:
        total, counts, sums = accumulate(runs)
    else:
        task_count = 2 ** int(math.log2(task_limit))
        results = map_parallel(accumulate, [runs[k::task_count].copy() for k in range(task_count)])
        total, counts, sums = (reduce(iadd, terms) for terms in zip(*results, strict=True))
    return Expectations(total / max(sample_count, 1), unpack_moments(sums, corpus.channels), counts)


def compute_state_moments(corpus: Corpus, order: int, model: Parameters) -> Moments:
    """Return each state's moments of `order` lags, which may exceed the model's order."""
    padding = (order - model.regressions.order) * corpus.channels
    padded = np.pad(model.regressions.coefficients, [(0, 0), (0, 0), (0, padding)])
    model = model._replace(regressions=model.regressions._replace(coefficients=padded))
    return run_e_step(corpus, split_runs(corpus.find_usable(order), order), model).moments


def run_m_step(corpus: Corpus, expectations: Expectations, model: Parameters) -> Parameters:
    """Run the M step: weighted least squares for each state, subject to the variance floors."""
    counts, means, covariances = expectations.moments
    states, channels = len(counts), corpus.channels
    intercepts, residuals = np.empty((states, channels)), np.empty((states, channels, channels))
    coefficients, transitions = model.regressions.coefficients.copy(), model.transitions.copy()
    m_step.update_regressions(means, covariances, intercepts, coefficients, residuals)
    m_step.update_transitions(expectations.transition_counts, transitions)
    regressions = Regressions(intercepts, coefficients, corpus.apply_variance_floors(residuals))
    return Parameters(regressions, transitions, model.leak, counts)


def replace_rare_states(
    corpus: Corpus, model: Parameters, offset: float = SPLIT_OFFSET
) -> Parameters:
    """Replace each state that has too few samples to fit with half of the most occupied state."""
    min_occupancy = corpus.get_min_samples(1, model.regressions.order) / 2
    for state in np.flatnonzero(model.occupancy < min_occupancy):
        model = _split_state(model, int(np.argmax(model.occupancy)), int(state), offset)
    return model


def _split_state(model: Parameters, source: int, target: int, offset: float) -> Parameters:
    """Overwrite state `target` with one half of state `source`."""
    intercepts, coefficients, covariances = (array.copy() for array in model.regressions)
    transitions, occupancy = model.transitions.copy(), model.occupancy.copy()
    coefficients[target], covariances[target] = coefficients[source], covariances[source]
    shift = offset * np.linalg.cholesky(covariances[source])[:, 0]
    intercepts[target] = intercepts[source] + shift
    intercepts[source] -= shift
    occupancy[[target, source]] = occupancy[source] / 2
    incoming = transitions[:, target].copy()
    transitions[:, [target, source]] = transitions[:, [source]] / 2
    transitions += incoming[:, None] / len(transitions)
    transitions[target] = transitions[source]
    regressions = Regressions(intercepts, coefficients, covariances)
    return Parameters(regressions, transitions, model.leak, occupancy)
