"""Matches the channels that a source names to the columns that a detector was trained on."""

from collections.abc import Sequence

from streamdet.detection.detector import Detector
from streamdet.errors import StreamdetError


def match_channels(names: Sequence[str], detector: Detector, *, strict: bool = False) -> list[int]:
    """For each of the detector's channels, its index in `names`. Raises if there is no match.

    If some columns have no match by name, the channels are taken in order, unless `strict` is set
    or a name that does match contradicts that order. A single channel matches any single column.
    """
    columns = detector.channel_names
    matches = [_find_name(column, names) for column in columns]
    indexes = [index for index in matches if index is not None]
    if len(set(indexes)) == detector.channels:
        return indexes
    if len(names) != detector.channels:
        expected = f"the columns {columns}" if columns else f"{detector.channels} channel(s)"
        raise StreamdetError(
            f"{detector.name} takes {expected}, and the source gives {len(names)}: {list(names)}"
        )
    is_in_order = all(match in (None, index) for index, match in enumerate(matches))
    if len(columns) > 1 and (strict or not is_in_order):
        raise StreamdetError(
            f"{detector.name} takes the columns {columns}, and the source gives {list(names)}; "
            "set the source's `columns` to the column name of each channel"
        )
    return list(range(detector.channels))


def _find_name(column: str, names: Sequence[str]) -> int | None:
    """Return the index of `column`, or of its only case-insensitive suffix match in `names`."""
    if column in names:
        return names.index(column)
    suffix = f".{column.casefold()}"
    indexes = [index for index, name in enumerate(names) if f".{name.casefold()}".endswith(suffix)]
    return indexes[0] if len(indexes) == 1 else None
