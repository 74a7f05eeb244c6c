"""Partitions a batch among threads. All segments of a stream go to one thread, in order."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from operator import itemgetter
from weakref import WeakKeyDictionary

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.detection.detector import Detector
from streamdet.io.batch import Batch
from streamdet.kernels.episodes.crossings import Crossing

_MIN_THREAD_SECONDS = 5e-4  # the least work that justifies a thread


class WorkerPool:
    def __init__(self, count: int = 1) -> None:
        self.count = count
        self._pool = ThreadPoolExecutor(max(count - 1, 1), "worker")
        self._costs: WeakKeyDictionary[Detector, float] = WeakKeyDictionary()  # seconds/sample

    def step(
        self, detector: Detector, tables: Sequence[Floats], batch: Batch
    ) -> tuple[list[Crossing], Floats]:
        """Return the crossings and the trace of `detector.step`, identical for any `count`."""
        if self.count == 1:
            return detector.step(tables, batch)[:2]
        start_time, size = time.perf_counter(), len(batch.samples)
        estimated_seconds = self._costs.get(detector, 1.0) * size
        part_count = min(self.count, int(estimated_seconds / _MIN_THREAD_SECONDS))
        groups = _partition_batch(batch, part_count) if part_count > 1 else []
        if len(groups) < 2:
            crossings, trace = detector.step(tables, batch)[:2]
        else:
            trace = np.empty(size)
            arguments = detector, tables, batch, trace
            futures = [self._pool.submit(_step_part, *arguments, group) for group in groups[1:]]
            try:
                crossings = _step_part(*arguments, groups[0])
            finally:
                wait(futures)  # After a failure, the caller rolls back the rows that they write.
            for future in futures:
                crossings += future.result()
            crossings.sort(key=itemgetter(0))
        self._costs[detector] = (time.perf_counter() - start_time) * max(len(groups), 1) / size
        return crossings, trace

    def close(self) -> None:
        self._pool.shutdown()


def _partition_batch(batch: Batch, part_count: int) -> list[Ints]:
    """Return groups of segment indexes with about equal sample counts."""
    _, stream_indexes = np.unique(batch.rows, return_inverse=True)
    loads = np.bincount(stream_indexes, np.diff(batch.offsets))
    midpoints = np.cumsum(loads) - loads / 2
    owners = (midpoints * part_count / len(batch.samples)).astype(int)[stream_indexes]
    return [group for k in range(part_count) if len(group := np.flatnonzero(owners == k))]


def _step_part(
    detector: Detector, tables: Sequence[Floats], batch: Batch, trace: Floats, segments: Ints
) -> list[Crossing]:
    lengths = np.diff(batch.offsets)[segments]
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    indexes = np.repeat(batch.offsets[segments] - offsets[:-1], lengths) + np.arange(offsets[-1])
    starts = batch.start_indices[segments], batch.start_times[segments]
    part = Batch(batch.rows[segments], offsets, *starts, batch.samples.take(indexes, 0))
    result = detector.step(tables, part)
    trace[indexes] = result.trace
    return [x._replace(segment=int(segments[x.segment])) for x in result.crossings]
