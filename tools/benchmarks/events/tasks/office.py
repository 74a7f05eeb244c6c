"""An office's sensors, one sample per minute, with no known fault and no training."""

from pathlib import Path

import pandas as pd

import streamdet_tools

from ..detectors import convert_to_events, detect_events
from ..figures import Figure, Ratio, Score, Scores, sum_field
from ..scoring import Events, get_alarm_indices

type Recording = pd.Series  # the three files of one sensor, on one time axis with their gaps

DIRECTORY = "office"
BASELINE = "4 σ from the mean of the previous day, held for 1 hour"
SAMPLES_PER_DAY = 1440
UNSCORED_COUNT = 3 * SAMPLES_PER_DAY
PER_DAYS = "{:.0f} in {:.0f} days"


def list_recordings(directory: Path) -> list[str]:
    return ["Temperature", "Humidity", "Light", "CO2"] if any(directory.glob("*.txt")) else []


def select_quick(names: list[str]) -> list[str]:
    return names


def load_recording(directory: Path, name: str) -> Recording:
    table = pd.concat(pd.read_csv(path, parse_dates=["date"]) for path in directory.glob("*.txt"))
    return table[name].set_axis(table["date"].dt.round("min")).sort_index().asfreq("min")


def run_streamdet(recording: Recording) -> Events:
    return detect_events(streamdet_tools.learn(rate=1 / 60), recording.to_numpy())


def run_baseline(recording: Recording) -> Events:
    history = recording.shift().rolling(SAMPLES_PER_DAY, min_periods=100)
    return convert_to_events(
        ((recording - history.mean()).abs() > 4 * history.std()).to_numpy(), 60
    )


def score_events(recording: Recording, events: Events) -> Score:
    return {
        "alarms": len(get_alarm_indices(events, UNSCORED_COUNT)),
        "days": int(recording.iloc[UNSCORED_COUNT:].count()) / SAMPLES_PER_DAY,
    }


def compute_alarm_rate(scores: Scores) -> Ratio:
    return Ratio(sum_field(scores, "alarms"), sum_field(scores, "days"), PER_DAYS)


FIGURES = (
    Figure("alarms, all sensors", compute_alarm_rate, lower_is_better=True),
    Figure(
        "alarms, worst sensor",
        lambda scores: compute_alarm_rate([max(scores, key=lambda score: score["alarms"])]),
        required=Ratio(1, 5, PER_DAYS),
        lower_is_better=True,
    ),
)
