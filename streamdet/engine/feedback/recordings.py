"""The recording from which an episode is accepted or named."""

from collections.abc import Sequence

import numpy as np

from streamdet.arrays import Floats
from streamdet.detection.detector import Detector
from streamdet.engine.history.export import fill_gaps
from streamdet.engine.history.records import Episode
from streamdet.engine.history.stretches import Stretch

_MAX_SAMPLES = 2**18


def build_recording(
    stretch: Stretch, episode: Episode, others: Sequence[Episode], detector: Detector
) -> tuple[Floats, tuple[int, int]]:
    """The samples, and the episode's span in them.

    Those before the onset stand for normal running. So they are NaN within one of the series'
    `others` and within a mode that `detector` hides, which could be mistaken for the change.
    """
    onset, end = episode.onset.position, episode.end_position
    first, last = (
        len(fill_gaps(stretch.select(stretch.positions < position))) for position in (onset, end)
    )
    values = stretch.values.copy()
    for other in (x for x in others if x.end_position > stretch.positions[0]):
        is_other = (other.onset.position <= stretch.positions) & (stretch.positions < onset)
        values[is_other & (stretch.positions < other.end_position)] = np.nan
    samples = fill_gaps(stretch._replace(values=values))[:_MAX_SAMPLES]
    if detector.mode_filter:
        samples[:first][detector.mode_filter.find_visits(samples[:first])] = np.nan
    skipped = int(np.append(np.isfinite(samples[:first]).any(1), True).argmax())
    return samples[skipped:], (first - skipped, min(last, len(samples)) - skipped)
