"""Select the columns of a table that are channels."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from streamdet.errors import StreamdetError
from streamdet.timeseries.tables import Column
from streamdet.timeseries.time_columns import is_axis, is_axis_name, normalize_name


class UnknownColumnError(StreamdetError):
    """A selector matches no column."""


class Selection(NamedTuple):
    """Which channels to read. The first of `columns`, `expected` and `patterns` to apply wins."""

    columns: Sequence[str] = ()
    """Names, indices or patterns that the user gave."""
    expected: Sequence[str] = ()
    """The channel names of the training recordings."""
    patterns: Sequence[str] = ()
    """The selectors of the training recordings, for a table that lacks the `expected` names."""
    excluded: Sequence[str] = ()
    """Columns that are not channels, such as one of labels."""
    keys: Sequence[str] = ()
    """The columns that name the series of a long-format table. By default they are inferred."""
    channel_count: int | None = None
    """If the table has this many numeric columns and no names are expected, all are channels."""


def resolve_columns(
    selectors: Sequence[str], names: Sequence[str] | None, count: int, option: str = "--column"
) -> list[int]:
    """Resolve `selectors` to indices among `count` columns: by name, else pattern, else index."""
    indices, indexed_names = [], list(enumerate(names or ()))
    for selector in selectors:
        exact, key = [k for k, name in indexed_names if name == selector], normalize_name(selector)
        matches = exact or [k for k, name in indexed_names if normalize_name(name) == key]
        if len(matches) > 1:
            raise StreamdetError(f"{selector!r} names columns {matches}; give {option} an index")
        if not matches and "*" in selector:
            matches = [k for k, name in indexed_names if fnmatchcase(name, selector)]
        if not matches and not _is_index(selector, count):
            valid = f"{', '.join(map(repr, names))}, or " if names else ""
            raise UnknownColumnError(
                f"no column {selector!r}; {option} takes {valid}0 to {count - 1}"
            )
        indices += matches or [int(selector)]
    return indices


def _is_index(selector: str, count: int) -> bool:
    return selector.isdecimal() and int(selector) < count


def choose_channels(columns: list[Column], selection: Selection) -> list[int]:
    """Return the indices of the selected channels, which by default are all the signals."""
    names = [column.name for column in columns] if any(c.name for c in columns) else None
    excluded = resolve_columns(selection.excluded, names, len(columns), "--label-column")
    excluded += resolve_columns(selection.keys, names, len(columns), "--key")
    numeric = [
        k
        for k, c in enumerate(columns)
        if c.is_numeric and not c.is_auxiliary and k not in excluded
    ]

    def resolve_selectors(selectors: Sequence[str]) -> list[int]:
        selected = []
        for selector in selectors:
            in_variable = [k for k, c in enumerate(columns) if selector and c.variable == selector]
            selected += in_variable or resolve_columns([selector], names, len(columns))
        return [k for k in selected if k not in excluded]

    selectors, expected = selection.columns, selection.expected
    if expected and not names and not all(_is_index(s, len(columns)) for s in selectors):
        selectors = ()  # A file from the recorder contains only the channels already selected.
    selected = resolve_selectors(selectors)
    if not selected and expected and names:
        try:
            selected = resolve_selectors(expected)
        except UnknownColumnError:
            if len(numeric) > 1 or len(expected) > 1:
                selected = resolve_selectors(selection.patterns or expected)
    if not selected and len(numeric) == selection.channel_count:
        selected = numeric
    selected = selected or [k for k in numeric if _is_signal(columns[k], len(numeric) == 1)]
    if not selected:
        raise StreamdetError("all columns are empty, times or indices; select one with --column")
    for quantity, values in (
        ("rate", {k: f"{columns[k].rate or 0:g} Hz" for k in selected}),
        ("length", {k: f"{columns[k].length} samples" for k in selected}),
    ):
        if len(set(values.values())) > 1:
            details = ", ".join(f"{columns[k].name or k!r} has {v}" for k, v in values.items())
            raise StreamdetError(f"channels differ in {quantity} ({details}); select with --column")
    return selected


def _is_signal(column: Column, is_only_numeric: bool) -> bool:
    if column.head is None:
        return True
    is_excluded = is_axis_name(column.name) if is_only_numeric else is_axis(column)
    values = column.head[~np.isnan(column.head)]
    # A logger's event or status column is empty except for a marker.
    is_marker = 2 * len(values) < len(column.head) and not (values != values[:1]).any()
    return not is_excluded and not (is_marker and (not is_only_numeric or not len(values)))


def get_unique_names(columns: list[Column], selected: list[int]) -> list[str] | None:
    """Return the names of the `selected` columns, or None if any is empty or ambiguous."""
    all_names = [column.name for column in columns]
    names = [all_names[k] for k in selected]
    return names if all(name and all_names.count(name) == 1 for name in names) else None
