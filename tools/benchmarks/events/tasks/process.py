"""The Tennessee Eastman process: 52 channels, one row per 3 minutes."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import stats

import streamdet
import streamdet_tools

from ..detectors import convert_to_events, detect_events
from ..figures import Figure, Score, divide_fields
from ..scoring import Events, compute_alarm_mask, count_rows

DIRECTORY = "process"
BASELINE = "Hotelling's T² on all channels, above its 99.9% limit"
FILE_NAME = "tennessee-eastman.npz"
FAULT_START = 160


@dataclass(frozen=True)
class Recording:
    path: Path
    samples: NDArray[np.float64]


def list_recordings(directory: Path) -> list[str]:
    return [name for name in np.load(directory / FILE_NAME) if re.fullmatch(r"fault\d+_test", name)]


def select_quick(names: list[str]) -> list[str]:
    return names


def load_recording(directory: Path, name: str) -> Recording:
    return Recording(directory / FILE_NAME, np.load(directory / FILE_NAME)[name])


def load_training(path: Path) -> NDArray[np.float64]:
    return np.load(path)["normal_train"]


@cache
def learn_detector(path: Path) -> streamdet.Detector:
    return streamdet_tools.learn(load_training(path), rate=1 / 180)


def run_streamdet(recording: Recording) -> Events:
    return detect_events(learn_detector(recording.path), recording.samples)


def run_baseline(recording: Recording) -> Events:
    training = load_training(recording.path)
    n, p = training.shape
    z = (recording.samples - training.mean(0)) / training.std(0, ddof=1)
    t_squared = (z * np.linalg.solve(np.corrcoef(training.T), z.T).T).sum(1)
    # The limit for a new observation, when the mean and covariance are estimated from n rows.
    limit = p * (n + 1) * (n - 1) / (n * (n - p)) * stats.f.ppf(0.999, p, n - p)
    return convert_to_events(t_squared > limit)


def score_events(recording: Recording, events: Events) -> Score:
    row_count = len(recording.samples)
    return count_rows(compute_alarm_mask(events, row_count), np.arange(row_count) >= FAULT_START)


FIGURES = (
    Figure(
        "faulty rows in alarm",
        divide_fields("faulty_rows_in_alarm", "faulty_rows"),
        ".1%",
        required=0.71,
        aim=0.80,
    ),
    Figure(
        "normal rows in alarm",
        divide_fields("normal_rows_in_alarm", "normal_rows"),
        ".1%",
        required=0.02,
        aim=0.01,
        lower_is_better=True,
    ),
)
