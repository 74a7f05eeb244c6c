"""One step of the hidden-state recursion, in float32 lanes, for dense and sparse transitions alike.

    joint     = predicted * likelihoods
    predicted = (1 - leak) * (joint / sum(joint)) @ transitions + leak / states

The leak bounds `predicted` from below, and likelihoods are scaled to a maximum of 2^SCALE_BITS.
Together they keep every significant value inside the normal range of float32.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamdet.arrays import Floats, Ints, Singles
from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.simd import vectors as simd
from streamdet.kernels.simd.exponentials import exp2
from streamdet.kernels.simd.vectors import LANES, Vector, broadcast, broadcast32, fma, load, store

SCALE_BITS = 100
MIN_LEAK = 1e-15
MIN_PROBABILITY = 1e-30  # smaller transition probabilities are flushed to 0, to avoid denormals
_MIN_EXPONENT = -50
_SUM_START = 2.0**-100  # not 0, since denormal results are slow on many processors
_GATHER_COST = 6  # of a block with a source per lane, relative to a block with one source
_DENSE_FRACTION = 0.7  # of blocks in use, above which the dense layout is as fast
_ACCUMULATORS = 4  # independent sums, to hide the latency of each addition


class Transitions(NamedTuple):
    """A block-sparse transition matrix. A block is one source by one or two destination vectors.

    Blocks starts[g] to starts[g + 1] lead to destination group g. In the gather layout, each lane
    of a block has its own source. In the dense layout, `sources` is empty.
    """

    starts: NDArray[np.uint32]
    sources: NDArray[np.uint16]
    blocks: Singles
    floor: np.float32


def pack_sparse(
    sources: Ints, destinations: Ints, probabilities: Floats, states: int, leak: float
) -> tuple[Transitions, Ints]:
    """The block-sparse layout, and the flat offset of each transition within its `blocks`."""
    occupied = np.zeros((simd.pad_to_lanes(states) // LANES, states), bool)
    occupied[destinations // LANES, sources] = True
    span = LANES
    # A block costs a load for each vector, and one for its source's probability.
    if len(occupied) % 2 == 0:
        paired = occupied[::2] | occupied[1::2]
        if 3 * paired.sum() < 2 * occupied.sum():
            occupied, span = paired, 2 * LANES
    groups, lanes = np.divmod(destinations, span)
    sizes = -(-occupied.sum(1) // _ACCUMULATORS) * _ACCUMULATORS
    starts = np.concatenate([[0], np.cumsum(sizes)])
    slots = starts[groups] + np.cumsum(occupied, 1, np.int32)[groups, sources] - 1
    block_sources = np.zeros(starts[-1], np.uint16)
    block_sources[slots] = sources
    blocks = np.zeros((starts[-1], span), np.float32)
    blocks[slots, lanes] = _apply_leak(probabilities, leak)
    floor = np.float32(leak / states)
    packed = Transitions(starts.astype(np.uint32), block_sources, simd.copy_aligned(blocks), floor)
    return packed, slots * span + lanes


def pack_fastest(
    sources: Ints, destinations: Ints, probabilities: Floats, states: int, leak: float
) -> Transitions:
    """The fastest layout for the forward filter. States should be sorted by in-degree."""
    block_count = len(np.unique(destinations // LANES * states + sources))
    max_sparse_blocks = _DENSE_FRACTION * states * simd.pad_to_lanes(states) / LANES
    if states <= 2 * LANES or block_count > max_sparse_blocks:
        return _pack_dense(sources, destinations, probabilities, states, leak)
    in_degrees = np.bincount(destinations, minlength=simd.pad_to_lanes(states))
    starts = np.concatenate([[0], np.cumsum(in_degrees.reshape(-1, LANES).max(1))])
    groups, lanes = np.divmod(destinations, LANES)
    if block_count < _GATHER_COST * starts[-1]:
        return pack_sparse(sources, destinations, probabilities, states, leak)[0]
    ranks = np.argsort(np.argsort(destinations, kind="stable"))
    slots = starts[groups] + ranks - (np.cumsum(in_degrees) - in_degrees)[destinations]
    lane_sources = np.zeros((starts[-1], LANES), np.uint16)
    blocks = np.zeros(lane_sources.shape, np.float32)
    lane_sources[slots, lanes], blocks[slots, lanes] = sources, _apply_leak(probabilities, leak)
    floor = np.float32(leak / states)
    blocks = simd.copy_aligned(blocks)
    return Transitions(starts.astype(np.uint32), lane_sources.ravel(), blocks, floor)


def _pack_dense(
    sources: Ints, destinations: Ints, probabilities: Floats, states: int, leak: float
) -> Transitions:
    """One tile for `multiply_tile` per pair of source and destination vectors."""
    vectors = simd.pad_to_lanes(states) // LANES
    tiles = np.zeros((vectors, vectors, LANES, LANES), np.float32)
    groups, lanes = np.divmod(destinations, LANES)
    source_groups, source_lanes = np.divmod(sources, LANES)
    rows = source_lanes & ~3 | lanes & 3
    tiles[groups, source_groups, lanes ^ source_lanes, rows] = _apply_leak(probabilities, leak)
    starts, blocks = np.zeros(vectors + 1, np.uint32), simd.copy_aligned(tiles.reshape(-1, LANES))
    return Transitions(starts, np.zeros(0, np.uint16), blocks, np.float32(leak / states))


def _apply_leak(probabilities: Floats, leak: float) -> Floats:
    return np.where(probabilities > MIN_PROBABILITY, (1 - leak) * probabilities, 0)


@inline
def get_span(transitions: Transitions) -> int:
    """The number of destinations per source: 1 in the gather layout, 0 in the dense layout."""
    if len(transitions.sources) == 0:
        return 0
    return 1 if len(transitions.sources) > len(transitions.blocks) else transitions.blocks.shape[1]


@inline
def get_padded_states(transitions: Transitions) -> int:
    """The number of states, padded to whole vectors."""
    return int(transitions.blocks.shape[1] * (len(transitions.starts) - 1))


@inline
def exponentiate(logs: Floats, offset: int, width: int, out: Singles, out_offset: int) -> float:
    """Convert `width` log2 densities to likelihoods times 2^(SCALE_BITS - max). Returns max."""
    maxima = load(logs, offset)
    for lane in range(LANES, width, LANES):
        maxima = simd.maximum(maxima, load(logs, offset + lane))
    max_log: float = simd.reduce_max(maxima)
    for lane in range(0, width, LANES):
        relative = simd.to_float32(load(logs, offset + lane) - broadcast(max_log))
        exponent = simd.maximum(relative + broadcast32(SCALE_BITS), broadcast32(_MIN_EXPONENT))
        store(out, out_offset + lane, exp2(exponent))
    return max_log


@inline
def compute_joint(
    predicted: Singles, likelihoods: Singles, offset: int, width: int, joint: Singles
) -> np.float32:
    """Fill `joint`, and return its sum: the evidence."""
    sums = broadcast32(0)
    for lane in range(0, width, LANES):
        terms = load(predicted, lane) * load(likelihoods, offset + lane)
        store(joint, lane, terms)
        sums = sums + terms
    evidence: np.float32 = simd.reduce_sum(sums)
    return evidence


@inline
def propagate(
    matrix: Transitions, joint: Singles, evidence: np.float32, width: int, span: int, out: Singles
) -> None:
    """Fill `out` with the prediction. `span` is `get_span(matrix)`, passed to be a constant."""
    starts, sources, blocks, floor = matrix
    # Normalising after the product lets the division overlap with it.
    scale, leaked = broadcast(np.float32(1) / evidence), broadcast(floor)
    if span == 0:
        for lane in range(0, width, LANES):
            sums = initial = broadcast32(_SUM_START)
            for source in range(0, width, LANES):
                vector, offset = load(joint, source), lane * width + source * LANES
                sums = sums + simd.multiply_tile(vector, blocks, offset, initial, LANES)
            store(out, lane, fma(sums, scale, leaked))
        return
    lane, group = 0, np.uint64(0)
    while span == 1 and lane < width:
        sums = broadcast32(_SUM_START)
        for k in range(np.int64(starts[group]), np.int64(starts[group + np.uint64(1)])):
            sums = fma(simd.gather(joint, sources, k * LANES), load(blocks, k * LANES), sums)
        store(out, lane, fma(sums, scale, leaked))
        lane, group = lane + LANES, group + np.uint64(1)
    while lane < width:
        initial = broadcast32(_SUM_START)
        a = b = c = d = (initial, initial)
        block, end = np.int64(starts[group]), np.int64(starts[group + np.uint64(1)])
        while block < end:
            a = _add_block(matrix, joint, block, span, a)
            b = _add_block(matrix, joint, block + 1, span, b)
            c = _add_block(matrix, joint, block + 2, span, c)
            d = _add_block(matrix, joint, block + 3, span, d)
            block += _ACCUMULATORS
        store(out, lane, fma((a[0] + b[0]) + (c[0] + d[0]), scale, leaked))
        if span > LANES:
            store(out, lane + LANES, fma((a[1] + b[1]) + (c[1] + d[1]), scale, leaked))
        lane, group = lane + span, group + np.uint64(1)


@inline
def step_in_registers(
    transitions: Transitions, low: Vector, high: Vector, lanes: int
) -> tuple[Vector, Vector, Vector]:
    """The prediction and the evidence, from a joint of `lanes` lanes, a constant 2^k."""
    blocks, size = transitions.blocks, LANES * LANES
    initial, leaked = broadcast32(_SUM_START), broadcast(transitions.floor)
    evidence = simd.all_reduce_sum(low + high if lanes > LANES else low, lanes)
    scale, out_low = broadcast32(1) / evidence, simd.multiply_tile(low, blocks, 0, initial, lanes)
    if lanes <= LANES:
        return fma(out_low, scale, leaked), high, evidence
    out_low = out_low + simd.multiply_tile(high, blocks, size, initial, lanes)
    out_high = simd.multiply_tile(low, blocks, 2 * size, initial, lanes)
    out_high = out_high + simd.multiply_tile(high, blocks, 3 * size, initial, lanes)
    return fma(out_low, scale, leaked), fma(out_high, scale, leaked), evidence


@inline
def _add_block(
    matrix: Transitions, joint: Singles, block: np.int64, span: int, sums: tuple[Vector, Vector]
) -> tuple[Vector, Vector]:
    # Unsigned indices avoid numba's check for negative indices.
    probability = simd.load_broadcast(joint, np.int64(matrix.sources[np.uint64(block)]))
    low = fma(probability, load(matrix.blocks, block * span), sums[0])
    if span == LANES:
        return low, sums[1]
    return low, fma(probability, load(matrix.blocks, block * span + LANES), sums[1])
