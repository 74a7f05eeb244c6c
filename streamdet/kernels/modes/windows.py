"""The features of a sliding window, by which an operating mode is recognised.

Each channel has its level, the root of its standard deviation, and Cressie and Hawkins' variogram,
the mean of √|x_t − x_t−lag|. That is given at lag 1, and at each lag relative to the mean over the
lags, which describes the spectrum whatever the gain. A window is a ring of blocks.
"""

import math

import numpy as np

from streamdet.arrays import Floats
from streamdet.kernels.jit.decorators import inline, kernel
from streamdet.kernels.jit.records import Record, Records, define_record, get_width, view_records

LAGS = 1, 2, 3, 4, 6, 9, 16
LEVEL, DEVIATION, ROUGHNESS, SPECTRUM = range(4)
LAG_COUNT, HISTORY_LENGTH, BLOCK_COUNT = len(LAGS), max(LAGS), 4
FEATURE_COUNT = SPECTRUM + LAG_COUNT
_MAX_SAMPLE = 1e100  # so that squares stay finite

HISTORY = define_record(
    "count",
    ("values", float, HISTORY_LENGTH + 1),  # the newest is first, and a missing one is NaN
    ("terms", float, LAG_COUNT),  # of the newest value's variogram
)
_SUMS = ("count", "total", "squares")
WINDOW = define_record(
    *((name, float, BLOCK_COUNT) for name in _SUMS),
    *((name, float, BLOCK_COUNT * LAG_COUNT) for name in ("lag_counts", "lag_totals")),
    *((name, float, FEATURE_COUNT) for name in ("features", "biases")),  # for `matching`
)
HISTORY_WIDTH, WINDOW_WIDTH = get_width(HISTORY), get_width(WINDOW)


@inline
def push_value(history: Record, value: float) -> None:
    values = history.values
    for k in range(HISTORY_LENGTH, 0, -1):
        values[k] = values[k - 1] if k <= history.count else np.nan
    values[0] = min(max(value, -_MAX_SAMPLE), _MAX_SAMPLE) if math.isfinite(value) else np.nan
    history.count = min(history.count + 1, HISTORY_LENGTH)
    for k in range(LAG_COUNT):
        history.terms[k] = math.sqrt(abs(values[0] - values[LAGS[k]]))


@inline
def add_to_window(
    windows: Records, histories: Records, origins: Floats, count: int, hop: int, block_count: int
) -> bool:
    """Add the newest sample, which has `count` before it. True if it completes a window."""
    block, phase = count // hop % block_count, count % hop
    for channel, window in enumerate(windows):
        history, first = histories[channel], block * LAG_COUNT
        if phase == 0:
            window.count[block] = window.total[block] = window.squares[block] = 0.0
            for k in range(first, first + LAG_COUNT):
                window.lag_counts[k] = window.lag_totals[k] = 0.0
        centred = history.values[0] - origins[channel]
        if np.isnan(centred):
            continue
        window.count[block] += 1
        window.total[block] += centred
        window.squares[block] += centred**2
        for k in range(LAG_COUNT):
            if not np.isnan(history.terms[k]):
                window.lag_counts[first + k] += 1
                window.lag_totals[first + k] += history.terms[k]
    return phase == hop - 1 and count + 1 >= hop * block_count


@inline
def measure_window(window: Record, first: int, end: int, origin: float, features: Floats) -> None:
    """Fill `features` from blocks `first` to `end`, with NaN for those that have no sample."""
    count = total = squares = 0.0
    for block in range(first, end):
        count, total = count + window.count[block], total + window.total[block]
        squares += window.squares[block]
    features[LEVEL] = origin + total / count
    features[DEVIATION] = math.sqrt(math.sqrt(abs(squares / count - (total / count) ** 2)))
    mean = 0.0
    for k in range(LAG_COUNT):
        count = total = 0.0
        for position in range(first * LAG_COUNT + k, end * LAG_COUNT, LAG_COUNT):
            count, total = count + window.lag_counts[position], total + window.lag_totals[position]
        features[SPECTRUM + k] = total / count
        mean += total / count / LAG_COUNT
    features[ROUGHNESS] = features[SPECTRUM]
    for k in range(SPECTRUM, FEATURE_COUNT):
        features[k] /= mean


@kernel
def extract_features(samples: Floats, origins: Floats, hop: int, features: Floats) -> None:
    """Row k of `features`, (windows, channels, FEATURE_COUNT), is that of sample k × hop on.

    Unlike a stream's windows, these count missing samples too.
    """
    split = HISTORY_WIDTH * len(origins)
    memory = np.zeros(split + WINDOW_WIDTH * len(origins))
    histories, windows = view_records(memory[:split], HISTORY), view_records(memory[split:], WINDOW)
    for t in range(len(samples)):
        for channel, history in enumerate(histories):
            push_value(history, samples[t, channel])
        if add_to_window(windows, histories, origins, t, hop, BLOCK_COUNT):
            for channel, window in enumerate(windows):
                row = features[(t + 1) // hop - BLOCK_COUNT, channel]
                measure_window(window, 0, BLOCK_COUNT, origins[channel], row)
    memory[0] = 0.0  # the views do not keep `memory` alive
