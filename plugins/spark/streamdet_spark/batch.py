"""Batch queries. Spark sorts the rows, and Python holds one Arrow batch at a time."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby
from operator import itemgetter

import pyarrow as pa
from pyspark.sql import DataFrame

from streamdet.plugin import Watcher
from streamdet_spark.processing import SCHEMA, Row, StreamProcessor, to_record_batch
from streamdet_spark.serialisation import SerialisedDetector, load_detector


def detect(keyed_rows: DataFrame, serialised: SerialisedDetector) -> DataFrame:
    ordered = keyed_rows.repartition("stream").sortWithinPartitions("stream", "sort_key", "item")
    return ordered.mapInArrow(partial(process_partition, serialised=serialised), SCHEMA)


def process_partition(
    batches: Iterable[pa.RecordBatch], serialised: SerialisedDetector
) -> Iterator[pa.RecordBatch]:
    processor: StreamProcessor | None = None
    for batch in batches:
        rows: list[Row] = []
        records = zip(*(column.to_pylist() for column in batch.columns), strict=True)
        for stream, group in groupby(records, itemgetter(0)):
            if processor is None or processor.watcher.stream != stream:
                rows += _flush(processor)
                processor = StreamProcessor(
                    Watcher(load_detector(serialised), stream), serialised.name
                )
            rows += processor.process(map(itemgetter(1, 2), group))
        yield to_record_batch(rows)
    yield to_record_batch(_flush(processor))


def _flush(processor: StreamProcessor | None) -> list[Row]:
    """Score the buffered messages. An open episode stays open, as in an engine with checkpoints."""
    return processor.build_rows(processor.watcher.stop_waiting()) if processor else []
