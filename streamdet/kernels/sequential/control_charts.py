"""From feature values to the increments of sequential tests."""

import math

from streamdet.arrays import Bools, Floats, Ints
from streamdet.kernels.jit.decorators import kernel


@kernel
def compute_increments(
    value_rows: Ints, coefficients: Floats, saturates: Bools, values: Floats, increments: Floats
) -> None:
    """increments[k] is slope × g(values[value_rows[k]]) + offset, or 0 where the value is NaN.

    coefficients[k] is floor, ceiling, slope and offset. g clips to the floor and the ceiling or,
    if saturates[k], rises smoothly: 0 at the floor, ½ at the ceiling and 1 in the limit.
    """
    for k, value_row in enumerate(value_rows):
        floor, ceiling, is_smooth = coefficients[k, 0], coefficients[k, 1], saturates[k]
        slope, offset = coefficients[k, 2], coefficients[k, 3]
        for t in range(values.shape[1]):
            value = values[value_row, t]
            if is_smooth:
                excess = max(value - floor, 0)
                bounded = excess / (excess + ceiling - floor)
            else:
                bounded = min(max(value, floor), ceiling)
            increments[k, t] = slope * bounded + offset if math.isfinite(value) else 0.0
