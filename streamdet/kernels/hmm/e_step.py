"""The E step of Baum-Welch. The backward pass is the forward recursion on reversed transitions.

The passes are independent, so one loop runs both and each hides the other's latency.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamdet.arrays import Floats, Ints, Singles
from streamdet.kernels.hmm import recursion
from streamdet.kernels.hmm.emissions import LN2, TILE_SAMPLES, WhiteningFilters, score_block
from streamdet.kernels.hmm.recursion import SCALE_BITS, Transitions, exponentiate, step_in_registers
from streamdet.kernels.jit.decorators import inline, kernel
from streamdet.kernels.linear import moments
from streamdet.kernels.simd import vectors as simd
from streamdet.kernels.simd.exponentials import log2
from streamdet.kernels.simd.vectors import LANES, broadcast, broadcast32, fma, load, store

_NEGLIGIBLE = np.float32(1e-5)  # a state with a lower posterior may skip a sample's moments
_MIN_FACTOR = np.float32(1e-18)  # the product of two is still a normal float32
_MAX_REGISTER_STATES = 2 * LANES  # the limit of `step_in_registers`
_CACHED_VALUES = 4096  # per array, so that two arrays fit in the L1 cache


class Layout(NamedTuple):
    """The block structure of the forward and reversed transitions. See `Transitions`."""

    edges: Ints
    """Per transition: its source, its destination, and its flat offsets in the forward blocks,
    the reversed blocks and the pair sums, whose layout `starts` and `sources` give."""
    sizes: Ints
    """The count and span of the forward blocks, then those of the reversed blocks."""
    starts: NDArray[np.uint32]
    sources: NDArray[np.uint16]
    back_starts: NDArray[np.uint32]
    back_sources: NDArray[np.uint16]


class _Messages(NamedTuple):
    """The arrays of one run: (samples, width), or (samples,) for the evidences."""

    likelihoods: Singles
    alpha: Singles  # each state's probability given the earlier samples
    beta: Singles  # proportional to the likelihood of the later samples
    evidence: Singles
    back_evidence: Singles


def build_layout(matrix: Floats) -> Layout:
    if len(matrix) <= _MAX_REGISTER_STATES:
        return _build_dense_layout(len(matrix))
    return _build_sparse_layout(*matrix.nonzero(), states=len(matrix))


def _build_sparse_layout(sources: Ints, destinations: Ints, *, states: int) -> Layout:
    ones = np.ones(len(sources))
    forward, offsets = recursion.pack_sparse(sources, destinations, ones, states, 0.0)
    back, back_offsets = recursion.pack_sparse(destinations, sources, ones, states, 0.0)
    edges = np.column_stack([sources, destinations, offsets, back_offsets, offsets])
    sizes = np.array(forward.blocks.shape + back.blocks.shape)
    return Layout(edges, sizes, *forward[:2], *back[:2])


@functools.cache
def _build_dense_layout(states: int) -> Layout:
    """The layout of any matrix with this many states, for `step_in_registers`."""
    sources, destinations = np.divmod(np.arange(states**2), states)
    layout = _build_sparse_layout(sources, destinations, states=states)
    edge_ids = np.arange(1.0, states**2 + 1)
    for direction, endpoints in enumerate([(sources, destinations), (destinations, sources)]):
        blocks = recursion.pack_fastest(*endpoints, edge_ids, states, 0.0).blocks
        layout.edges[:, 2 + direction] = np.argsort(blocks, axis=None)[-len(edge_ids) :]
        layout.sizes[2 * direction] = blocks.size // layout.sizes[2 * direction + 1]
    return layout


@kernel
def run_e_step(
    weights: Floats,
    log_peaks: Floats,
    matrix: Floats,
    leak: float,
    edges: Ints,
    sizes: Ints,
    starts: NDArray[np.uint32],
    sources: NDArray[np.uint16],
    back_starts: NDArray[np.uint32],
    back_sources: NDArray[np.uint16],
    buffer: Floats,
    runs: Ints,
    counts: Floats,
    sums: Floats,
) -> float:
    """The log-likelihood of `runs` of windows, (start, end), each from a uniform initial state.

    Unless they are empty, adds the expected transition counts to `counts` and each state's moments
    to `sums`. The filters and `Layout` are passed unpacked, since numba unboxes tuples slowly.
    """
    filters, states, width = WhiteningFilters(weights, log_peaks), len(matrix), len(log_peaks)
    max_length = 0
    for k in range(len(runs)):
        max_length = max(max_length, runs[k, 1] - runs[k, 0])
    rows = max_length - max_length % LANES + 2 * LANES
    size, back_size, area = sizes[0] * sizes[1], sizes[2] * sizes[3], rows * width
    logs_start = moments.BLOCK_SIZE + moments.SCRATCH_SIZE
    doubles_size = logs_start + (LANES + TILE_SAMPLES) * width
    doubles = simd.align_buffer(np.empty(simd.ALIGNMENT_PADDING + doubles_size))
    logs, offsets = doubles[logs_start:], np.empty(moments.BLOCK_SIZE, np.int64)
    singles_size = 2 * size + back_size + 3 * area + 2 * rows
    singles = simd.align_buffer(np.empty(simd.ALIGNMENT_PADDING + singles_size, np.float32))
    for k in range(2 * size + back_size):
        singles[k] = 0
    pairs, blocks, pool = singles[:size], singles[size:], singles[2 * size + back_size :]
    for k in range(len(edges)):
        probability = (1 - leak) * matrix[edges[k, 0], edges[k, 1]]
        probability *= probability > recursion.MIN_PROBABILITY
        blocks[edges[k, 2]] = blocks[size + edges[k, 3]] = probability
    floor = np.float32(leak / states)
    forward = Transitions(starts, sources, blocks[:size].reshape((sizes[0], sizes[1])), floor)
    reverse = blocks[size : size + back_size].reshape((sizes[2], sizes[3]))
    back = Transitions(back_starts, back_sources, reverse, floor)
    run = _Messages(pool, pool[area:], pool[2 * area :], pool[3 * area :], pool[3 * area + rows :])

    bits, channels = 0.0, weights.shape[1]
    for k in range(len(runs)):
        start, count = runs[k, 0], runs[k, 1] - runs[k, 0]
        for block in range(0, count, LANES):
            block_size = min(LANES, count - block)
            score_block(filters, buffer, start + block, block_size, logs)
            for t in range(block_size):
                bits += exponentiate(logs, t * width, width, run.likelihoods, (block + t) * width)
        _run_forward_backward(forward, back, run, count, states, len(sums) > 0)
        bits += _sum_logs(run.evidence, count)
        if len(sums):
            _compute_posteriors(run, count, width)
            _count_pairs(forward, run, count - 1, width, pairs)
            for edge in range(len(edges)):
                edge_count = pairs[edges[edge, 4]] * np.float64(blocks[edges[edge, 2]])
                counts[edges[edge, 0], edges[edge, 1]] += edge_count
                pairs[edges[edge, 4]] = 0
            run_buffer = buffer[start * channels :]
            _add_moments(run_buffer, channels, count, run.beta, width, offsets, doubles, sums)
    return bits * LN2


@inline
def _run_forward_backward(
    forward: Transitions, back: Transitions, run: _Messages, count: int, states: int, smooth: bool
) -> None:
    """Fill `alpha` and its evidence. `beta` and its evidence are valid only if `smooth`."""
    likelihoods, alpha, beta, evidence, back_evidence = run
    width = (states + LANES - 1) // LANES * LANES
    for lane in range(0, width, LANES):
        store(alpha, lane, broadcast32(1 / states))
        store(beta, (count - 1) * width + lane, broadcast32(1 / states))
    if states <= 4:
        _run_in_registers(forward, back, run, count, 4)
    elif states <= LANES:
        _run_in_registers(forward, back, run, count, LANES)
    elif states <= _MAX_REGISTER_STATES:
        _run_in_registers(forward, back, run, count, _MAX_REGISTER_STATES)
    else:
        joint = likelihoods[count * width :]
        for direction in range(1 + smooth):
            transitions = back if direction else forward
            messages, totals = (beta, back_evidence) if direction else (alpha, evidence)
            span = transitions.blocks.shape[1]
            for k in range(count - direction):
                t, next_t = (count - 1 - k, count - 2 - k) if direction else (k, k + 1)
                message, next_message = messages[t * width :], messages[next_t * width :]
                totals[t] = recursion.compute_joint(message, likelihoods, t * width, width, joint)
                recursion.propagate(transitions, joint, totals[t], width, span, next_message)


@inline
def _run_in_registers(
    forward: Transitions, back: Transitions, run: _Messages, count: int, lanes: int
) -> None:
    likelihoods, alpha, beta, evidence, back_evidence = run
    width = max(lanes, LANES)
    high_start = width - LANES
    low = high = back_low = back_high = load(alpha, 0)
    for t in range(count):
        offset, back_offset = t * width, (count - 1 - t) * width
        store(alpha, offset + high_start, high)
        store(alpha, offset, low)
        store(beta, back_offset + high_start, back_high)
        store(beta, back_offset, back_low)
        low, high = low * load(likelihoods, offset), high * load(likelihoods, offset + high_start)
        low, high, total = step_in_registers(forward, low, high, lanes)
        back_low = back_low * load(likelihoods, back_offset)
        back_high = back_high * load(likelihoods, back_offset + high_start)
        back_low, back_high, back_total = step_in_registers(back, back_low, back_high, lanes)
        evidence[np.uint64(t)] = simd.extract_first_lane(total)
        back_evidence[np.uint64(count - 1 - t)] = simd.extract_first_lane(back_total)


@inline
def _sum_logs(evidence: Singles, count: int) -> float:
    store(evidence, count, broadcast32(2.0**SCALE_BITS))
    sums = broadcast(0.0)
    for t in range(0, count, LANES):
        sums = sums + simd.to_float64(log2(load(evidence, t) * broadcast32(2.0**-SCALE_BITS)))
    return simd.reduce_sum(sums)  # type: ignore[no-any-return]


@inline
def _compute_posteriors(run: _Messages, count: int, width: int) -> None:
    """Leave the filtered probabilities in `alpha`, and the smoothed ones in `beta`.

    `likelihoods` receives the arrival factors: alpha[t, i] * transitions[i, j] * arrivals[t, j] is
    the posterior probability of a transition from i to j.
    """
    likelihoods, alpha, beta, evidence, back_evidence = run
    floor = broadcast(_MIN_FACTOR)
    for t in range(0, count, LANES):
        store(evidence, t, broadcast32(1) / load(evidence, t))
        store(back_evidence, t, broadcast32(1) / load(back_evidence, t))
    for t in range(count):
        products = broadcast32(0)
        for offset in range(t * width, (t + 1) * width, LANES):
            joint = load(alpha, offset) * load(likelihoods, offset)
            filtered = simd.maximum(joint * simd.load_broadcast(evidence, t), floor)
            store(alpha, offset, filtered)
            products = fma(filtered, load(beta, offset), products)
        scale = broadcast(np.float32(1) / simd.reduce_sum(products))
        for offset in range(t * width, (t + 1) * width, LANES):
            store(beta, offset, load(alpha, offset) * load(beta, offset) * scale)
            if t + 1 < count:
                joint = load(beta, offset + width) * load(likelihoods, offset + width)
                arrivals = simd.maximum(joint * simd.load_broadcast(back_evidence, t + 1), floor)
                store(likelihoods, offset, arrivals * scale)


@inline
def _count_pairs(
    forward: Transitions, run: _Messages, count: int, width: int, pairs: Singles
) -> None:
    """Add alpha[t, source] * arrivals[t] to each block of `pairs`, four blocks at a time."""
    starts, sources, blocks, _ = forward
    span, step = blocks.shape[1], max(_CACHED_VALUES // width, 4)
    for start in range(0, count, step):
        for lane in range(0, width, LANES):
            group = lane // span
            for block in range(np.int64(starts[group]), np.int64(starts[group + 1]), 4):
                i, j = np.int64(sources[block]), np.int64(sources[block + 1])
                k, m = np.int64(sources[block + 2]), np.int64(sources[block + 3])
                a = b = c = d = broadcast32(0)
                for t in range(start, min(start + step, count)):
                    arrivals = load(run.likelihoods, t * width + lane)
                    a = fma(simd.load_broadcast(run.alpha, t * width + i), arrivals, a)
                    b = fma(simd.load_broadcast(run.alpha, t * width + j), arrivals, b)
                    c = fma(simd.load_broadcast(run.alpha, t * width + k), arrivals, c)
                    d = fma(simd.load_broadcast(run.alpha, t * width + m), arrivals, d)
                for index, total in enumerate((a, b, c, d)):
                    simd.store_add(pairs, (block + index - group) * span + lane, total)


@inline
def _add_moments(
    buffer: Floats,
    channels: int,
    count: int,
    posteriors: Singles,
    width: int,
    offsets: Ints,
    scratch: Floats,
    sums: Floats,
) -> None:
    """Add posterior-weighted windows to each state's `sums`, densely or sparsely by cost."""
    clipped = broadcast32(0)
    for offset in range(0, count * width, LANES):
        clipped = clipped + simd.minimum(load(posteriors, offset), broadcast(_NEGLIGIBLE))
    active_states = simd.reduce_sum(clipped) / _NEGLIGIBLE / count
    if moments.is_dense_faster(len(sums), sums.shape[1] - moments.EXTRA_ROWS, active_states):
        moments.add_dense(buffer, channels, count, posteriors, width, scratch, sums)
        return
    for start in range(0, count, moments.BLOCK_SIZE):
        for state in range(len(sums)):
            selected = 0
            for t in range(start, min(start + moments.BLOCK_SIZE, count)):
                weight = posteriors[np.uint64(t * width + state)]
                offsets[np.uint64(selected)], scratch[np.uint64(selected)] = t * channels, weight
                selected += weight > _NEGLIGIBLE
            if selected:
                moments.add_sparse(buffer, offsets[:selected], scratch, sums[state])
