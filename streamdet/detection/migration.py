"""Where saved state has each value of a stream. Version 1 had another layout."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.detection.detector import Detector
from streamdet.io import container, migrations
from streamdet.kernels.jit.records import get_width
from streamdet.kernels.preprocessing.drift import DRIFT_STATE
from streamdet.models import Ladder, Whitened

# The fields of the episode tracker's header and of each test, in the order of version 1.
_HEADER_FIELDS = """sample_count valid_run gap_length digest active_test_number start_index
    onset_index recovery_cusum recovery_onset_index best_test best_margin label_status
    labelled_group gate""".split()  # noqa: SIM905
_RETIRED_HEADER_WIDTH = 2
_OUTLIER_FIELDS = "age", "inlier_run", "has_common_outlier"
NEW_COLUMN = -1  # state that the saved version lacked, which starts from zero


class StateLayout(NamedTuple):
    fingerprint: str
    """The detector's, in that version."""
    width: int
    """Of its tables in that version, side by side."""
    columns: Ints | slice
    """For each column of the present tables, the saved column with its value, or NEW_COLUMN."""

    def convert_rows(self, saved: Floats) -> Floats:
        """Rows of the present tables, from (streams, width) saved rows."""
        if isinstance(self.columns, slice):
            return saved
        return np.where(self.columns == NEW_COLUMN, 0.0, saved[:, self.columns])


_version_1_layouts: WeakKeyDictionary[Detector, StateLayout | None] = WeakKeyDictionary()


def get_state_layout(detector: Detector, version: int) -> StateLayout | None:
    """For a version of checkpoints or of `Watcher` states. None if it had no such detector."""
    if version > 1:
        return StateLayout(detector.fingerprint, sum(detector.state_sizes), slice(None))
    if detector not in _version_1_layouts:
        _version_1_layouts[detector] = _compute_version_1_layout(detector)
    return _version_1_layouts[detector]


def _locate_version_1_values(model: Any) -> Ints:
    """For each value of a model's state, its column in version 1, which did not marginalise."""
    if isinstance(model, Ladder):
        slots = [
            *map(_locate_version_1_values, model.rungs.values()),
            np.arange(len(model.rungs) + 1),
        ]
        saved_size = max(slot.max() + 1 for slot in slots)
        slots[-1] = np.arange(saved_size)
        size, starts = model.state_size // len(slots), saved_size * np.arange(len(slots))
    elif isinstance(model, Whitened):
        slots = [_locate_version_1_values(part) for part in (model.inner, model.whitener)]
        slots.append(np.arange(model.state_size - sum(map(len, slots))))
        size, starts = 0, np.cumsum([0, slots[0].max() + 1, slots[1].max() + 1])
    else:
        slots = [np.arange(getattr(model, "version_1_state_size", model.state_size))]
        size, starts = model.state_size, np.zeros(1, int)
    moved = (
        np.where(x == NEW_COLUMN, x, x + start) for x, start in zip(slots, starts, strict=True)
    )
    padded = (np.pad(x, (0, max(size - len(x), 0)), constant_values=NEW_COLUMN) for x in moved)
    return np.concatenate(list(padded))


def _compute_version_1_layout(detector: Detector) -> StateLayout | None:
    parts = migrations.downgrade_to_version_1(detector.to_anonymous_parts(), detector.record)
    if parts is None:
        return None
    rule, width = detector.decision_rule, 0

    def take_columns(count: int) -> Floats:
        nonlocal width
        width += count
        return np.arange(width - count, width, dtype=float)

    def take_model_columns(model: Any) -> Floats:
        positions = _locate_version_1_values(model)
        return np.append(take_columns(int(positions.max(initial=-1)) + 1), NEW_COLUMN)[positions]

    tables = list(map(take_model_columns, rule.models))
    row = np.full(rule.tracker.state_size, NEW_COLUMN, float)
    state = row.view(rule.tracker.state_record)[0]
    groups = [state["header"][name] for name in ("input", "episode", "outliers")]
    header = {field: group for group in groups for field in group.dtype.names}
    for field in _HEADER_FIELDS:
        (header[field][field],) = take_columns(1)
    take_columns(_RETIRED_HEADER_WIDTH)
    for field in state["tests"].dtype.names:
        state["tests"][field] = take_columns(len(rule.tests))
    for field in _OUTLIER_FIELDS:
        (header[field][field],) = take_columns(1)
    for field in state["outlier_sums"].dtype.names:
        state["outlier_sums"][field] = take_columns(len(rule.tests))
    state["outlier_ring"] = take_columns(len(state["outlier_ring"]))
    (state["header"]["warm_up"]["sample_count"],) = take_columns(1)
    for sums in state["warm_up_sums"]:
        for field in "total", "squares", "block_total", "block_squares":
            (sums[field],) = take_columns(1)
    state["classifier"] = take_columns(len(state["classifier"]))
    tables.append(row)

    if extractor := rule.extractor:
        channel_count, scored = detector.background.channels, detector.background.scored
        whitener = detector.whitener or detector.background
        previous, valid_runs, means = take_columns(3 * channel_count).reshape(3, -1)
        # The first channel's run stands in for the sample count.
        tables += [valid_runs, valid_runs[:1], take_model_columns(whitener)]
        moved = {"repeated-value": previous[scored], "residual-variance": means[scored]}
        for feature in extractor.features:
            is_moved = feature.name in moved
            tables.append(moved[feature.name] if is_moved else take_columns(feature.state_size))
    drift_width = sum(detector.pipeline.state_sizes)
    tables.append(
        take_columns(sum(detector.state_sizes[:-1]) - drift_width - sum(map(len, tables)))
    )
    if drift_width:  # the last field of each channel is new, and so are the burst gates
        for _ in range(detector.channels):
            tables += [take_columns(get_width(DRIFT_STATE) - 1), np.full(1, NEW_COLUMN)]
        tables.append(np.full(drift_width - detector.channels * get_width(DRIFT_STATE), NEW_COLUMN))
    tables.append(np.full(detector.health.state_size, NEW_COLUMN))
    fingerprint = container.compute_fingerprint(parts, version=1)
    return StateLayout(fingerprint, width, np.concatenate(tables).astype(np.int64))
