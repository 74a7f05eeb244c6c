"""Score points against only those groups of examples that contribute significantly.

Each group of LANES examples has a bounding box, and so does each branch of groups. A box bounds
its examples' contribution to either sum. Boxes whose bounds are below a cutoff are skipped, and the
cutoff is lowered until the skipped bounds total less than 2^-11 of both sums.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from streamdet.arrays import Floats, Ints, Singles
from streamdet.kernels.hmm.emissions import LN2
from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.kde.bounding_boxes import BRANCH_SIZE, Tree, compute_bounds
from streamdet.kernels.kde.examples import POINT_STRIDE, score_group
from streamdet.kernels.simd import vectors as simd
from streamdet.kernels.simd.exponentials import add_exp2, bound_exp2, log2
from streamdet.kernels.simd.vectors import LANES, Vector, broadcast, broadcast32, load, store

MAX_POINTS = 64  # per call, so that their bit mask is one int64
_TOLERANCE = np.float32(2.0**-11)
_CUTOFFS = (-18.0, -24.0, -40.0, -70.0, -105.0)  # bits, relative to the highest group bound
_BRANCH_MARGIN = np.float32(8)  # lowers the cutoff for branches, whose highest bound is looser
_FLOOR = np.float32(-120)  # the minimum exponent of a term
_FLOOR_ERROR = np.float32(2.0**-92)  # exceeds all that _FLOOR adds to a sum
_MIN_SCALE = np.float32(-1e4)  # below it, rounding could put an example far above its bound
# `Search.sums` holds each point's log2 scale, then three arrays of one vector per point.
_SKIPPED, _GATES, _JOINTS, SUMS_SIZE = (MAX_POINTS * (1 + k * LANES) for k in range(4))


class Search(NamedTuple):
    """Scratch arrays."""

    sums: Singles  # of length SUMS_SIZE
    bounds: Singles  # per group and per branch, in whole vectors, plus one
    masks: Ints  # per point and branch, two bit masks of groups: those to add, and all selected


@inline
def score_points(
    table: Singles,
    tree: Tree,
    points: Singles,
    coordinates: int,
    channels: int,
    search: Search,
    scores: Floats,
    count: int,
) -> int:
    """Set log p(y | g) in nats for `count` complete points. `scores` needs whole vectors.

    Returns a bit mask of the points that are too far from the examples for pruning.
    """
    sums, size = search.sums, POINT_STRIDE * (coordinates + channels)
    for offset in range(0, count * LANES, LANES):
        store(sums, _GATES + offset, broadcast32(0))
        store(sums, _JOINTS + offset, broadcast32(0))
    for k in range(2 * count * tree.branch_count):
        search.masks[k] = 0
    pending = ~(-2 << (count - 1))
    for cutoff in _CUTOFFS:
        # All points go through each stage together, so that their latencies overlap.
        mask = pending
        while mask:
            t, mask = _pop_bit(mask)
            point = points[np.uint64(t * size) :]
            _select_groups(tree, point, coordinates, np.float32(cutoff), search, t)
        # The same call each time: constant sizes let LLVM keep a point in registers.
        if channels > 1 or coordinates > 5:
            _add_groups(table, tree, points, coordinates, channels, search, pending)
        elif coordinates == 5:
            _add_groups(table, tree, points, 5, 1, search, pending)
        elif coordinates == 4:
            _add_groups(table, tree, points, 4, 1, search, pending)
        elif coordinates == 3:
            _add_groups(table, tree, points, 3, 1, search, pending)
        elif coordinates == 2:
            _add_groups(table, tree, points, 2, 1, search, pending)
        else:
            _add_groups(table, tree, points, 1, 1, search, pending)
        pending &= ~_write_scores(sums, tree.log_peak, scores, count)
        if not pending:
            break
    return pending


@inline
def _pop_bit(bits: int) -> tuple[int, int]:
    """The index of the lowest set bit, and `bits` without it."""
    return trailing_zeros(bits), bits & (bits - 1)


@inline
def _select_groups(
    tree: Tree, point: Singles, coordinates: int, cutoff: np.float32, search: Search, t: int
) -> None:
    """Select the groups above `cutoff` for point `t`. Store its scale and its skipped bounds."""
    bounds, width = search.bounds, len(tree.groups) * LANES
    maxima, skipped, branch_cutoff = broadcast(_MIN_SCALE), broadcast32(0), np.float32(-np.inf)
    bounds[np.uint64(width)] = 0  # a single branch is always searched
    branches = width + len(tree.branches) * LANES
    if branches > width:
        end = branches - width
        branch_maxima = compute_bounds(tree.branches, 0, end, point, coordinates, bounds, width)
        highest = simd.reduce_max(branch_maxima)
        branch_cutoff = highest + cutoff - _BRANCH_MARGIN
        # No branch that a lower cutoff selects can then change the scale.
        maxima = simd.maximum(maxima, broadcast(highest + np.float32(_CUTOFFS[0])))
    for branch in range(tree.branch_count):
        if bounds[np.uint64(width + branch)] > branch_cutoff:
            start, end = branch * BRANCH_SIZE, min((branch + 1) * BRANCH_SIZE, width)
            group_maxima = compute_bounds(tree.groups, start, end, point, coordinates, bounds, 0)
            maxima = simd.maximum(maxima, group_maxima)
    scale = simd.reduce_max(maxima)
    for lane in range(width, branches, LANES):
        bits = load(bounds, lane)
        weights = _bound_weights(bits - broadcast(scale))
        skipped = skipped + simd.zero_if_greater(bits, broadcast(branch_cutoff), weights)
    for branch in range(tree.branch_count):
        if bounds[np.uint64(width + branch)] > branch_cutoff:
            start, selected = branch * BRANCH_SIZE, 0
            for lane in range(0, min(BRANCH_SIZE, width - start), LANES):
                bits = load(bounds, start + lane) - broadcast(scale)
                selected |= int(np.int64(simd.mask_greater(bits, broadcast(cutoff)))) << lane
                weights = _bound_weights(bits)
                skipped = skipped + simd.zero_if_greater(bits, broadcast(cutoff), weights)
            offset = np.uint64(2 * (t * tree.branch_count + branch))
            search.masks[offset] = selected & ~search.masks[offset + np.uint64(1)]
            search.masks[offset + np.uint64(1)] = selected
    search.sums[np.uint64(t)] = scale
    store(search.sums, _SKIPPED + t * LANES, skipped)


@inline
def _bound_weights(bits: Vector) -> Vector:
    return bound_exp2(simd.maximum(bits, broadcast(_FLOOR)))


@inline
def _add_groups(
    table: Singles,
    tree: Tree,
    points: Singles,
    coordinates: int,
    channels: int,
    search: Search,
    pending: int,
) -> None:
    """Add the newly selected groups to the sums of each pending point."""
    sums, floor, size = search.sums, broadcast(_FLOOR), POINT_STRIDE * (coordinates + channels)
    while pending:
        t, pending = _pop_bit(pending)
        point, scale = points[np.uint64(t * size) :], simd.load_broadcast(sums, t)
        joint_scale = scale + broadcast(tree.log_peak)
        gates, joints = load(sums, _GATES + t * LANES), load(sums, _JOINTS + t * LANES)
        for branch in range(tree.branch_count):
            mask = search.masks[np.uint64(2 * (t * tree.branch_count + branch))]
            while mask:
                bit, mask = _pop_bit(mask)
                group = branch * BRANCH_SIZE + bit
                gate, joint = score_group(table, group, point, coordinates, channels, False)
                gates = add_exp2(gates, simd.maximum(gate - scale, floor))
                joints = add_exp2(joints, simd.maximum(joint - joint_scale, floor))
        store(sums, _GATES + t * LANES, gates)
        store(sums, _JOINTS + t * LANES, joints)


@inline
def _write_scores(sums: Singles, log_peak: np.float32, scores: Floats, count: int) -> int:
    """Convert sums to scores. Returns a bit mask of the points that are within the tolerance."""
    done = 0
    for t in range(0, count, LANES):
        offset = t * LANES
        gates, joints = simd.sum_rows(sums, _GATES + offset), simd.sum_rows(sums, _JOINTS + offset)
        skipped = simd.sum_rows(sums, _SKIPPED + offset) + broadcast(_FLOOR_ERROR)
        accurate = simd.mask_greater(simd.minimum(gates, joints) * broadcast(_TOLERANCE), skipped)
        done |= int(np.int64(accurate)) << t
        bits = simd.to_float64(log2(joints / gates) + broadcast(log_peak))
        store(scores, t, bits * broadcast(LN2))
    return done
