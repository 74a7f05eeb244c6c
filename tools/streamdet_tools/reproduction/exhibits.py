"""The options and results of each paper's `build_exhibits` function."""

from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure


class ExhibitOptions(NamedTuple):
    quick: bool
    """Use few samples and trials, as a smoke test."""
    data_directory: Path | None
    """The directory of public recordings. If it is None, exhibits that need them are skipped."""


type Row = dict[str, str | float | None]


class Exhibit(NamedTuple):
    """A table, a figure, or a figure with a table of its values."""

    name: str
    """The file name stem, such as "fraser-table-1"."""
    title: str
    rows: list[Row]
    figure: Figure | None = None
