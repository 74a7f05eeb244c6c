"""Local times without an offset, which repeat when summer time ends."""

from datetime import UTC, datetime
from functools import cache, lru_cache
from zoneinfo import ZoneInfo, available_timezones

MAX_FOLD = 7200.0
"""The longest period that any time zone repeats, in seconds."""
_TRANSITION_GRID = 900  # seconds: every zone changes its offset at a multiple of this
_MAX_TIME = 2**37  # within the range of `datetime`


def compute_fold(local_time: datetime, zone: ZoneInfo) -> float:
    """The seconds between the two occurrences of `local_time` in `zone`, or 0 if it has one."""
    first, second = (local_time.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1))
    return max(second - first, 0.0)


def find_possible_folds(time: float) -> frozenset[float]:
    """`compute_fold` in every time zone, for a local time that was read as UTC."""
    return _find_folds(int(time // _TRANSITION_GRID)) if 0 < time < _MAX_TIME else frozenset()


@lru_cache(256)
def _find_folds(grid_index: int) -> frozenset[float]:
    local_time = datetime.fromtimestamp(grid_index * _TRANSITION_GRID, UTC)
    return frozenset(compute_fold(local_time, zone) for zone in _load_zones())


@cache
def _load_zones() -> list[ZoneInfo]:
    return [ZoneInfo(key) for key in available_timezones()]
