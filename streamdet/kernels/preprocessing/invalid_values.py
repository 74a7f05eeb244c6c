"""Replace values that are no measurement with NaN. `limits` has a row for each channel."""

import math

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.kernels.jit.decorators import kernel
from streamdet.kernels.jit.records import define_record, view_records

RUN_STATE = define_record("value", "length")
MIN_RUN_LIMIT = 2  # fewer than MAX_OUTLIER_LENGTH, so the samples that pass start no episode


@kernel
def mask_out_of_range(limits: Floats, samples: Floats, output: Floats) -> None:
    """A row of `limits` is (low, high)."""
    for channel in range(len(limits)):
        low, high = limits[channel, 0], limits[channel, 1]
        for t in range(len(samples)):
            value = samples[t, channel]
            output[t, channel] = value if low <= value <= high else np.nan


@kernel
def mask_stuck_runs(
    limits: Floats, table: Floats, rows: Ints, offsets: Ints, samples: Floats, output: Floats
) -> None:
    """A row of `limits` is (low, high, the longest run of one value between them)."""
    for segment in range(len(rows)):
        for channel, run in enumerate(view_records(table[rows[segment]], RUN_STATE)):
            low, high, max_length = limits[channel, 0], limits[channel, 1], limits[channel, 2]
            previous, length = run.value, run.length
            for t in range(offsets[segment], offsets[segment + 1]):
                output[t, channel] = value = samples[t, channel]
                if value == previous:
                    length += 1
                    if length > (max_length if low <= value <= high else MIN_RUN_LIMIT):
                        output[t, channel] = np.nan
                elif math.isfinite(value):
                    previous, length = value, 1.0
            run.value, run.length = previous, length
