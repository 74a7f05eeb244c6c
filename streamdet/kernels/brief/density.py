"""The log ratio of two kernel density estimates, at one window of block statistics.

Each series of a window is multiplied by a whitening matrix. The resulting point z is compressed to
z / (|z|² + NORM_FLOOR)^¼, so that amplitude counts for less than shape. The kernel is Student's,
(bandwidth² + distance²)^-8, whose tails give a ratio near 1 to a window unlike every reference.

The directions that missing blocks span are projected out of the point and of every reference, which
marginalises them.
"""

import math
from typing import NamedTuple

import numpy as np

from streamdet.arrays import Bools, Floats, Ints, Singles
from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.simd.vectors import (
    LANES,
    broadcast32,
    fma,
    load,
    load_broadcast,
    maximum,
    reduce_sum,
    sqrt,
    zero_if_greater,
)

NORM_FLOOR = 0.01  # a typical example has |z| = 1
MAX_SQUARED_NORM = 1e6  # a larger point is unlike every reference, and the kernel would underflow
EXTRA_ROWS = 4  # of a group of references, after the coordinates: |z|², compression, weight, index
_MIN_OBSERVED_FRACTION = 1 / 4
_RANK_TOLERANCE = 1e-12


class DensityParameters(NamedTuple):
    """References are (groups, dimension + EXTRA_ROWS, LANES). Each set's weights sum to 1."""

    whitening: Floats  # (blocks, blocks): row k is the image of block k
    squared_bandwidth: float
    examples: Singles
    counterexamples: Singles


class Workspace(NamedTuple):
    exact_point: Floats
    point: Singles
    basis: Floats  # (dimension, blocks): orthonormal directions, each within one series
    basis_offsets: Ints  # the first coordinate of each direction's series
    is_whole_series: Bools  # for each direction, whether it stands for all of its series


@inline
def compute_point(
    whitening: Floats, values: Floats, is_observed: Floats, workspace: Workspace
) -> int:
    """Fill `workspace`. Returns the number of missing directions, or -1 if too little arrived."""
    point, basis, size = workspace.exact_point, workspace.basis, len(whitening)
    missing_count = direction_count = 0
    for k in range(len(point)):
        point[k], missing_count = 0.0, missing_count + (is_observed[k] == 0)
    if missing_count > (1 - _MIN_OBSERVED_FRACTION) * len(point):
        return -1
    for offset in range(0, len(point), size):
        series, first_direction = point[offset : offset + size], direction_count
        observed_count = 0.0
        for block in range(size):
            value, row = values[offset + block], whitening[block]
            observed_count += is_observed[offset + block]
            for k in range(size):
                series[k] += value * row[k]
        if observed_count == 0:
            workspace.basis_offsets[direction_count] = offset
            workspace.is_whole_series[direction_count] = True
            direction_count += 1
            continue
        for block in range(size if missing_count else 0):
            if not is_observed[offset + block] and _extend_basis(
                basis, first_direction, direction_count, whitening[block]
            ):
                _remove_direction(series, basis[direction_count])
                workspace.basis_offsets[direction_count] = offset
                workspace.is_whole_series[direction_count] = False
                direction_count += 1
    for k in range(len(point)):
        workspace.point[k] = point[k]
    return direction_count


@inline
def _compute_dot(first: Floats, second: Floats) -> float:
    total = 0.0
    for k in range(len(first)):
        total += first[k] * second[k]
    return total


@inline
def _remove_direction(vector: Floats, direction: Floats) -> None:
    component = _compute_dot(vector, direction)
    for k in range(len(vector)):
        vector[k] -= component * direction[k]


@inline
def _extend_basis(basis: Floats, first: int, end: int, vector: Floats) -> bool:
    """Gram-Schmidt against basis[first:end], into basis[end]. False if nothing is left."""
    direction = basis[end]
    for k in range(len(vector)):
        direction[k] = vector[k]
    for earlier in range(first, end):
        _remove_direction(direction, basis[earlier])
    squared_norm = _compute_dot(direction, direction)
    if squared_norm <= _RANK_TOLERANCE * _compute_dot(vector, vector):
        return False
    scale = 1 / math.sqrt(squared_norm)
    for k in range(len(vector)):
        direction[k] *= scale
    return True


@inline
def compute_log_ratio(
    parameters: DensityParameters,
    workspace: Workspace,
    direction_count: int,
    floor: float,
    excluded: tuple[float, float],
) -> float:
    """The log ratio at the workspace's point, or `floor` if that is higher.

    References whose index lies in the closed interval `excluded` are left out.
    """
    squared_norm = 0.0
    for value in workspace.point:
        squared_norm += float(value) ** 2
    if direction_count < 0 or not squared_norm < MAX_SQUARED_NORM:
        return floor
    query = parameters.squared_bandwidth, squared_norm, direction_count, excluded
    numerator = _sum_kernels(parameters.examples, workspace, query, np.inf)
    limit = numerator * math.exp(-floor)
    denominator = _sum_kernels(parameters.counterexamples, workspace, query, limit)
    return math.log(numerator / denominator) if 0 < denominator < limit else floor


@inline
def _sum_kernels(
    references: Singles,
    workspace: Workspace,
    query: tuple[float, float, int, tuple[float, float]],
    limit: float,
) -> float:
    """The density, or a partial sum as soon as one reaches `limit`."""
    squared_bandwidth, squared_norm, direction_count, (first_excluded, last_excluded) = query
    point, basis, zero, one = workspace.point, workspace.basis, broadcast32(0), broadcast32(1)
    dimension, compression = len(point), 1 / math.sqrt(math.sqrt(squared_norm + NORM_FLOOR))
    own_term, cross_factor = (
        broadcast32(squared_norm * compression**2),
        broadcast32(2 * compression),
    )
    total = 0.0
    for group in range(0, references.size, (dimension + EXTRA_ROWS) * LANES):
        even = odd = zero
        for k in range(0, dimension - 1, 2):
            offset = group + k * LANES
            even = fma(load_broadcast(point, k), load(references, offset), even)
            odd = fma(load_broadcast(point, k + 1), load(references, offset + LANES), odd)
        extras = group + dimension * LANES
        if dimension % 2:
            even = fma(load_broadcast(point, dimension - 1), load(references, extras - LANES), even)
        norms, compressions = load(references, extras), load(references, extras + LANES)
        for direction in range(direction_count):
            components, offset = zero, group + workspace.basis_offsets[direction] * LANES
            for k in range(basis.shape[1]):
                coordinates = load(references, offset + k * LANES)
                if workspace.is_whole_series[direction]:
                    norms = norms - coordinates * coordinates
                else:
                    components = fma(broadcast32(basis[direction, k]), coordinates, components)
            norms = maximum(norms - components * components, zero)
        if direction_count:
            compressions = one / sqrt(sqrt(norms + broadcast32(NORM_FLOOR)))
        distances = fma(compressions, compressions * norms - cross_factor * (even + odd), own_term)
        kernels = one / (maximum(distances, zero) + broadcast32(squared_bandwidth))
        for _ in range(3):
            kernels = kernels * kernels
        kernels = kernels * load(references, extras + 2 * LANES)
        if first_excluded <= last_excluded:
            indices = load(references, extras + 3 * LANES)
            before = zero_if_greater(indices, broadcast32(first_excluded - 1), kernels)
            kernels = before + zero_if_greater(broadcast32(last_excluded + 1), indices, kernels)
        total += reduce_sum(kernels)
        if total >= limit:
            break
    return total
