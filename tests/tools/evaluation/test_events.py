"""`evaluate_events` and `tabulate_episodes`, on events that are written out by hand."""

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching

import streamdet_tools as tools
from streamdet import StreamdetError
from support.guides import Guide

DATES = pd.date_range("2026-05-04", periods=2980, freq="min")
FRAME = pd.DataFrame({"x": np.random.default_rng(0).normal(size=len(DATES))}, DATES)
INTERVALS = [(100, 150, "leak"), (500, 550, "jam")]
MASK = pd.Series(np.isin(range(len(DATES)), np.r_[100:150, 500:550]).astype(int), DATES)


def make_event(kind, index, **fields):
    time = DATES[index].timestamp()
    return {"event": kind, "index": index, "row": index, "time": time, "stream": "a"} | fields


EVENTS = [
    make_event("start", 110, label="unknown", onset=101, severity=2, channel_name="x"),
    make_event("label", 115, label="leak"),
    make_event("update", 130, severity=5),
    make_event("gap", 140),
    make_event("end", 160, label="leak", reason="recovered", severity=5),
    make_event("start", 2900, label="jam"),
]
DATED = [(DATES[start], DATES[end], name) for start, end, name in INTERVALS]


@pytest.mark.parametrize(
    "arguments",
    [
        (INTERVALS, FRAME),
        (DATED, FRAME),
        ([(str(start), str(end)) for start, end, _ in DATED], FRAME),
        (pd.DataFrame(DATED, columns=["from", "to", "fault"])[["fault", "from", "to"]], FRAME),
        ([(start - DATES[0], end - DATES[0]) for start, end, _ in DATED], FRAME),
        (MASK,),
        (MASK.astype("boolean").to_numpy(bool), FRAME),
    ],
)
def test_every_form_of_labels_gives_the_same_scores(arguments):
    assert tools.evaluate_events(EVENTS, *arguments).to_dict() == pytest.approx(
        {
            "precision": 2 / 3,
            "recall": 1 / 2,
            "f1": 4 / 7,
            "interval_count": 2,
            "found_count": 1,
            "alarm_count": 3,
            "false_alarm_count": 1,
            "false_alarms_per_day": 0.5,
            "median_delay": 10,
            "median_delay_seconds": 600,
            "time_in_alarm": 130 / 2980,
            "normal_time_in_alarm": 90 / 2880,
            "labelled_time_in_alarm": 0.4,
            "unit": "samples",
        }
    )


def test_figures_that_need_the_data_are_none_without_it():
    by_index, by_time = (tools.evaluate_events(EVENTS, x) for x in (INTERVALS, DATED))
    assert (by_index.delays, by_time.delays, by_time.unit) == ([10], [600], "seconds")
    assert by_index.precision == by_time.precision == 2 / 3
    assert by_index.time_in_alarm is by_time.false_alarms_per_day is None
    assert [(x.name, x.label) for x in by_index.intervals] == [("leak", "leak"), ("jam", None)]


def test_labels_without_a_zone_are_in_the_zone_of_the_data():
    frame = FRAME.tz_localize("UTC").tz_convert("Asia/Tokyo")
    local = [(start + pd.Timedelta("9h"), end + pd.Timedelta("9h")) for start, end, _ in DATED]
    assert tools.evaluate_events(EVENTS, local, frame).delays == [10]


def test_mask_with_other_times_is_aligned_by_time():
    scores = tools.evaluate_events(EVENTS, MASK, FRAME[50:])
    assert [(x.start, x.end, x.delay) for x in scores.intervals] == [
        (50, 100, 10),
        (450, 500, None),
    ]


def test_mask_is_matched_by_row_after_a_gap():
    events = [{"event": "start", "index": 900, "row": 5}]
    assert tools.evaluate_events(events, np.arange(20) // 5 == 1).recall == 1


def test_margins_widen_the_intervals():
    late = pd.Timedelta("2351min")
    assert tools.evaluate_events(EVENTS, INTERVALS, FRAME, late=late).delays == [10, 2400]
    assert tools.evaluate_events(EVENTS, DATED, late="2350min").delays == [600]
    assert tools.evaluate_events(EVENTS, INTERVALS, early=390).delays == [10, -390]


def test_boolean_alarms_are_episodes():
    scores = tools.evaluate_events(MASK.shift(20, fill_value=0) > 0, MASK)
    assert (scores.delays, scores.precision, scores.labelled_time_in_alarm) == ([20, 20], 1, 0.6)


@pytest.mark.parametrize("seed", range(20))
def test_one_to_one_matching_is_maximal(seed):
    generator = np.random.default_rng(seed)
    alarms, starts = np.sort(generator.integers(0, 60, (2, 12)))
    ends = starts + generator.integers(1, 12, 12)
    graph = csr_array((starts <= alarms[:, None]) & (alarms[:, None] < ends))
    events = [{"event": "start", "index": index} for index in alarms]
    scores = tools.evaluate_events(events, np.column_stack([starts, ends]), one_to_one=True)
    assert scores.found_count == (maximum_bipartite_matching(graph) >= 0).sum()
    assert scores.false_alarm_count == 12 - scores.found_count


def test_no_events_or_no_intervals():
    missed, false = tools.evaluate_events([], INTERVALS), tools.evaluate_events(EVENTS, [], FRAME)
    assert (missed.precision, missed.recall, missed.f1) == (None, 0, 0)
    assert (false.precision, false.recall, false.false_alarm_count) == (0, None, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([*EVENTS, make_event("start", 5, stream="b")], INTERVALS), "2 streams"),
        (([{"event": "start", "index": 1}], DATED), "no `time`"),
        ((EVENTS, [(9, 3)]), "start <= end"),
        ((EVENTS, MASK.to_numpy()[:50], FRAME), "50 labels for 2980 rows"),
        ((EVENTS, [("2020-01-01", "2020-01-02")], FRAME), "no label lies within"),
    ],
)
def test_invalid_arguments_name_the_cause(arguments, message):
    with pytest.raises(StreamdetError, match=message):
        tools.evaluate_events(*arguments)


def test_episode_table():
    other_stream = make_event("start", 120, stream="b")
    table = tools.tabulate_episodes([*EVENTS[:2], other_stream, *EVENTS[2:]], time_zone=None)
    assert table["stream"].tolist() == ["a", "b", "a"]
    assert table["end"].isna().tolist() == [False, True, True]
    expected = {
        "label": "leak",
        "start_time": DATES[110],
        "duration": pd.Timedelta("50min"),
        "severity": 5,
        "update_count": 1,
        "onset": 101,
        "end_row": 160,
        "channel_name": "x",
        "reason": "recovered",
    }
    assert table.iloc[0][list(expected)].to_dict() == expected
    assert list(tools.tabulate_episodes([])) == list(table)


def test_dir_lists_the_api():
    assert {"learn", "evaluate_events", "tabulate_episodes"} <= set(dir(tools))
    assert all(callable(getattr(tools, name)) for name in dir(tools))


@pytest.mark.slow
def test_the_guide_scores_a_dataframe_beside_half_space_trees(tmp_path):
    lines = Guide("score-a-dataframe", tmp_path).run().splitlines()
    rows = {line.split()[0]: line.split()[1:] for line in lines[-2:]}
    assert list(rows) == ["streamdet", "HalfSpaceTrees"] and len(rows["HalfSpaceTrees"]) == 5
    precision, recall = map(float, rows["streamdet"][:2])
    assert precision >= 0.75 and recall == 1 and (tmp_path / "pump.png").exists()
