"""Follows each stream's open episode through its events."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from streamdet.detection.events import Event
from streamdet.engine.history.records import Episode, Mark, Series, StreamKey


class EpisodeLog:
    def __init__(self, open_episodes: Iterable[Episode]) -> None:
        self.open = {episode.key: episode for episode in open_episodes}
        self._changed: dict[str, Episode] = {}

    def add_event(
        self, event: Event, series: Series | None, marks: tuple[Mark, float] | None
    ) -> None:
        """`marks` are the event's onset and time, if the history has its samples."""
        key = event.detector, event.stream
        onset, time = marks or _estimate_marks(event, series)
        episode = self.open.get(key)
        if event.event == "start" or (episode is None and event.event != "end"):
            if episode and episode.id != event.id:
                self.drop(episode)
            self.open[key] = episode = Episode(
                id=event.id,
                series_id=series.id if series else None,
                start=event,
                latest=event,
                onset=onset,
                start_time=time,
            )
        elif episode is None:
            return
        elif event.event == "end":
            episode.end, episode.recovery = event, onset
            del self.open[key]
        else:
            episode.latest = event
        episode.severity = max(episode.severity or 0, event.severity or 0) or None
        self._changed[episode.id] = episode

    def reconcile(self, open_events: Mapping[StreamKey, Event]) -> None:
        """End the episodes that the restored state lacks. A replay may open them again."""
        for key, episode in list(self.open.items()):
            if key not in open_events or open_events[key].index < episode.start.index:
                self.drop(episode)

    def reopen(self, episode: Episode) -> None:
        episode.end = episode.recovery = None
        self.open[episode.key] = self._changed[episode.id] = episode

    def drop(self, episode: Episode) -> None:
        episode.end = replace(episode.latest, event="end", reason="dropped")
        episode.recovery = Mark(episode.onset.position + 1, episode.start_time)
        self._changed[episode.id] = self.open.pop(episode.key)

    def take_changed(self) -> list[Episode]:
        """Copies, which another thread may read."""
        changed, self._changed = self._changed, {}
        return [replace(episode) for episode in changed.values()]


def _estimate_marks(event: Event, series: Series | None) -> tuple[Mark, float]:
    time, rate = event.time or 0.0, series and series.rate
    position = series.compute_position(event.onset) if series else event.onset
    return Mark(position, time - (event.index - event.onset) / rate if rate else time), time
