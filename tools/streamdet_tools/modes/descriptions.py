"""An operating mode in words."""

import numpy as np

from streamdet.arrays import Floats
from streamdet.detection.detector import Detector
from streamdet.detection.modes import Mode
from streamdet.kernels.modes.windows import DEVIATION, LEVEL
from streamdet_tools.durations import describe_duration

_MAX_CHANNELS = 3


def describe_mode(mode: Mode, detector: Detector) -> str:
    design, rate = mode.design, detector.rate
    title = {"accepted": "accepted", "stopped": design.name, "named": f"named {design.name!r}"}
    names = detector.channel_names or [f"channel {k}" for k in range(detector.channels)]
    ranges = [
        (f"{name} " if len(names) > 1 else "") + text
        for name, box in zip(names, mode.box, strict=True)
        if (text := _describe_ranges(box[LEVEL, :2], np.maximum(box[DEVIATION, :2], 0) ** 2))
    ]
    if len(ranges) > _MAX_CHANNELS:
        ranges[_MAX_CHANNELS:] = [f"{len(ranges) - _MAX_CHANNELS} more channels"]
    phrases = [f"{'; '.join(ranges)} over {describe_duration(design.window, rate)}"]
    if design.max_duration:
        phrases.append(f"for at most {describe_duration(design.max_duration, rate)}")
    if design.lead_time:
        phrases.append(f"defers starts by up to {describe_duration(design.lead_time, rate)}")
    return f"{title[design.role]}: {', '.join(phrases)}"


def _describe_ranges(levels: Floats, deviations: Floats) -> str:
    phrases = []
    for name, (low, high), floor in ("level", levels, -np.inf), ("deviation", deviations, 0):
        if high < np.inf:
            phrases.append(f"{name} {f'{low:.4g} to' if low > floor else 'up to'} {high:.4g}")
        elif low > floor:
            phrases.append(f"{name} from {low:.4g}")
    return " and ".join(phrases)
