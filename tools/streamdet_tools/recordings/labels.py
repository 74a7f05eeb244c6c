"""Read a file of labelled intervals, with a start, an end and a name per row."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from streamdet.arrays import Floats
from streamdet.errors import StreamdetError
from streamdet.timeseries.columns import resolve_columns
from streamdet.timeseries.recording import Recording
from streamdet.timeseries.time_columns import SPREADSHEET_EPOCH, find_unix_unit
from streamdet_tools.recordings import formats, layout, wrap_read_errors
from streamdet_tools.recordings.cells import parse_numbers
from streamdet_tools.recordings.dates import create_date_parser
from streamdet_tools.recordings.intervals import DEFAULT_NAME, find_interval_columns
from streamdet_tools.recordings.options import DATE_ORDERS, ReadOptions

_UNIT_PATTERNS = {
    "samples": r"sample|ind[ei]|idx",
    "us": r"\b[uµμ]s\b|micro",
    "ms": r"\bms\b|milli",
    "minutes": r"\bmin",
    "hours": r"\bh\b|hour",
    "seconds": r"\bs\b|sec|time",
}
_SECONDS_PER_UNIT = {"us": 1e-6, "ms": 1e-3, "seconds": 1, "minutes": 60, "hours": 3600}


def read_labels(
    path: Path,
    rate: float | None,
    units: str | None = None,
    options: ReadOptions | None = None,
    recordings: Sequence[Recording] = (),
) -> list[tuple[Any, Any, str]]:
    """Read labels as sample indices, or as timestamps if the file has dates.

    Without `units`, infer them from the header or the values. The times of the labelled
    `recordings` resolve ambiguous dates.
    """
    options = options or ReadOptions()
    with wrap_read_errors(path):
        headers, columns = layout.read_columns(_read_text(path), options.decimal)
        keys = [header.casefold().replace("_", " ") for header in headers]
        start, end, name = find_interval_columns(keys, len(columns))
        cells = pd.concat([columns[start], columns[end]])
        names = _normalize_names(
            pd.Series(DEFAULT_NAME, columns[start].index) if name is None else columns[name]
        )
        span = _find_span(recordings)
        header = headers[start] if headers else ""
        times = _parse_dates(cells, header, options, recordings)
        numbers = parse_numbers(cells, options.decimal) if times is None else times
        bounds = numbers.reshape(2, -1).T
        if (invalid := ~np.isfinite(bounds.sum(1)) | (names.to_numpy() == "")).any():
            raise StreamdetError(f"line {names.index[invalid][0]} lacks a start, an end or a name")
        if times is None and span and units is None:
            times = _convert_numeric_dates(numbers, span, recordings)
        if times is not None:
            dates = pd.to_datetime(np.rint(times * 1e6).astype(np.int64), unit="us", utc=True)
            return list(zip(dates[: len(names)], dates[len(names) :], names, strict=True))
        units = units or _infer_units(keys[start] if keys else "", cells, bounds, rate)
        if units != "samples":
            if rate is None:
                raise StreamdetError(f"labels in {units} require --rate")
            bounds = bounds * rate * _SECONDS_PER_UNIT[units]
        elif (bounds % 1).any():
            raise StreamdetError("labels in samples must be integers without thousands separators")
        return [(round(a), round(b), n) for (a, b), n in zip(bounds.tolist(), names, strict=True)]


def _read_text(path: Path) -> str:
    if path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods"):
        from streamdet_tools.recordings.formats import workbook

        with formats.wrap_library_errors("a workbook"):
            return workbook.convert_to_text(path)
    return layout.decode_text(path.read_bytes())


def _normalize_names(names: pd.Series[str]) -> pd.Series[str]:
    """Names that differ in case or a final period are one, spelled as it is most often."""
    names = names.str.normalize("NFKC")
    counts = names.value_counts()

    def choose_spelling(group: pd.Series[str]) -> str:
        return min(group, key=lambda name: (-counts[name], name.endswith("."), name.isupper()))

    return names.groupby(names.str.casefold().str.rstrip(".")).transform(choose_spelling)


def _find_span(recordings: Sequence[Recording]) -> tuple[float, float] | None:
    times = [x.times for x in recordings if x.has_dates and x.times is not None]
    return (min(x.min() for x in times), max(x.max() for x in times)) if times else None


def _parse_dates(
    cells: pd.Series[str], header: str, options: ReadOptions, recordings: Sequence[Recording]
) -> Floats | None:
    """Return Unix times, or None if `cells` are not dates. Labels are too few to show the order
    of day and month, so it is the one that puts them inside the recordings."""
    span, candidates = _find_span(recordings), dict[str, Floats]()
    zone = next((x.time_zone for x in recordings if x.time_zone), None)
    for order in [options.date_order] if options.date_order else DATE_ORDERS:
        with suppress(StreamdetError):
            parser = create_date_parser(cells, header, options._replace(date_order=order), zone)
            if parser and parser.origin:
                candidates[order] = parser.parse(cells) + parser.origin.unix_time
    if not candidates:
        return None

    def rank_order(order: str) -> tuple[int, int]:
        times = candidates[order]
        return np.isfinite(times).sum(), _count_overlaps(times, span) if span else 0

    best = max(candidates, key=rank_order)
    for order, times in candidates.items():
        is_tied = rank_order(order) == rank_order(best)
        if is_tied and not np.array_equal(times, candidates[best], equal_nan=True):
            if span and not rank_order(best)[1]:
                break  # The caller reports that they lie outside.
            raise StreamdetError(
                f"the order of day and month in {cells.iloc[0]!r} is ambiguous; specify "
                f"--date-order {best} or --date-order {order}"
            )
    if (is_invalid := np.isnan(candidates[best]) & (cells != "").to_numpy()).any():
        line, cell = next(iter(cells[is_invalid].items()))
        raise StreamdetError(f"line {line}: {cell!r} is not a date")
    return candidates[best]


def _count_overlaps(times: Floats, span: tuple[float, float]) -> int:
    starts, ends = times.reshape(2, -1)
    return int(((starts <= span[1]) & (ends >= span[0])).sum())


def _convert_numeric_dates(
    numbers: Floats, span: tuple[float, float], recordings: Sequence[Recording]
) -> Floats | None:
    """Return Unix times if `numbers` are Unix times or spreadsheet day numbers inside `span`."""
    if unit := find_unix_unit(numbers[0]):
        times = numbers * unit
    elif (numbers % 1).any() or numbers.min() >= max(map(len, recordings)):
        times = np.round(numbers * 86_400 + SPREADSHEET_EPOCH, 3)
    else:
        return None
    return times if _count_overlaps(times, span) else None


def read_label_column(path: Path, column: str, options: ReadOptions) -> pd.Series[Any]:
    """Return one column of a recording, with a value for each data row."""
    with wrap_read_errors(path), formats.open_table(path, options) as table:
        names = [each.name for each in table.columns]
        index, *_ = resolve_columns([column], names, len(names), "--label-column")
        is_numeric = table.columns[index].is_numeric
        channel = next((k for k, each in enumerate(table.columns) if each.is_numeric), index)
        parts, row_count = [], 0
        for block in table.iter_blocks([index if is_numeric else channel], []):
            if is_numeric or not block.factorize:
                values = block.samples[:, 0]
            else:
                codes, labels = block.factorize(index)
                values = np.array([*labels, None], object)[codes]
            rows = row_count + np.arange(len(values)) if block.rows is None else block.rows
            parts.append(pd.Series(values, rows))
            row_count = rows[-1] + 1 if len(rows) else row_count
    return pd.Series(pd.concat(parts), range(row_count), name=names[index] or DEFAULT_NAME)


def _infer_units(header: str, cells: pd.Series[str], bounds: np.ndarray, rate: float | None) -> str:
    for units, pattern in _UNIT_PATTERNS.items():
        if re.search(pattern, header):
            return units
    is_grouped = cells.str.fullmatch(r"\d{1,3}(\.\d00)*").all() and cells.str.contains(r"\.").any()
    if (bounds % 1).any() and not is_grouped:
        return "seconds"
    if is_grouped or (rate and cells.str.contains(r"[.,]0+$").any()):
        raise StreamdetError("the labels may be in samples or seconds; specify --label-units")
    return "samples"
