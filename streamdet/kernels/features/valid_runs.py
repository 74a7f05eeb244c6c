"""Which samples' residuals and scores are valid, so that features of them are defined."""

import math

from streamdet.arrays import Bools, Floats, Ints
from streamdet.kernels.jit.decorators import kernel
from streamdet.kernels.preprocessing.validity import extend_run


@kernel
def mark_valid_samples(
    memories: tuple[int, int, int],
    table: Floats,
    rows: Ints,
    offsets: Ints,
    samples: Floats,
    is_valid: Bools,
) -> None:
    """is_valid[c, t] is whether channel c's residual is valid, and the last row is for the score.

    `memories` are the samples to skip: at a stream's start, for a residual after a missing value,
    and for the score after one. The state is each channel's run of values, and the sample count.
    """
    channels, (memory, residual_memory, score_memory) = samples.shape[1], memories
    for segment in range(len(rows)):
        state, start, end = table[rows[segment]], offsets[segment], offsets[segment + 1]
        first_valid = start + memory - int(state[channels])
        state[channels] = min(state[channels] + end - start, memory)
        for t in range(start, end):
            is_valid[channels, t] = t >= first_valid
        for channel in range(channels):
            run = int(state[channel])
            for t in range(start, end):
                run = extend_run(run, math.isfinite(samples[t, channel]), memory + 1)
                is_valid[channel, t] = (run > residual_memory) & (t >= first_valid)
                is_valid[channels, t] &= run > score_memory
            state[channel] = run
