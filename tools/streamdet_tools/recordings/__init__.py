"""Read recordings from files, whole or in blocks."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from streamdet.errors import StreamdetError
from streamdet.timeseries.assembly import GAP_MODES, Assembler
from streamdet.timeseries.columns import Selection
from streamdet.timeseries.recording import Recording, concatenate_recordings
from streamdet.timeseries.sampling.ordering import UnsortedRowsError
from streamdet.timeseries.sampling.rates import Rate
from streamdet.timeseries.tables import iter_block_ranges
from streamdet_tools.recordings import formats
from streamdet_tools.recordings.options import DATE_ORDERS, ReadOptions
from streamdet_tools.recordings.resampling import resample_recording

log = logging.getLogger(__name__)

type Selectors = str | Sequence[str | int]


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Re-raise I/O and parsing errors as a StreamdetError that names `path`."""
    try:
        yield
    except OSError as error:
        raise StreamdetError(f"cannot read {path}: {error.strerror or error}") from None
    except UnsortedRowsError as error:
        raise UnsortedRowsError(f"{path}: {error}") from None
    except (ValueError, EOFError, MemoryError) as error:
        raise StreamdetError(f"{path}: {str(error).strip()}") from None


def read(path: str | PathLike[str], columns: Selectors = (), **options: Any) -> Recording:
    """Read a whole recording into memory.

    Parameters
    ----------
    path, columns, **options
        As for `read_blocks`.

    Returns
    -------
    Recording
        `samples` of shape (T, channels), the channel `names`, the sample `rate`, and each sample's
        `times` and `rows`. `learn` and `Detector.detect` take it in place of an array.
    """
    options["in_memory"] = True
    return concatenate_recordings(list(read_blocks(path, columns, **options)))


def read_blocks(
    path: str | PathLike[str],
    columns: Selectors = (),
    *,
    expected: Sequence[str] | None = None,
    patterns: Sequence[str] = (),
    exclude: Selectors = (),
    key: Selectors = (),
    gaps: str | None = None,
    rate: float | None = None,
    resample: bool = False,
    in_memory: bool = False,
    decimal: str | None = None,
    empty_rows: str | None = None,
    date_order: str | None = None,
    time_zone: str | None = None,
    sheet: str | None = None,
    dtype: str | None = None,
    interleaved: int | None = None,
) -> Iterator[Recording]:
    """Read a recording in blocks of bounded size.

    Parameters
    ----------
    path : str or path-like
        The file, or "-" for standard input.
    columns : sequence of str or int, optional
        The channels, by name, zero-based index or pattern with `*`. Default: all signal columns.
        In a long-format file, names and patterns also select series.
    expected, patterns : sequence of str, optional
        The channel names to read if `columns` is empty and the file has column names, and the
        selectors to use if it lacks those names.
    exclude : sequence of str or int, optional
        Columns that are not channels.
    key : sequence of str or int, optional
        The columns that name the series of a long-format file. By default they are inferred.
    gaps : {"skip", "missing", "hold"}, optional
        Whether a jump in the timestamps is ignored, or is filled with NaN or with the last value.
    rate : float, optional
        The rate in Hz for `resample`, and for data that is reported on change.
    resample : bool, optional
        Whether to resample a recording that has another rate than `rate`.
    in_memory : bool, optional
        Whether to read all rows first, so that rows out of order are sorted wherever they are.
        Otherwise it is an error if they first appear after 2 million values.
    decimal : {".", ","}, optional
        The decimal separator of a text file.
    empty_rows : {"skip", "missing"}, optional
        Whether a row with only separators is ignored or is a missing sample.
    date_order : {"dmy", "mdy", "ymd"}, optional
        The order of day, month and year, where the dates leave it ambiguous.
    time_zone : str, optional
        The zone of dates in text that state none, such as "Europe/Paris". Default: UTC.
    sheet : str, optional
        The sheet of a workbook, or the member of a zip file.
    dtype : str, optional
        The NumPy data type of a raw binary file.
    interleaved : int, optional
        The number of channels in a raw binary file.

    Yields
    ------
    Recording
        Consecutive blocks, each with `samples` of shape (block length, channels).
    """
    path, sample_count = Path(path), 0
    for name, value, choices in (
        ("empty_rows", empty_rows, ("skip", "missing")),
        ("gaps", gaps, GAP_MODES),
        ("date_order", date_order, DATE_ORDERS),
    ):
        if value not in (None, *choices):
            raise StreamdetError(f"{name} must be one of {choices}, not {value!r}")
    if resample and not rate:
        raise StreamdetError("--resample needs the new rate, from --rate or --interval")
    selection = Selection(
        _to_strings(columns), expected or (), patterns, _to_strings(exclude), _to_strings(key)
    )
    options = ReadOptions(
        decimal, empty_rows, dtype, interleaved, date_order, time_zone, sheet, str(path)
    )
    with wrap_read_errors(path), formats.open_table(path, options) as table:
        blocks = Assembler(table, selection, str(path), gaps, rate, in_memory).iter_recordings()
        for block in _resample_blocks(blocks, rate, path) if resample and rate else blocks:
            sample_count += len(block)
            yield block
    if not sample_count:
        raise StreamdetError(f"{path} contains no samples")


def _to_strings(selectors: Selectors) -> list[str]:
    return [selectors] if isinstance(selectors, str) else [str(each) for each in selectors]


def _resample_blocks(blocks: Iterator[Recording], rate: float, path: Path) -> Iterator[Recording]:
    if (first := next(blocks, None)) is None:
        return
    if not first.rate_estimate or first.rate_estimate.matches(Rate(rate)):
        yield first
        yield from blocks
        return
    log.info("%s: resampling from %g Hz to %g Hz", path, first.rate, rate)
    whole = concatenate_recordings([first, *blocks])
    whole = resample_recording(whole, first.rate_estimate.hz, rate)
    yield from (whole[start:stop] for start, stop in iter_block_ranges(*whole.samples.shape))
