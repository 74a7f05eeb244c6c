"""Keep what streams have learned when their detector gains or loses operating modes."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from streamdet.arrays import Bools, Floats
from streamdet.detection.detector import Detector
from streamdet.detection.scales import LastingChangeMerger
from streamdet.errors import StreamdetError
from streamdet.kernels.brief.lasting_changes import CHANGE_STATE, CHANGE_WIDTH, REPORTED
from streamdet.kernels.episodes.crossings import NO_CHANNEL, NO_FEATURE, NO_TEST
from streamdet.kernels.episodes.state import HEADER
from streamdet.kernels.jit.records import Records, get_width
from streamdet.kernels.modes import deferral, matching
from streamdet.kernels.scales import merging


def transfer_tables(old: Detector, new: Detector, tables: Sequence[Floats]) -> list[Floats]:
    """Tables for `new` with the state in `tables`, which are those of `old` and stay unchanged.

    The detectors may differ only in their modes, as they do after `update_detector`.
    """
    if old.replace(modes=()).fingerprint != new.replace(modes=()).fingerprint:
        raise StreamdetError(
            "the detectors differ in more than their modes, so no state carries over"
        )
    copies, old_tables = [table.copy() for table in tables], None
    if old.mode_filter:
        old_tables = [copies.pop(old.mode_filter.first_table) for _ in old.mode_filter.state_sizes]
    if not new.mode_filter:
        return copies
    windows, reports = (np.zeros((len(tables[-1]), size)) for size in new.mode_filter.state_sizes)
    state = _view_header(reports, deferral.REPORT_STATE)
    if old_tables:
        pairs = zip(old.modes, new.modes, strict=False)
        count = len(list(takewhile(lambda pair: pair[0].is_same(pair[1]), pairs)))
        width = matching.get_state_size(count, new.channels)
        windows[:, :width], reports[:] = old_tables[0][:, :width], old_tables[1]
        for field in "name_number", "mode_number":
            state[field] *= state[field] <= count
    else:
        state["is_detector_open"] = is_open = _find_open_episodes(old, tables)
        state["status"], crossing = deferral.OPEN * is_open, state["crossing"]
        crossing["test"], crossing["feature"], crossing["channel"] = NO_TEST, NO_FEATURE, NO_CHANNEL
    first = new.mode_filter.first_table
    return [*copies[:first], windows, reports, *copies[first:]]


def _find_open_episodes(detector: Detector, tables: Sequence[Floats]) -> Bools:
    first = len(detector.decision_rule.models)
    if detector.merger:
        table = tables[first + len(detector.decision_rule.state_sizes)]
        if isinstance(detector.merger, LastingChangeMerger):
            state = _view_header(table[:, -CHANGE_WIDTH:], CHANGE_STATE)
            return np.asarray((state["status"] == REPORTED) | (state["test_number"] > 0))
        return np.asarray(_view_header(table, merging.EPISODE_STATE)["status"] == merging.OPEN)
    return np.asarray(_view_header(tables[first], HEADER)["episode"]["active_test_number"] > 0)


def _view_header(table: Floats, record: np.dtype[np.void]) -> Records:
    return table[:, : get_width(record)].view(record)[:, 0]
