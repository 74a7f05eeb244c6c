"""The Tennessee Eastman process with its faults as targets: is each test run named right?"""

from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import streamdet
import streamdet_tools

from ..figures import Figure, Score, count_recordings, divide_fields
from . import process
from .process import DIRECTORY, FAULT_START, FILE_NAME, list_recordings, select_quick

__all__ = ["DIRECTORY", "list_recordings", "select_quick"]

BASELINE = "linear discriminant analysis of each row, with normal as one class"
NORMAL = "normal"


@dataclass(frozen=True)
class Recording:
    path: Path
    fault: str
    samples: NDArray[np.float64]


def load_recording(directory: Path, name: str) -> Recording:
    path = directory / FILE_NAME
    return Recording(path, name.removesuffix("_test"), np.load(path)[name])


def load_faults(path: Path) -> dict[str, NDArray[np.float64]]:
    faults = (name.removesuffix("_test") for name in list_recordings(path.parent))
    return {fault: np.load(path)[f"{fault}_train"] for fault in faults}


@cache
def learn_detector(path: Path) -> streamdet.Detector:
    return streamdet_tools.learn(process.load_training(path), load_faults(path), rate=1 / 180)


def run_streamdet(recording: Recording) -> list[str]:
    """Each row's label: that of the latest event of an open episode."""
    labels = [NORMAL] * len(recording.samples)
    for event in learn_detector(recording.path).detect(recording.samples):
        if event.event in ("start", "label", "end"):
            label = NORMAL if event.event == "end" else event.label
            labels[event.index :] = [label] * (len(labels) - event.index)
    return labels


def run_baseline(recording: Recording) -> list[str]:
    classes = {NORMAL: process.load_training(recording.path)} | load_faults(recording.path)
    labels = np.repeat(list(classes), list(map(len, classes.values())))
    classifier = LinearDiscriminantAnalysis().fit(np.vstack(list(classes.values())), labels)
    return classifier.predict(recording.samples).tolist()


def score_events(recording: Recording, labels: list[str]) -> Score:
    """A run's name is the fault that most of its faulty rows have."""
    before, after = Counter(labels[:FAULT_START]), Counter(labels[FAULT_START:])
    name = max((label for label in after if label != NORMAL), key=after.__getitem__, default=None)
    return {
        "is_right": name == recording.fault,
        "is_wrong": name not in (recording.fault, None),
        "right_rows": after[recording.fault],
        "faulty_rows": after.total(),
        "normal_rows_in_alarm": before.total() - before[NORMAL],
        "normal_rows": before.total(),
    }


FIGURES = (
    Figure("runs named right", count_recordings("is_right")),
    Figure("runs named wrong", count_recordings("is_wrong")),
    Figure("faulty rows named right", divide_fields("right_rows", "faulty_rows"), ".1%"),
    Figure("normal rows in alarm", divide_fields("normal_rows_in_alarm", "normal_rows"), ".1%"),
)
