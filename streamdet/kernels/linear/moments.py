"""Weighted first and second moments of windows of samples, without a design matrix.

Window t is the `size` values of a buffer from sample t on. In an array from `allocate_sums`, the
first `size` rows hold the upper triangle of the products, the second-last row the first-order
sums, and the last row starts with the total weight. Other entries are undefined.
"""

import numpy as np

from streamdet.arrays import Floats, Ints, Singles
from streamdet.kernels.jit.decorators import inline, kernel
from streamdet.kernels.simd import vectors as simd
from streamdet.kernels.simd.outer_products import FLOAT64_LANES, TILE_SIDE, accumulate_tile
from streamdet.kernels.simd.vectors import LANES, broadcast, fma, load

BLOCK_SIZE = 256  # windows that fit in the L1 cache together
SCRATCH_SIZE = (TILE_SIDE * TILE_SIDE + TILE_SIDE + 1) * FLOAT64_LANES  # for `add_dense`
EXTRA_ROWS = 5  # 3 of padding for groups of 4 rows, the first-order sums, and the weight


def allocate_sums(count: int, size: int) -> Floats:
    """Zeroed sums for `count` sets of windows."""
    rows, width = size + EXTRA_ROWS, simd.pad_to_lanes(size)
    return simd.allocate_aligned(count * rows * width).reshape(count, rows, width)


@inline
def add_sparse(buffer: Floats, offsets: Ints, weights: Floats, sums: Floats) -> None:
    """Add the windows at flat `offsets`. `buffer` needs LANES finite values of padding."""
    size, width = sums.shape[0] - EXTRA_ROWS, sums.shape[1]
    for row in range(0, size, 4):
        for column in range(row - row % LANES, size, LANES):
            a = b = c = d = first_order = broadcast(0.0)
            for k in range(len(offsets)):
                offset = offsets[k]
                weighted = load(buffer, offset + column) * simd.load_broadcast(weights, k)
                first_order = first_order + weighted
                a = fma(weighted, simd.load_broadcast(buffer, offset + row), a)
                b = fma(weighted, simd.load_broadcast(buffer, offset + row + 1), b)
                c = fma(weighted, simd.load_broadcast(buffer, offset + row + 2), c)
                d = fma(weighted, simd.load_broadcast(buffer, offset + row + 3), d)
            for k, products in enumerate((a, b, c, d)):
                simd.store_add(sums, (row + k) * width + column, products)
            if row == 0:
                simd.store_add(sums, (size + 3) * width + column, first_order)
    weight = 0.0
    for k in range(len(offsets)):
        weight += weights[k]
    sums[size + 4, 0] += weight


@inline
def add_dense(
    buffer: Floats, step: int, count: int, weights: Singles, width: int, tile: Floats, sums: Floats
) -> None:
    """Add window t to every set, with weights[t * width + set]. Each lane holds one set."""
    sets, size = len(sums), sums.shape[1] - EXTRA_ROWS
    for start in range(0, sets, FLOAT64_LANES):
        for row in range(0, size, TILE_SIDE):
            for column in range(row, size, TILE_SIDE):
                accumulate_tile(tile, weights[start:], buffer, count, width, step, row, column)
                for lane in range(min(FLOAT64_LANES, sets - start)):
                    total = sums[start + lane]
                    for i in range(min(TILE_SIDE, size - row)):
                        for j in range(min(TILE_SIDE, size - column)):
                            offset = (i * TILE_SIDE + j) * FLOAT64_LANES
                            total[row + i, column + j] += tile[offset + lane]
                        offset = (TILE_SIDE * TILE_SIDE + i) * FLOAT64_LANES
                        total[size + 3, row + i] += tile[offset + lane]
                    if column == 0:
                        total[size + 4, 0] += tile[SCRATCH_SIZE - FLOAT64_LANES + lane]


@inline
def is_dense_faster(sets: int, size: int, active_sets: float) -> bool:
    """Compare the cycles of `add_dense` and `add_sparse`, for `active_sets` per window."""
    tiles, vectors = -(-size // TILE_SIDE), -(-size // LANES)
    dense_cycles = -(-sets // FLOAT64_LANES) * tiles * (tiles + 1) * TILE_SIDE * (TILE_SIDE + 1) / 4
    return dense_cycles < 1.5 * sets + active_sets * 7 * -(-size // 4) * (vectors + 1) / 2


@kernel
def add_unweighted(buffer: Floats, offsets: Ints, sums: Floats) -> None:
    """Add the windows at flat `offsets`, each with weight 1."""
    ones = np.ones(BLOCK_SIZE)
    for start in range(0, len(offsets), BLOCK_SIZE):
        add_sparse(buffer, offsets[start : start + BLOCK_SIZE], ones, sums)


@kernel
def extract_moments(sums: Floats, channels: int, means: Floats, covariances: Floats) -> None:
    """Fill the moments of each set, with the newest sample first."""
    size = means.shape[1]
    for k in range(len(sums)):
        scale = 1 / max(sums[k, size + 4, 0], 1e-300)
        for i in range(size):
            row = size - channels - i + 2 * (i % channels)
            means[k, row] = sums[k, size + 3, i] * scale
            for start in range(0, i + 1, channels):
                for j in range(start, min(start + channels, i + 1)):
                    column = size - channels - 2 * start + j
                    value = sums[k, j, i] * scale - means[k, row] * means[k, column]
                    covariances[k, row, column] = covariances[k, column, row] = value
