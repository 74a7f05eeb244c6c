"""`tabulate_episodes`: a detector's events as a table."""

from collections.abc import Iterable, Mapping
from datetime import tzinfo
from typing import Any

import msgspec
import pandas as pd

from streamdet.detection.events import Event
from streamdet.errors import StreamdetError

type Events = Iterable[Event | Mapping[str, Any]]

_MIN_UNIX_TIME = 1e8  # In 1973. Smaller times are seconds from the start of a recording.
_COLUMN_TYPES = {
    "stream": "str",
    "label": "str",
    "start_time": "float64",
    "end_time": "float64",
    "duration": "float64",
    "severity": "float64",
    "channel_name": "str",
    "feature": "str",
    "direction": "str",
    "update_count": "int64",
    "reason": "str",
    "summary": "str",
    "onset": "int64",
    "start": "int64",
    "end": "Int64",
    "start_row": "Int64",
    "end_row": "Int64",
    "channel": "Int64",
    "detector": "str",
}


def convert_events(events: Events) -> list[Mapping[str, Any]]:
    """Accept Event objects, the objects that `streamdet detect` prints, or a DataFrame of them."""
    if isinstance(events, pd.DataFrame):
        events = events.astype(object).where(events.notna(), None).to_dict("records")  # type: ignore[assignment]
    records = [msgspec.structs.asdict(x) if isinstance(x, Event) else x for x in events]
    for record in records:
        if not isinstance(record, Mapping) or not {"event", "index"} <= record.keys():
            raise StreamdetError(f"an event needs the fields `event` and `index`; got {record!r}")
    return records


def tabulate_episodes(events: Events, time_zone: str | tzinfo | None = "UTC") -> pd.DataFrame:
    """Summarise events as one row for each episode, in the order of their starts.

    Parameters
    ----------
    events : from `Detector.detect`, or the decoded JSON of `streamdet detect` or of the engine.
        They may come from several streams.
    time_zone : the zone of the timestamps. None gives timestamps with no zone, which compare with
        those of a DataFrame that has none.

    Returns
    -------
    DataFrame
        docs/evaluation.md lists the columns. An episode that is still open has no end.
    """
    episodes: list[dict[str, Any]] = []
    open_episodes: dict[tuple[Any, Any], dict[str, Any]] = {}
    for event in convert_events(events):
        key, kind = (event.get("detector"), event.get("stream")), event["event"]
        if kind == "start":
            episodes.append(_create_episode(event))
            open_episodes[key] = episodes[-1]
        if (episode := open_episodes.get(key)) is None or kind not in ("update", "label", "end"):
            continue
        episode["label"] = event.get("label") or episode["label"]
        severities = episode["severity"], event.get("severity")
        episode["severity"] = max((x for x in severities if x is not None), default=None)
        episode["update_count"] += kind == "update"
        if kind == "end":
            episode |= {"end": event["index"], "end_row": event.get("row")}
            episode |= {"end_time": event.get("time"), "reason": event.get("reason")}
            del open_episodes[key]
    table = pd.DataFrame(episodes, columns=list(_COLUMN_TYPES)).astype(_COLUMN_TYPES)
    table["duration"] = pd.to_timedelta((table["end_time"] - table["start_time"]).round(6), "s")
    if not (table["start_time"].abs() < _MIN_UNIX_TIME).any():
        for name in "start_time", "end_time":
            microseconds = (table[name] * 1e6).round()
            table[name] = pd.to_datetime(microseconds, unit="us", utc=True).dt.tz_convert(time_zone)
    return table


def _create_episode(start: Mapping[str, Any]) -> dict[str, Any]:
    episode = {name: start.get(name) for name in _COLUMN_TYPES}
    episode |= {"start": start["index"], "onset": start.get("onset", start["index"])}
    episode |= {"start_time": start.get("time"), "start_row": start.get("row")}
    return episode | {"update_count": 0, "reason": None}
