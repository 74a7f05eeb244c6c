"""A brief target: a kernel density ratio over statistics of the whole event.

This is Ihler's method at the time scale of the event. kernels/brief/ defines the statistics and the
kernel.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from streamdet.arrays import Floats, Ints, Singles
from streamdet.errors import StreamdetError
from streamdet.io.batch import Batch
from streamdet.io.parts import nest, unnest
from streamdet.kernels.brief import peaks
from streamdet.kernels.brief.blocks import FILTER_COUNT, FILTER_ORDER, BlockParameters
from streamdet.kernels.brief.density import MAX_SQUARED_NORM, NORM_FLOOR, DensityParameters
from streamdet.kernels.jit.call_graph import call, traceable
from streamdet.kernels.simd.vectors import LANES, copy_aligned, pad_to_lanes
from streamdet.models.ar import AR
from streamdet.models.contract import Model
from streamdet.models.mixture import Mixture
from streamdet.models.regressions import validate_array

_MAX_BLOCK_COUNT, _MAX_LENGTH = 256, 2**24
_BANDWIDTH_RANGE = 0.02, 10.0  # within which the kernel stays in the range of float32
_MAX_MAGNITUDE = 1e100


class EventDensity(NamedTuple):
    """The fitted arrays, as a file holds them. `BlockParameters` describes the first ones."""

    block_size: int
    centres: Floats
    gains: Floats
    filters: Floats
    power_floors: Floats
    whitening: Floats
    bandwidth: float
    examples: Singles
    """(count, dimension): points of the target."""
    counterexamples: Singles
    """(count, dimension): points of everything else, with the common ones first for speed."""
    counterexample_weights: Floats
    lookahead: int
    """The blocks after a peak of the ratio that must be lower."""
    onset_lag: int
    """The samples from an occurrence's first sample to the one at which its peak is reported."""
    delay: int = 0
    """The part of `onset_lag` for which a peak waits, so that a longer target comes first."""


def pack_references(points: Singles, weights: Floats, indices: Ints | None = None) -> Singles:
    """The layout of `DensityParameters`. Only cross-validation needs `indices`."""
    norms = np.square(points, dtype=float).sum(1)
    extras = norms, (norms + NORM_FLOOR) ** -0.25, weights / weights.sum()
    rows = np.column_stack([points, *extras, np.zeros(len(points)) if indices is None else indices])
    padded = np.pad(rows.astype(np.float32), [(0, pad_to_lanes(len(rows)) - len(rows)), (0, 0)])
    return copy_aligned(padded.reshape(-1, LANES, rows.shape[1]).mT)


class BriefTarget(Model):
    """A target that the `brief` rule finds by its `density`.

    The density ratio is not a density of samples, so `score`, `sample` and `predict` are those of
    `dynamics`, an AR model of the target's examples.
    """

    kind = "brief"

    def __init__(self, dynamics: AR, density: EventDensity) -> None:
        super().__init__()
        self.dynamics, self.channels = dynamics, dynamics.channels
        self.memory, self.settling = dynamics.memory, dynamics.settling
        self.state_size = dynamics.state_size
        self.density = density = _validate_density(density, self.channels)
        block_count, dimension = len(density.whitening), density.examples.shape[1]
        self.window = density.block_size * block_count
        """The samples that one ratio depends on."""
        self.peak_state_size = peaks.get_state_size(self.channels, dimension, density.lookahead)
        self._parameters = (
            BlockParameters(density.block_size, block_count, *density[1:5]),
            DensityParameters(
                density.whitening,
                density.bandwidth**2,
                pack_references(density.examples, np.ones(len(density.examples))),
                pack_references(density.counterexamples, density.counterexample_weights),
            ),
            density.lookahead,
            density.delay,
        )

    def __repr__(self) -> str:
        return f"BriefTarget(window={self.window}, channels={self.channels})"

    @traceable
    def compute_peaks(self, table: Floats, batch: Batch, output: Floats) -> None:
        """Fill `output`, (T,), with the log ratio where a peak is confirmed, and zero elsewhere."""
        segments = batch.rows, batch.offsets, batch.samples
        call(peaks.compute_peaks, *self._parameters, table, *segments, output)

    def compute_ratios(self, recording: Floats, floor: float) -> Floats:
        """The log ratio, or `floor` if higher, of the window that ends at each whole block."""
        blocks, density, *_ = self._parameters
        statistics = peaks.extract_blocks(blocks, np.ascontiguousarray(recording))
        ends = np.arange(blocks.block_count, len(statistics[0]) + 1)
        return peaks.compute_held_out_ratios(density, statistics, ends, -1, floor)

    def advance(
        self, table: Floats, rows: Ints, offsets: Ints, samples: Floats, scores: Floats
    ) -> None:
        self.dynamics.advance(table, rows, offsets, samples, scores)

    def draw(self, state: Floats, samples: Floats, generator: np.random.Generator) -> None:
        self.dynamics.draw(state, samples, generator)

    def forecast(self, state: Floats, sample: Floats) -> Mixture:
        return self.dynamics.forecast(state, sample)

    def arrays(self) -> dict[str, NDArray[Any]]:
        arrays = {name: np.asarray(value) for name, value in self.density._asdict().items()}
        return arrays | nest("dynamics", self.dynamics.arrays())

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        values: list[Any] = [arrays[name] for name in EventDensity._fields]
        return cls(AR.from_arrays(unnest("dynamics", arrays)), EventDensity(*values))


def _validate_density(density: EventDensity, channel_count: int) -> EventDensity:
    """A copy with the types that the kernels take. Their loads are unchecked."""
    values: dict[str, Any] = {
        name: validate_array(name, value, _MAX_MAGNITUDE).copy()
        for name, value in density._asdict().items()
    }
    filter_count = FILTER_COUNT * bool(values["filters"].size)
    block_count = int(values["whitening"].size ** 0.5)
    dimension = channel_count * max(filter_count, 1) * block_count
    shapes = dict.fromkeys(values, ()) | {
        "centres": (channel_count,),
        "gains": (channel_count,),
        "filters": (channel_count, filter_count, FILTER_ORDER + 1),
        "power_floors": (channel_count, filter_count),
        "whitening": (block_count, block_count),
        "examples": (max(values["examples"].size // max(dimension, 1), 1), dimension),
        "counterexamples": (max(values["counterexample_weights"].size, 1), dimension),
        "counterexample_weights": (values["counterexample_weights"].size,),
    }
    for name, shape in shapes.items():
        if values[name].shape != shape:
            raise StreamdetError(f"{name} must have shape {shape}; got {values[name].shape}")
    for name, value, low, high in (
        ("the number of blocks", block_count, 1, _MAX_BLOCK_COUNT),
        ("block_size", values["block_size"], 1, _MAX_LENGTH),
        ("lookahead", values["lookahead"], 1, _MAX_BLOCK_COUNT),
        ("onset_lag", values["onset_lag"], 0, _MAX_LENGTH),
        ("delay", values["delay"], 0, _MAX_LENGTH),
        ("bandwidth", values["bandwidth"], *_BANDWIDTH_RANGE),
        ("counterexample_weights", values["counterexample_weights"], 1, _MAX_MAGNITUDE),
        ("power_floors", values["power_floors"], 1 / _MAX_MAGNITUDE, _MAX_MAGNITUDE),
        ("the first tap of filter 0", values["filters"][:, :1, 0], 1e-20, 1e20),
        ("|filters|", np.abs(values["filters"]), 0, 1e20),
        ("|examples|²", np.square(values["examples"]).sum(1), 0, MAX_SQUARED_NORM),
        ("|counterexamples|²", np.square(values["counterexamples"]).sum(1), 0, MAX_SQUARED_NORM),
    ):
        if not np.all((low <= value) & (value <= high)):
            raise StreamdetError(f"{name} must be from {low:g} to {high:g}")
    values |= {
        name: int(values[name]) for name in ("block_size", "lookahead", "onset_lag", "delay")
    }
    values |= {name: values[name].astype(np.float32) for name in ("examples", "counterexamples")}
    values["bandwidth"] = float(values["bandwidth"])
    return EventDensity(**values)
