"""Whether each channel repeats its previous value."""

import numpy as np

from streamdet.arrays import Bools, Floats, Ints
from streamdet.kernels.jit.decorators import kernel


@kernel
def mark_repeats(
    channels: Ints,
    table: Floats,
    rows: Ints,
    offsets: Ints,
    samples: Floats,
    is_valid: Bools,
    values: Floats,
) -> None:
    """values[k] is 1 where channels[k] repeats, and else 0. The state is the previous sample."""
    for segment in range(len(rows)):
        for k, channel in enumerate(channels):
            previous = table[rows[segment], k]
            for t in range(offsets[segment], offsets[segment + 1]):
                value = samples[t, channel]
                values[k, t] = 1.0 * (value == previous) if is_valid[channel, t] else np.nan
                previous = value if np.isfinite(value) else previous
            table[rows[segment], k] = previous
