"""Accept a DataFrame, a Series or a Recording where an array of samples goes."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streamdet.arrays import Floats
from streamdet.errors import StreamdetError
from streamdet.io.samples import as_samples
from streamdet.timeseries.assembly import Assembler
from streamdet.timeseries.columns import Selection, UnknownColumnError
from streamdet.timeseries.frames import open_pandas
from streamdet.timeseries.recording import Recording, concatenate_recordings
from streamdet.timeseries.sampling.rates import Rate, check_rates


def get_record_names(record: Mapping[str, Any], key: str = "columns") -> list[str]:
    """Return a list of names from a model's or a detector's record, which may hold anything."""
    names = record.get(key)
    return list(map(str, names)) if isinstance(names, list) else []


def as_recording(
    data: Any,
    record: Mapping[str, Any] | None = None,
    channels: int | None = None,
    rate: float | None = None,
    *,
    gap_mode: str | None = None,
    excluded: Sequence[str] = (),
    checks_rate: bool = True,
) -> Recording:
    """Return `data` with the channels and the rate of the training recordings.

    Parameters
    ----------
    data : an array, a DataFrame, a Series or a Recording.
    record, channels, rate : those of the model or detector that will take it.
    gap_mode : "skip", "missing" or "hold". By default it is inferred, as for a file.
    excluded : columns that are not channels.
    checks_rate : whether it is an error if `data` has another rate.
    """
    record = record or {}
    expected = get_record_names(record)
    if isinstance(data, Recording):
        recording = _reorder_channels(data, expected)
    elif hasattr(data, "iloc") and len(data):
        patterns = get_record_names(record, "column_patterns")
        selection = Selection((), expected, patterns, excluded, channel_count=channels)
        gap_mode = gap_mode or ("hold" if record.get("is_held") else None)
        recording = replace(_read_pandas(data, selection, gap_mode, rate), row_count=len(data))
    elif hasattr(data, "iloc"):
        return Recording(np.zeros((0, channels or 1)))
    else:
        return Recording(as_samples(data, channels))
    estimate = recording.rate_estimate
    if checks_rate and rate and estimate and not estimate.unit_assumed:
        check_rates(estimate, "the data is at", Rate(rate), "the expected rate is")
    return replace(recording, samples=as_samples(recording.samples, channels))


def _read_pandas(
    data: Any, selection: Selection, gap_mode: str | None, rate: float | None
) -> Recording:
    source = f"the {type(data).__name__}"
    table = open_pandas(data, source)
    if not any(column.name for column in table.columns if column.is_numeric):
        selection = selection._replace(expected=())
    try:
        assembler = Assembler(table, selection, source, gap_mode, rate, in_memory=True)
        return concatenate_recordings(list(assembler.iter_recordings()))
    except UnknownColumnError:
        names = [column.name for column in table.columns if column.name]
        raise StreamdetError(
            f"{source} needs the columns {[*selection.expected, *selection.excluded]}, and has "
            f"{names}; rename them, or pass an array to match them by position"
        ) from None


def _reorder_channels(recording: Recording, expected: list[str]) -> Recording:
    """Channels with other names were selected by the caller, and are matched by position."""
    names = recording.names or []
    if names == expected or not expected or not set(expected) <= set(names):
        if any(x != y and x in expected for x, y in zip(names, expected, strict=False)):
            raise StreamdetError(f"the recording needs the channels {expected}, and has {names}")
        return recording
    indices = [names.index(name) for name in expected]
    return replace(recording, samples=recording.samples[:, indices], names=expected)


def wrap_values(values: Floats, data: Any, recording: Recording, name: str) -> Any:
    """Return a value for each sample of `recording`, as a Series if `data` is a pandas object.

    The Series has the index of `data`, or the samples' times if rows were pivoted or held.
    """
    if not hasattr(data, "iloc"):
        return values
    pandas = sys.modules["pandas"]
    if recording.is_regridded and recording.times is not None:
        index = pandas.Index(recording.times)
        if recording.has_dates:
            index = pandas.to_datetime(np.rint(index * 1e6), unit="us", utc=True)
            index = index.tz_convert(recording.time_zone)
        return pandas.Series(values, index, name=name)
    by_row = np.full(len(data), np.nan)
    if recording.rows is not None:
        is_first = np.diff(recording.rows, prepend=-1) != 0
        by_row[recording.rows[is_first]] = values[is_first]
    return pandas.Series(by_row, data.index, name=name)
