"""Excel and OpenDocument workbooks. A sheet is laid out like a CSV file, and is read as one."""

import csv
import io
from contextlib import ExitStack
from datetime import date, datetime
from pathlib import Path

from python_calamine import CalamineWorkbook

from streamdet.errors import StreamdetError
from streamdet.timeseries.tables import Table
from streamdet_tools.recordings.formats import delimited
from streamdet_tools.recordings.options import ReadOptions


def open_table(path: Path, stack: ExitStack, options: ReadOptions) -> Table:
    return delimited.open_table(io.BytesIO(convert_to_text(path, options.sheet).encode()), options)


def convert_to_text(path: Path, sheet_name: str | None = None) -> str:
    """Return the named sheet, or else the one with the most rows, as tab-separated text."""
    with path.open("rb") as file:  # By content, since a pipe has no suffix.
        workbook = CalamineWorkbook.from_filelike(file)
    names = workbook.sheet_names
    if sheet_name is not None and sheet_name not in names:
        raise StreamdetError(
            f"no sheet {sheet_name!r}; --sheet takes {', '.join(map(repr, names))}"
        )
    candidates = [sheet_name] if sheet_name else names
    sheets = (workbook.get_sheet_by_name(name, load_merged_cells=False) for name in candidates)
    rows = max(sheets, key=lambda sheet: sheet.height).to_python(False, preserve_errors=True)
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(
        map(_format_cell, x) for x in rows
    )
    return text.getvalue()


def _format_cell(cell: object) -> str:
    if isinstance(cell, date) and not isinstance(cell, datetime):  # Midnight.
        return f"{cell} 00:00:00"
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**63:
        return str(int(cell))
    return " ".join(str(int(cell) if isinstance(cell, bool) else cell).split())
