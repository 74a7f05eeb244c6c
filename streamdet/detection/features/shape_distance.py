"""The distance to the nearest normal subsequence, for one channel whose waveform repeats.

Only detectors from version 1 files have this feature.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamdet.arrays import Floats
from streamdet.detection.episodes import Direction
from streamdet.detection.features.charts import Coefficients, NormalValues
from streamdet.detection.features.contract import Feature, FeatureInputs
from streamdet.errors import StreamdetError
from streamdet.kernels.features import shape_distance
from streamdet.kernels.features.shape_distance import BLOCK_SIZES, POINTS, SHAPE_STATE
from streamdet.kernels.jit.call_graph import call, traceable
from streamdet.kernels.jit.records import get_width
from streamdet.kernels.simd.vectors import LANES, copy_aligned, pad_to_lanes
from streamdet.models import Model
from streamdet.models.regressions import validate_array

_FLOOR_QUANTILE = 0.75  # of the normal distances; smaller ones are no evidence
_MIN_RANGE = 0.01  # from the floor to the ceiling
_SLOPE, _OFFSET = 30, -3  # nats: a usual shape ends an episode about as fast as a usual score


class ShapeDistance(Feature):
    """It has an output for each length of kernels/features/shape_distance.py.

    Parameters
    ----------
    references : (lengths, count, POINTS), the normal shapes.
    floors : (lengths,), the floor on a subsequence's deviation.
    """

    name = "shape-distance"
    test_kind = "distance"
    state_size = get_width(SHAPE_STATE)

    def __init__(self, background: Model, references: ArrayLike, floors: ArrayLike) -> None:
        super().__init__(background)
        self.references = validate_array("references", references, 1e3).astype(np.float32)
        self.floors = validate_array("floors", floors, 1e150).copy()
        lengths = len(BLOCK_SIZES)
        count = self.references.size // (lengths * POINTS)
        is_valid = self.references.shape == (lengths, count, POINTS) and count > 0
        is_valid &= self.floors.shape == (lengths,) and background.channels == 1
        if not is_valid or self.floors.min() < 1e-150:
            raise StreamdetError("the reference shapes, floors and channels do not fit together")
        self.outputs = dict.fromkeys(range(lengths))
        whole_groups = self.references[:, np.arange(pad_to_lanes(count)) % count]
        norms = np.square(whole_groups).sum(2, keepdims=True)
        rows = np.concatenate([2 * whole_groups, -norms], axis=2)
        self._packed = copy_aligned(rows.reshape(lengths, -1, LANES, POINTS + 1).mT)

    @classmethod
    def fit(cls, background: Model, recordings: Sequence[Floats]) -> Self:
        raise StreamdetError(f"{cls.name} cannot be learned; only version 1 files contain it")

    @traceable
    def advance(self, table: Floats, inputs: FeatureInputs, values: Floats) -> None:
        batch, kernel = inputs.batch, shape_distance.compute_shape_distances
        segments = batch.rows, batch.offsets, batch.samples, inputs.is_valid[-1]
        call(kernel, self._packed, self.floors, table, *segments, values)

    def design_charts(
        self, output: int, normal: Mapping[tuple[str, int], NormalValues]
    ) -> Iterable[Coefficients]:
        distances = normal[self.name, output].held_out
        floor = np.quantile(distances, _FLOOR_QUANTILE)
        yield floor, max(distances.max(), floor + _MIN_RANGE), _SLOPE, _OFFSET

    def describe_change(self, slope: float) -> tuple[str, Direction | None]:
        return "dynamics", None

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {"references": self.references, "floors": self.floors}
