"""Conditional KDEs on streams: a network maps the past to statistics, which condition a density.

A state row holds the header of linear/lags.py, the standardised lags, oldest first, and the state
of particles.py. While a lag is missing, the particles are scored, and the lags are their mean.
"""

import math
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from streamdet.arrays import Floats, Ints, Singles
from streamdet.kernels.jit.decorators import inline, kernel
from streamdet.kernels.jit.records import view_records
from streamdet.kernels.kde import examples, network, particles, pruning
from streamdet.kernels.kde.bounding_boxes import Tree
from streamdet.kernels.kde.examples import POINT_STRIDE, PRECISION_SCALE, compute_output, set_value
from streamdet.kernels.kde.network import Network
from streamdet.kernels.kde.particles import PARTICLE_COUNT, PARTICLE_HEADER
from streamdet.kernels.kde.pruning import MAX_POINTS, SUMS_SIZE, Search
from streamdet.kernels.linear.lags import HEADER, LAGS_START, copy_values
from streamdet.kernels.preprocessing import validity
from streamdet.kernels.preprocessing.validity import LONG_GAP, clip_sample, is_incomplete
from streamdet.kernels.simd import vectors as simd
from streamdet.kernels.simd.vectors import LANES, broadcast32, store

MAX_APPENDED = 50.0  # standard deviations; far beyond every example, and safe in float32
_MIN_WEIGHT = 1e-15  # excludes the padding from draws, however the weights' sum was rounded


class Conditional(NamedTuple):
    """The network reads the window: the lags, then the present sample.

    Coordinates are its statistics, then the `appended` channels, then the elapsed time if
    `duration` is positive.
    """

    table: Singles
    tree: Tree
    network: Network
    scaling: Floats  # each channel's mean, scale and log scale
    scored: Ints
    appended: Ints
    history: int
    duration: float
    difference: bool  # whether the outputs are changes from the last sample


class _Scratch(NamedTuple):
    buffer: Floats
    activations: Floats  # reused for the scores of a batch
    points: Singles
    gates: Singles  # reused for the bounds of a search, which may extend into the next two arrays
    joints: Singles
    components: Singles  # per output, the examples' means and then their deviations
    sums: Singles
    masks: Ints
    particle_scores: Floats


@inline
def _count_coordinates(model: Conditional) -> int:
    return int(model.network.layers[-1] + len(model.appended) + (model.duration > 0))


@inline
def _get_scratch_sizes(model: Conditional, batch_size: int) -> tuple[int, int, int, int]:
    """Scratch sizes: float32 values, float64 values, and the masks and buffer among the latter."""
    width, outputs = len(model.table) * LANES, len(model.scored)
    points = batch_size * POINT_STRIDE * (_count_coordinates(model) + outputs)
    singles = SUMS_SIZE + (2 + 2 * outputs) * width + points
    masks = 2 * batch_size * model.tree.branch_count
    buffer = (model.history + 1 + batch_size) * len(model.scaling) + LANES
    return (
        singles,
        masks + buffer + batch_size * model.network.units + LANES + PARTICLE_COUNT,
        masks,
        buffer,
    )


@register_jitable  # type: ignore[untyped-decorator]
def _split_scratch(
    model: Conditional, batch_size: int, singles: Singles, doubles: Floats
) -> _Scratch:
    """Unlike an inline function, this counts references if its caller does."""
    width, (_, _, masks, buffer) = len(model.table) * LANES, _get_scratch_sizes(model, batch_size)
    return _Scratch(
        doubles[masks:],
        doubles[masks + buffer :],
        singles[SUMS_SIZE + (2 + 2 * len(model.scored)) * width :],
        singles[SUMS_SIZE:],
        singles[SUMS_SIZE + width :],
        singles[SUMS_SIZE + 2 * width :],
        singles,
        doubles.view(np.int64),
        doubles[-PARTICLE_COUNT:],
    )


@kernel
def _allocate_scratch(singles: int, doubles: int) -> tuple[Singles, Floats]:
    storage = np.empty(simd.ALIGNMENT_PADDING + singles, np.float32)
    return simd.align_buffer(storage), np.zeros(doubles)


@kernel
def score_streams(
    model: Conditional,
    table: Floats,
    rows: Ints,
    offsets: Ints,
    samples: Floats,
    scores: Floats,
    excess: Floats,
) -> None:
    """Score samples[offsets[i]:offsets[i + 1]] as the next samples of stream table[rows[i]]."""
    batch_size = min(MAX_POINTS, len(samples))
    singles, doubles = _allocate_scratch(*_get_scratch_sizes(model, batch_size)[:2])
    _advance_streams(
        model, (batch_size, singles, doubles), table, rows, offsets, samples, scores, excess
    )


@inline
def _advance_streams(
    model: Conditional,
    storage: tuple[int, Singles, Floats],
    table: Floats,
    rows: Ints,
    offsets: Ints,
    samples: Floats,
    scores: Floats,
    excess: Floats,
) -> None:
    """Separate from the entry point, where reference counting would cost as much as a sample."""
    scratch = _split_scratch(model, *storage)
    for i in range(len(rows)):
        part = slice(offsets[i], offsets[i + 1])
        _advance_stream(model, scratch, table[rows[i]], samples[part], scores[part], excess[part])


@inline
def _advance_stream(
    model: Conditional,
    scratch: _Scratch,
    state: Floats,
    samples: Floats,
    scores: Floats,
    excess: Floats,
) -> None:
    buffer, channels = scratch.buffer, samples.shape[1]
    header, lag_count = view_records(state, HEADER)[0], model.history * channels
    position, gap, jacobian = header.sample_count, header.gap_length, 0.0
    for channel in model.scored:
        jacobian += model.scaling[channel, 2]
    copy_values(state, LAGS_START, buffer, 0, lag_count)
    particle_state, t = state[LAGS_START + lag_count :], 0
    particle_header = view_records(particle_state, PARTICLE_HEADER)[0]
    while t < len(samples):
        # Complete samples go through each stage together, so that their latencies overlap.
        count, max_count = 0, min(MAX_POINTS if position else 1, len(samples) - t)
        max_count *= particle_header.countdown == 0
        while count < max_count and not is_incomplete(samples, t + count):
            count += 1
        if count:
            _append_samples(model, buffer, samples[t : t + count], position)
            _set_points(model, scratch, samples[t : t + count], position)
            _score_complete(model, scratch, count)
        for k in range(count):
            scores[np.uint64(t + k)] = scratch.activations[k] - jacobian
        present_count = len(model.scored)
        if count == 0:
            for channel in model.scored:
                present_count -= not math.isfinite(samples[t, channel])
        gap = validity.extend_run(gap, not present_count, LONG_GAP)
        if not present_count and (position == 0 or gap >= LONG_GAP):
            if position:
                particles.clear_particles(particle_state, lag_count)
            position = gap = scores[t] = 0.0
            t += 1
            continue
        if count == 0:
            sample = samples[t : t + 1]
            scores[t], entropy = _filter_particles(model, scratch, particle_state, sample, position)
            if len(excess):
                excess[t] += entropy
        count = max(count, 1)
        copy_values(buffer, count * channels, buffer, 0, lag_count)
        position, t = position + count, t + count
    header.sample_count, header.gap_length = position, gap
    copy_values(buffer, 0, state, LAGS_START, lag_count)


@inline
def _append_samples(model: Conditional, buffer: Floats, samples: Floats, position: float) -> None:
    """Append standardised `samples` to the lags in `buffer`. A missing value takes the mean."""
    count, channels = samples.shape
    current = model.history * channels
    for channel in range(channels):
        mean, scale = model.scaling[channel, 0], model.scaling[channel, 1]
        for t in range(count):
            value = samples[t, channel]
            z = clip_sample((value - mean) / scale) if math.isfinite(value) else 0.0
            buffer[np.uint64(current + t * channels + channel)] = z
    if position == 0:
        for k in range(current):
            buffer[k] = buffer[current + k % channels]


@inline
def _set_points(model: Conditional, scratch: _Scratch, samples: Floats, position: float) -> None:
    """Set a point for each of `samples`, which are already in the buffer."""
    (count, channels), points, buffer = samples.shape, scratch.points, scratch.buffer
    current, size = model.history * channels, _count_coordinates(model) + len(model.scored)
    window_size, outputs = current + channels, scratch.activations
    start = network.evaluate_windows(model.network, buffer, window_size, channels, count, outputs)
    k = model.network.layers[-1]
    for index in range(k):
        for t in range(count):
            set_value(points, t * size + index, outputs[np.uint64(start + index * count + t)])
    for channel in model.appended:
        for t in range(count):
            value = min(max(buffer[current + t * channels + channel], -MAX_APPENDED), MAX_APPENDED)
            set_value(points, t * size + k, value if math.isfinite(samples[t, channel]) else np.nan)
        k += 1
    if model.duration > 0:
        for t in range(count):
            set_value(points, t * size + k, min((position + t) / model.duration, MAX_APPENDED))
        k += 1
    for channel in model.scored:
        for t in range(count):
            index = t * channels + channel
            value = buffer[np.uint64(current + index)] - _get_baseline(model, buffer, index)
            present = math.isfinite(samples[t, np.uint64(channel)])
            set_value(points, t * size + k, value if present else np.nan)
        k += 1


@inline
def _get_baseline(model: Conditional, window: Floats, channel: int) -> float:
    """The value that an output is relative to."""
    last = np.uint64((model.history - 1) * len(model.scaling) + channel)
    return window[last] if model.difference else 0.0


@inline
def _score_complete(model: Conditional, scratch: _Scratch, count: int) -> None:
    coordinates, outputs = _count_coordinates(model), len(model.scored)
    points, scores = scratch.points, scratch.activations
    search = Search(scratch.sums, scratch.gates, scratch.masks)
    table, tree, size = model.table, model.tree, POINT_STRIDE * (coordinates + outputs)
    failed = pruning.score_points(table, tree, points, coordinates, outputs, search, scores, count)
    for t in range(count if failed else 0):
        if failed >> t & 1:
            scores[t] = _score_unpruned(model, scratch, points[t * size :])


@inline
def _score_unpruned(model: Conditional, scratch: _Scratch, point: Singles) -> float:
    table, gates, joints = model.table, scratch.gates, scratch.joints
    coordinates, outputs = _count_coordinates(model), len(model.scored)
    maxima = examples.score_all(table, point, coordinates, outputs, True, gates, joints)
    totals = examples.sum_weights(gates, joints, len(table), maxima)
    return examples.compute_log_density(maxima, totals)


@inline
def _set_partial_point(
    model: Conditional, scratch: _Scratch, samples: Floats, position: float
) -> None:
    """For one sample. If a channel that the network reads is missing, so are the statistics."""
    _append_samples(model, scratch.buffer, samples, position)
    _set_points(model, scratch, samples, position)
    missing_count = 0
    for value in samples[0]:
        missing_count += not math.isfinite(value)
    for k in range(model.network.layers[-1], _count_coordinates(model) + len(model.scored)):
        missing_count -= examples.is_missing(scratch.points, k)
    for k in range(model.network.layers[-1] if missing_count else 0):
        set_value(scratch.points, k, np.nan)


@inline
def _score_sample(model: Conditional, scratch: _Scratch, samples: Floats, position: float) -> float:
    """Score the present channels of one sample, after the lags in the buffer."""
    _set_partial_point(model, scratch, samples, position)
    jacobian = 0.0
    for channel in model.scored:
        jacobian += model.scaling[channel, 2] * math.isfinite(samples[0, channel])
    return _score_unpruned(model, scratch, scratch.points) - jacobian


@inline
def _filter_particles(
    model: Conditional, scratch: _Scratch, state: Floats, samples: Floats, position: float
) -> tuple[float, float]:
    """Take one sample, and leave the mean window in the buffer. Returns its score and excess."""
    buffer, channels, scores = scratch.buffer, samples.shape[1], scratch.particle_scores
    header, lag_count = view_records(state, PARTICLE_HEADER)[0], model.history * channels
    weights, missing_count, missing_jacobian = state[particles.WEIGHTS_START :], 0, 0.0
    for channel in model.scored:
        if not math.isfinite(samples[0, channel]):
            missing_count += 1
            missing_jacobian += model.scaling[channel, 2]
    for k in range(0 if header.countdown else PARTICLE_COUNT):
        copy_values(buffer, 0, state[particles.locate_lags(lag_count, k) :], 0, lag_count)
        weights[k] = 1 / PARTICLE_COUNT
    score = expected_score = 0.0
    if missing_count < len(model.scored):
        for k in range(PARTICLE_COUNT):
            copy_values(state[particles.locate_lags(lag_count, k) :], 0, buffer, 0, lag_count)
            is_distinct = k == 0 or header.countdown > 0
            scores[k] = (
                _score_sample(model, scratch, samples, position) if is_distinct else scores[0]
            )
        score, expected_score = particles.update_weights(weights, scores)
    if missing_count:
        particles.resample_particles(state, lag_count)
    for k in range(PARTICLE_COUNT):
        lags = state[particles.locate_lags(lag_count, k) :]
        copy_values(lags, 0, buffer, 0, lag_count)
        _append_samples(model, buffer, samples, position)
        if missing_count:
            _draw_missing_outputs(model, scratch, samples, position, k)
        copy_values(buffer, channels, lags, 0, lag_count)
    particles.compute_mean_lags(state, lag_count, buffer[channels:])
    header.countdown = model.history if missing_count else max(header.countdown - 1, 0)
    if header.countdown == 0:
        particles.clear_particles(state, lag_count)
    return score, expected_score - score - missing_jacobian


@inline
def _compute_mixture(model: Conditional, scratch: _Scratch) -> float:
    """Convert `gates` to weights, and fill `components`. Returns the total weight."""
    table, point, gates, joints = model.table, scratch.points, scratch.gates, scratch.joints
    coordinates, outputs, width = _count_coordinates(model), len(model.scored), len(table) * LANES
    max_gate, _ = examples.score_all(table, point, coordinates, outputs, True, gates, joints)
    total = broadcast32(0)
    for lane in range(0, width, LANES):
        weights = examples.compute_weights(gates, lane, max_gate)
        store(gates, lane, weights)
        total = total + weights
        for output in range(outputs):
            base = lane * table.shape[1]
            residual, precision, _ = compute_output(table, base, point, coordinates, output, True)
            store(scratch.components, 2 * output * width + lane, -residual)
            deviation = broadcast32(PRECISION_SCALE) / precision
            store(scratch.components, (2 * output + 1) * width + lane, deviation)
    return float(simd.reduce_sum(total))


@inline
def _select_example(model: Conditional, scratch: _Scratch, uniform: float) -> int:
    """Fill the mixture for the point, and select the example at that quantile of its weights."""
    remaining, chosen = uniform * _compute_mixture(model, scratch), 0
    for example in range(len(model.table) * LANES):
        if scratch.gates[example] > _MIN_WEIGHT:
            chosen, remaining = example, remaining - scratch.gates[example]
            if remaining <= 0:
                break
    return chosen


@inline
def _draw_output(
    model: Conditional, scratch: _Scratch, example: int, output: int, normal: float
) -> float:
    width = len(model.table) * LANES
    mean = scratch.components[2 * output * width + example]
    return float(mean + normal * scratch.components[(2 * output + 1) * width + example])


@inline
def _draw_missing_outputs(
    model: Conditional, scratch: _Scratch, samples: Floats, position: float, particle: int
) -> None:
    """Append one sample to the lags in the buffer, with that particle's draws for what it lacks."""
    _set_partial_point(model, scratch, samples, position)
    example = _select_example(model, scratch, particles.draw_variates(position, particle, 0)[0])
    for output, channel in enumerate(model.scored):
        if not math.isfinite(samples[0, channel]):
            _, normal = particles.draw_variates(position, particle, output)
            value = _draw_output(model, scratch, example, output, normal)
            value += _get_baseline(model, scratch.buffer, channel)
            scratch.buffer[model.history * len(model.scaling) + channel] = value


@kernel
def draw_samples(
    model: Conditional,
    state: Floats,
    limits: Floats,
    samples: Floats,
    uniforms: Floats,
    normals: Floats,
) -> tuple[Singles, Singles]:
    """Fill the scored channels of `samples`, which are NaN, from a non-empty `state` (Ihler, A.2).

    The rows of `limits` are each output's minimum, maximum and quantisation step.
    Returns the examples' weights and `components` for the last sample.
    """
    singles, doubles = _allocate_scratch(*_get_scratch_sizes(model, 1)[:2])
    scratch, channels = _split_scratch(model, 1, singles, doubles), samples.shape[1]
    window, lag_count, width = scratch.buffer, model.history * channels, len(model.table) * LANES
    copy_values(state, LAGS_START, window, 0, lag_count)
    position = view_records(state, HEADER)[0].sample_count
    for t in range(len(samples)):
        _set_partial_point(model, scratch, samples[t : t + 1], position + t)
        example = _select_example(model, scratch, uniforms[t, 0])
        for output, channel in enumerate(model.scored):
            value = _draw_output(model, scratch, example, output, normals[t, output])
            low, high, step = limits[0, output], limits[1, output], limits[2, output]
            if step > 0:  # stochastic rounding preserves the mean
                value = low + step * np.floor((value - low) / step + uniforms[t, 1 + output])
            value = min(max(value, low), high)
            window[lag_count + channel] = value = value + _get_baseline(model, window, channel)
            samples[t, channel] = model.scaling[channel, 0] + model.scaling[channel, 1] * value
        copy_values(window, channels, window, 0, lag_count)
    return scratch.gates[:width], scratch.components[: 2 * len(model.scored) * width]
