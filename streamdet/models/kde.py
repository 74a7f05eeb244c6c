"""Conditional kernel density estimates over learned statistics of the past (Ihler).

`streamdet_tools.fit(recordings, kind="kde")` makes them. docs/kde.md gives the definition.
"""

import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamdet.arrays import Floats, Ints
from streamdet.errors import StreamdetError
from streamdet.kernels.hmm.emissions import LOG_ZERO
from streamdet.kernels.jit.call_graph import call, traceable
from streamdet.kernels.kde import bounding_boxes, conditional, examples, network, particles
from streamdet.kernels.linear.lags import HEADER, LAGS_START
from streamdet.kernels.simd.vectors import pad_to_lanes
from streamdet.models.contract import NO_EXCESS, Model
from streamdet.models.mixture import Mixture, build_mixture
from streamdet.models.regressions import check_size, validate_array

MAX_LAYERS, MAX_UNITS = 16, 1024
# The limit on |centre| / width. Far beyond it, an example's gate would fall below that of the
# table's padding, which would then be treated as examples.
_MAX_CENTRE = 1e11


class Examples(NamedTuple):
    """For N examples with D coordinates and C outputs, all in standardised units."""

    log_weights: Floats  # (N,)
    centres: Floats  # (N, D)
    widths: Floats  # (N, D)
    outputs: Floats  # (N, C)
    slopes: Floats  # (N, C, D)
    deviations: Floats  # (N, C)


class KDE(Model):
    """A conditional KDE over statistics that a tanh network computes from a window of samples.

    The window is the `history` past samples, oldest first, and then the current one, in which only
    `given` channels may have non-zero weights. The coordinates are the network's outputs, the
    `appended` channels and, if `duration` is positive, the elapsed samples divided by it.

    Parameters
    ----------
    mean, scale : array_like, (channels,)
        They standardise the samples.
    opening : array_like, (history, channels)
        The lags from which a draw without a past starts.
    layers : sequence of array_like, (units, inputs + 1)
        The bias is last.
    examples : Examples
    limits : array_like, (2, outputs)
        The minimum and maximum of drawn outputs.
    background : int
        The number of trailing examples that draws exclude.
    rounding : array_like, (outputs,)
        Half the data's quantisation step. Draws remove it from each deviation, and are quantised.
    given, appended : sequence of int
        The side-information channels, and those of them that are also coordinates.
    difference : bool
        Whether the outputs are changes from the previous sample.
    duration : float
    """

    kind = "kde"
    marginalises = True

    def __init__(
        self,
        *,
        mean: ArrayLike,
        scale: ArrayLike,
        opening: ArrayLike,
        layers: Sequence[ArrayLike],
        examples: Examples,
        limits: ArrayLike,
        background: int,
        rounding: ArrayLike,
        given: Sequence[int] = (),
        appended: Sequence[int] = (),
        difference: bool = False,
        duration: float = 0.0,
    ) -> None:
        super().__init__()
        self.mean = validate_array("mean", mean, 1e100)
        self.scale = validate_array("scale", scale, 1e100)
        self.opening = validate_array("opening", opening, 1e100)
        self.layers = [validate_array("layers", layer, 1e50) for layer in layers]
        # The kernel holds examples in float32, so the rounded values define the model.
        self.examples = Examples(*map(_round_to_float32, Examples._fields, examples, strict=True))
        self.limits, self.background = validate_array("limits", limits, 1e100), int(background)
        self.rounding = validate_array("rounding", rounding, 1e8)
        self.given, self.appended = tuple(map(int, given)), tuple(map(int, appended))
        self.difference, self.duration = bool(difference), float(duration)
        self.channels = self.mean.size
        self.history = self.settling = self.memory = self.opening.size // max(self.channels, 1)
        self._validate()
        self.statistics = len(self.layers[-1])
        self._lags_end = self.version_1_state_size = LAGS_START + self.opening.size
        self.state_size = self._lags_end + particles.get_state_size(self.opening.size)
        self._kernel = self._pack()
        self._grid = np.vstack([self.limits, 2 * self.rounding])

    def __repr__(self) -> str:
        return (
            f"KDE(history={self.history}, statistics={self.statistics}, "
            f"examples={len(self.examples.centres) - self.background}, channels={self.channels})"
        )

    def _validate(self) -> None:
        check_size(self.history, self.channels)
        if not set(self.appended) <= set(self.given) < set(range(self.channels)):
            raise StreamdetError("given must be a proper subset of channels, and include appended")
        if any(len(set(channels)) < len(channels) for channels in (self.given, self.appended)):
            raise StreamdetError("given and appended may name each channel only once")
        if not self.layers or not self.history or not 0 <= self.duration < np.inf:
            raise StreamdetError("a KDE needs a layer, history >= 1, and a finite duration >= 0")
        sizes = [self.opening.size + self.channels, *(len(layer) for layer in self.layers)]
        if len(self.layers) > MAX_LAYERS or max(sizes[1:]) > MAX_UNITS:
            raise StreamdetError(f"a KDE has at most {MAX_LAYERS} layers of {MAX_UNITS} units")
        count, outputs = self.examples.log_weights.size, len(self.scored)
        size = sizes[-1] + len(self.appended) + (self.duration > 0)
        actual = [self.rounding, self.mean, self.scale, self.opening, self.limits]
        actual += [*self.layers, *self.examples]
        expected: list[tuple[int, ...]] = [(outputs,), (self.channels,), (self.channels,)]
        expected += [(self.history, self.channels), (2, outputs)]
        expected += [(units, inputs + 1) for inputs, units in itertools.pairwise(sizes)]
        expected += [(count,), (count, size), (count, size)]
        expected += [(count, outputs), (count, outputs, size), (count, outputs)]
        for array, shape in zip(actual, expected, strict=True):
            if array.shape != shape or array.size == 0:
                raise StreamdetError(f"a KDE array has shape {array.shape}, but {shape} is needed")
        if not 0 <= self.background < count:
            raise StreamdetError(f"background must be from 0 to {count - 1}; got {self.background}")
        minima = self.examples.widths.min(), self.examples.deviations.min()
        if min(minima) < 1e-8 or self.scale.min() < 1e-100:
            raise StreamdetError("scales, widths and deviations must be positive")
        if (np.abs(self.examples.centres) > _MAX_CENTRE * self.examples.widths).any():
            raise StreamdetError(f"centres must lie within {_MAX_CENTRE:g} widths of zero")
        if self.layers[0][:, self.opening.size + np.array(self.scored)].any():
            raise StreamdetError("the statistics cannot read the sample that they predict")

    def _pack(self) -> conditional.Conditional:
        table = examples.pack_table(*self._group_examples())
        return conditional.Conditional(
            table=table,
            tree=bounding_boxes.build_tree(table, self.examples.centres.shape[1]),
            network=network.pack_layers(self.layers),
            scaling=np.column_stack([self.mean, self.scale, np.log(self.scale)]),
            scored=np.array(self.scored, np.int64),
            appended=np.array(self.appended, np.int64),
            history=self.history,
            duration=self.duration,
            difference=self.difference,
        )

    def _group_examples(self) -> Examples:
        """Sort examples into groups. Zero-weight padding separates the wide background ones."""
        count = len(self.examples.centres)
        kept = count - self.background
        centres, widths = self.examples.centres[:kept], self.examples.widths[:kept]
        order = bounding_boxes.sort_spatially(centres, widths)
        order = np.pad(order, (0, pad_to_lanes(kept) - kept), "edge")
        order = np.append(order, np.arange(kept, count))
        ordered = Examples(*(part[order] for part in self.examples))
        ordered.log_weights[kept : pad_to_lanes(kept)] = LOG_ZERO
        return ordered

    @traceable
    def advance(
        self, table: Floats, rows: Ints, offsets: Ints, samples: Floats, scores: Floats
    ) -> None:
        call(self.advance_with_excess, table, rows, offsets, samples, scores, NO_EXCESS)

    @traceable
    def advance_with_excess(
        self,
        table: Floats,
        rows: Ints,
        offsets: Ints,
        samples: Floats,
        scores: Floats,
        excess: Floats,
    ) -> None:
        call(conditional.score_streams, self._kernel, table, rows, offsets, samples, scores, excess)

    @cached_property
    def _sampling_kernel(self) -> conditional.Conditional:
        """Without the background, which bounds outliers' scores but would corrupt a draw."""
        kept = Examples(*(part[: len(part) - self.background] for part in self.examples))
        variances = np.maximum(kept.deviations**2 - self.rounding**2, 1e-12)
        table = examples.pack_table(*kept._replace(deviations=np.sqrt(variances)))
        return self._kernel._replace(table=table)  # draws do not use the tree

    def _start_if_new(self, state: Floats) -> Floats:
        if state[:LAGS_START].view(HEADER)[0]["sample_count"]:
            return state
        state = np.append(np.zeros(LAGS_START), (self.opening - self.mean) / self.scale)
        state[:LAGS_START].view(HEADER)["sample_count"] = 1
        return state

    def draw(self, state: Floats, samples: Floats, generator: np.random.Generator) -> None:
        uniforms = generator.random((len(samples), 1 + len(self.scored)))
        normals = generator.standard_normal((len(samples), len(self.scored)))
        state, model = self._start_if_new(state), self._sampling_kernel
        conditional.draw_samples(model, state, self._grid, samples, uniforms, normals)

    def forecast(self, state: Floats, sample: Floats) -> Mixture:
        state, scored = self._start_if_new(state), self.scored
        zeros = np.zeros((1, 1 + len(scored))), np.zeros((1, len(scored)))
        samples = sample[None].copy()
        weights, parts = conditional.draw_samples(self._kernel, state, self._grid, samples, *zeros)
        means, deviations = parts.reshape(len(scored), 2, -1).transpose(1, 2, 0).astype(float)
        means += self.difference * state[: self._lags_end][-self.channels :][scored]
        covariances = (deviations * self.scale[scored])[..., None] ** 2 * np.eye(len(scored))
        means = self.mean[scored] + means * self.scale[scored]
        return build_mixture(weights.astype(float), means, covariances)

    def arrays(self) -> dict[str, NDArray[Any]]:
        arrays = {name: np.asarray(getattr(self, name)) for name in _FIELDS}
        arrays |= {name: np.array(getattr(self, name), np.int64) for name in _CHANNEL_FIELDS}
        arrays |= {f"layer{index}": layer for index, layer in enumerate(self.layers)}
        return arrays | {name: part.astype("f4") for name, part in self.examples._asdict().items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        count = sum(name.startswith("layer") for name in arrays)
        fields: dict[str, Any] = {name: arrays[name] for name in (*_FIELDS, *_CHANNEL_FIELDS)}
        return cls(
            layers=[arrays[f"layer{index}"] for index in range(count)],
            examples=Examples(*(arrays[name] for name in Examples._fields)),
            **fields,
        )


_FIELDS = "mean", "scale", "opening", "limits", "background", "rounding", "difference", "duration"
_CHANNEL_FIELDS = "given", "appended"


def _round_to_float32(name: str, values: ArrayLike) -> Floats:
    return validate_array(name, validate_array(name, values, 1e8).astype(np.float32), np.inf)
