"""Sums of log-likelihood ratios over the last `window` samples (Fraser, eq. 2).

Nothing is ever subtracted, so one huge ratio leaves no rounding error behind. Time is cut into
blocks of `window`. A sum is this block's sum so far plus a suffix sum of the previous block, and a
ring holds this block's ratios in place of the suffix sums that have been used.
"""

import math

from streamdet.arrays import Floats, Ints
from streamdet.kernels.jit.decorators import kernel
from streamdet.kernels.jit.records import define_record, get_width, view_records
from streamdet.kernels.preprocessing.validity import extend_run, is_incomplete, is_missing

# After it, each test has its sum over this block, and its ring.
_HEADER = define_record("position", "skip_count", "gap_length")
HEADER_WIDTH = get_width(_HEADER)


@kernel
def compute_moving_sums(
    window: int,
    gap_memory: int,
    settling: int,
    long_gap: int,
    handles_missing_channels: bool,
    table: Floats,
    rows: Ints,
    offsets: Ints,
    samples: Floats,
    scores: Floats,
    sums: Floats,
) -> None:
    """Fill `sums` (tests, samples). The lengths are those of `EpisodeParameters`."""
    for segment in range(len(rows)):
        row = table[rows[segment]]
        header = view_records(row, _HEADER)[0]
        position, skip_count = int(header.position), int(header.skip_count)
        for t in range(offsets[segment], offsets[segment + 1]):
            is_skipped = is_incomplete(samples, t)
            if is_skipped and handles_missing_channels:
                is_skipped = is_missing(samples[t])
            is_skipped |= math.isnan(scores[0, t])
            header.gap_length = extend_run(header.gap_length, is_skipped, long_gap)
            skip_count = max(skip_count - 1, (gap_memory + 1) * is_skipped)
            skip_count = max(skip_count, (settling + 1) * (header.gap_length == long_gap))
            for test in range(len(sums)):
                block_sum = HEADER_WIDTH + test * (window + 1)
                ring = block_sum + 1
                ratio = 0.0 if skip_count else scores[test + 1, t] - scores[0, t]
                row[block_sum] += ratio
                row[ring + position] = ratio
                if position + 1 < window:
                    sums[test, t] = row[block_sum] + row[ring + position + 1]
                else:
                    sums[test, t], row[block_sum] = row[block_sum], 0.0
                    for k in range(ring + window - 2, ring - 1, -1):
                        row[k] += row[k + 1]
            position = position + 1 if position + 1 < window else 0
            if header.gap_length == long_gap and position:  # all longer gaps leave the same state
                position = 0
                row[HEADER_WIDTH:] = 0.0
        header.position, header.skip_count = position, skip_count
