"""The entry points: peaks of the log ratio in streams, and its parts for cross-validation."""

import numpy as np
from numba.extending import register_jitable

from streamdet.arrays import Bools, Floats, Ints, Singles
from streamdet.kernels.brief import blocks
from streamdet.kernels.brief.blocks import BlockParameters
from streamdet.kernels.brief.density import (
    DensityParameters,
    Workspace,
    compute_log_ratio,
    compute_point,
)
from streamdet.kernels.jit.decorators import inline, kernel
from streamdet.kernels.jit.records import define_record, get_width, view_records
from streamdet.kernels.preprocessing.validity import LONG_GAP, extend_run

_HEADER = define_record(
    "block_fill",  # samples in the current block
    "gap_length",
    "pending_peak",  # waits for its delay, and then for a sample that is not missing
    "remaining_delay",
)
_HEADER_WIDTH = get_width(_HEADER)
_NO_EXCLUSION = 1.0, 0.0


def get_state_size(channel_count: int, dimension: int, lookahead: int) -> int:
    return _HEADER_WIDTH + 2 * lookahead + 1 + int(blocks.get_state_size(channel_count, dimension))


@register_jitable  # type: ignore[untyped-decorator]
def _allocate_workspace(dimension: int, block_count: int) -> Workspace:
    point, basis = np.empty(dimension, np.float32), np.empty((dimension, block_count))
    offsets, is_whole_series = np.empty(dimension, np.int64), np.empty(dimension, np.bool_)
    return Workspace(np.empty(dimension), point, basis, offsets, is_whole_series)


@inline
def _get_dimension(parameters: BlockParameters) -> int:
    channel_count, filter_count, _ = parameters.filters.shape
    return int(channel_count * max(filter_count, 1) * parameters.block_count)


@kernel
def compute_peaks(
    parameters: BlockParameters,
    density: DensityParameters,
    lookahead: int,
    delay: int,
    table: Floats,
    rows: Ints,
    offsets: Ints,
    samples: Floats,
    peaks: Floats,
) -> None:
    """Fill `peaks`: zero, but for each positive log ratio that is the highest within `lookahead`
    blocks on either side. It is written `delay` samples after that is known, unless a higher
    one replaces it."""
    dimension = _get_dimension(parameters)
    workspace = _allocate_workspace(dimension, parameters.block_count)
    blocks_column = _HEADER_WIDTH + 2 * lookahead + 1
    for segment in range(len(rows)):
        row = table[rows[segment]]
        header, ratios = view_records(row, _HEADER)[0], row[_HEADER_WIDTH:blocks_column]
        end_column = blocks_column + blocks.get_state_size(samples.shape[1], dimension)
        state = blocks.view_state(row[blocks_column:end_column], dimension)
        for t in range(offsets[segment], offsets[segment + 1]):
            is_present = blocks.add_sample(parameters, state, samples, t)
            header.gap_length = extend_run(header.gap_length, not is_present, LONG_GAP)
            header.block_fill += 1
            if header.gap_length == LONG_GAP:  # a longer gap must leave the same state
                row[:end_column] = 0.0
                header.gap_length = LONG_GAP
            elif header.block_fill == parameters.block_size:
                header.block_fill = 0.0
                blocks.close_block(parameters, state)
                count = compute_point(density.whitening, state.values, state.is_observed, workspace)
                ratio = compute_log_ratio(density, workspace, count, 0.0, _NO_EXCLUSION)
                peak = _push_ratio(ratios, ratio)
                if peak > header.pending_peak:
                    header.pending_peak, header.remaining_delay = peak, delay
            peaks[t] = header.pending_peak if is_present and not header.remaining_delay else 0.0
            header.remaining_delay = max(header.remaining_delay - 1, 0)
            header.pending_peak -= peaks[t]


@inline
def _push_ratio(ratios: Floats, ratio: float) -> float:
    """Append `ratio`. Returns the middle one if it is the first maximum, and otherwise zero."""
    for k in range(len(ratios) - 1):
        ratios[k] = ratios[k + 1]
    ratios[len(ratios) - 1], highest = ratio, 0
    for k in range(1, len(ratios)):
        highest = k if ratios[k] > ratios[highest] else highest
    return float(ratios[highest]) if highest == len(ratios) // 2 else 0.0


@kernel
def extract_blocks(parameters: BlockParameters, samples: Floats) -> tuple[Floats, Bools]:
    """The statistics of consecutive blocks, (blocks, series), and which of them are observed."""
    dimension, size = _get_dimension(parameters), parameters.block_count
    row = np.zeros(blocks.get_state_size(samples.shape[1], dimension))
    state = blocks.view_state(row, dimension)
    shape = len(samples) // parameters.block_size, dimension // size
    values, is_observed = np.empty(shape), np.empty(shape, np.bool_)
    for block in range(shape[0]):
        for t in range(block * parameters.block_size, (block + 1) * parameters.block_size):
            blocks.add_sample(parameters, state, samples, t)
        blocks.close_block(parameters, state)
        for series in range(shape[1]):
            last = (series + 1) * size - 1
            values[block, series] = state.values[last]
            is_observed[block, series] = state.is_observed[last] > 0
    return values, is_observed


@inline
def _load_window(
    whitening: Floats, statistics: tuple[Floats, Bools], end: int, window: Floats, out: Workspace
) -> int:
    """`compute_point` for the window before block `end`. `window` is (2, dimension) scratch."""
    values, is_observed = statistics
    size = len(whitening)
    for series in range(values.shape[1]):
        for k in range(size):
            window[0, series * size + k] = values[end - size + k, series]
            window[1, series * size + k] = is_observed[end - size + k, series]
    return compute_point(whitening, window[0], window[1], out)


@kernel
def extract_points(whitening: Floats, statistics: tuple[Floats, Bools], ends: Ints) -> Singles:
    """The points of the windows that end before the blocks `ends`; NaN if too little arrived."""
    dimension = len(whitening) * statistics[0].shape[1]
    workspace, window = _allocate_workspace(dimension, len(whitening)), np.empty((2, dimension))
    points = np.empty((len(ends), dimension), np.float32)
    for number, end in enumerate(ends):
        count = _load_window(whitening, statistics, end, window, workspace)
        for k in range(dimension):
            points[number, k] = workspace.point[k] if count >= 0 else np.nan
    return points


@kernel
def compute_held_out_ratios(
    density: DensityParameters,
    statistics: tuple[Floats, Bools],
    ends: Ints,
    radius: int,
    floor: float,
) -> Floats:
    """The log ratios of the same windows, each without the references within `radius` blocks."""
    whitening = density.whitening
    dimension = len(whitening) * statistics[0].shape[1]
    workspace, window = _allocate_workspace(dimension, len(whitening)), np.empty((2, dimension))
    ratios = np.empty(len(ends))
    for number, end in enumerate(ends):
        count = _load_window(whitening, statistics, end, window, workspace)
        excluded = float(end - radius), float(end + radius)
        ratios[number] = compute_log_ratio(density, workspace, count, floor, excluded)
    return ratios
