"""streamdet's detectors on Apache Spark. See docs/spark.md."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from pyspark.sql import DataFrame

from streamdet import Detector, StreamdetError
from streamdet_spark import batch, streaming
from streamdet_spark.ordering import add_sort_keys
from streamdet_spark.serialisation import SerialisedDetector

__all__ = ["detect"]

_MAX_TIMER = 1e9  # seconds


def detect(
    messages: DataFrame,
    detector: Detector | str | os.PathLike[str],
    *,
    format: str | None = None,
    options: Mapping[str, Any] | None = None,
    order: str | Sequence[str] = (),
    streams: str = "*",
    wait: float | None = 10.0,
    expire: float | None = 7 * 86_400.0,
) -> DataFrame:
    """Detect events in a batch or streaming DataFrame.

    Parameters
    ----------
    messages : one message per row: its fields as columns or, with `format`, a payload in `value`.
    detector : a detector, or the path of its file.
    format, options : the payload format's name, and its options.
    order : the columns that give the arrival order. The default is `time`, then `index`.
    streams : a glob that selects streams by name.
    wait : in a streaming query, the seconds that an out-of-order message waits for earlier ones.
    expire : in a streaming query, the idle seconds after which a stream's state is dropped.
        None disables either timer.

    Returns
    -------
    One row per event, and a `trouble` row for each data loss or invalid message.
    """
    for name, seconds in ("wait", wait), ("expire", expire):
        is_valid = isinstance(seconds, int | float) and 0 < seconds <= _MAX_TIMER
        if seconds is not None and not is_valid:
            raise StreamdetError(f"`{name}` is {seconds!r}, not None or in (0, {_MAX_TIMER:g}] s")
    serialised = SerialisedDetector.create(detector)
    order_columns = [order] if isinstance(order, str) else order
    rows = add_sort_keys(messages, format, options, order_columns, streams)
    if rows.isStreaming:
        return streaming.detect(rows, serialised, wait or math.inf, expire or math.inf)
    return batch.detect(rows, serialised)
