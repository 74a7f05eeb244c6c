"""Parse text cells as numbers."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from streamdet.arrays import Floats
from streamdet.errors import StreamdetError
from streamdet.timeseries.frames import STATE_VALUES, TextCounter, TimeParser, open_frames
from streamdet.timeseries.tables import Table
from streamdet_tools.recordings.dates import create_time_parsers
from streamdet_tools.recordings.options import ReadOptions

# Numbers whose thousands are grouped by spaces or apostrophes, by points, or by commas.
_GROUP_SPACE = "[ \u00a0\u202f']"
_SPACE_GROUPED = rf"[1-9]\d{{0,2}}({_GROUP_SPACE}\d{{3}})+([.,]\d*)?"
_POINT_GROUPED = r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"
COMMA_GROUPED = r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"
NUMBER = re.compile(rf"(?i)[-+−]?([\d.,]*\d[\d.,]*(e[-+]?\d+)?|{_SPACE_GROUPED}|inf(inity)?|nan)")
_MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "null", "none", "<na>"}
_FULL_WIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)}


def is_text(cell: str) -> bool:
    return cell.casefold() not in _MISSING_VALUES and not NUMBER.fullmatch(cell)


def parse_numbers(
    column: pd.Series[Any],
    decimal: str | None,
    inferred_decimal: str | None = None,
    text_counter: TextCounter | None = None,
    has_states: bool = False,
) -> Floats:
    """Parse cells indexed by line number. The user's `decimal` overrides `inferred_decimal`.

    Text is a missing value if there is a `text_counter`, and otherwise an error. With
    `has_states`, on and true are 1, and off and false are 0.
    """
    cells = column.fillna("").astype(str).str.strip().str.replace("−", "-")
    if not (is_ascii := cells.str.isascii()).all():  # Full-width digits.
        cells = cells.where(is_ascii, cells.str.translate(_FULL_WIDTH_TO_ASCII))
    if has_states:
        states = cells.str.casefold().map({k: f"{v:g}" for k, v in STATE_VALUES.items()})
        cells = cells.where(states.isna(), states)
    cells = cells.mask(cells.str.casefold().isin(_MISSING_VALUES), "nan")
    if text_counter and (is_word := ~cells.str.fullmatch(NUMBER.pattern)).any():
        text_counter.add(cells[is_word], f"line {cells.index[is_word][0]}")
        cells = cells.mask(is_word, "nan")
    without_spaces = cells.str.replace(_GROUP_SPACE, "", regex=True)
    cells = cells.mask(cells.str.fullmatch(f"[-+]?{_SPACE_GROUPED}"), without_spaces)
    with_point = cells[cells.str.contains(".", regex=False)]
    separator = decimal or inferred_decimal
    if separator == "," and len(with_point) and with_point.str.fullmatch(_POINT_GROUPED).all():
        if not decimal and not cells.str.contains(",").any():
            raise _make_ambiguity_error("point", with_point.iloc[0])
        cells = cells.str.replace(".", "")
    with_comma = cells[cells.str.contains(",")]
    is_grouped = len(with_comma) and with_comma.str.fullmatch(COMMA_GROUPED).all()
    separator = "." if is_grouped and with_comma.str.contains(".", regex=False).any() else separator
    if is_grouped and not separator:
        raise _make_ambiguity_error("comma", with_comma.iloc[0])
    literals = cells.str.replace(",", "" if is_grouped and separator == "." else ".")
    is_valid = literals.str.fullmatch(r"(?i)[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?|nan)")
    if not is_valid.all():
        row = int(np.argmin(is_valid.to_numpy()))
        raise StreamdetError(f"line {cells.index[row]}: {cells.iloc[row]!r} is not a number")
    return np.asarray(literals.astype("float64[pyarrow]").to_numpy(float, na_value=np.nan), float)


def _make_ambiguity_error(separator_name: str, cell: str) -> StreamdetError:
    return StreamdetError(
        f"the {separator_name} in {cell!r} may be a decimal or a thousands separator; "
        "specify the decimal separator with --decimal . or --decimal ,"
    )


def coerce_numbers(column: pd.Series[Any]) -> Floats:
    """Parse leniently, with NaN for invalid cells. This is enough to identify a time column."""
    if column.dtype.kind in "fiu":
        return column.to_numpy(np.float64)
    cells = column.astype(str).str.replace("−", "-").str.replace(_GROUP_SPACE, "", regex=True)
    literals = cells.str.replace(r",(?=.*\.)|\.(?=.*,)", "", regex=True).str.replace(",", ".")
    values = pd.to_numeric(literals, errors="coerce").astype(float)
    if column.notna().any() and not values.notna().any():
        return np.where(column.notna(), 0.0, np.nan)
    return np.asarray(values, np.float64)


def open_text_frames(frames: Iterator[pd.DataFrame], options: ReadOptions) -> Table:
    """Present consecutive DataFrames, whose dates may be text in any format, as one table."""

    def create_parser(column: pd.Series[Any]) -> TimeParser | None:
        return create_time_parsers([column.astype(str)], [str(column.name)], options)[0]

    return open_frames(frames, options.source, create_parser)
