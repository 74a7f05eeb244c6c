"""A bounded set of normal shapes. The distance to the nearest is a KDE's narrow limit.

A set is (groups, SHAPE_LENGTH + 1, GROUP_SIZE) float32: each coordinate, and then each reference's
age. An age is 0 for an empty slot, and otherwise counts the periods since the last match from
ACTIVE up. A new reference starts below ACTIVE, so that a change is not compared with itself.
"""

import math

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from streamdet.arrays import Floats, Singles
from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.jit.hints import is_unlikely, to_index
from streamdet.kernels.scales.blocks import SHAPE_LENGTH
from streamdet.kernels.simd import vectors as simd
from streamdet.kernels.simd.vectors import LANES, Vector, broadcast32, load

GROUP_SIZE = 16  # not LANES, so that saved state does not depend on the processor
GROUP_WIDTH = (SHAPE_LENGTH + 1) * GROUP_SIZE
NEW, ACTIVE = 1, 3
_AGES = SHAPE_LENGTH * GROUP_SIZE
_FAR = 1e30  # a squared distance, in radii
_MIN_RADIUS = 1e-37  # so that its inverse is within the range of float32


@inline
def find_nearest(
    references: Singles, point: Floats, radius: float, is_learning: bool
) -> tuple[float, bool]:
    """The root mean square distance to the nearest active reference, or 0 if it is within `radius`;
    and whether any reference, even a new one, is within `radius`."""
    radius = max(radius, _MIN_RADIUS)
    scale = broadcast32(1 / (radius * math.sqrt(SHAPE_LENGTH)))
    one, far, inactive = broadcast32(1.0), broadcast32(_FAR), broadcast32(ACTIVE - 0.5)
    nearest, covering = far, 0
    for group in range(0, len(references), GROUP_WIDTH):
        matches = 0  # a bit for each of the group: one branch for all is mispredicted less often
        for lane in range(0, GROUP_SIZE, LANES):
            squares = _compute_squares(references, group + lane, point, scale)
            ages, is_near = load(references, group + lane + _AGES), simd.mask_greater(one, squares)
            matches |= (is_near & simd.mask_greater(ages, inactive)) << lane
            covering |= is_near & simd.mask_greater(ages, broadcast32(0.0))
            nearest = simd.minimum(squares + simd.zero_if_greater(ages, inactive, far), nearest)
        if is_unlikely(matches == 0):
            continue
        if is_learning:
            references[to_index(group + _AGES + int(trailing_zeros(matches)))] = ACTIVE
        return 0.0, True
    return radius * math.sqrt(-simd.reduce_max(-nearest)), covering != 0


@inline
def _compute_squares(references: Singles, first: int, point: Floats, scale: Vector) -> Vector:
    """The squared distances from `point` to LANES references, after multiplying by `scale`."""
    even = odd = broadcast32(0.0)  # two sums, which need not wait for each other
    for k in range(SHAPE_LENGTH):
        difference = (broadcast32(point[k]) - load(references, first + k * GROUP_SIZE)) * scale
        even, odd = odd, simd.fma(difference, difference, even)
    return even + odd


@inline
def insert_reference(references: Singles, point: Floats) -> bool:
    """Fill an empty slot, or else replace the least recently matched reference and return True."""
    slot, oldest = 0, -1.0
    for group in range(0, len(references), GROUP_WIDTH):
        for k in range(group, group + GROUP_SIZE):
            slot_age = references[k + _AGES] or np.inf
            if slot_age > oldest:
                slot, oldest = k, slot_age
    for k in range(SHAPE_LENGTH):
        references[slot + k * GROUP_SIZE] = point[k]
    references[slot + _AGES] = NEW
    return oldest < np.inf


@inline
def age_references(references: Singles) -> None:
    for group in range(_AGES, len(references), GROUP_WIDTH):
        for k in range(group, group + GROUP_SIZE):
            references[k] += references[k] > 0
