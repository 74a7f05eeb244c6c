"""A tree of bounding boxes over a KDE's examples. Each box bounds its examples' densities."""

from typing import NamedTuple

import numpy as np

from streamdet.arrays import Floats, Ints, Singles
from streamdet.kernels.hmm.emissions import LOG_ZERO
from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.kde.examples import POINT_STRIDE
from streamdet.kernels.simd import vectors as simd
from streamdet.kernels.simd.vectors import LANES, Vector, broadcast32, fma, load, store

BRANCH_SIZE = 64  # groups per branch, so that their bit mask is one int64
_WIDTH_WEIGHT = 8  # of the mean log width in the k-d tree, relative to a standardised centre


class Tree(NamedTuple):
    """Boxes are (vectors of boxes, fields, LANES).

    The first field bounds the sum of the gates, and that of the joint densities less `log_peak`, in
    bits. Then each coordinate has its minimum centre, maximum centre and minimum precision.
    """

    groups: Singles
    branches: Singles  # empty if there is only one
    branch_count: int
    log_peak: np.float32  # the median over examples of the output kernels' log2 peak density


def sort_spatially(centres: Floats, widths: Floats) -> Ints:
    """An order for the examples: the leaves of a k-d tree on their centres and widths."""
    logs = np.log(widths)
    keys = np.column_stack([centres / np.median(widths, axis=0), _WIDTH_WEIGHT * logs.mean(1)])

    def sort_subtree(indices: Ints) -> Ints:
        if len(indices) <= LANES:
            return indices
        axis = np.argmax(keys[indices].std(0))
        indices = indices[np.argsort(keys[indices, axis], kind="stable")]
        unit = BRANCH_SIZE * LANES if len(indices) > BRANCH_SIZE * LANES else LANES
        half = -(-(len(indices) // 2) // unit) * unit
        return np.concatenate([sort_subtree(indices[:half]), sort_subtree(indices[half:])])

    return sort_subtree(np.arange(len(centres)))


def build_tree(table: Singles, coordinates: int) -> Tree:
    rows = table.mT.reshape(-1, table.shape[1]).astype(float)
    is_example = rows[:, 0] > LOG_ZERO / 2
    log_peaks = rows[:, 1 + 2 * coordinates + 2 :: 3 + coordinates].sum(1)
    log_peak = np.float32(np.median(log_peaks[is_example]))
    maxima = rows[:, 0] + np.maximum(log_peaks - log_peak, 0)
    centres, precisions = (rows[:, first : 1 + 2 * coordinates : 2] for first in (1, 2))
    sides = np.stack([centres, -centres, precisions], 2)
    sides[~is_example] = np.inf

    def build_boxes(size: int) -> Singles:
        starts = np.arange(0, len(rows), size)
        fields = np.zeros((simd.pad_to_lanes(len(starts)), 1 + 3 * coordinates), np.float32)
        fields[:, 0] = LOG_ZERO
        fields[: len(starts), 0] = np.logaddexp2.reduceat(maxima, starts)
        bounds = np.minimum.reduceat(sides, starts) * [1, -1, 1]
        fields[: len(starts), 1:] = bounds.reshape(len(starts), -1)
        return simd.copy_aligned(fields.reshape(-1, LANES, fields.shape[1]).mT)

    groups, count = build_boxes(LANES), -(-len(table) // BRANCH_SIZE)
    branches = build_boxes(BRANCH_SIZE * LANES) if count > 1 else groups[:0]
    return Tree(groups, branches, count, log_peak)


@inline
def compute_bounds(
    boxes: Singles,
    start: int,
    end: int,
    point: Singles,
    coordinates: int,
    out: Singles,
    out_start: int,
) -> Vector:
    """Store the bounds of boxes `start` to `end` at out[out_start + box]. Returns lane maxima."""
    maxima = broadcast32(LOG_ZERO)
    for lane in range(start, end, LANES):
        offset = lane * (1 + 3 * coordinates)
        bits = load(boxes, offset)
        for k in range(coordinates):
            field = offset + (1 + 3 * k) * LANES
            value = simd.load_broadcast(point, POINT_STRIDE * k)
            nearest = simd.clamp(value, load(boxes, field), load(boxes, field + LANES))
            z = (value - nearest) * load(boxes, field + 2 * LANES)
            bits = fma(-z, z, bits)
        store(out, out_start + lane, bits)
        maxima = simd.maximum(maxima, bits)
    return maxima
