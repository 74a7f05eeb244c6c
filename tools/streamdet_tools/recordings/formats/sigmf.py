"""SigMF recordings and archives. Integer samples are scaled to [−1, 1]."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import sigmf

from streamdet.errors import StreamdetError
from streamdet.timeseries.tables import Column, Table, TableBlock, TimeOrigin, iter_block_ranges
from streamdet_tools.recordings.options import ReadOptions

type Capture = dict[str, Any]


def open_table(path: Path, stack: ExitStack, options: ReadOptions) -> Table:
    if path.suffix == ".sigmf-data" and not path.with_suffix(".sigmf-meta").exists():
        raise StreamdetError("the .sigmf-meta file is missing; specify --dtype to read raw binary")
    file = sigmf.fromfile(str(path), skip_checksum=True)
    channels, rate = file.num_channels, file.get_global_field("core:sample_rate")
    captures = file.get_captures() or [{}]
    starts = [0, *(capture["core:sample_start"] for capture in captures[1:])]
    first_sample = captures[0].get("core:sample_start", 0)
    if offset := file.get_global_field("core:offset", 0) * (first_sample > 0):
        starts[1:] = [start - offset for start in starts[1:]]
    lengths = np.diff([*starts, file.sample_count]).tolist()
    # In an archive the library's offset is that of the member; in a file it is the first header.
    base_offset = file.data_offset if file.data_size_bytes is not None else 0

    def read_rows(selected: list[int], _: list[int]) -> Iterator[TableBlock]:
        file.data_offset, index = base_offset, 0
        for k, capture in enumerate(captures):
            file.data_offset += capture.get("core:header_bytes", 0)
            if k:
                index += max(_count_elapsed(captures[k - 1], capture, rate) or 0, lengths[k - 1])
            for start, stop in iter_block_ranges(lengths[k], channels):
                samples = file.read_samples(starts[k] + start, stop - start)
                times = [np.arange(index + start, index + stop) / rate] if rate else []
                yield TableBlock(samples.reshape(-1, channels)[:, selected], times)

    date = _get_date(captures[0])
    origin = None if date is None else TimeOrigin(int(date.view("i8")) / 10**9)
    columns = [Column(rate=rate, origin=origin)] * channels
    return Table(columns, read_rows=read_rows, is_segmented=bool(rate))


def _get_date(capture: Capture) -> np.datetime64 | None:
    text = capture.get("core:datetime")
    return np.datetime64(text.removesuffix("Z").removesuffix("+00:00"), "ns") if text else None


def _count_elapsed(previous: Capture, capture: Capture, rate: float | None) -> int | None:
    """Return the samples, recorded or lost, between the starts of two captures."""
    if "core:global_index" in capture:
        previous_index = previous.get("core:global_index", previous.get("core:sample_start", 0))
        return int(capture["core:global_index"] - previous_index)
    first, second = _get_date(previous), _get_date(capture)
    if not rate or first is None or second is None:
        return None
    elapsed = float((second - first) / np.timedelta64(1, "s"))
    recorded = (capture["core:sample_start"] - previous.get("core:sample_start", 0)) / rate
    digit_count = len(capture["core:datetime"].partition(".")[2].rstrip("Z"))
    return round(elapsed * rate) if elapsed - recorded > 10.0**-digit_count else None
