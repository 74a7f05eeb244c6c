"""Premature ventricular beats in MIT-BIH: 5 labelled minutes train, and the other 25 are scored."""

from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
import wfdb
from numpy.typing import NDArray

import streamdet_tools

from ..detectors import detect_events
from ..figures import Figure, Score, aggregate_field
from ..scoring import Events, compute_f1, count_matches, get_alarm_indices

DIRECTORY = "ecg"
BASELINE = "correlation with the mean labelled beat, at the training part's best threshold"
HARD_RECORDS = ("105", "203", "213", "228")
DEVELOPMENT_RECORDS = ("106", "119")  # the defaults for brief targets were chosen on these
RATE = 360
TRAIN_END = 300 * RATE
SAMPLES_BEFORE, SAMPLES_AFTER = round(0.1 * RATE), round(0.3 * RATE)  # a label's extent
HOLD_OFF_SECONDS = 0.4
MIN_DELAY, MAX_DELAY = round(-0.15 * RATE), round(0.35 * RATE)  # of an alarm that matches a beat


@dataclass(frozen=True)
class Recording:
    name: str
    training: NDArray[np.float64]
    training_beats: list[int]
    test: NDArray[np.float64]
    test_beats: list[int]


def list_recordings(directory: Path) -> list[str]:
    return [*HARD_RECORDS, *DEVELOPMENT_RECORDS] if directory.is_dir() else []


def select_quick(names: list[str]) -> list[str]:
    return ["213"]


def load_recording(directory: Path, name: str) -> Recording:
    samples = wfdb.rdrecord(str(directory / name), channels=[0]).p_signal[:, 0]
    annotations = wfdb.rdann(str(directory / name), "atr")
    beats = annotations.sample[np.array(annotations.symbol) == "V"].tolist()
    return Recording(
        name=name,
        training=samples[:TRAIN_END],
        training_beats=[beat for beat in beats if beat < TRAIN_END],
        test=samples[TRAIN_END:],
        test_beats=[beat - TRAIN_END for beat in beats if beat >= TRAIN_END],
    )


def build_labels(beats: list[int]) -> list[tuple[int, int, str]]:
    return [
        (max(beat - SAMPLES_BEFORE, 0), min(beat + SAMPLES_AFTER, TRAIN_END), "premature")
        for beat in beats
    ]


def run_streamdet(recording: Recording) -> Events:
    detector = streamdet_tools.learn(
        recording.training,
        labels=build_labels(recording.training_beats),
        rate=RATE,
        hold_off=f"{HOLD_OFF_SECONDS}s",
    )
    return detect_events(detector, recording.test)


def compute_correlations(
    samples: NDArray[np.float64], template: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return Pearson's correlation of `template` with the window that ends at each sample."""
    weights = (template - template.mean()) / template.std() / len(template)
    covariances = np.convolve(samples, weights[::-1])[: len(samples)]
    return (covariances / pd.Series(samples).rolling(len(template)).std(ddof=0)).to_numpy()


def apply_hold_off(exceeds_threshold: NDArray[np.bool_]) -> Events:
    events, hold_off_end = [], 0
    for index in np.flatnonzero(exceeds_threshold).tolist():
        if index >= hold_off_end:
            hold_off_end = index + round(HOLD_OFF_SECONDS * RATE)
            events += [("start", index), ("end", hold_off_end)]
    return events


def run_baseline(recording: Recording) -> Events:
    beats = recording.training_beats
    examples = [
        recording.training[start:end]
        for start, end, _ in build_labels(beats)
        if end - start == SAMPLES_BEFORE + SAMPLES_AFTER
    ]
    template = np.mean(examples, axis=0)
    correlations = compute_correlations(recording.training, template)
    thresholds = np.arange(70, 100) / 100
    f1s = np.array([score_beats(apply_hold_off(correlations > t), beats)["f1"] for t in thresholds])
    threshold = np.median(thresholds[f1s == f1s.max()])
    return apply_hold_off(compute_correlations(recording.test, template) > threshold)


def score_beats(events: Events, beats: list[int]) -> dict[str, float]:
    alarms = get_alarm_indices(events)
    match_count = count_matches(alarms, beats, MIN_DELAY, MAX_DELAY)
    f1 = compute_f1(match_count, len(alarms), len(beats))
    return {"beats": len(beats), "alarms": len(alarms), "matches": match_count, "f1": f1}


def score_events(recording: Recording, events: Events) -> Score:
    score = score_beats(events, recording.test_beats)
    # Each figure aggregates the scores that have its field.
    fields = [f"f1_{recording.name}", *(["hard_f1"] if recording.name in HARD_RECORDS else [])]
    return score | dict.fromkeys(fields, score["f1"])


FIGURES = (
    Figure(
        f"mean F1 on {', '.join(HARD_RECORDS)}",
        aggregate_field(mean, "hard_f1"),
        ".3f",
        required=0.90,
        aim=0.97,
    ),
    Figure("worst F1 on those", aggregate_field(min, "hard_f1"), ".3f", required=0.80, aim=0.90),
    *(
        Figure(f"F1 on {name}", aggregate_field(mean, f"f1_{name}"), ".3f")
        for name in HARD_RECORDS + DEVELOPMENT_RECORDS
    ),
)
