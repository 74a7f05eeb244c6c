"""Seismic P arrivals as a brief target. Each half of the stations trains the other's detector."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import streamdet
import streamdet_tools

from ..detectors import detect_events
from ..figures import Figure, Score, count_recordings
from ..scoring import Events, get_alarm_indices
from . import seismic
from .seismic import BASELINE, DIRECTORY, RATE, list_recordings, select_quick

__all__ = ["BASELINE", "DIRECTORY", "list_recordings", "select_quick"]

LABEL_LENGTH = RATE  # from the analyst's pick


@dataclass(frozen=True)
class Recording:
    trace: seismic.Recording
    directory: Path
    station_half: int


def get_station_halves(directory: Path) -> dict[str, int]:
    """By recording, 0 or 1. Stations alternate in the order of their network and name."""
    station_by_name = {name: tuple(name.split("_")[:2]) for name in list_recordings(directory)}
    stations = sorted(set(station_by_name.values()))
    return {name: stations.index(station) % 2 for name, station in station_by_name.items()}


def load_recording(directory: Path, name: str) -> Recording:
    trace = seismic.load_recording(directory, name)
    return Recording(trace, directory, get_station_halves(directory)[name])


@cache
def learn_detector(directory: Path, station_half: int) -> streamdet.Detector:
    names = [name for name, half in get_station_halves(directory).items() if half == station_half]
    traces = [seismic.load_recording(directory, name) for name in names]
    labels = [[(trace.pick, trace.pick + LABEL_LENGTH, "P")] for trace in traces]
    return streamdet_tools.learn([trace.samples for trace in traces], labels=labels, rate=RATE)


def run_streamdet(recording: Recording) -> Events:
    detector = learn_detector(recording.directory, 1 - recording.station_half)
    return detect_events(detector, recording.trace.samples)


def run_baseline(recording: Recording) -> Events:
    return seismic.run_baseline(recording.trace)


def score_events(recording: Recording, events: Events) -> Score:
    later_alarms = get_alarm_indices(events, recording.trace.onset_window[1] + 1)
    return {**seismic.score_events(recording.trace, events), "coda_alarms": len(later_alarms)}


FIGURES = (*seismic.FIGURES, Figure("codas with another alarm", count_recordings("coda_alarms")))
