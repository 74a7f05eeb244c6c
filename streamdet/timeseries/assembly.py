"""Turn a table into a recording: choose the channels, and put their rows on one time axis."""

import logging
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from streamdet.arrays import Bools
from streamdet.errors import StreamdetError
from streamdet.io.samples import as_samples
from streamdet.timeseries import long_format
from streamdet.timeseries.columns import (
    Selection,
    UnknownColumnError,
    choose_channels,
    get_unique_names,
)
from streamdet.timeseries.long_format import KeyColumn
from streamdet.timeseries.recording import Recording
from streamdet.timeseries.sampling import gaps, grids, ordering
from streamdet.timeseries.sampling.rates import Rate, round_rate
from streamdet.timeseries.tables import (
    Column,
    Table,
    TableBlock,
    TimedRows,
    concatenate_rows,
    iter_block_ranges,
)
from streamdet.timeseries.time_columns import TimeAxis, find_time_axis, normalize_name

log = logging.getLogger(__name__)

GAP_MODES = "skip", "missing", "hold"
_LOOKAHEAD_VALUES = 2**21  # Read before deciding whether a table can be streamed.
_HEAD_LENGTH = 2**16  # Rows that give the rate and the statistics of the steps.
_MIN_SERIES_LENGTH = 3  # A shorter series is a stray row.


class Assembler:
    """Reads one table.

    Parameters
    ----------
    table, selection : the source, and the channels to take from it.
    source : what the log calls the table.
    gap_mode : one of `GAP_MODES`, or None to infer it.
    rate : the rate of the grid for data that is reported on change. By default it is estimated.
    in_memory : whether to read all rows first. Otherwise the first rows decide whether to.
    """

    def __init__(
        self,
        table: Table,
        selection: Selection,
        source: str,
        gap_mode: str | None = None,
        rate: float | None = None,
        in_memory: bool = False,
    ) -> None:
        self._table, self._selection, self._source = table, selection, source
        self._gap_mode, self._grid_rate, self._in_memory = gap_mode, rate, in_memory
        columns = table.columns
        if selection.keys and not table.has_text:
            raise StreamdetError("--key is for tables such as CSV and Parquet files")
        candidates = long_format.find_key_candidates(columns, selection) if table.has_text else []
        self._unresolved: UnknownColumnError | None = None
        """Set if the selection names no columns, and so must name series."""
        try:
            self._selected = choose_channels(columns, selection)
        except UnknownColumnError as error:
            if not candidates:
                raise
            self._unresolved = error
            default = Selection(excluded=selection.excluded, keys=selection.keys)
            self._selected = choose_channels(columns, default)
        if not (selection.columns or selection.expected) or self._unresolved:
            self._selected = [k for k in self._selected if k not in candidates] or self._selected
        self._keys = [KeyColumn(k, columns[k]) for k in candidates if k not in self._selected]
        self._names = get_unique_names(columns, self._selected)
        first = columns[self._selected[0]]
        self._rate = Rate(float(first.rate)) if first.rate and 0 < first.rate < np.inf else None
        self._axis = find_time_axis(columns, self._selected)
        if self._axis and self._axis.indices[0] in self._selected:
            self._gap_mode = "skip"
        self._counts_rows = not self._axis and not table.is_segmented
        if not self._axis and self._rate and (first.origin or table.is_segmented):
            self._axis = TimeAxis([], 1.0, first.origin)
        self._period = 1 / self._rate.hz if self._rate and table.is_segmented else None
        """The period of a grid on which the times are known to lie."""
        self._is_held: Bools | None = None
        self._is_regridded = False
        self._row_count = 0

    def iter_recordings(self) -> Iterator[Recording]:
        """Yield consecutive blocks of bounded size."""
        time_indices = self._axis.indices if self._axis else []
        table_blocks = self._table.iter_blocks(self._selected, time_indices)
        table_blocks = (block for block in table_blocks if len(block.samples))
        if (self._counts_rows or self._period) and not self._keys:
            self._log_channels()
            blocks: Iterator[TimedRows] = map(self._convert_block, table_blocks)
            if self._period and self._gap_mode != "skip":
                steps = gaps.StepStatistics.from_period(self._period)
                blocks = gaps.fill_gaps(blocks, steps, self._source)
            yield from (self._create_recording(block, 0.0) for block in blocks)
        elif buffered := self._read_ahead(table_blocks):
            yield from self._assemble_rows(buffered, table_blocks)

    def _convert_block(self, block: TableBlock) -> TimedRows:
        samples, first = as_samples(block.samples), self._row_count
        self._row_count += len(samples)
        rows = np.arange(first, self._row_count) if block.rows is None else block.rows
        if self._axis and block.times:
            return TimedRows(samples, self._axis.combine(block.times), rows)
        if self._axis and self._rate:
            return TimedRows(samples, rows / self._rate.hz, rows)
        return TimedRows(samples, np.broadcast_to(0.0, len(rows)), rows)

    def _read_ahead(self, table_blocks: Iterator[TableBlock]) -> TimedRows | None:
        """Read the first rows, or all rows if the table cannot be streamed."""
        blocks = []
        for block in table_blocks:
            blocks.append(self._convert_block(block))
            for key in self._keys:
                key.append(block)
            # Free text would take unbounded memory.
            self._keys = [k for k in self._keys if len(k.code_by_label) < _HEAD_LENGTH]
            if not self._in_memory and self._row_count >= self._get_lookahead_length():
                blocks = [concatenate_rows(blocks)]
                if not self._needs_all_rows(blocks[0]):
                    break
                self._in_memory = True
        else:
            self._in_memory = True
        return concatenate_rows(blocks) if blocks else None

    def _get_lookahead_length(self) -> int:
        return max(_LOOKAHEAD_VALUES // (len(self._selected) + 2), 1)

    def _get_head(self, block: TimedRows) -> TimedRows:
        return block.take(slice(min(_HEAD_LENGTH, self._get_lookahead_length())))

    def _needs_all_rows(self, block: TimedRows) -> bool:
        return bool(
            self._unresolved
            or self._choose_keys(block)
            or self._is_on_change(block)
            or (not self._counts_rows and grids.is_outer_join(self._get_head(block).samples))
            or not np.array_equal(self._sort_rows(block).rows, block.rows)
        )

    def _choose_keys(self, block: TimedRows) -> list[KeyColumn]:
        if self._selection.keys:
            return self._keys
        if keys := long_format.choose_keys(self._keys, block):
            return keys
        # One series so far. It is long format if the key, not the column, names the readings.
        names = [normalize_name(self._table.columns[k].name) for k in self._selected]
        is_long = self._unresolved or {"value", "state"} & {*names}
        constant = [key for key in self._keys if key.has_key_name and len(key.code_by_label) == 1]
        return constant[:1] if is_long else []

    def _sort_rows(self, block: TimedRows, source: str | None = None) -> TimedRows:
        return ordering.sort_rows(block, bool(self._axis and self._axis.origin), source)

    def _is_on_change(self, series: TimedRows) -> bool:
        if self._counts_rows or not self._axis or self._gap_mode:
            return self._gap_mode == "hold" and not self._counts_rows
        # Home Assistant's history has a row for each change of state.
        time_name = normalize_name(self._table.columns[self._axis.indices[0]].name)
        return time_name == "last changed" or grids.reports_on_change(self._get_head(series))

    def _assemble_rows(
        self, block: TimedRows, table_blocks: Iterator[TableBlock]
    ) -> Iterator[Recording]:
        if self._axis and self._axis.origin and self._axis.origin.warning:
            log.warning("%s: %s", self._source, self._axis.origin.warning)
        if keys := self._choose_keys(block):
            block = self._pivot_series(keys, block)
        elif self._unresolved:
            raise self._unresolved
        else:
            self._log_channels()
            block = self._arrange_wide_rows(block)
        head, width = self._get_head(block), block.samples.shape[1]
        later_blocks = self._stream_rows(table_blocks)
        if self._axis and not self._in_memory:
            later_blocks = ordering.check_order(later_blocks, head, block, bool(self._axis.origin))
        blocks = chain(
            (block.take(slice(*span)) for span in iter_block_ranges(len(block.times), width)),
            later_blocks,
        )
        yield from self._fill_time_axis(head, blocks)

    def _fill_time_axis(self, head: TimedRows, blocks: Iterator[TimedRows]) -> Iterator[Recording]:
        steps = None
        if self._axis and self._period:
            steps = gaps.StepStatistics.from_period(self._period)
            if unit := self._axis.unit:
                hz = round_rate(1 / (self._period * unit), 1e-5)
                self._rate = Rate(hz, unit_assumed=self._axis.unit_assumed)
        elif self._axis and not self._counts_rows:
            if self._gap_mode != "skip" and (period := ordering.find_grid_period(head)):
                head = head.take(~ordering.mark_extra_rows(head, period))
                blocks = ordering.drop_extra_rows(blocks, period, self._source)
            steps = gaps.estimate_step_statistics(head.times)
            self._rate = self._rate or self._axis.estimate_rate(head.times)
        if self._rate and self._rate.unit_assumed:
            message = "%s: the time column has no unit; assuming seconds gives %g Hz"
            log.info(message, self._source, self._rate.hz)
        if steps and self._gap_mode != "skip":
            steps = steps._replace(unambiguous=True) if self._gap_mode else steps
            blocks = gaps.fill_gaps(blocks, steps, self._source, self._is_held)
        for block in blocks:
            if len(block.times):
                yield self._create_recording(block, steps.period if steps else 0.0)

    def _arrange_wide_rows(self, block: TimedRows) -> TimedRows:
        if self._counts_rows:
            return block
        block = self._sort_rows(block, self._source)
        if long_format.has_unnamed_series(self._get_head(block)):
            log.warning(
                "%s: the rows that share a timestamp look like readings of different sensors; if "
                "they are, name the column that identifies them with --key",
                self._source,
            )
        if not self._in_memory:
            return block
        if self._gap_mode != "skip" and grids.is_outer_join(self._get_head(block).samples):
            columns = (block._replace(samples=x[:, None]) for x in block.samples.T)
            return self._align_series([x.take(~np.isnan(x.samples[:, 0])) for x in columns])
        return self._align_series([block]) if self._is_on_change(block) else block

    def _pivot_series(self, keys: Sequence[KeyColumn], block: TimedRows) -> TimedRows:
        series_by_key = long_format.split_series(keys, block)
        names = [self._table.columns[k].name or str(k) for k in self._selected]
        value_columns = list(range(len(names)))
        if self._unresolved or not (self._selection.columns or self._selection.expected):
            value_columns = long_format.find_value_columns(names, list(series_by_key.values()))
        channels: dict[str, TimedRows] = {}
        for key, series in series_by_key.items():
            for k in value_columns:
                is_wide = len(series_by_key) == 1 and not self._unresolved
                name = names[k] if is_wide else f"{key}.{names[k]}"
                name = key or names[k] if len(value_columns) == 1 else name
                channels[name] = series._replace(samples=series.samples[:, k : k + 1])
        columns = [
            Column(name, is_auxiliary=np.isfinite(series.samples).sum() < _MIN_SERIES_LENGTH)
            for name, series in channels.items()
        ]
        selection = self._selection._replace(excluded=(), keys=())
        if not self._unresolved:  # The selection named columns, or nothing, or the only series.
            is_named = set(selection.expected) <= set(channels) or len(names) == 1 < len(channels)
            is_named = is_named and not set(selection.expected) <= set(names)
            selection = selection._replace(columns=()) if is_named else Selection()
        self._names = [columns[k].name for k in choose_channels(columns, selection)]
        skipped = [column.name for column in columns if column.is_auxiliary]
        if skipped and not (selection.columns or selection.expected):
            log.warning("%s: skipped series with too few numbers: %s", self._source, skipped[:10])
        if len(channels) > 1:
            log.info(
                "%s: %d series by %s; reading %s",
                *(self._source, len(channels), " and ".join(repr(key.name) for key in keys)),
                ", ".join(map(repr, self._names)),
            )
        return self._align_series([self._sort_rows(channels[name]) for name in self._names])

    def _align_series(self, all_series: list[TimedRows]) -> TimedRows:
        is_on_change = list(map(self._is_on_change, all_series))
        if len(all_series) == 1 and not is_on_change[0]:
            return all_series[0]
        for k, series in enumerate(all_series):
            all_series[k] = series = series.take(np.isfinite(series.times))
            if not len(series.times):
                raise StreamdetError(f"channel {k} has no row with a valid time")
            all_series[k] = series.take(np.argsort(series.times, kind="stable"))
        unit = self._axis and self._axis.unit
        period = 1 / (self._grid_rate * unit) if self._grid_rate and unit else None
        block, self._period, is_held = grids.align_series(all_series, is_on_change, period)
        self._is_regridded = True
        slot_count = np.ptp(block.times) / (self._period or np.inf) + 1
        if is_held.any() and min(len(series.times) for series in all_series) < slot_count - 0.5:
            self._is_held = is_held
            message = "%s: the rows report changes, so values are held between them (see --gaps)"
            log.info(message, self._source)
        return block

    def _stream_rows(self, table_blocks: Iterator[TableBlock]) -> Iterator[TimedRows]:
        """Yield the rows after the lookahead, which can no longer be pivoted."""
        named_keys = [key for key in self._keys if key.has_key_name and len(key.code_by_label) == 1]
        for table_block in table_blocks:
            block = self._convert_block(table_block)
            for key in named_keys:
                if (codes := key.encode(table_block)).any():
                    raise StreamdetError(
                        f"a second series begins at row {block.rows[codes.argmax()]}; "
                        f"specify --key {key.name!r}"
                    )
            yield block

    def _log_channels(self) -> None:
        selection, columns = self._selection, self._table.columns
        time_count = len(self._axis.indices) if self._axis else 0
        is_default = not (selection.columns or selection.expected)
        if is_default and len(self._selected) + time_count + len(selection.excluded) < len(columns):
            names = ", ".join(map(repr, self._names or self._selected))
            log.info("%s: reading column(s) %s", self._source, names)

    def _create_recording(self, block: TimedRows, period: float) -> Recording:
        times = None
        if self._axis:
            times = self._axis.to_seconds(ordering.fill_unknown_times(block.times, period))
        names = self._names if self._names and len(self._names) == block.samples.shape[1] else None
        return Recording(
            np.ascontiguousarray(block.samples),
            names,
            self._rate,
            times,
            block.rows,
            has_dates=bool(self._axis and self._axis.origin),
            time_zone=self._axis.origin.time_zone if self._axis and self._axis.origin else None,
            is_held=self._is_held is not None and bool(self._is_held.all()),
            is_regridded=self._is_regridded,
        )
