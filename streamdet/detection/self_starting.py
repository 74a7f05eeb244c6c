"""The design of a scale monitor, and the detector that needs nothing else: no recording, no model.

The engine builds these as it finds each stream's rate.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from streamdet.detection import scales
from streamdet.detection.detector import Detector
from streamdet.detection.rules.multiscale import Multiscale
from streamdet.detection.scales import ScaleDesign, ScaleMonitor
from streamdet.detection.settings import MIN_WARM_UP
from streamdet.errors import StreamdetError
from streamdet.kernels.scales import blocks
from streamdet.models import AdaptiveAR
from streamdet.preprocessing.contract import Transform

_DEFAULT_SECONDS, _DEFAULT_SAMPLES = 30 * 86_400, 1e9  # between false alarms
DEFAULT_STATE_BYTES = 64_000
WAVEFORM_RATE = 50.0  # Hz, from which a signal is an oscillation and not a series of readings
_WAVEFORM_DELAY = 64  # samples in which a change of its amplitude becomes measurable
_LONGEST_WINDOW = 2 * scales.SECONDS_PER_DAY
_MIN_LEVELS, _LEVELS_WITHOUT_RATE = 5, 10
_HOLD_SECONDS, _MIN_HOLD, _MAX_HOLD = 7200, 8, 128  # the last two in samples
_LEARNING_GROUPS = 8
_LEARNING_INTERVAL_FACTOR = 1 / 16  # a monitor that learns raises each false alarm only once


def get_default_interval(rate: float | None) -> float:
    """The default false-alarm interval, in samples."""
    return _DEFAULT_SAMPLES if rate is None else _DEFAULT_SECONDS * rate


def build_detector(
    monitor: ScaleMonitor, transforms: Sequence[Transform] = (), **settings: Any
) -> Detector:
    """A detector whose only tests are those of `monitor`. `settings` are those of `Detector`."""
    channel_count = len(monitor.channels)
    return Detector(
        background=AdaptiveAR(order=0, samples=MIN_WARM_UP * channel_count, channels=channel_count),
        transforms=transforms,
        scales=monitor,
        **dict[str, Any]({"threshold": 1} | settings, rule=Multiscale.name),
    )


def design_self_starting_monitor(
    channel_count: int, rate: float | None, interval: float, state_bytes: int | None
) -> ScaleMonitor:
    """The most complete design that fits in `state_bytes` for each stream."""
    longest = math.log(_LONGEST_WINDOW * rate, blocks.BRANCHING) if rate else _LEVELS_WITHOUT_RATE
    level_count = min(max(math.ceil(longest), _MIN_LEVELS), scales.MAX_LEVELS)
    full = replace(
        design_monitor(rate, _LEARNING_INTERVAL_FACTOR * interval * channel_count, level_count),
        group_count=_LEARNING_GROUPS,
        day_count=scales.MAX_DAYS * (scales.SECONDS_PER_DAY * (rate or 0) >= 1),
        learns=True,
    )
    for design in _iterate_smaller_designs(full):
        monitor = ScaleMonitor(design, range(channel_count))
        size = 8 * sum(build_detector(monitor, rate=rate).state_sizes)
        if size <= (DEFAULT_STATE_BYTES if state_bytes is None else state_bytes):
            break
    if state_bytes is not None and size > state_bytes:
        raise StreamdetError(
            f"{channel_count} channel(s) need state_bytes of at least {size}; got {state_bytes}"
        )
    return monitor


def design_monitor(rate: float | None, interval: float, level_count: int) -> ScaleDesign:
    is_waveform = (rate or 0) >= WAVEFORM_RATE
    spectrum_count = min(max(level_count - 3, 0), scales.MAX_SPECTRA)
    return ScaleDesign(
        level_count=level_count,
        shape_level_count=min(level_count, scales.MAX_SHAPE_LEVELS),
        spectrum_count=spectrum_count * (is_waveform or rate is None),
        rate=rate,
        is_waveform=is_waveform,
        start_delay=_WAVEFORM_DELAY * is_waveform,
        min_hold=round(min(max(_HOLD_SECONDS * (rate or np.inf), _MIN_HOLD), _MAX_HOLD)),
        interval=interval,
    )


def _iterate_smaller_designs(design: ScaleDesign) -> Iterator[ScaleDesign]:
    """Each gives up what costs most and detects least."""
    yield design
    for name, value in (
        *(("group_count", count) for count in (7, 6, 5, 4)),
        ("day_count", 8),
        ("group_count", 2),
        ("spectrum_count", 2),
        ("shape_level_count", 2),
        ("day_count", 4),
        ("spectrum_count", 1),
        ("group_count", 1),
        ("shape_level_count", 0),
        ("day_count", 0),
        ("spectrum_count", 0),
        *(("level_count", count) for count in (10, 7, _MIN_LEVELS)),
    ):
        yield (design := replace(design, **{name: min(value, getattr(design, name))}))
