"""Version-1 state columns. tests/test_release_fixtures.py continues real states through them."""

import numpy as np
import pytest

from streamdet import AR, Detector
from streamdet.detection.migration import NEW_COLUMN, get_state_layout
from streamdet.preprocessing import Decimator
from support.release_replay import load_detector, read_json


@pytest.mark.parametrize("name", read_json("detectors.json"))
def test_each_column_comes_from_its_own_saved_column(name):
    detector = load_detector(name)
    _, width, columns = get_state_layout(detector, version=1)
    assert len(columns) == sum(detector.state_sizes)
    columns = columns[columns != NEW_COLUMN]
    is_typicality = detector.rule == "typicality"  # one run of samples also serves as their count
    assert len(set(columns)) == len(columns) - is_typicality
    assert np.isin(columns, range(width)).all()
    # Version 1 also kept two values for each channel that no feature reads, and two for a dead one.
    assert width - len(set(columns)) <= 2 + 2 * detector.channels * is_typicality


def test_a_detector_with_a_new_stage_has_no_version_1_state():
    background = AR(intercept=0, coefficients=[], variance=1)
    detector = Detector(background=background, transforms=[Decimator(2)], threshold=20)
    assert get_state_layout(detector, version=1) is None
