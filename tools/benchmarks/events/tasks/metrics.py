"""Server, traffic and temperature metrics of the Numenta Anomaly Benchmark, with no training."""

from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
from numpy.typing import NDArray

import streamdet_tools

from .. import scoring
from ..detectors import convert_to_events, detect_events
from ..figures import Figure, Score, Scores, aggregate_field, divide_fields, sum_field
from ..scoring import Events, Window

DIRECTORY = "metrics"
BASELINE = "a windowed Gaussian: 4 σ from the mean of the previous 1,000 rows, held for 20 rows"


@dataclass(frozen=True)
class Recording:
    samples: NDArray[np.float64]
    rate: float
    windows: list[Window]

    @property
    def unscored_count(self) -> int:
        return min(int(0.15 * len(self.samples)), 750)


def list_recordings(directory: Path) -> list[str]:
    return sorted(path.stem for path in directory.glob("*.csv") if path.stem != "windows")


def select_quick(names: list[str]) -> list[str]:
    return names


def load_recording(directory: Path, name: str) -> Recording:
    table = pd.read_csv(directory / f"{name}.csv", parse_dates=["timestamp"])
    labels = pd.read_csv(directory / "windows.csv")
    windows = labels.loc[labels["file"] == f"{name}.csv", ["first_row", "last_row"]]
    return Recording(
        samples=table["value"].to_numpy(float),
        rate=1 / table["timestamp"].diff().median().total_seconds(),
        windows=list(windows.itertuples(index=False, name=None)),
    )


def run_streamdet(recording: Recording) -> Events:
    detector = streamdet_tools.learn(rate=recording.rate)
    return detect_events(detector, recording.samples)


def run_baseline(recording: Recording) -> Events:
    values = pd.Series(recording.samples)
    history = values.shift().rolling(1000, min_periods=100)
    return convert_to_events(((values - history.mean()).abs() > 4 * history.std()).to_numpy(), 20)


def score_events(recording: Recording, events: Events) -> Score:
    first_scored, sample_count = recording.unscored_count, len(recording.samples)
    in_window = np.zeros(sample_count, bool)
    for first, last in recording.windows:
        in_window[first : last + 1] = True
    in_alarm = scoring.compute_alarm_mask(events, sample_count)
    counts = scoring.count_rows(in_alarm[first_scored:], in_window[first_scored:])
    alarms = scoring.get_alarm_indices(events, first_scored)
    return counts | {
        "nab_sum": scoring.compute_nab_sum(alarms, recording.windows),
        "windows": len(recording.windows),
        "normal_fraction_in_alarm": counts["normal_rows_in_alarm"] / counts["normal_rows"],
    }


def compute_nab_score(scores: Scores) -> float:
    return scoring.normalize_nab_score(sum_field(scores, "nab_sum"), sum_field(scores, "windows"))


FIGURES = (
    Figure("NAB score", compute_nab_score, ".1f", required=65, aim=76),
    Figure(
        "normal time in alarm, mean of the series",
        aggregate_field(mean, "normal_fraction_in_alarm"),
        ".1%",
        required=0.05,
        aim=0.02,
        lower_is_better=True,
    ),
    Figure(
        "normal time in alarm, all rows pooled",
        divide_fields("normal_rows_in_alarm", "normal_rows"),
        ".1%",
    ),
)
