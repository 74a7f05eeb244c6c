"""Find the changed part of a recording, which may have normal samples around it."""

import numpy as np

from streamdet.arrays import Floats
from streamdet.detection.detector import Detector
from streamdet.kernels.modes.windows import BLOCK_COUNT, LEVEL, SPECTRUM
from streamdet_tools.modes.features import compute_quantile, extract_features

type Span = tuple[int, int]

_MAX_BLOCKS, _MIN_BLOCK_LENGTH = 256, 4
_MIN_CONTRAST = 7.0  # standard errors, at which a part differs from the rest
_EDGE_DEVIATIONS = 2.0


def find_episodes(detector: Detector, samples: Floats) -> list[Span]:
    """From each episode's onset to that of its recovery."""
    spans = []
    for event in detector.stream().update(samples):
        if event.event == "start":
            spans.append((event.onset, len(samples)))
        elif event.event == "end":
            spans[-1] = spans[-1][0], max(event.onset, spans[-1][0] + 1)
    return spans


def find_contrast(samples: Floats) -> Span | None:
    """The part that differs most from the rest, which includes the opening. None if none does.

    It is Levin and Kline's test for an epidemic change, on the features of blocks.
    """
    length = max(-(-len(samples) // _MAX_BLOCKS), _MIN_BLOCK_LENGTH)
    length += -length % BLOCK_COUNT
    features = extract_features(samples, length)[::BLOCK_COUNT]
    blocks = np.flatnonzero(np.isfinite(features[..., LEVEL]).any(1)).tolist()
    if (count := len(features := features[blocks])) < 4:
        return None
    values = features.reshape(count, -1)
    values = np.nan_to_num(values - compute_quantile(values, 0.5))
    noise = np.sqrt(np.mean(np.diff(values, axis=0) ** 2, 0) / 2)
    noise = np.where(
        (robust := compute_quantile(np.abs(np.diff(values, axis=0)), 0.68)) > 0,
        robust / 2**0.5,
        noise,
    )
    values = np.divide(values, noise, out=np.zeros_like(values), where=noise > 0)
    values.reshape(features.shape)[..., SPECTRUM:] /= 2  # their tails are heavier
    sums = np.vstack([np.zeros_like(values[:1]), np.cumsum(values - values.mean(0), 0)])
    best = _MIN_CONTRAST, 0, 0, 0
    for first in range(1, count):
        lengths = np.arange(1, count - first + 1)[:, None]
        contrasts = np.abs(sums[first + 1 :] - sums[first]) / np.sqrt(
            lengths * (1 - lengths / count)
        )
        offset, column = np.unravel_index(contrasts.argmax(), contrasts.shape)
        best = max(best, (contrasts.max(), first, first + 1 + int(offset), int(column)))
    _, first, end, column = best
    if not end:
        return None
    # The transitions belong to the change.
    series = values[:, column] - np.median(values[: max(first // 2, 1), column])
    is_changed = series * np.sign(series[first:end].mean()) > _EDGE_DEVIATIONS
    while first > 1 and is_changed[first - 1]:
        first -= 1
    while end < count and is_changed[end]:
        end += 1
    return blocks[first] * length, len(samples) if end == count else (blocks[end - 1] + 1) * length
