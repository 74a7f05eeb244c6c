"""The scale monitor's loop. The stages run sample by sample, since episodes decide what counts."""

import math

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.kernels.episodes.crossings import (
    START,
    clear_crossings,
    count_crossings,
    get_crossing,
)
from streamdet.kernels.jit.decorators import inline, kernel
from streamdet.kernels.jit.hints import is_unlikely, to_index
from streamdet.kernels.jit.records import get_width, view_records, view_singles
from streamdet.kernels.preprocessing.suspension import is_suspended
from streamdet.kernels.scales import blocks, merging
from streamdet.kernels.scales.adaptation import LEARNING_STATE
from streamdet.kernels.scales.blocks import SCRATCH_SIZE
from streamdet.kernels.scales.limits import LIMITS
from streamdet.kernels.scales.merging import (
    CLOSED,
    EPISODE_STATE,
    OPEN,
    PENDING,
    MergeParameters,
)
from streamdet.kernels.scales.monitor import update_channel
from streamdet.kernels.scales.seasons import SEASON_STATE
from streamdet.kernels.scales.state import (
    CHANGE_KINDS,
    FINDING,
    HEADER,
    TEST_STATE,
    ChannelState,
    MonitorParameters,
    Scratch,
)

EPISODE_WIDTH, _FINDING_WIDTH = get_width(EPISODE_STATE), get_width(FINDING)
_SHAPE_WIDTH = get_width(blocks.SHAPE_POINT)
_DIGEST_DECAY = 0.999  # an event's id depends on about the last 1,000 samples
_MAX_JITTER = 0.75  # sample intervals by which a time may differ from the index before it counts
_MAX_DIGESTED = 1e100


@kernel
def monitor_scales(
    monitor: MonitorParameters,
    merge: MergeParameters,
    table: Floats,
    rows: Ints,
    offsets: Ints,
    start_indices: Ints,
    start_times: Floats,
    samples: Floats,
    rule_crossings: Floats,
    trace: Floats,
    output: Floats,
) -> None:
    """Advance each stream, fill the buffer `output`, and raise the rule's `trace` to the monitor's.

    A row is an EPISODE_STATE, each channel's reported severities, and each channel's state.
    """
    clear_crossings(output)
    memory = np.empty(_locate_findings(monitor) + _FINDING_WIDTH * len(monitor.tests))
    for segment in range(len(rows)):
        row, first = table[rows[segment]], offsets[segment]
        if math.isfinite(start_times[segment] * monitor.rate):
            offset = start_times[segment] * monitor.rate - start_indices[segment]
            episode = view_records(row, EPISODE_STATE)[0]
            if abs(offset - episode.time_offset) > _MAX_JITTER or not episode.has_time:
                episode.time_offset, episode.has_time = np.rint(offset), True
        part = slice(first, offsets[segment + 1])
        signals = samples[part], trace[part], rule_crossings, output
        _advance_stream(monitor, merge, row, segment, start_indices[segment], signals, memory)


@inline
def _advance_stream(
    monitor: MonitorParameters,
    merge: MergeParameters,
    row: Floats,
    segment: int,
    start_index: int,
    signals: tuple[Floats, ...],
    memory: Floats,
) -> None:
    samples, trace, rule_crossings, output = signals
    episode, scratch = view_records(row, EPISODE_STATE)[0], _view_scratch(monitor, memory)
    first_column = EPISODE_WIDTH + CHANGE_KINDS * samples.shape[1]
    levels, cursor = row[EPISODE_WIDTH:first_column], _find_first_crossing(rule_crossings, segment)
    # Without dates a stream can still be compared with its own days, but not with fitted ones.
    time_offset = episode.time_offset if episode.has_time or merge.learns else np.nan
    is_muted = 0 < monitor.learning_length < np.inf
    state = _view_channel(monitor, row[first_column:], 0)
    for t in range(len(samples)):
        index, has_sample = start_index + t, False
        for channel in monitor.channels:
            if math.isfinite(samples[t, channel]):
                digested = min(max(samples[t, channel], -_MAX_DIGESTED), _MAX_DIGESTED)
                episode.digest, has_sample = _DIGEST_DECAY * episode.digest + digested, True
        episode.clock += has_sample
        for number, channel in enumerate(monitor.channels):
            if len(monitor.channels) > 1:
                columns = row[first_column + number * monitor.columns.end :]
                state = _view_channel(monitor, columns, number)
            value, position = samples[t, to_index(channel)], index + time_offset
            count, highest = update_channel(monitor, state, value, position, scratch)
            if is_muted and state.headers[0].sample_count <= monitor.learning_length:
                continue
            for k in range(count):
                finding = scratch.findings[k]
                finding.channel = channel
                if merging.apply_finding(merge, episode, levels, finding, index):
                    merging.report_update(episode, finding, segment, index, output)
                highest = max(highest, finding.ratio * (episode.status != CLOSED))
            if merge.learns or highest > 1:
                trace[t] = max(trace[t], highest * merge.threshold)
        while is_unlikely(cursor < count_crossings(rule_crossings)):
            crossing = get_crossing(rule_crossings, cursor)
            if crossing.segment != segment or crossing.sample_index != index:
                break
            if crossing.kind == START and episode.status != OPEN:
                trace[t] = crossing.score
            merging.apply_rule_crossing(merge, episode, crossing, output)
            cursor += 1
        if not has_sample and episode.status != CLOSED and is_suspended(samples, t):
            merging.abort_episode(episode, levels, segment, index, output)
        elif episode.status == PENDING:
            if episode.clock - episode.start_clock >= merge.start_delay:
                trace[t] = episode.score
                merging.report_start(episode, segment, index, output)
            else:
                trace[t] = min(trace[t], merge.threshold)
        elif merging.check_end(merge, episode, trace[t]):
            merging.report_end(episode, levels, segment, index, output)


@inline
def _find_first_crossing(crossings: Floats, segment: int) -> int:
    low, high = 0, count_crossings(crossings)
    while low < high:
        middle = (low + high) // 2
        low, high = (
            (middle + 1, high)
            if get_crossing(crossings, middle).segment < segment
            else (low, middle)
        )
    return low


@inline
def _locate_findings(monitor: MonitorParameters) -> int:
    return SCRATCH_SIZE + _SHAPE_WIDTH * 2 * monitor.shape_level_count


@inline
def _view_scratch(monitor: MonitorParameters, memory: Floats) -> Scratch:
    return Scratch(
        memory[:SCRATCH_SIZE],
        view_records(memory[SCRATCH_SIZE:], blocks.SHAPE_POINT),
        view_records(memory[_locate_findings(monitor) :], FINDING),
    )


@inline
def _view_channel(monitor: MonitorParameters, row: Floats, number: int) -> ChannelState:
    columns, is_fitted = monitor.columns, monitor.learning_length == 0
    own_references = view_singles(row[columns.references : columns.end])
    return ChannelState(
        view_records(row, HEADER)[:1],
        view_records(row[columns.levels : columns.frame], blocks.LEVEL_STATE),
        view_records(row[columns.frame : columns.spectra], blocks.FRAME_STATE),
        view_records(row[columns.spectra : columns.season], blocks.SPECTRUM_STATE),
        view_records(row[columns.season : columns.tests], SEASON_STATE),
        view_records(row[columns.tests : columns.learning], TEST_STATE),
        view_records(row[columns.learning : columns.profile], LEARNING_STATE),
        view_records(monitor.limits[number], LIMITS),
        monitor.profiles[number] if is_fitted else row[columns.profile : columns.references],
        monitor.references[number] if is_fitted else own_references,
    )
