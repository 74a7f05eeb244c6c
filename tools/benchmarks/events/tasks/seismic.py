"""Seismic P onsets in three-component traces, at the detector's own threshold."""

from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import signal

import streamdet
import streamdet_tools

from ..detectors import convert_to_events, detect_events
from ..figures import Figure, Score, aggregate_field, count_recordings
from ..scoring import Events, Window, get_alarm_indices

DIRECTORY = "seismic"
BASELINE = "STA/LTA (0.5 s, 10 s) on the vertical at 2 to 15 Hz, above 4, held for 0.5 s"
RATE = 100
STA_LENGTH, LTA_LENGTH = 50, 1000


@dataclass(frozen=True)
class Recording:
    samples: NDArray[np.float64]
    pick: int  # the analyst's P onset

    @property
    def noise_window(self) -> Window:
        return self.pick - 1200, self.pick - 51

    @property
    def onset_window(self) -> Window:
        return self.pick - 50, self.pick + 199

    @property
    def vertical(self) -> NDArray[np.float64]:
        """The last component that is not constant."""
        return self.samples[:, np.flatnonzero(self.samples.std(0))[-1]]


def list_recordings(directory: Path) -> list[str]:
    return sorted(path.stem for path in directory.glob("*.npz"))


def select_quick(names: list[str]) -> list[str]:
    return names[::11]


def load_recording(directory: Path, name: str) -> Recording:
    """Crop the trace by a seeded random offset, since every file has its pick at one index."""
    arrays = np.load(directory / f"{name}.npz")
    offset = np.random.default_rng(list_recordings(directory).index(name)).integers(300)
    return Recording(arrays["data"][offset:4000].astype(float), int(arrays["itp"] - offset))


def learn_detector(recording: Recording) -> streamdet.Detector:
    return streamdet_tools.learn(recording.samples[: recording.pick - 1300], rate=RATE)


def run_streamdet(recording: Recording) -> Events:
    return detect_events(learn_detector(recording), recording.samples)


def filter_band(samples: NDArray[np.float64]) -> NDArray[np.float64]:
    sections = signal.butter(4, (2, 15), "bandpass", fs=RATE, output="sos")
    return signal.sosfilt(sections, samples - samples[:LTA_LENGTH].mean())


def compute_sta_lta(samples: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the ratio of short-term to long-term mean power, or 0 where it is undefined."""
    power = pd.Series(samples**2)
    ratio = power.rolling(STA_LENGTH).mean() / power.rolling(LTA_LENGTH).mean()
    return ratio.fillna(0).to_numpy()


def run_baseline(recording: Recording) -> Events:
    return convert_to_events(compute_sta_lta(filter_band(recording.vertical)) > 4, STA_LENGTH)


def score_events(recording: Recording, events: Events) -> Score:
    hits = get_alarm_indices(events, *recording.onset_window)
    score = {
        "onset_alarms": len(hits),
        "noise_alarms": len(get_alarm_indices(events, *recording.noise_window)),
    }
    return score | ({"delay_ms": (hits[0] - recording.pick) * 1000 / RATE} if hits else {})


FIGURES = (
    Figure("onsets with an alarm", count_recordings("onset_alarms")),
    Figure("noise windows with an alarm", count_recordings("noise_alarms")),
    Figure("median delay, ms", aggregate_field(median, "delay_ms"), ".0f"),
)
