"""Streaming queries. Each stream's state is one value in Spark's state store."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql.streaming.state import GroupState, GroupStateTimeout

from streamdet.plugin import Watcher
from streamdet_spark.processing import SCHEMA, StreamProcessor, to_record_batch
from streamdet_spark.serialisation import SerialisedDetector, load_detector


def detect(
    keyed_rows: DataFrame, serialised: SerialisedDetector, wait: float, expire: float
) -> DataFrame:
    has_timer = min(wait, expire) < math.inf
    return keyed_rows.groupBy("stream").applyInPandasWithState(
        partial(process_group, serialised=serialised, wait=wait, expire=expire),
        SCHEMA,
        "state binary",
        "append",
        GroupStateTimeout.ProcessingTimeTimeout if has_timer else GroupStateTimeout.NoTimeout,
    )


def process_group(
    key: Any,
    frames: Iterable[pd.DataFrame],
    state: GroupState,
    *,
    serialised: SerialisedDetector,
    wait: float,
    expire: float,
) -> Iterator[pd.DataFrame]:
    # The micro-batch's time is checkpointed, so a retry fires the same timeouts.
    now = state.getCurrentProcessingTimeMs() / 1000
    saved = bytes(state.get[0]) if state.exists else None
    watcher = Watcher(load_detector(serialised), key[0], saved, wait=wait)
    processor = StreamProcessor(watcher, serialised.name)
    if not state.hasTimedOut:
        items = (zip(f["sort_key"].tolist(), f["item"].tolist(), strict=True) for f in frames)
        rows = processor.process(sorted(chain.from_iterable(items)), now)
        rows += processor.build_rows(watcher.stop_waiting(now))
    elif watcher.deadline < math.inf:
        rows = processor.build_rows(watcher.stop_waiting(max(now, watcher.deadline)))
    else:
        rows = processor.build_rows(watcher.expire())
    if saved := watcher.save():
        state.update((saved,))
        seconds = watcher.deadline - now if watcher.deadline < math.inf else expire
        if seconds < math.inf:
            state.setTimeoutDuration(max(math.ceil(1000 * seconds), 1))
    elif state.exists:
        state.remove()
    if rows:
        yield to_record_batch(rows).to_pandas(integer_object_nulls=True)
