"""Goodness of fit: the spectra of recordings and of their models' draws, and the scores."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from scipy.signal import periodogram

from streamdet.arrays import Floats
from streamdet.io.samples import find_complete, find_contiguous
from streamdet.models import Model

_MAX_SAMPLES, _MAX_RECORDINGS = 2**16, 256  # per group; more would not change the plot
_MAX_SEGMENT_LENGTH, _MIN_SEGMENT_COUNT, _DRAW_COUNT = 256, 32, 32
_MAX_RANGE_RATIO = 10  # a draw with this many times the recordings' range has diverged
_MIN_SPAN_DB = 20  # on a narrower axis, the noise of a flat spectrum would look like a bad fit
_MAX_LEGEND_LABELS = 3  # more would hide the curves, and the score plot has the same colours
_MIN_LINEAR_SCORE = -20  # nats; lower scores would compress the other boxes on a linear axis


class Group(NamedTuple):
    """Recordings of one condition, and the model of that condition."""

    name: str
    colour: str
    recordings: Sequence[Floats]
    model: Model | None


def draw_spectra(axes: Axes, groups: Sequence[Group], channel: int, rate: float) -> None:
    """`rate` is the recordings' samples per unit of time."""
    notes = []
    for group in groups:
        recordings = _truncate_recordings(group.recordings)
        if group.model is None or not recordings:
            continue
        longest, total = max(recordings, key=len), sum(map(len, recordings))
        length = max(min(_MAX_SEGMENT_LENGTH, len(longest) // 2, total // _MIN_SEGMENT_COUNT), 8)
        draws = [_sample_model(group.model, longest, length, seed) for seed in range(_DRAW_COUNT)]
        draws = _remove_diverged(draws, recordings, channel)
        if count := _DRAW_COUNT - len(draws):
            notes.append(f"{group.name}: {count} of {_DRAW_COUNT} draws diverged, and are omitted")
        # Without the space, matplotlib would omit a name that begins with "_" from the legend.
        solid: dict[str, Any] = {"alpha": 0.45, "lw": 2.5, "label": f" {group.name}"}
        for signals, style in (recordings, solid), (draws, {"ls": "--", "lw": 1}):
            if spectrum := _estimate_spectrum([x[:, channel] for x in signals], length, rate):
                axes.plot(*spectrum, color=group.colour, **style)
    if handles := axes.get_legend_handles_labels()[0]:
        if len(handles) <= _MAX_LEGEND_LABELS:
            axes.legend()
        low, high = axes.get_ylim()
        margin = max(_MIN_SPAN_DB - (high - low), 0) / 2
        axes.set_ylim(low - margin, high + margin)
    else:
        _draw_placeholder(axes)
    axes.text(0.02, 0.03, "\n".join(notes), size=7, color="#666666", transform=axes.transAxes)


def draw_scores(axes: Axes, groups: Sequence[Group], background: Model) -> None:
    """A box plot per group, relative to the first group's median.

    Held-out scores below the training scores show overfitting. A target is detectable if it
    scores higher under its own model than under the background.
    """
    boxes = []
    for name, colour, recordings, model in groups:
        boxes.append((name, colour, _compute_scores(background, recordings)))
        if model and model is not background:
            boxes.append(("… under its own model", colour, _compute_scores(model, recordings)))
    if not (boxes := [box for box in boxes if len(box[2])]):
        _draw_placeholder(axes)
        return
    reference = np.median(boxes[0][2])
    for row, (_, colour, scores) in enumerate(boxes):
        low, q1, median, q3, high = np.quantile(scores - reference, [0.05, 0.25, 0.5, 0.75, 0.95])
        axes.hlines([row] * 2, [low, q1], [high, q3], colour, linewidth=[1, 7])
        axes.plot(median, row, "o", color="white", markeredgecolor=colour)
    axes.set_yticks(range(len(boxes)), [name for name, *_ in boxes])
    axes.set_ylim(len(boxes) - 0.5, -0.5)
    axes.locator_params(axis="x", nbins=5)
    if axes.get_xlim()[0] < _MIN_LINEAR_SCORE:
        axes.set_xscale("symlog", linthresh=1)
        axes.xaxis.get_major_locator().set_params(numticks=6)  # type: ignore[call-arg]
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_xlim(right=max(np.quantile(x - reference, 0.95) for *_, x in boxes) + 0.5)


def _draw_placeholder(axes: Axes) -> None:
    axes.text(0.5, 0.5, "too few contiguous samples", ha="center", transform=axes.transAxes)


def _truncate_recordings(recordings: Sequence[Floats]) -> list[Floats]:
    selected = [x for x in recordings if len(x)][:_MAX_RECORDINGS]
    return [x[: max(_MAX_SAMPLES // len(selected), 2 * _MAX_SEGMENT_LENGTH)] for x in selected]


def _sample_model(model: Model, recording: Floats, count: int, seed: int) -> Floats:
    past = recording[: len(recording) * (seed + 1) // _DRAW_COUNT][-4 * _MAX_SEGMENT_LENGTH :]
    given = np.resize(recording[:, model.given], (count, len(model.given))) if model.given else None
    return model.sample(count, seed, past=past, given=given).reshape(count, -1)


def _remove_diverged(draws: list[Floats], recordings: list[Floats], channel: int) -> list[Floats]:
    """A hand-built model may be unstable, and has no training range that bounds its draws."""
    values = np.concatenate([x[:, channel] for x in recordings])
    if not len(values := values[np.isfinite(values)]) or not np.ptp(values):
        return draws
    return [x for x in draws if np.ptp(x[:, channel]) <= _MAX_RANGE_RATIO * np.ptp(values)]


def _estimate_spectrum(
    signals: Sequence[Floats], length: int, rate: float
) -> tuple[Floats, Floats] | None:
    """Bartlett's method, over the segments of `length` samples that have no missing value."""
    segments = np.concatenate([[], *(x[: len(x) // length * length] for x in signals)])
    segments = segments.reshape(-1, length)
    if not len(segments := segments[(np.abs(segments) < 1e100).all(1)]):
        return None
    frequencies, power = periodogram(segments, rate, "hann")
    return frequencies[1:-1], 10 * np.log10(np.maximum(power.mean(0)[1:-1], 1e-300))


def _compute_scores(model: Model, recordings: Sequence[Floats]) -> Floats:
    truncated = _truncate_recordings(recordings)
    scores = (model.score(x)[find_contiguous(find_complete(x), model.memory)] for x in truncated)
    return np.concatenate([[], *scores])
