"""Convert what users pass for training to arrays, and keep its names, rate and times."""

from collections.abc import Mapping
from typing import Any, Self

from streamdet.arrays import Floats
from streamdet.detection.detector import Detector
from streamdet.errors import StreamdetError
from streamdet.io.samples import is_labelled
from streamdet.timeseries.conversion import as_recording
from streamdet.timeseries.recording import Recording


def list_recordings(recordings: Any) -> list[Any]:
    """A list of scalars is one recording."""
    is_list = isinstance(recordings, list | tuple)
    return (
        list(recordings)
        if is_list and all(hasattr(x, "__len__") for x in recordings)
        else [recordings]
    )


class RecordingConverter:
    """Converts recordings, so that all have the channels and the rate of the first.

    Parameters
    ----------
    rate : the user's rate, or else that of the detector that is being changed.
    record, channels : those of that detector.
    """

    def __init__(
        self,
        rate: float | None = None,
        record: Mapping[str, Any] | None = None,
        channels: int | None = None,
    ) -> None:
        self.rate, self._channels = rate, channels
        keys = "columns", "column_patterns", "is_held"
        self.record = {key: value for key in keys if (value := (record or {}).get(key))}
        """The entries that the trained model's or detector's record needs."""
        self.normal: list[Recording] = []
        """The recordings of `convert_normal`."""

    @property
    def start_times(self) -> list[float | None]:
        """The Unix time of each normal recording's first sample, where it is known."""
        return [recording.start_time for recording in self.normal]

    @classmethod
    def for_detector(cls, detector: Detector, rate: float | None = None) -> Self:
        return cls(rate or detector.rate, detector.record, detector.channels)

    def convert_recordings(
        self, recordings: Any, excluded: tuple[str, ...] = ()
    ) -> list[Recording]:
        converted = []
        for data in list_recordings(recordings):
            if is_labelled(data):
                options = self.record, self._channels, self.rate
                recording = as_recording(data, *options, excluded=excluded)
            else:
                recording = as_recording(data)
            self.rate = self.rate or recording.rate
            if recording.names and "columns" not in self.record:
                self.record["columns"] = recording.names
            if recording.is_held:
                self.record["is_held"] = True
            converted.append(recording)
        return converted

    def convert_samples(self, recordings: Any) -> list[Floats]:
        return [recording.samples for recording in self.convert_recordings(recordings)]

    def convert_normal(self, normal: Any, labels: Any = None) -> tuple[Any, Any]:
        """Return the samples, and the labels in sample indices. Either is None if it was.

        `labels` may be the name of a column of the DataFrames, which is then not a channel.
        """
        if normal is None:
            return None, labels
        items = list_recordings(normal)
        column = labels if isinstance(labels, str) else getattr(labels, "name", None)
        has_column = isinstance(column, str) and all(
            column in getattr(x, "columns", ()) for x in items
        )
        if isinstance(labels, str):
            if not has_column:
                raise StreamdetError(f"{labels=} must name a column of each normal DataFrame")
            labels = [frame[labels] for frame in items]
        recordings = self.convert_recordings(items, (str(column),) if has_column else ())
        self.normal = recordings
        if labels is not None and recordings:
            from streamdet_tools.recordings.intervals import resolve_labels

            labels = resolve_labels(labels, recordings)
        return [recording.samples for recording in recordings], labels

    def convert_targets(self, targets: Any) -> Any:
        if not isinstance(targets, Mapping):
            return targets
        return {name: self.convert_samples(recordings) for name, recordings in targets.items()}
