"""Refrigerators' power, one sample per minute, with simulated faults and no training."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

import streamdet_tools

from ..detectors import convert_to_events, detect_events
from ..figures import Figure, Ratio, Score, sum_field
from ..scoring import Events, get_alarm_indices

type Recording = NDArray[np.float64]  # watts

DIRECTORY = "fridges"
BASELINE = "the 4-hour mean power, 3 σ from its mean in the first 3 days, held for 1 hour"
SAMPLES_PER_DAY = 1440
UNSCORED_COUNT = 3 * SAMPLES_PER_DAY
FAULT_STARTS = (7200, 10_580)
FAULT_LENGTH = 480
FAULT_KINDS = ("off", "on")
MIN_RUNNING_WATTS = 20
PER_DAYS = "{:.0f} in {:.0f} days"


def list_recordings(directory: Path) -> list[str]:
    return sorted(path.stem for path in directory.glob("*.csv"))


def select_quick(names: list[str]) -> list[str]:
    return names


def load_recording(directory: Path, name: str) -> Recording:
    return pd.read_csv(directory / f"{name}.csv")["watts"].to_numpy(float)


def generate_variants(watts: Recording) -> Iterator[tuple[str, Recording]]:
    """Yield the unmodified recording, then one copy for each fault, which ends with that fault."""
    yield "unmodified", watts
    faults = np.zeros(FAULT_LENGTH), np.resize(watts[watts > MIN_RUNNING_WATTS], FAULT_LENGTH)
    for start in FAULT_STARTS:
        for kind, fault in zip(FAULT_KINDS, faults, strict=True):
            yield f"{kind} at {start}", np.concatenate([watts[:start], fault])


def run_streamdet(recording: Recording) -> dict[str, Events]:
    detector = streamdet_tools.learn(rate=1 / 60)
    return {name: detect_events(detector, watts) for name, watts in generate_variants(recording)}


def run_baseline(recording: Recording) -> dict[str, Events]:
    events = {}
    for name, watts in generate_variants(recording):
        means = pd.Series(watts).rolling(240, min_periods=120).mean()
        reference = means[:UNSCORED_COUNT]
        exceeds_limit = (means - reference.mean()).abs() > 3 * reference.std()
        events[name] = convert_to_events(exceeds_limit.to_numpy(), 60)
    return events


def score_events(recording: Recording, events: dict[str, Events]) -> Score:
    is_found = [
        bool(get_alarm_indices(events[f"{kind} at {start}"], start, start + FAULT_LENGTH - 1))
        for start in FAULT_STARTS
        for kind in FAULT_KINDS
    ]
    return {
        "faults": len(is_found),
        "faults_found": sum(is_found),
        "other_alarms": len(get_alarm_indices(events["unmodified"], UNSCORED_COUNT)),
        "days": (len(recording) - UNSCORED_COUNT) / SAMPLES_PER_DAY,
    }


FIGURES = (
    Figure(
        "faults found",
        lambda scores: Ratio(sum_field(scores, "faults_found"), sum_field(scores, "faults")),
        required=Ratio(13, 16),
        aim=Ratio(16, 16),
    ),
    Figure(
        "other alarms",
        lambda scores: Ratio(
            sum_field(scores, "other_alarms"), sum_field(scores, "days"), PER_DAYS
        ),
        required=Ratio(1, 7, PER_DAYS),
        aim=Ratio(1, 14, PER_DAYS),
        lower_is_better=True,
    ),
)
