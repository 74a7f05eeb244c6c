"""The state path that best fits a noise-free signal, by Viterbi beam search."""

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.kernels.jit.decorators import kernel

_BLOCK_SIZE = 2048  # samples between tracebacks
_MAX_BEAM = 6.0  # nats above the best path's cost at which a path is pruned
_JUMP_COST = 9.0  # nats to rejoin the fallback path, regardless of the transitions
_TARGET_PATHS = 48  # the beam narrows above this number of paths, and widens below it
_NARROWING, _WIDENING, _MIN_BEAM = 0.8, 1.1, 1e-3
_UNREACHED = 1e300


@kernel
def find_best_path(
    samples: Floats, means: Floats, starts: Ints, destinations: Ints, costs: Floats, fallback: Ints
) -> Ints:
    """Minimise the transition costs plus each sample's squared distance from its state's mean.

    Transitions are in CSR form. A path can always jump to the `fallback` path, so the beam is never
    empty.
    """
    path = np.empty(len(samples), np.int64)
    capacity = 2 * _TARGET_PATHS * _BLOCK_SIZE + len(means)
    states, parents = np.empty(capacity, np.int64), np.empty(capacity, np.int64)
    excesses = np.zeros(capacity)
    totals, origins = np.full(len(means), _UNREACHED), np.zeros(len(means), np.int64)
    reached = np.empty(len(means) + 1, np.int64)
    beam = _MAX_BEAM
    for start in range(0, len(samples), _BLOCK_SIZE):
        states[0] = path[start - 1] if start else fallback[0]
        low, high, best, end = 0, 1, 0, min(start + _BLOCK_SIZE, len(samples))
        for t in range(start, end):
            reached[0], count = fallback[t], 1
            totals[fallback[t]], origins[fallback[t]] = _JUMP_COST, best
            for node in range(low, high):
                for edge in range(starts[states[node]], starts[states[node] + 1]):
                    state, total = np.uint64(destinations[edge]), excesses[node] + costs[edge]
                    reached[count] = state
                    count += totals[state] == _UNREACHED
                    origins[state] = node if total < totals[state] else origins[state]
                    totals[state] = min(total, totals[state])
            min_total = _UNREACHED
            for state in reached[:count]:
                for channel in range(samples.shape[1]):
                    totals[state] += (samples[t, channel] - means[state, channel]) ** 2
                min_total = min(min_total, totals[state])
            low, best = high, -1
            for state in reached[:count]:
                excess, totals[state] = totals[state] - min_total, _UNREACHED
                is_best = excess == 0 and best < 0
                best = high if is_best else best
                states[high], parents[high], excesses[high] = state, origins[state], excess
                high += is_best or (excess < beam and high - low < 2 * _TARGET_PATHS - 2)
            factor = _NARROWING if high - low > _TARGET_PATHS else _WIDENING
            beam = min(beam * factor, _MAX_BEAM) + _MIN_BEAM
        for t in range(end - 1, start - 1, -1):
            path[t], best = states[best], parents[best]
    return path
