"""All training data as one recording, with the intervals that each target occupies."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet_tools.labelling import Label

_EDGE_LENGTH = 8  # samples of a clip that show how smooth it is at its end


class Clip(NamedTuple):
    """A target's own recording, and the interval of it that the event occupies."""

    samples: Floats
    start: int
    end: int

    def get_event(self) -> Floats:
        return self.samples[self.start : self.end]


class Timeline(NamedTuple):
    samples: Floats
    intervals: dict[str, Ints]
    """By target, (count, 2): the first sample of each occurrence and the one after its last."""

    def get_examples(self, name: str) -> list[Floats]:
        return [self.samples[start:end] for start, end in self.intervals[name]]

    def mask_intervals(self, names: Sequence[str] = ()) -> Floats:
        """A copy of the samples without the intervals of `names`, or by default of every target."""
        normal = self.samples.copy()
        for start, end in np.concatenate([self.intervals[x] for x in names or self.intervals]):
            normal[start:end] = np.nan
        return normal


def build_timeline(
    recordings: Sequence[Floats],
    labels: Sequence[Sequence[Label]],
    clips: Mapping[str, Sequence[Clip]],
    separation: int,
) -> Timeline:
    """Join `recordings` with `separation` missing samples between them, and insert the `clips`.

    A clip goes between normal samples, so that the windows which overlap it in part are seen too.
    """
    separator = np.full((separation, recordings[0].shape[1]), np.nan)
    samples = np.concatenate([part for x in recordings for part in (separator, x)] + [separator])
    offsets = np.cumsum([0, *(len(x) + separation for x in recordings)]) + separation
    marked = [
        (start + offset, end + offset, name)
        for offset, own_labels in zip(offsets, labels, strict=False)
        for start, end, name in own_labels
    ]
    if inserted := [(name, clip) for name, parts in clips.items() for clip in parts]:
        is_free = np.isfinite(samples).any(1)
        for start, end, _ in marked:
            is_free[start:end] = False
        free = np.flatnonzero(is_free) if is_free.any() else np.array([len(samples)])
        positions = free[(2 * np.arange(len(inserted)) + 1) * len(free) // (2 * len(inserted))]
        shifts = np.cumsum([0, *(len(clip.samples) for _, clip in inserted)])
        for number, (start, end, name) in enumerate(marked):
            shift = shifts[np.searchsorted(positions, start, "right")]
            marked[number] = start + shift, end + shift, name
        first, *rest = np.split(samples, positions)
        parts = [first]
        for (name, (clip, start, end)), position, following in zip(
            inserted, positions + shifts[:-1], rest, strict=True
        ):
            neighbours = np.concatenate([parts[-1][-len(clip) :], following[: len(clip)]])
            clip = clip + compute_median(neighbours) - compute_median(clip)
            _remove_step(parts[-1][::-1], clip)
            _remove_step(following, clip[::-1])
            parts += [clip, following]
            marked.append((position + start, position + end, name))
        samples = np.concatenate(parts)
    intervals: dict[str, list[tuple[int, int]]] = {}
    for start, end, name in sorted(marked):
        intervals.setdefault(name, []).append((start, end))
    return Timeline(samples, {name: np.array(pairs) for name, pairs in intervals.items()})


def _remove_step(neighbour: Floats, clip: Floats) -> None:
    """Add a ramp to `neighbour`, so that it meets `clip`. Both begin at their junction.

    Otherwise a step that only the examples have would pass for a feature of the target.
    """
    if count := min(len(neighbour), len(clip)):
        with np.errstate(invalid="ignore"):
            step = np.nan_to_num(clip[0] - neighbour[0], posinf=0, neginf=0)
            usual = np.abs(np.diff(clip[:_EDGE_LENGTH], axis=0))
        limit = usual.max(0, initial=0, where=np.isfinite(usual))
        neighbour[:count] += np.outer(np.linspace(1, 0, count), step - step.clip(-limit, limit))


def shorten_timeline(timeline: Timeline, max_length: int, chunk_length: int) -> Timeline:
    """Keep the chunks around the intervals, and evenly spaced others up to `max_length` samples."""
    samples, chunk_count = timeline.samples, -(-len(timeline.samples) // chunk_length)
    if len(samples) <= max_length:
        return timeline
    is_kept = np.zeros(chunk_count, bool)
    is_kept[np.linspace(0, chunk_count - 1, max_length // chunk_length).astype(int)] = True
    margin = chunk_length // 8
    for start, end in np.concatenate(list(timeline.intervals.values())):
        is_kept[max(start - margin, 0) // chunk_length : (end + margin) // chunk_length + 1] = True
    # Each stretch that is left out becomes `margin` missing samples.
    is_sample_kept = np.repeat(is_kept, chunk_length)[: len(samples)]
    is_separator = ~is_sample_kept & np.roll(is_sample_kept, margin)
    indices = np.flatnonzero(is_sample_kept | is_separator)
    return Timeline(
        np.where(is_separator[indices, None], np.nan, samples[indices]),
        {name: np.searchsorted(indices, pairs) for name, pairs in timeline.intervals.items()},
    )


def compute_median(samples: Floats) -> Floats:
    """(channels,): the median of each channel's finite samples, or zero if it has none."""
    columns = (column[np.isfinite(column)] for column in samples.T)
    return np.array([np.median(column) if len(column) else 0.0 for column in columns])
