"""HFHMMs with thousands of states, each a point on a clean signal's orbit.

A signal can be tracked in noise only while the channel capacity exceeds its model's entropy rate.
States from clustering alone have about ten times the entropy rate of a chaotic source, because
orbits straddle the cells' boundaries. So states are grown as in a trellis quantiser: split them,
find the signal's Viterbi path, recount, and repeat. Redundant transitions fall out of use.
"""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.sparse import csr_array

from streamdet.arrays import Ints
from streamdet.kernels.hmm.viterbi import find_best_path
from streamdet.models import HFHMM
from streamdet.models.hfhmm import Edges
from streamdet.models.moments import Moments
from streamdet_tools.parallel import raise_if_cancelled
from streamdet_tools.training.composition import solve_regressions
from streamdet_tools.training.corpus import Corpus
from streamdet_tools.training.window_moments import compute_moments

SMALL_STATE_COUNT = 16  # A trellis of up to this size is only split: not decoded, and no candidate.
_RADIUS, _DECAY = 16, 0.87  # The window that distinguishes visits to a state, and its taper.
_DISTORTION = 0.35  # The relative variance that trades squared error against transition entropy.
_GROWTH = 2**0.5
_VITERBI_PASSES, _POWER_ITERATIONS = 3, 4
_MIN_VISITS = 4
_PRIOR_VISITS = 8  # The weight of the pooled covariance in each state's shrinkage estimate.


class Trellis:
    """The state sequence of a signal whose channels have white noise of equal variance."""

    def __init__(self, corpus: Corpus) -> None:
        self._corpus, self._indices = corpus, np.flatnonzero(corpus.complete)
        signal = corpus.samples * (corpus.scale / np.linalg.norm(corpus.scale))
        self._samples = signal[self._indices] / np.sqrt(2 * _DISTORTION)
        padded = np.pad(signal, [(_RADIUS, _RADIUS), (0, 0)]).astype(np.float32)
        self._windows = sliding_window_view(padded, 2 * _RADIUS + 1, axis=0)
        self._consecutive = np.diff(self._indices) == 1
        self._path, self._states = np.zeros(len(self._indices), np.int64), 1

    def grow(self, max_states: int) -> Iterator[int]:
        """Add states as far as the samples allow. Yield the state count near 4, 8, 16, ..."""
        max_states, target = min(max_states, len(self._path) // (2 * _MIN_VISITS)), 1
        while target < max_states:
            target = min(max(2 * target, 4), max_states)
            for size in target / _GROWTH, target, target:
                self._split_states(int(size) - self._states)
                for _ in range(_VITERBI_PASSES if self._states > SMALL_STATE_COUNT else 0):
                    self._decode_path()
            yield self._states

    def build_model(self, order: int) -> HFHMM:
        """Return the clean signal's model, with moments of `order` lags."""
        corpus, usable = self._corpus, self._corpus.find_usable(order)
        groups = [ends[usable[ends]] for ends in map(self._indices.take, self._group_by_state())]
        counts, means, covariances = compute_moments(corpus.samples, order, groups)
        pooled = np.tensordot(counts, covariances, 1) / max(counts.sum() - self._states, 1)
        n = counts[:, None, None]
        covariances = (n * covariances + _PRIOR_VISITS * pooled) / (n + _PRIOR_VISITS - 1)
        moments = corpus.unstandardise_moments(Moments(counts, means, covariances))
        intercepts, coefficients, variances = solve_regressions(moments, corpus.channels)
        edges = self._count_transitions()
        sources, destinations = (states.astype(np.int64) for states in edges.nonzero())
        return HFHMM(
            initial=np.bincount(self._path) / len(self._path),
            transitions=Edges(sources, destinations, edges.data / edges.sum(1)[sources]),
            intercepts=intercepts,
            coefficients=coefficients,
            variances=variances,
            # The Good-Turing estimate of the probability of an unobserved transition.
            leak=min((1 + np.count_nonzero(edges.data == 1)) / len(self._path), 0.1),
            moments=moments,
        )

    def _group_by_state(self) -> list[Ints]:
        by_state = np.argsort(self._path.astype(np.uint16), kind="stable")  # A radix sort.
        return np.split(by_state, np.cumsum(np.bincount(self._path))[:-1])

    def _count_transitions(self) -> csr_array[np.float64]:
        """A state with no successor gets a transition to the first state of the path."""
        path, states = self._path, self._states
        sources, destinations = path[:-1][self._consecutive], path[1:][self._consecutive]
        final = np.flatnonzero(np.bincount(sources, minlength=states) == 0)
        pairs = np.append(sources, final), np.append(destinations, np.full(len(final), path[0]))
        return csr_array((np.ones(len(pairs[0])), pairs), shape=(states, states))

    def _decode_path(self) -> None:
        raise_if_cancelled()
        edges, visits = self._count_transitions(), np.bincount(self._path)
        means = np.column_stack([np.bincount(self._path, x) / visits for x in self._samples.T])
        offsets, destinations = edges.indptr.astype(np.int64), edges.indices.astype(np.int64)
        costs = np.log(np.repeat(edges.sum(1), np.diff(offsets)) / edges.data)
        path = find_best_path(self._samples, means, offsets, destinations, costs, self._path)
        renumbered = np.cumsum(np.bincount(path) > 0) - 1  # Drops the unvisited states.
        self._path, self._states = renumbered[path], int(renumbered[-1]) + 1

    def _split_states(self, count: int) -> None:
        """Split the `count` states whose windows vary most, each along its principal axis."""
        taper = (_DECAY ** np.abs(np.arange(-_RADIUS, _RADIUS + 1))).astype(np.float32)
        splits = []
        for visits in self._group_by_state():
            if len(visits) < 2 * _MIN_VISITS:
                continue
            points = (self._windows[self._indices[visits]] * taper).reshape(len(visits), -1)
            points -= points.mean(0)
            axis = points[np.argmax(np.einsum("ij,ij->i", points, points))]
            for _ in range(_POWER_ITERATIONS):
                axis = (points @ axis) @ points
                axis /= np.abs(axis).max() + 1e-30
            side = points @ axis > 0
            sizes = np.array([side.sum(), len(side) - side.sum()])
            if sizes.min() >= _MIN_VISITS:
                splits.append((np.square(side @ points).sum() * (1 / sizes).sum(), visits[side]))
        for _, visits in sorted(splits, key=lambda split: -split[0])[: max(count, 0)]:
            self._path[visits] = self._states
            self._states += 1
