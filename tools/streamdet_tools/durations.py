"""Lengths of time, as users give them: a count of samples, or a duration such as "8h"."""

import re
from datetime import timedelta

import numpy as np

from streamdet.errors import StreamdetError

type Duration = float | str | timedelta | np.timedelta64

_SECONDS = {"ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_SECONDS["y"] = 31_557_600


def parse_duration(length: Duration, rate: float | None, name: str) -> float:
    if isinstance(length, np.timedelta64):
        length = f"{length / np.timedelta64(1, 's')}s"
    elif isinstance(length, timedelta):
        length = f"{length.total_seconds()}s"
    match = re.fullmatch(r"\s*(\d[\d_]*\.?\d*(?:e[+-]?\d+)?)\s*([a-z]*)\s*", str(length).lower())
    if not match or match[2] not in ("", *_SECONDS) or str(length).endswith("M"):
        raise StreamdetError(
            f"the {name} {length!r} is neither a count of samples nor a duration "
            f"in {', '.join(_SECONDS)}"
        )
    count = float(match[1].replace("_", ""))
    if match[2]:
        if rate is None:
            raise StreamdetError(f"a {name} of {length} needs the sample rate")
        count *= _SECONDS[match[2]] * rate
    if count > 1e30:
        raise StreamdetError(f"the {name} must be at most 1e30 samples, not {count:g}")
    return count


def parse_sample_count(length: Duration | None, rate: float | None, name: str) -> int | None:
    return None if length is None else round(parse_duration(length, rate, name))


def describe_duration(count: float, rate: float | None) -> str:
    """Such as "3.6e+04 samples (3 s)"."""
    text = f"{count:,.0f} samples" if count < 1e7 else f"{count:.3g} samples"
    text = "1 sample" if text == "1 samples" else text
    if rate is None:
        return text
    unit = next((u for u in ("y", "d", "h", "min", "s") if count / rate >= _SECONDS[u]), "ms")
    return f"{text} ({count / rate / _SECONDS[unit]:.3g} {unit})"
