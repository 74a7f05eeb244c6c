"""The last stage of a step: it says when a stream cannot be judged, and when it can again."""

from collections.abc import Sequence

import numpy as np

from streamdet.arrays import Bools, Floats
from streamdet.detection.rules.contract import Rule
from streamdet.detection.settings import MIN_WARM_UP
from streamdet.io.batch import Batch
from streamdet.kernels.episodes import health
from streamdet.kernels.episodes.state import HEADER
from streamdet.kernels.jit.call_graph import call, traceable
from streamdet.kernels.jit.records import get_width
from streamdet.preprocessing.invalid_values import StuckValueMask, ValidRange
from streamdet.preprocessing.pipeline import Pipeline

_GAP_SECONDS = 600  # for which a stream may be missing, within the limits in samples
_MIN_GAP_LIMIT, _MAX_GAP_LIMIT = 16, 256
_MIN_LOSS_MEMORY = 64  # samples; a shorter average would pass its threshold by chance


class HealthMonitor:
    """Its table is the last of a detector's."""

    def __init__(self, rule: Rule, pipeline: Pipeline) -> None:
        tracker, rate = rule.tracker.parameters, rule.settings.rate
        gap_limit = int(np.clip(_GAP_SECONDS * (rate or np.inf), _MIN_GAP_LIMIT, _MAX_GAP_LIMIT))
        ranges = np.tile([-np.inf, np.inf], (pipeline.channels, 1))
        ranges = next((x.limits for x in pipeline.transforms if isinstance(x, ValidRange)), ranges)
        has_same_channels = pipeline.channels == pipeline.output_channels == len(ranges)
        self._parameters = health.HealthParameters(
            gap_limit=gap_limit,
            loss_rate=1 / max(gap_limit, _MIN_LOSS_MEMORY),
            gap_memory=tracker.gap_memory,
            needs_all_channels=not tracker.handles_missing_channels,
            decimation=pipeline.decimation,
            valid_ranges=ranges if has_same_channels else ranges[:0],
            masks_stuck_values=any(isinstance(x, StuckValueMask) for x in pipeline.transforms),
        )
        self.state_size = health.get_state_size(pipeline.output_channels)
        self._score_count = 0 if rule.extractor else 1  # control charts can do without the score
        self._tracker_table, self._warm_up_length = len(rule.models), tracker.warm_up.length
        self._learning_length = rule.components.background.learning_samples
        if not (rule.models or rule.extractor):  # the scale monitor learns, and not the background
            self._learning_length = min(self._learning_length, MIN_WARM_UP)

    @traceable
    def advance(
        self, table: Floats, batch: Batch, transformed: Batch, scores: Floats, crossings: Floats
    ) -> None:
        """`transformed` is `batch` after the pipeline, and `scores` are the rule's models'."""
        arrays = ((x.offsets, x.start_indices, x.samples) for x in (transformed, batch))
        arguments = table, batch.rows, *arrays, scores[: self._score_count], crossings
        call(health.track_health, self._parameters, *arguments)

    def find_warming_up(self, tables: Sequence[Floats]) -> Bools:
        """Which rows are still learning their baseline, and so can give no event."""
        if self._warm_up_length:
            headers = tables[self._tracker_table][:, : get_width(HEADER)].view(HEADER)[:, 0]
            return np.asarray(headers["warm_up"]["sample_count"] < self._warm_up_length)
        headers = tables[-1][:, : get_width(health.HEALTH_STATE)].view(health.HEALTH_STATE)[:, 0]
        return np.asarray(headers["sample_count"] < self._learning_length)
