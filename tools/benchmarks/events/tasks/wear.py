"""PRONOSTIA bearings run to failure, as 200 vibration snapshots each."""

from pathlib import Path
from statistics import mean, median

import numpy as np
from numpy.typing import NDArray

import streamdet_tools

from ..detectors import convert_to_events, detect_events
from ..figures import Figure, Ratio, Score, aggregate_field, count_recordings
from ..scoring import Events, get_alarm_indices

type Recording = NDArray[np.float64]  # (snapshots, samples)

DIRECTORY = "wear"
BASELINE = "a snapshot's RMS above twice the mean of the first 30 snapshots"
RATE = 25_600
TRAINING_SNAPSHOT_COUNT = 30
SNAPSHOT_LENGTH = GAP_LENGTH = 2560
PERIOD = SNAPSHOT_LENGTH + GAP_LENGTH


def list_recordings(directory: Path) -> list[str]:
    return sorted(path.stem for path in directory.glob("*.npz"))


def select_quick(names: list[str]) -> list[str]:
    return names[::5]


def load_recording(directory: Path, name: str) -> Recording:
    return np.load(directory / f"{name}.npz")["x"].astype(float)


def compute_rms(snapshots: Recording) -> NDArray[np.float64]:
    return np.sqrt(np.mean(snapshots**2, axis=1))


def run_streamdet(recording: Recording) -> Events:
    detector = streamdet_tools.learn(list(recording[:TRAINING_SNAPSHOT_COUNT]), rate=RATE)
    with_gaps = np.pad(recording, ((0, 0), (0, GAP_LENGTH)), constant_values=np.nan)
    return detect_events(detector, with_gaps.ravel())


def run_baseline(recording: Recording) -> Events:
    rms = compute_rms(recording)
    events = convert_to_events(rms > 2 * rms[:TRAINING_SNAPSHOT_COUNT].mean())
    return [(kind, snapshot * PERIOD + SNAPSHOT_LENGTH - 1) for kind, snapshot in events]


def score_events(recording: Recording, events: Events) -> Score:
    rms = compute_rms(recording)
    final_rise_snapshot = int(np.flatnonzero(rms <= 1.5 * np.median(rms))[-1]) + 1
    alarm_snapshots = [index // PERIOD for index in get_alarm_indices(events)]
    return {
        "alarms": len(alarm_snapshots),
        "early_alarms": sum(snapshot < 0.4 * len(rms) for snapshot in alarm_snapshots),
        "final_rise_snapshot": final_rise_snapshot,
        "final_rise_alarms": sum(
            snapshot >= final_rise_snapshot - 2 for snapshot in alarm_snapshots
        ),
    }


FIGURES = (
    Figure(
        "alarms in a life, median",
        aggregate_field(median, "alarms"),
        "g",
        required=6,
        aim=4,
        lower_is_better=True,
    ),
    Figure(
        "alarms in a life, worst",
        aggregate_field(max, "alarms"),
        "g",
        required=12,
        aim=8,
        lower_is_better=True,
    ),
    Figure(
        "final rise announced",
        count_recordings("final_rise_alarms"),
        required=Ratio(8, 9),
        aim=Ratio(9, 9),
    ),
    Figure(
        "alarms in the first 40% of life, mean",
        aggregate_field(mean, "early_alarms"),
        ".1f",
        required=1,
        aim=0.3,
        lower_is_better=True,
    ),
)
