"""Cut labelled intervals out of recordings: they become targets, and the rest stays normal."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from streamdet.arrays import Floats
from streamdet.errors import StreamdetError
from streamdet.preprocessing.pipeline import Pipeline

type Label = tuple[int, int, str]
"""The first sample, the one after the last, and the name."""
type Labels = Sequence[Label] | Sequence[Sequence[Label]]

NORMAL = "normal"
# An event outlasts its label, and its tail among the normal data would raise the threshold.
_MAX_TAIL = 256


def split_labelled(
    recordings: list[Floats], labels: Labels | None, front_end: Pipeline
) -> tuple[list[Floats], dict[str, list[Floats]]]:
    """After `front_end`: the recordings with the intervals missing, and the intervals by name.

    `labels` has a list for each recording, or is the list of the only one.
    """
    normal, targets = list(map(front_end.apply, recordings)), dict[str, list[Floats]]()
    for number, intervals in enumerate(map_labels(recordings, labels, front_end)):
        recording = normal[number]
        normal[number] = rest = recording.copy() if intervals else recording
        starts = [*sorted(start for start, _, _ in intervals), len(recording)]
        for start, end, name in intervals:
            tail = min(end - start, _MAX_TAIL, (starts[bisect_left(starts, end)] - end) // 2)
            rest[start : end + tail] = np.nan
            targets.setdefault(name, []).append(recording[start:end])
    return normal, targets


def map_labels(
    recordings: list[Floats], labels: Labels | None, front_end: Pipeline
) -> list[list[Label]]:
    """Each recording's labels of targets, in output samples of `front_end`."""
    factor, delay = front_end.decimation, front_end.memory // 2
    lengths = (len(recording) // factor for recording in recordings)
    return [
        [
            ((start + delay) // factor, min(-(-(end + delay) // factor), length), name)
            for start, end, name in own_labels
            if name.casefold() != NORMAL and (start + delay) // factor < length
        ]
        for length, own_labels in zip(
            lengths, parse_labels(recordings, () if labels is None else labels), strict=True
        )
    ]


def parse_labels(recordings: list[Floats], labels: Labels) -> list[list[Label]]:
    """Each recording's own labels, checked."""
    items = list(labels)
    lists: list[Any] = [items] if any(map(_is_label, items)) else items or [[]] * len(recordings)
    if len(lists) != len(recordings):
        raise StreamdetError(
            f"there are {len(lists)} list(s) of labels for {len(recordings)} recording(s)"
        )
    return [_parse_intervals(own, len(x)) for x, own in zip(recordings, lists, strict=True)]


def _is_label(item: object) -> bool:
    return isinstance(item, Sequence) and len(item) == 3 and isinstance(item[2], str)


def _parse_intervals(labels: Iterable[object], length: int) -> list[Label]:
    intervals = []
    for label in labels:
        match label:
            case (Integral() as start, Integral() as end, str(name)) if name:
                if not 0 <= int(start) < int(end):
                    raise StreamdetError(
                        f"the label {label} does not end after it starts, from 0 on"
                    )
                if int(start) >= length:
                    raise StreamdetError(
                        f"the label {label} lies past the recording's {length} samples"
                    )
                intervals.append((int(start), min(int(end), length), name))
            case _:
                raise StreamdetError(
                    f"a label is (start, end, name) in whole samples, not {label!r}"
                )
    return intervals
