"""Fit the scale monitor's seasonal profile to dated recordings of one channel."""

from collections.abc import Sequence

import numpy as np

from streamdet.arrays import Floats
from streamdet.detection.scales import ScaleDesign
from streamdet.kernels.scales import fitting, limits
from streamdet.kernels.scales.seasons import NONZERO

type SlotMeans = list[tuple[int, Floats]]
"""For each recording, its first slot, and each slot's mean or else zero."""


def average_slots(
    design: ScaleDesign, series: Sequence[Floats], start_times: Sequence[float | None]
) -> SlotMeans:
    """In order of time. A slot needs half of its samples."""
    results = []
    for samples, start_time in zip(series, start_times, strict=True) if design.day_count else ():
        positions = np.flatnonzero(np.isfinite(samples))
        offset = round((start_time or 0) * (design.rate or 0)) + 0.5
        slots = ((positions + offset) // design.samples_per_slot).astype(int)
        if len(slots):
            counts = np.bincount(slots - slots[0])
            means = np.bincount(slots - slots[0], samples[positions]) / np.maximum(counts, 1)
            means[means == 0] = NONZERO
            results.append((int(slots[0]), means * (2 * counts >= design.samples_per_slot)))
    return sorted(results, key=lambda result: result[0])


def build_profile(design: ScaleDesign, slot_means: SlotMeans) -> Floats:
    """Later days replace earlier ones with the same position in the ring."""
    profile = np.zeros(design.day_count * design.slots_per_day)
    for first_slot, means in slot_means:
        known = np.flatnonzero(means)
        profile[(first_slot + known) % len(profile)] = means[known]
    return profile


def cross_validate(
    design: ScaleDesign, test: np.void, profile: Floats, slot_means: SlotMeans
) -> tuple[Floats, float]:
    """A seasonal test's values, and their largest distance from the other days or weeks."""
    period = design.slots_per_day * (7 if test["feature"] == limits.TIME_OF_WEEK else 1)
    parts = [np.zeros((0, 2))]
    for first_slot, means in slot_means:
        parts.append(results := np.empty((len(means), 2)))
        fitting.cross_validate_season(
            profile, means, first_slot, int(test["output"]), period, results
        )
    results = np.concatenate(parts)
    values, distances = results[np.isfinite(results).all(1)].T
    return values, float(distances.max(initial=0))
