"""SKAB's water pump, 8 sensors: the first 400 rows of a file train, and the rest are scored."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

import streamdet_tools

from ..detectors import convert_to_events, detect_events
from ..figures import Figure, Score, Scores, divide_fields, sum_field
from ..scoring import Events, compute_alarm_mask, compute_f1, count_rows

DIRECTORY = "pump"
BASELINE = "5 σ on any channel"
TRAIN_END = 400


@dataclass(frozen=True)
class Recording:
    samples: NDArray[np.float64]
    is_faulty: NDArray[np.bool_]


def list_recordings(directory: Path) -> list[str]:
    paths = sorted(directory.glob("*/*.csv"))
    return [f"{path.parent.name}/{path.stem}" for path in paths if path.stem.isdigit()]


def select_quick(names: list[str]) -> list[str]:
    return names[::5]


def load_recording(directory: Path, name: str) -> Recording:
    table = pd.read_csv(directory / f"{name}.csv", sep=";")
    return Recording(table.iloc[:, 1:9].to_numpy(float), table["anomaly"].to_numpy(bool))


def run_streamdet(recording: Recording) -> Events:
    detector = streamdet_tools.learn(recording.samples[:TRAIN_END], rate=1)
    return detect_events(detector, recording.samples)


def run_baseline(recording: Recording) -> Events:
    training = recording.samples[:TRAIN_END]
    deviations = np.abs(recording.samples - training.mean(0))
    return convert_to_events((deviations > 5 * training.std(0)).any(1))


def score_events(recording: Recording, events: Events) -> Score:
    in_alarm = compute_alarm_mask(events, len(recording.samples))
    return count_rows(in_alarm[TRAIN_END:], recording.is_faulty[TRAIN_END:])


def compute_row_f1(scores: Scores) -> float:
    true_positive_count = sum_field(scores, "faulty_rows_in_alarm")
    predicted_count = true_positive_count + sum_field(scores, "normal_rows_in_alarm")
    return compute_f1(true_positive_count, predicted_count, sum_field(scores, "faulty_rows"))


FIGURES = (
    Figure("F1 over rows", compute_row_f1, ".3f", required=0.80, aim=0.85),
    Figure(
        "normal rows in alarm",
        divide_fields("normal_rows_in_alarm", "normal_rows"),
        ".1%",
        required=0.20,
        aim=0.10,
        lower_is_better=True,
    ),
)
