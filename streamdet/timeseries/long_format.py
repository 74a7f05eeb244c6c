"""Split a long-format table, which has one row per reading, into series by its key columns."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.timeseries.columns import Selection, resolve_columns
from streamdet.timeseries.tables import Column, TableBlock, TimedRows
from streamdet.timeseries.time_columns import normalize_name

_KEY_NAME = re.compile(
    r"(entity|statistic|sensor|device|tag|series|metric|field|measurement|topic|variable|signal"
    r"|parameter|channel|point|station|item)( ?(id|name|path))?"
)
_QUALITY_NAME = re.compile(r"(data )?(quality|status|flags?)( code)?")
_MIN_LEVEL_RATIO = 3  # Of the steps between series to those within one.
_MAX_UNNAMED_SERIES = 64
_MIN_ALTERNATION = 0.9  # The fraction of rows whose key differs from that of the previous row.


def has_key_name(column: Column) -> bool:
    """Whether the name says that the column identifies a sensor."""
    match = _KEY_NAME.fullmatch(normalize_name(column.name))
    if not column.is_numeric:
        return bool(match) and column.head is None
    return bool(match and match[3] == "id")  # A numeric `sensor` or `signal` holds readings.


def find_key_candidates(columns: list[Column], selection: Selection) -> list[int]:
    """Return the columns that may name a row's series, the likeliest first."""
    names = [column.name for column in columns]
    if selection.keys:
        return resolve_columns(selection.keys, names, len(columns), "--key")
    excluded = resolve_columns(selection.excluded, names, len(columns), "--label-column")
    named = [k for k, column in enumerate(columns) if has_key_name(column)]
    others = [k for k, column in enumerate(columns) if column.text_head and k not in named]
    return [k for k in named + others if k not in excluded]


class KeyColumn:
    """Accumulates one column as integer codes."""

    def __init__(self, index: int, column: Column) -> None:
        self.index, self.name, self.has_key_name = index, column.name, has_key_name(column)
        self.code_by_label: dict[str, int] = {}
        self._parts: list[Ints] = []

    def encode(self, block: TableBlock) -> Ints:
        assert block.factorize
        codes, values = block.factorize(self.index)
        known = self.code_by_label
        # The code -1 of an empty cell selects the last entry.
        labels = [*map(_format_label, values), *[""] * bool((codes < 0).any())]
        mapping = np.array([known.setdefault(label, len(known)) for label in labels], np.int64)
        return np.asarray(mapping[codes])

    def append(self, block: TableBlock) -> None:
        self._parts.append(self.encode(block))

    def get_codes(self) -> Ints:
        self._parts = [np.concatenate(self._parts)]
        return self._parts[0]


def _format_label(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return unicodedata.normalize("NFC", str(value)).strip()


def choose_keys(candidates: Sequence[KeyColumn], block: TimedRows) -> list[KeyColumn]:
    """Return the columns that split `block` into series. A status or a comment does not."""
    keys, groups = list[KeyColumn](), np.zeros(len(block.times), np.int64)
    for candidate in candidates:
        label_count = len(candidate.code_by_label)
        if not 1 < label_count <= len(groups) / 2:
            continue
        refined = np.unique(groups * label_count + candidate.get_codes(), return_inverse=True)[1]
        if refined.max() == groups.max():
            continue
        if candidate.has_key_name or _separates_series(groups, refined, block):
            keys, groups = [*keys, candidate], refined
    return keys


def _separates_series(groups: Ints, refined: Ints, block: TimedRows) -> bool:
    """Whether the `refined` groups are simultaneous series that `groups` mixes."""
    repeat_counts = [_count_repeated_times(codes, block.times) for codes in (groups, refined)]
    if repeat_counts[0] > len(groups) / 4:
        return repeat_counts[1] < repeat_counts[0] / 10
    (coarse, is_coarse_step), (fine, is_fine_step) = map(_order_by_group, (groups, refined))
    # Stacked series: each is in order, and the time goes back at the start of the next.
    backward = [
        int((np.diff(block.times[order])[is_step] < 0).sum())
        for order, is_step in ((coarse, is_coarse_step), (fine, is_fine_step))
    ]
    if (
        0 in (backward[1], is_fine_step.sum() - backward[1])
        and 0 < backward[0] != is_coarse_step.sum()
    ):
        changes = np.diff(refined[np.argsort(block.times, kind="stable")]) != 0
        return bool(changes.sum() > 4 * (refined.max() + 1))
    # Polled series: the key alternates, and so does the level of the values.
    if (np.diff(refined[coarse]) != 0).mean() < _MIN_ALTERNATION:
        return False
    mixed, separate = (np.abs(np.diff(block.samples[order, 0])) for order in (coarse, fine))
    mixed, separate = mixed[np.isfinite(mixed)], separate[np.isfinite(separate)]
    return bool(
        len(mixed) and len(separate) and np.median(mixed) > _MIN_LEVEL_RATIO * np.median(separate)
    )


def _order_by_group(groups: Ints) -> tuple[Ints, np.ndarray]:
    """Return a stable order, and which of its steps stay within a group."""
    order = np.argsort(groups, kind="stable")
    return order, np.diff(groups[order]) == 0


def _count_repeated_times(groups: Ints, times: Floats) -> int:
    order = np.lexsort((times, groups))
    return int(((np.diff(times[order]) == 0) & (np.diff(groups[order]) == 0)).sum())


def has_unnamed_series(block: TimedRows) -> bool:
    """Whether a few rows share each timestamp, and their values cycle through as many levels."""
    count = round(len(block.times) / len(np.unique(block.times)))
    if not 1 < count <= min(_MAX_UNNAMED_SERIES, len(block.times) / 10):
        return False
    samples = np.nan_to_num(block.samples, posinf=0, neginf=0)
    mixed, separate = (np.median(np.abs(samples[k:] - samples[:-k]), 0) for k in (1, count))
    return bool((mixed > _MIN_LEVEL_RATIO * separate).any())


def split_series(keys: Sequence[KeyColumn], block: TimedRows) -> dict[str, TimedRows]:
    """Return each series by name, in the order of the names, which no order of rows changes."""
    codes = np.column_stack([key.get_codes() for key in keys])
    order = np.lexsort(codes.T)
    starts = np.flatnonzero(np.diff(codes[order], axis=0).any(1)) + 1
    labels = [list(key.code_by_label) for key in keys]
    series = {
        ".".join(own[code] for own, code in zip(labels, codes[rows[0]], strict=True)): rows
        for rows in np.split(order, starts)
    }
    return {name: block.take(series[name]) for name in sorted(series)}


def find_value_columns(names: Sequence[str], all_series: Sequence[TimedRows]) -> list[int]:
    """Leave out quality codes, and attributes of a series, such as its number or its position."""
    varies = np.zeros(len(names), bool)
    for series in all_series:
        varies |= np.fmax.reduce(series.samples) > np.fmin.reduce(series.samples)
    is_quality = [bool(_QUALITY_NAME.fullmatch(normalize_name(name))) for name in names]
    return np.flatnonzero(varies & ~np.array(is_quality)).tolist() or list(range(len(names)))
