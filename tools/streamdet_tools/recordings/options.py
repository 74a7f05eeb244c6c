"""The options of the format readers."""

from typing import NamedTuple

DATE_ORDERS = "dmy", "mdy", "ymd"


class ReadOptions(NamedTuple):
    """Options that resolve what a file leaves ambiguous. `read_blocks` describes them."""

    decimal: str | None = None
    empty_rows: str | None = None
    dtype: str | None = None
    interleaved: int | None = None
    date_order: str | None = None
    time_zone: str | None = None
    sheet: str | None = None
    source: str = ""
    """What the log calls the file."""
