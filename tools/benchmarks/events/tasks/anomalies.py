"""The UCR anomaly archive: each series is normal up to `train_end`, then has one anomaly."""

from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

import streamdet_tools

from ..detectors import convert_to_events, detect_events
from ..figures import Figure, Score, aggregate_field
from ..scoring import Events, Window, get_alarm_indices

DIRECTORY = "anomalies"
BASELINE = "an AR(32) residual 1.5 times the largest in the normal part, held for 100 samples"
TOLERANCE = 100  # samples on each side of the anomaly
BASELINE_ORDER = 32


@dataclass(frozen=True)
class Recording:
    samples: NDArray[np.float64]
    train_end: int
    hit_window: Window


def list_recordings(directory: Path) -> list[str]:
    return sorted(path.stem for path in directory.glob("*.npz"))


def select_quick(names: list[str]) -> list[str]:
    return names[::15]


def load_recording(directory: Path, name: str) -> Recording:
    label = pd.read_csv(directory / "labels.csv", dtype={"id": str}).set_index("id").loc[name]
    return Recording(
        samples=np.load(directory / f"{name}.npz")["x"],
        train_end=int(label.train_end),
        hit_window=(label.anomaly_start - TOLERANCE, label.anomaly_end + TOLERANCE),
    )


def run_streamdet(recording: Recording) -> Events:
    normal, test = np.split(recording.samples, [recording.train_end])
    detector = streamdet_tools.learn(normal, false_alarm_every=10 * len(test))
    return detect_events(detector, recording.samples)


def run_baseline(recording: Recording) -> Events:
    samples = recording.samples.astype(float)
    samples -= samples[: recording.train_end].mean()
    windows = sliding_window_view(samples, BASELINE_ORDER + 1)
    training = windows[: recording.train_end - BASELINE_ORDER]
    coefficients = np.linalg.lstsq(training[:, :-1], training[:, -1])[0]
    residuals = np.abs(windows[:, -1] - windows[:, :-1] @ coefficients)
    exceeds_limit = residuals > 1.5 * residuals[: len(training)].max()
    return convert_to_events(np.pad(exceeds_limit, (BASELINE_ORDER, 0)), 100)


def score_events(recording: Recording, events: Events) -> Score:
    first, last = recording.hit_window
    alarms = get_alarm_indices(events, recording.train_end)
    hit_count = sum(first <= index <= last for index in alarms)
    return {
        "has_hit": bool(hit_count),
        "has_false_alarm": bool(len(alarms) > hit_count),
        "false_alarms": int(len(alarms) - hit_count),
    }


FIGURES = (
    Figure(
        "series with an alarm at the anomaly",
        aggregate_field(mean, "has_hit"),
        ".1%",
        required=0.60,
        aim=0.75,
    ),
    Figure(
        "series with a false alarm",
        aggregate_field(mean, "has_false_alarm"),
        ".1%",
        required=0.25,
        aim=0.10,
        lower_is_better=True,
    ),
)
