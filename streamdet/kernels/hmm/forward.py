"""The forward filter: log p(sample | past) for a ragged batch of streams.

It serves HFHMMs and AR models, which are the one-state case. A state row holds the header of
linear/lags.py, the lags, the predicted state probabilities, and the state of linear/kalman.py.

For an AR model with uncorrelated channels it can also output innovations for another model.
"""

from typing import NamedTuple

import numpy as np

from streamdet.arrays import Floats, Ints, Singles
from streamdet.kernels.hmm import emissions, marginals, recursion
from streamdet.kernels.hmm.emissions import LN2, TILE_SAMPLES
from streamdet.kernels.hmm.marginals import ANY_ORDER, RESTART, Filter, count_lags
from streamdet.kernels.hmm.recursion import SCALE_BITS, Transitions, exponentiate
from streamdet.kernels.jit.decorators import inline, kernel
from streamdet.kernels.jit.records import Record, view_records
from streamdet.kernels.linear import kalman
from streamdet.kernels.linear.gaussians import MAX_RESIDUAL
from streamdet.kernels.linear.lags import HEADER, LAGS_START, copy_values
from streamdet.kernels.preprocessing import validity
from streamdet.kernels.preprocessing.validity import LONG_GAP, MAX_SAMPLE, clip_sample
from streamdet.kernels.simd import vectors as simd
from streamdet.kernels.simd.exponentials import log2
from streamdet.kernels.simd.vectors import LANES, Vector, broadcast, broadcast32, load, store

_BATCH_SIZE = 256  # samples copied into the buffer at a time
_MAX_CACHED_WIDTH = 256  # above it, LANES samples' emissions do not fit in the L1 cache
_TO_DEVIATIONS = emissions.BITS_PER_SQUARE**-0.5  # from the units of a whitening filter's output


class _Scratch(NamedTuple):
    buffer: Floats
    logs: Floats
    max_logs: Floats
    evidences: Singles
    likelihoods: Singles
    predicted: Singles
    joint: Singles
    work: Floats


@kernel
def run_filter(
    model: Filter,
    table: Floats,
    column: int,
    rows: Ints,
    offsets: Ints,
    samples: Floats,
    scores: Floats,
    innovations: Floats,
    excess: Floats,
) -> None:
    """Score samples[offsets[i]:offsets[i + 1]] as the next samples of stream table[rows[i]].

    The state starts at `column`. If `innovations` is not empty, it receives the standardised
    residuals, and `scores` receives their log Jacobians. The entropy excess of
    `Model.advance_with_excess` is added to `excess`. If that is empty, invalid residuals are NaN.
    """
    channels = samples.shape[1]
    lag_count = count_lags(model)
    width = recursion.get_padded_states(model.transitions)
    buffer_size = lag_count + (min(len(samples), _BATCH_SIZE) + TILE_SAMPLES) * channels + LANES
    logs_size = min(len(samples) + TILE_SAMPLES, _get_block_size(width)) * width
    doubles = np.zeros(simd.ALIGNMENT_PADDING + logs_size + LANES + buffer_size)
    singles = np.zeros(simd.ALIGNMENT_PADDING + 3 * width + LANES, np.float32)
    doubles, singles = simd.align_buffer(doubles), simd.align_buffer(singles)
    scratch = _Scratch(
        buffer=doubles[logs_size + LANES :],
        logs=doubles,
        max_logs=doubles[logs_size:],
        evidences=singles[3 * width :],
        likelihoods=singles,
        predicted=singles[width:],
        joint=singles[2 * width :],
        work=np.empty(kalman.get_workspace_shape(model.layout)),
    )
    for i in range(len(rows)):
        state, part = table[rows[i], column:], slice(offsets[i], offsets[i + 1])
        outputs = scores[part], innovations[part], excess[part]
        _advance_stream(model, scratch, state, samples[part], outputs)


@inline
def _get_block_size(width: int) -> int:
    """The number of samples whose emissions are computed together."""
    return LANES if width <= _MAX_CACHED_WIDTH else TILE_SAMPLES


@inline
def _advance_stream(
    model: Filter,
    scratch: _Scratch,
    state: Floats,
    samples: Floats,
    outputs: tuple[Floats, Floats, Floats],
) -> None:
    """`outputs` are the stream's part of the scores, the innovations and the entropy excess."""
    buffer, channels, states = scratch.buffer, samples.shape[1], len(model.log_initial)
    header, lag_count = view_records(state, HEADER)[0], count_lags(model)
    scores, out, excess = outputs
    kalman_state = state[LAGS_START + lag_count + states :]
    summary = view_records(kalman_state, kalman.SUMMARY)[0]
    copy_values(state, LAGS_START, buffer, 0, lag_count)
    copy_values(state, LAGS_START + lag_count, scratch.predicted, 0, states)
    position, gap = int(header.sample_count), int(header.gap_length)
    t = 0
    while t < len(samples):
        end = t + (_BATCH_SIZE if position else 1)
        count = 0 if summary.is_active else _load_complete(samples[t:end], buffer[lag_count:])
        missing = count == 0 and validity.is_missing(samples[t])
        gap = validity.extend_run(gap, missing, LONG_GAP)
        if missing and (position == 0 or gap >= LONG_GAP):
            if position:
                kalman.clear_state(model.layout, kalman_state)
            position = gap = 0
            scores[t], summary.restart_countdown = 0.0, lag_count // channels
            for channel in range(channels if len(out) else 0):
                out[t, channel] = np.nan
            t += 1
            continue
        if position == 0:
            _start_stream(model, scratch, samples[t], lag_count)
        max_order = ANY_ORDER
        if count == 0:
            max_order = _marginalise(model, scratch, kalman_state, position, samples, outputs, t)
        if len(out) == 0:
            _score_batch(model, scratch, position, count, scores[t:])
        elif count:
            _whiten_batch(model, scratch, position, count, scores[t:], out[t:])
        if missing:
            scores[t] = 0.0
        if summary.restart_countdown:
            _mark_restart(model, summary, position, count, out[t:], excess[t:])
        count = max(count, 1)
        copy_values(buffer, count * channels, buffer, 0, lag_count)
        position = min(position + count, len(model.regressions), max_order)
        if max_order == RESTART:
            kalman.clear_state(model.layout, kalman_state)
            # Without lower orders, the scores after an outlier must still count: it may be a fault.
            summary.restart_countdown = (
                lag_count // channels * (missing or model.layout.has_lower_orders)
            )
            position = gap = 0
        t += count
    header.sample_count, header.gap_length = position, gap
    copy_values(buffer, 0, state, LAGS_START, lag_count)
    copy_values(scratch.predicted, 0, state, LAGS_START + lag_count, states)


@inline
def _marginalise(
    model: Filter,
    scratch: _Scratch,
    state: Floats,
    position: int,
    samples: Floats,
    outputs: tuple[Floats, Floats, Floats],
    t: int,
) -> int:
    """Fill `logs`, or the innovations, for samples[t]. Returns a maximum order, or RESTART."""
    scores, out, excess = outputs
    buffer, work, logs = scratch.buffer, scratch.work, scratch.logs
    if len(model.log_initial) > 1:
        entropy, max_order = marginals.marginalise_states(
            model, state, position, scratch.predicted, buffer, samples[t], work, logs
        )
    else:
        innovations = out[t] if len(out) else logs[:0]
        scores[t], entropy, max_order = marginals.marginalise_regression(
            model, state, position, buffer, samples[t], work, innovations, len(excess) == 0
        )
        logs[0] = scores[t] / LN2
    if len(excess):
        excess[t] += entropy
    return max_order


@inline
def _mark_restart(
    model: Filter, summary: Record, position: int, count: int, out: Floats, excess: Floats
) -> None:
    """After a gap, lower orders predict more widely, and padded lags give no valid prediction.

    A `count` of 0 is one sample from `_marginalise`, which has allowed for its order.
    """
    last = len(model.regressions) - 1
    for t in range(min(max(count, 1), int(summary.restart_countdown))):
        summary.restart_countdown -= 1
        if len(excess) == 0:
            for channel in range(
                0 if model.layout.has_lower_orders or len(out) == 0 else out.shape[1]
            ):
                out[t, channel] = np.nan
        elif not model.layout.has_lower_orders:
            excess[t] = np.nan
        elif count:
            log_peaks = model.filters.log_peaks
            excess[t] += (log_peaks[last] - log_peaks[min(position + t, last)]) * LN2


@inline
def _load_complete(samples: Floats, buffer: Floats) -> int:
    """Copy samples into `buffer`, up to the first incomplete one. Returns their count."""
    values, start = samples.flat, 0
    while start + LANES <= samples.size:
        vector = load(samples, start)
        if simd.mask_greater(broadcast(MAX_SAMPLE), simd.maximum(vector, -vector)) != 2**LANES - 1:
            break
        store(buffer, start, vector)
        start += LANES
    for k in range(start, samples.size):
        if not np.isfinite(values[k]):
            return int(k // samples.shape[1])
        buffer[k] = clip_sample(values[k])
    return len(samples)


@inline
def _start_stream(model: Filter, scratch: _Scratch, sample: Floats, lag_count: int) -> None:
    for k in range(lag_count):
        channel = k % len(sample)
        present = np.isfinite(sample[channel])
        scratch.buffer[k] = clip_sample(sample[channel]) if present else model.level[channel]
    for state in range(len(model.log_initial)):
        scratch.predicted[state] = 1  # `_score_batch` adds log_initial, which may underflow


@inline
def _whiten_batch(
    model: Filter, scratch: _Scratch, position: int, count: int, jacobians: Floats, out: Floats
) -> None:
    weights, last = model.filters.weights, len(model.regressions) - 1
    buffer, lag_count = scratch.buffer, count_lags(model)
    scalar_count = _count_scalar_samples(model, position, count)
    for t in range(scalar_count, count, LANES):
        residuals = emissions.whiten_lanes(weights, lag_count, buffer, t)
        residuals = residuals * broadcast(_TO_DEVIATIONS)
        residuals = simd.clamp(residuals, broadcast(-MAX_RESIDUAL), broadcast(MAX_RESIDUAL))
        _store_lanes(scratch, residuals, out, t, count - t)
        _store_lanes(scratch, broadcast(-model.log_deviations[last, 0]), jacobians, t, count - t)
    for t in range(scalar_count):
        index, jacobians[t] = min(position + t, last), 0.0
        for channel in range(out.shape[1]):
            if model.layout.block_count > 1 and index == last:
                z = emissions.whiten_channel(weights, lag_count, channel, buffer, t)
            else:
                z = emissions.whiten_window(weights, index, channel, buffer, t)
            out[t, channel] = min(max(z * _TO_DEVIATIONS, -MAX_RESIDUAL), MAX_RESIDUAL)
            jacobians[t] -= model.log_deviations[index, channel]


@inline
def _score_batch(
    model: Filter, scratch: _Scratch, position: int, count: int, scores: Floats
) -> None:
    """Score the `count` complete samples in the buffer or, if count is 0, the one in `logs`."""
    states, logs = len(model.log_initial), scratch.logs
    if states == 1:
        scores[0] = logs[0] * LN2
        scalar_count = _count_scalar_samples(model, position, count)
        for t in range(scalar_count):
            index = min(position + t, len(model.regressions) - 1)
            scores[t] = emissions.score_window(model.filters, index, scratch.buffer, t) * LN2
        for t in range(scalar_count, count, LANES):
            bits = emissions.score_lanes(model.filters, count_lags(model), scratch.buffer, t)
            _store_lanes(scratch, bits * broadcast(LN2), scores, t, count - t)
        return
    width = len(model.filters.log_peaks)
    for start in range(0, max(count, 1), _get_block_size(width)):
        block = min(count - start, _get_block_size(width))
        emissions.score_block(model.filters, scratch.buffer, start, block, logs)
        if position == 0:
            for state in range(states):
                logs[state] += model.log_initial[state]
        block, span = max(block, 1), recursion.get_span(model.transitions)
        # Constant sizes let LLVM unroll the loops of small models.
        if states <= 4:
            _recurse_small(model.transitions, scratch, block, 4)
        elif width == LANES:
            _recurse_small(model.transitions, scratch, block, LANES)
        elif width == 2 * LANES:
            _recurse_small(model.transitions, scratch, block, 2 * LANES)
        elif span == 0 and width == 4 * LANES:
            _recurse(model.transitions, scratch, block, 4 * LANES, 0)
        elif span == 0:
            _recurse(model.transitions, scratch, block, width, 0)
        elif span == 1:
            _recurse(model.transitions, scratch, block, width, 1)
        elif span == LANES:
            _recurse(model.transitions, scratch, block, width, LANES)
        else:
            _recurse(model.transitions, scratch, block, width, 2 * LANES)
        bits = simd.to_float64(log2(load(scratch.evidences, 0) * broadcast32(2.0**-SCALE_BITS)))
        nats = (load(scratch.max_logs, 0) + bits) * broadcast(LN2)
        _store_lanes(scratch, nats, scores, start, block)


@inline
def _store_lanes(scratch: _Scratch, vector: Vector, out: Floats, offset: int, count: int) -> None:
    """Store no more than `count` lanes."""
    if count >= LANES:
        store(out, offset, vector)
    else:
        store(scratch.max_logs, 0, vector)
        for lane in range(count):
            out.flat[offset + lane] = scratch.max_logs[lane]


@inline
def _count_scalar_samples(model: Filter, position: int, count: int) -> int:
    """How many of an AR model's next `count` samples cannot be vectorised across time."""
    lower_order_count = max(len(model.regressions) - 1 - position, 0)
    return count if model.regressions.shape[1] > 1 else min(lower_order_count, count)


@inline
def _recurse_small(transitions: Transitions, scratch: _Scratch, count: int, lanes: int) -> None:
    _, logs, max_logs, evidences, likelihoods, predicted, _, _ = scratch
    width = max(lanes, LANES)
    low, high = load(predicted, 0), load(predicted, width - LANES)
    max_logs[0] = exponentiate(logs, 0, width, likelihoods, 0)
    for t in range(count):
        low, high = low * load(likelihoods, 0), high * load(likelihoods, width - LANES)
        if t + 1 < count:  # computed early, to overlap with the step
            max_logs[t + 1] = exponentiate(logs, (t + 1) * width, width, likelihoods, 0)
        low, high, evidence = recursion.step_in_registers(transitions, low, high, lanes)
        evidences[t] = simd.extract_first_lane(evidence)
    store(predicted, width - LANES, high)
    store(predicted, 0, low)


@inline
def _recurse(
    transitions: Transitions, scratch: _Scratch, count: int, width: int, span: int
) -> None:
    _, logs, max_logs, evidences, likelihoods, predicted, joint, _ = scratch
    max_logs[0] = exponentiate(logs, 0, width, likelihoods, 0)
    for t in range(count):
        evidences[t] = evidence = recursion.compute_joint(predicted, likelihoods, 0, width, joint)
        if t + 1 < count:  # computed early, to hide the latency of storing `joint`
            max_logs[t + 1] = exponentiate(logs, (t + 1) * width, width, likelihoods, 0)
        recursion.propagate(transitions, joint, evidence, width, span, predicted)
