"""A token bucket on a test's evidence, so that one transient cannot pass for a lasting change."""

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.kernels.jit.decorators import kernel


@kernel
def limit_bursts(
    limit: float,
    rate: float,
    tests: Ints,
    table: Floats,
    rows: Ints,
    offsets: Ints,
    increments: Floats,
) -> None:
    """Lower the `increments` of `tests`, so that any n of them sum to at most limit + rate × n.

    `table` has a column for each of `tests`: the part of `limit` that recent increments have used.
    """
    for segment, row in enumerate(rows):
        for column, k in enumerate(tests):
            used, values = table[row, column], increments[k]
            for t in range(np.uint64(offsets[segment]), np.uint64(offsets[segment + 1])):
                used += values[t] - rate
                if used > limit:
                    values[t], used = values[t] - (used - limit), limit
                elif not used > 0:  # also after a NaN increment
                    used = 0.0
            table[row, column] = used
