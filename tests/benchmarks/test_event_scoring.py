"""The event benchmarks' scoring, against worked cases and independent implementations."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from benchmarks.events import scoring
from benchmarks.events.detectors import convert_to_events
from benchmarks.events.figures import Figure, Ratio

WINDOW = (100, 199)


@pytest.mark.parametrize(
    ("alarms", "expected"),
    [
        ([], -1),
        ([100], 1),
        ([150], 0.85979),  # tanh(1.25) / tanh(2.5)
        ([199], 0.02533),  # tanh(0.025) / tanh(2.5)
        ([100, 150, 199], 1),  # only the first alarm in a window counts
        ([99], -1.11),
        ([100, 200], 0.99722),  # 1 - 0.11 tanh(2.5 / 99)
        ([100, 298], 0.89147),  # 1 - 0.11 tanh(2.5)
        ([100, 10_000], 0.89),
    ],
)
def test_nab_sum_matches_worked_cases(alarms, expected):
    assert scoring.compute_nab_sum(alarms, [WINDOW]) == pytest.approx(expected, abs=1e-5)


def test_nab_false_alarm_cost_depends_on_the_latest_preceding_window():
    windows = [(1000, 1010), WINDOW, (5000, 5100)]
    expected = 1 - 2 - 0.11 * math.tanh(2.5 * 5 / 10)
    assert scoring.compute_nab_sum([1000, 1015], windows) == pytest.approx(expected)


def test_nab_sum_without_windows_counts_false_alarms():
    assert scoring.compute_nab_sum([5, 6], []) == pytest.approx(-0.22)


@pytest.mark.parametrize(("alarms", "expected"), [([], 0), ([100], 50), ([100, 500], 100)])
def test_nab_score_is_0_for_no_alarm_and_100_for_a_perfect_detector(alarms, expected):
    nab_sum = scoring.compute_nab_sum(alarms, [WINDOW, (500, 599)])
    assert scoring.normalize_nab_score(nab_sum, 2) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("alarms", "targets", "expected"),
    [
        ([100, 101], [100], 1),
        ([102], [100, 103], 1),
        ([98, 205], [100, 200], 2),
        ([97, 206], [100, 200], 0),
        ([104, 108], [100, 104], 2),  # matching 104 to the nearest target would give 1
    ],
)
def test_matching_is_one_to_one_with_inclusive_limits(alarms, targets, expected):
    assert scoring.count_matches(alarms, targets, -2, 5) == expected


@given(*[st.lists(st.integers(0, 60), max_size=12)] * 2)
def test_match_count_equals_the_optimal_assignment(alarms, targets):
    delays = np.subtract.outer(alarms, targets)
    is_allowed = (delays >= -2) & (delays <= 5)
    expected = is_allowed[linear_sum_assignment(is_allowed, maximize=True)].sum()
    assert scoring.count_matches(alarms, targets, -2, 5) == expected


def test_f1_matches_a_worked_case():
    assert scoring.compute_f1(3, predicted_count=4, actual_count=6) == pytest.approx(0.6)
    assert math.isnan(scoring.compute_f1(0, 0, 0))


EVENTS = [("start", 1), ("update", 2), ("label", 2), ("end", 3), ("degraded", 4), ("start", 6)]


def test_alarms_are_starts_and_updates():
    assert scoring.get_alarm_indices(EVENTS) == [1, 2, 6]
    assert scoring.get_alarm_indices(EVENTS, 2, 6) == [2, 6]
    assert scoring.get_alarm_indices(EVENTS, 3, 5) == []


def test_time_in_alarm_runs_from_start_to_end_or_to_the_last_sample():
    in_alarm = scoring.compute_alarm_mask(EVENTS, 8)
    assert in_alarm.tolist() == [0, 1, 1, 0, 0, 0, 1, 1]
    assert scoring.count_rows(in_alarm, np.arange(8) >= 7) == {
        "normal_rows": 7,
        "normal_rows_in_alarm": 3,
        "faulty_rows": 1,
        "faulty_rows_in_alarm": 1,
    }


@given(st.lists(st.booleans(), max_size=30), st.integers(1, 4))
def test_baseline_is_in_alarm_for_hold_count_samples_from_each_exceedance(flags, hold_count):
    events = convert_to_events(np.array(flags, bool), hold_count)
    expected = [any(flags[max(i - hold_count + 1, 0) : i + 1]) for i in range(len(flags))]
    assert scoring.compute_alarm_mask(events, len(flags)).tolist() == expected
    rising_edges = np.flatnonzero(np.diff([0, *map(int, expected)]) == 1)
    assert scoring.get_alarm_indices(events) == rising_edges.tolist()


@pytest.mark.parametrize(
    ("alarm_count", "expected"), [(5, "meets aim"), (10, "meets required"), (11, "FAILS")]
)
def test_status_compares_a_rate_with_its_targets(alarm_count, expected):
    figure = Figure("rate", len, required=Ratio(1, 7), aim=Ratio(1, 14), lower_is_better=True)
    assert figure.get_status(Ratio(alarm_count, 70)) == expected
