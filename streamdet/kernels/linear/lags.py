"""The start of a state row in models that regress on past samples: a header, then the lags."""

import numpy as np

from streamdet.arrays import Floats, Singles
from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.jit.records import define_record, get_width

HEADER = define_record("sample_count", "gap_length")
LAGS_START = get_width(HEADER)


@inline
def copy_values(
    source: Floats | Singles, source_start: int, target: Floats | Singles, start: int, count: int
) -> None:
    for k in range(count):
        target[np.uint64(start + k)] = source[np.uint64(source_start + k)]
