"""Hidden-filter hidden Markov models (Fraser, section 3.4).

>>> model = HFHMM(
...     initial=[0.5, 0.5],
...     transitions=[[0.99, 0.01], [0.02, 0.98]],
...     intercepts=[0.0, 0.0],
...     coefficients=[[0.9], [-0.5]],
...     variances=[1.0, 4.0],
... )
>>> model.score(model.sample(1000, seed=0)).shape
(1000,)
"""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamdet.arrays import Floats, Ints
from streamdet.errors import StreamdetError
from streamdet.io.parts import nest, unnest
from streamdet.kernels.hmm import recursion
from streamdet.kernels.linear import sampling
from streamdet.models.bounded_sampler import BoundedSampler, compute_limits, compute_ranges
from streamdet.models.filtering import FilterModel
from streamdet.models.moments import Moments
from streamdet.models.regressions import read_regressions, validate_array, validate_regressions

MAX_STATES = 16_384
_MAX_UNSORTED_STATES = 32  # the layout is dense up to this size, so the state order is irrelevant
_TOLERANCE = 1e-5  # on a sum of probabilities; float32 parameters pass


class Edges(NamedTuple):
    """The non-zero transitions, in coordinate form."""

    sources: Ints
    destinations: Ints
    probabilities: Floats


class HFHMM(FilterModel):
    """A hidden-filter HMM: in state s, x_t is normal about intercepts[s] + coefficients[s] · lags.

    Parameters
    ----------
    initial : array_like, (states,)
        The state probabilities of the first sample, whose lags equal that sample.
    transitions : array_like or SciPy sparse matrix, (states, states)
        One row per source state.
    intercepts : array_like, (states,) or (states, channels)
    coefficients : array_like, (states, order) or (states, channels, order × channels)
        The newest lag comes first.
    variances : array_like, (states,), (states, channels) or (states, channels, channels)
    leak : float
        The prediction is (1 − leak) · filtered · transitions + leak / states, so the filter
        recovers from any input.
    moments : Moments, optional
        Of each state's windows of training samples. `compose` needs them.
    ranges : array_like, (states, 2, channels), optional
        The minimum and maximum sample for which each state's regression is valid. Only `draw`
        uses them. By default they are derived from `moments`.
    """

    kind = "hfhmm"

    def __init__(
        self,
        *,
        initial: ArrayLike,
        transitions: ArrayLike | Edges,
        intercepts: ArrayLike,
        coefficients: ArrayLike,
        variances: ArrayLike,
        leak: float = 1e-12,
        moments: Moments | None = None,
        ranges: ArrayLike | None = None,
    ) -> None:
        self.regressions = validate_regressions(intercepts, coefficients, variances)
        self.intercepts, self.coefficients, self.variances = self.regressions.squeeze_channels()
        self.states = len(self.intercepts)
        if self.states > MAX_STATES:
            raise StreamdetError(f"an HFHMM has at most {MAX_STATES} states, not {self.states}")
        if not recursion.MIN_LEAK <= leak < 1:
            raise StreamdetError(f"leak must be from {recursion.MIN_LEAK} to below 1, not {leak}")
        self.leak = float(leak)
        self.initial = validate_array("initial", initial, 1 + _TOLERANCE)
        if self.initial.shape != (self.states,):
            raise StreamdetError(f"initial needs a probability for each of {self.states} states")
        if self.initial.min() < 0 or abs(self.initial.sum() - 1) > _TOLERANCE:
            raise StreamdetError("initial must be probabilities that sum to 1")
        self.edges = _validate_edges(transitions, self.states)
        channels = self.regressions.channels
        self.moments = None if moments is None else moments.validate(self.states, channels)
        if ranges is None and self.moments and self.regressions.order:
            ranges = compute_ranges(self.moments.truncate(channels))
        self.ranges = None if ranges is None else validate_array("ranges", ranges, 1e201)
        if self.ranges is not None and (
            self.ranges.shape != (self.states, 2, channels)
            or (np.diff(self.ranges, axis=1) < 0).any()
        ):
            raise StreamdetError("ranges need a low and a high end for each state and channel")
        # The kernel orders states by in-degree, so that similar ones share a vector.
        in_degrees = np.bincount(self.edges.destinations, minlength=self.states)
        order = np.argsort(in_degrees * (self.states > _MAX_UNSORTED_STATES), kind="stable")
        ranks = np.argsort(order)
        sources, destinations, probabilities = self.edges
        permuted = Edges(ranks[sources], ranks[destinations], probabilities)
        self._sorted_edges = _validate_edges(permuted, self.states)
        self._sorted_initial = self.initial[order]
        self._sorted_ranges = None if self.ranges is None else self.ranges[order]
        super().__init__(
            self.regressions.select(order),
            self._sorted_initial,
            recursion.pack_fastest(*self._sorted_edges, self.states, self.leak),
            self.regressions.compute_level(self.initial),
        )

    def __repr__(self) -> str:
        return f"HFHMM(states={self.states}, order={self.order}, channels={self.channels})"

    @property
    def transitions(self) -> Floats:
        """The transition matrix, as a dense copy."""
        matrix = np.zeros((self.states, self.states))
        matrix[self.edges.sources, self.edges.destinations] = self.edges.probabilities
        return matrix

    def without_moments(self) -> Self:
        model = copy.copy(self)
        model.moments = None
        return model

    def compute_moments(self, order: int) -> Moments:
        """The moments of each state's windows of `order` + 1 samples."""
        size = (order + 1) * self.channels
        if self.moments is None or size > self.moments.means.shape[1]:
            raise StreamdetError(f"this HFHMM has no saved moments of {order} lags")
        return self.moments.truncate(size)

    def _get_weights(self, position: int, predicted: Floats) -> Floats:
        return predicted if position else self._sorted_initial

    def _build_chain(self) -> sampling.Chain:
        sources, destinations, probabilities = self._sorted_edges
        starts = np.searchsorted(sources, np.arange(self.states + 1))
        cdf = np.concatenate([[0], np.cumsum(probabilities)])
        return starts, destinations, cdf[1:] - cdf[starts[sources]], self.leak

    def _draw_path(self, start: int, count: int, generator: np.random.Generator) -> Ints:
        return sampling.draw_path(self._build_chain(), start, generator.random(count))

    def draw(self, state: Floats, samples: Floats, generator: np.random.Generator) -> None:
        super().draw(state, samples, generator)
        if (ranges := self._sorted_ranges) is not None:
            weights, lags = self._read_state(state)
            limits = compute_limits(ranges, lags)
            sampler = BoundedSampler(self._build_chain(), self._filter.regressions, ranges, limits)
            if sampler.has_diverged(samples):
                initial_state = int(generator.choice(self.states, p=weights))
                sampler.draw(initial_state, lags, samples, generator)

    def arrays(self) -> dict[str, NDArray[Any]]:
        arrays = {"initial": self.initial, "leak": np.array(self.leak)}
        if self.moments:
            arrays |= nest("moments", self.moments._asdict())
        if self.ranges is not None:
            arrays["ranges"] = self.ranges
        return arrays | self.edges._asdict() | self.regressions._asdict()

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        moments, stored = unnest("moments", arrays), read_regressions(arrays)
        return cls(
            moments=Moments(**moments) if moments else None,
            ranges=arrays.get("ranges"),
            initial=arrays["initial"],
            transitions=Edges(*(arrays[name] for name in Edges._fields)),
            intercepts=stored.intercepts,
            coefficients=stored.coefficients,
            variances=stored.covariances,
            leak=float(arrays["leak"].item()),
        )


def _validate_edges(transitions: Any, states: int) -> Edges:
    """The edges in order of source, then destination."""
    if not isinstance(transitions, Edges):
        sparse = hasattr(transitions, "tocsr")
        matrix = (
            transitions.tocsr() if sparse else validate_array("transitions", transitions, np.inf)
        )
        if matrix.shape != (states, states):
            raise StreamdetError(f"transitions must be {states} × {states}, not {matrix.shape}")
        indices = matrix.nonzero()
        transitions = Edges(*indices, np.ravel(matrix[indices]))  # type: ignore[call-arg]
    if {np.shape(part) for part in transitions} != {(np.size(transitions.sources),)}:
        raise StreamdetError("sources, destinations and probabilities must be equally long lists")
    for endpoints in map(np.asarray, transitions[:2]):
        if endpoints.dtype.kind not in "iu" or ((endpoints < 0) | (endpoints >= states)).any():
            raise StreamdetError(f"transitions must index states from 0 to {states - 1}")
    flat_indices = np.ravel_multi_index(transitions[:2], (states, states))
    keys, unique_indices = np.unique(flat_indices, return_index=True)
    probabilities = validate_array("transitions", transitions.probabilities, np.inf)[unique_indices]
    sources, destinations = np.divmod(keys, states)
    sums = np.bincount(sources, probabilities, states)
    if (probabilities < 0).any() or np.abs(sums - 1).max() > _TOLERANCE:
        raise StreamdetError("each row of transitions must be probabilities that sum to 1")
    return Edges(sources, destinations, probabilities)
