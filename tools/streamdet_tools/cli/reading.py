"""The options of every command that reads recordings."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from streamdet_tools.cli.sidecar_files import find_companion_files

if TYPE_CHECKING:
    from streamdet.arrays import Floats
    from streamdet.timeseries.recording import Recording
    from streamdet.timeseries.sampling import rates

type Command = Callable[..., None]

FILE = click.Path(dir_okay=False, path_type=Path)
_READER_OPTIONS = (
    *("key", "resample", "gaps", "date_order", "time_zone", "decimal", "empty_rows"),
    *("sheet", "in_memory", "dtype", "interleaved"),
)


class MultiFileCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Let each FILE... option take several values, as a shell glob expands to."""
        variadic_options = [
            [name] for p in self.params if p.metavar == "FILE..." for name in p.opts
        ]
        expanded: list[str] = []
        for arg in args:
            is_file = arg == "-" or not arg.startswith("-")
            if expanded[-2:-1] in variadic_options and expanded[-2].startswith("-") and is_file:
                expanded.append(expanded[-2])
            expanded.append(arg)
        return super().parse_args(ctx, expanded)


class RecordingReader:
    """Reads recordings, and checks that all have the same channels and sample rate."""

    def __init__(self, columns: Sequence[str], rate: float | None, **options: Any) -> None:
        self._columns, self._rate_option, self.options = columns, rate, options
        self.rate = rate
        """From --rate, else the training recordings, else the first file that has a rate."""
        self.column_names: list[str] | None = None
        self._patterns = list(columns) if any("*" in column for column in columns) else []
        self._is_held = False
        self._rate_origin, self._rate_uncertainty = "--rate is", 0.0

    def read_samples(self, path: Path, channels: int | None = None) -> Floats:
        return self.read_recording(path, channels).samples

    def read_recording(self, path: Path, channels: int | None = None) -> Recording:
        from streamdet.timeseries.recording import concatenate_recordings

        return concatenate_recordings(list(self.read_blocks(path, channels, in_memory=True)))

    def read_blocks(
        self, path: Path, channels: int | None = None, *, in_memory: bool = False
    ) -> Iterator[Recording]:
        """Yield blocks with the expected names and rate. `channels` is the expected count."""
        from dataclasses import replace

        from streamdet.errors import StreamdetError
        from streamdet.timeseries.sampling.rates import Rate
        from streamdet_tools.recordings import read_blocks

        options: dict[str, Any] = self.options | {
            "expected": self.column_names,
            "patterns": self._patterns,
            "gaps": self.options["gaps"] or ("hold" if self._is_held else None),
            "rate": self.rate,
            "resample": self.options["resample"] and self.rate is not None,
            "in_memory": self.options["in_memory"] or in_memory,
        }
        for block in read_blocks(path, self._columns, **options):
            self.column_names = self.column_names or block.names
            self._is_held = self._is_held or block.is_held
            if channels not in (None, channel_count := block.samples.shape[1]):
                raise StreamdetError(
                    f"{path} has {channel_count} channel(s), but {channels} are expected; "
                    "select them with --column"
                )
            if block.rate_estimate and not (block.rate_estimate.unit_assumed and self._rate_option):
                self._check_rate(block.rate_estimate, f"{path} is at")
            names = self.column_names if len(self.column_names or ()) == channel_count else None
            yield replace(block, names=names, rate_estimate=Rate(self.rate) if self.rate else None)

    def read_labels(
        self,
        files: Sequence[Path],
        units: str | None,
        paths: Sequence[Path],
        recordings: Sequence[Recording],
    ) -> Any:
        """Return the labels of the `recordings` at `paths`, from `files` or --label-column."""
        if files and self.options.get("exclude"):
            raise click.UsageError("give either --labels or --label-column")
        if not files and not self.options.get("exclude"):
            return None
        from streamdet_tools.recordings import intervals, labels
        from streamdet_tools.recordings.options import ReadOptions

        options = ReadOptions(**{k: v for k, v in self.options.items() if k in ReadOptions._fields})
        entries: list[Any] = [
            labels.read_labels(path, self.rate, units, options, recordings) for path in files
        ]
        for path in () if files else paths:
            if str(path) == "-":
                raise click.UsageError("--label-column cannot read standard input")
            entries.append(labels.read_label_column(path, self.options["exclude"], options))
        return intervals.resolve_labels(entries, recordings)

    def copy_without_columns(self) -> RecordingReader:
        """Return a reader with the same options and rate, for files with other columns."""
        reader = copy.copy(self)
        reader._columns, reader.column_names, reader._patterns = (), None, []
        return reader

    def describe_columns(self) -> dict[str, Any]:
        """Return the entries of a training record that `match_training` reads."""
        optional = {"column_patterns": self._patterns, "is_held": self._is_held}
        return {"columns": self.column_names} | {k: v for k, v in optional.items() if v}

    def match_training(self, record: dict[str, Any], rate: float | None) -> None:
        """Expect the column names and `rate` of a model's or detector's training recordings."""
        from streamdet.timeseries.conversion import get_record_names
        from streamdet.timeseries.sampling import rates

        self.column_names = get_record_names(record) or None
        self._patterns = get_record_names(record, "column_patterns")
        self._is_held = bool(record.get("is_held"))
        if rate:
            self._check_rate(rates.Rate(rate), "training was at")

    def _check_rate(self, rate: rates.Rate, origin: str) -> None:
        from streamdet.timeseries.sampling import rates

        if self.rate is None:
            self.rate, self._rate_uncertainty, self._rate_origin = rate.hz, rate.uncertainty, origin
        else:
            expected = rates.Rate(self.rate, self._rate_uncertainty)
            rates.check_rates(rate, origin, expected, self._rate_origin)


def list_recordings(paths: Iterable[Path]) -> list[Path]:
    """Replace each directory by the recordings directly in it."""
    listed = []
    for path in paths:
        if not path.is_dir():
            listed.append(path)
            continue
        files = sorted(x for x in path.iterdir() if x.is_file() and not x.name.startswith("."))
        if not files:
            raise click.UsageError(f"there are no recordings directly in the directory {path}")
        # A format with several files is named by its header.
        headers = [
            file for file in files if file.suffix.lower() in (".hea", ".sigmf-meta", ".tdms")
        ]
        companions = {x for header in headers for x in find_companion_files(header) - {header}}
        listed += [file for file in files if file not in companions]
    return listed


def add_recordings_option(name: str, **attributes: Any) -> Callable[[Command], Command]:
    """An option that takes files, and directories of files."""
    return click.option(
        name,
        type=click.Path(path_type=Path),
        multiple=True,
        metavar="FILE...",
        callback=lambda context, parameter, paths: list_recordings(paths),
        help="Recordings, or directories of them.",
        **attributes,
    )


def combine_options(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


add_label_options = combine_options(
    click.option(
        "--labels",
        type=FILE,
        multiple=True,
        metavar="FILE...",
        help="Rows of start, end, name: a file for each recording, or one file of dates.",
    ),
    click.option("--label-units", type=click.Choice(["samples", "seconds", "ms"])),
    click.option("--label-column", metavar="COLUMN", help="A column of labels, with 0 for normal."),
)


def add_reader_options(command: Command) -> Command:
    """Add the file-reading options, and pass them to `command` as `reader`."""

    @click.option("--column", multiple=True, help="A channel or series: name, pattern or index.")
    @click.option("--key", multiple=True, help="The column that names a long-format row's series.")
    @click.option(
        "--rate", type=SampleRate(), metavar="HZ", help="Sample rate. [default: the file's]"
    )
    @click.option("--interval", metavar="5min", help="Sample interval, in place of --rate.")
    @click.option("--resample", is_flag=True, help="Resample recordings that have another rate.")
    @click.option(
        "--gaps",
        type=click.Choice(["skip", "missing", "hold"]),
        help="Treatment of gaps in the timestamps.",
    )
    @click.option("--date-order", type=click.Choice(["dmy", "mdy", "ymd"]), help="If ambiguous.")
    @click.option("--time-zone", metavar="ZONE", help="Of dates that state none. [default: UTC]")
    @click.option("--decimal", type=click.Choice(".,"), help="Decimal separator, if ambiguous.")
    @click.option(
        "--empty-rows", type=click.Choice(["skip", "missing"]), help="Treatment of empty rows."
    )
    @click.option("--sheet", metavar="NAME", help="A workbook's sheet, or a zip file's member.")
    @click.option("--in-memory", is_flag=True, help="Read all rows first, to sort a long file.")
    @click.option("--dtype", metavar="TYPE", help="For raw binary: int16, '>f4', complex64...")
    @click.option(
        "--interleaved", type=click.IntRange(1, 2**16), metavar="N", help="Channels in raw binary."
    )
    @functools.wraps(command)
    def call_with_reader(
        column: Sequence[str], rate: float | None, interval: str | None, **arguments: Any
    ) -> None:
        options = {name: arguments.pop(name) for name in _READER_OPTIONS}
        options["exclude"] = arguments.pop("label_column", None) or ()
        if interval is not None:
            rate = _parse_interval(interval, rate)
        command(reader=RecordingReader(column, rate, **options), **arguments)

    return call_with_reader


def _parse_interval(interval: str, rate: float | None) -> float:
    """Return the rate in Hz. A number with no unit is in seconds."""
    from streamdet_tools.durations import parse_duration

    if rate is not None:
        raise click.UsageError("give either --rate or --interval")
    if not (seconds := parse_duration(interval, 1.0, "interval")) >= 1e-15:
        raise click.UsageError(f"--interval must be positive; got {interval!r}")
    return 1 / seconds


class SampleRate(click.FloatRange):
    def __init__(self) -> None:
        super().__init__(0, 1e15, min_open=True)

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        if str(value).lower().lstrip("+-") == "nan":  # NaN passes FloatRange's checks.
            self.fail("the rate must be a number", param, ctx)
        return super().convert(value, param, ctx)
