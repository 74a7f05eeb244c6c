"""`learn` injects changes into held-out data, and reports only what the detector found."""

import logging

import numpy as np
import pytest

from streamdet_tools import learn
from streamdet_tools.calibration.delays import record_delays
from streamdet_tools.reports.descriptions import build_rows
from streamdet_tools.reports.summaries import summarise_detector
from support.examples import NORMAL_AR
from support.factories import find_starts

NORMAL = NORMAL_AR.sample(8000, seed=0)


@pytest.fixture(scope="module")
def detector():
    return learn(NORMAL, kind="ar")


def get_results(detector):
    return {result["label"]: result for result in detector.record["delays"]}


@pytest.mark.parametrize(
    ("label", "gain", "level"),
    [
        ("twice the gain", 2, 0),
        ("half the gain", 0.5, 0),
        ("ten times the gain", 10, 0),
        ("a level step of 5 deviations", 1, 5),
    ],
)
def test_a_recorded_delay_matches_new_data(label, gain, level, detector):
    changes = (gain * NORMAL_AR.sample(3000, seed=k) + level * NORMAL.std() for k in range(1, 12))
    delays = [find_starts(detector, np.append(NORMAL[:500], x))[0] - 500 for x in changes]
    result = get_results(detector)[label]
    assert (result["trials"], result["missed"], detector.record["too_blunt_for"]) == (5, 0, [])
    assert 0.5 < result["delay"] / np.median(delays) < 2


def test_a_detector_that_misses_a_tenfold_gain_is_called_too_blunt(caplog):
    caplog.set_level(logging.INFO)
    blunt = learn(NORMAL, kind="ar", threshold=1e9, multiscale=False)
    result = get_results(blunt)["ten times the gain"]
    assert result["delay"] is None and result["missed"] == result["trials"] > 0
    assert "expect a delay" not in caplog.text
    assert "too blunt to deploy: its self-test missed ten times the gain" in caplog.text


def test_a_start_that_the_change_did_not_cause_gives_no_delay(detector):
    """The held-out data have frequent faults of their own."""
    faulty = NORMAL[:2000].copy()
    faulty[np.arange(2000) % 100 >= 66] *= 30
    results = get_results(record_delays(detector.replace(), [faulty[:, None]]))
    assert [(x["delay"], x["trials"]) for x in results.values()] == [(None, 0)] * 4


def test_a_target_is_tested_on_its_own_recording(caplog):
    """Its model is easy to find, but the recording is shorter than any start takes."""
    clicks = [10 * NORMAL_AR.sample(6, seed=seed) for seed in range(100)]
    blunt = learn(NORMAL, {"click": clicks}, kind="ar", order=2, threshold=100)
    assert blunt.record["delays"][0]["delay"] is None
    assert blunt.record["too_blunt_for"] == ["click"]
    assert "too blunt to deploy: its self-test missed click" in caplog.text
    assert "too blunt" in dict(build_rows(summarise_detector(blunt)))["Self-test"]
