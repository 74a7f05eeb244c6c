"""Plots of a detector's response to a change: normal data, followed by changed data."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import batched
from typing import NamedTuple

import numpy as np
from matplotlib.figure import SubFigure

from streamdet.arrays import Floats
from streamdet.detection.detector import Detector
from streamdet.detection.rules.likelihood_ratio import get_rungs
from streamdet.models import BriefTarget
from streamdet.preprocessing.pipeline import Pipeline
from streamdet_tools.calibration import delays
from streamdet_tools.durations import describe_duration
from streamdet_tools.reports import timeline_axes
from streamdet_tools.reports.descriptions import sanitise_text
from streamdet_tools.reports.pages import Section
from streamdet_tools.reports.timelines import Timeline

_COLUMN_COUNT = 3
_MIN_PLOTTED_SAMPLES = 100


class Response(NamedTuple):
    """Indices and lengths are at the models' sample rate."""

    title: str
    timeline: Timeline
    change_index: int
    delay: int | None


def build_sections(
    detector: Detector, normal: Floats | None, examples: Mapping[str, Sequence[Floats]]
) -> list[Section]:
    """`normal` and `examples` are outputs of the front end. Without `normal`, use white noise."""
    front_end, detector = detector.split_front_end()
    source = "normal data"
    if normal is None:
        source = "simulated noise"
        normal = np.random.default_rng(0).standard_normal((delays.MAX_DELAY, detector.channels))
    if not len(normal := normal[detector.compute_valid_mask(normal)]):
        return []
    if detector.background.learning_samples > delays.MAX_DELAY:
        background = detector.background.limit_learning(delays.MAX_DELAY)
        detector = detector.replace(background=background, transforms=())
    detector, lead_in = delays.prepare_lead_in(detector, normal)
    responses = []
    if not detector.targets:
        doubled = delays.double_gain(front_end, np.roll(normal, -len(lead_in), 0))
        responses.append(_measure_response(detector, "twice the gain", lead_in, doubled))
    for name, recordings in examples.items():
        title = f"{sanitise_text(name, 24)}, training example"
        changed, rungs = recordings[0][: delays.MAX_DELAY], get_rungs(detector.targets[name])
        if isinstance(detector.targets[name], BriefTarget):  # its peak is confirmed afterwards
            changed = np.vstack([changed, lead_in])
        if detector.record.get("clean_targets") and (snrs := [s for s in rungs if s is not None]):
            title = f"{sanitise_text(name, 16)}, simulated at {max(snrs):g} dB"
            changed = delays.draw_change(rungs[max(snrs)], lead_in, 0).reshape(
                -1, detector.channels
            )
        responses.append(_measure_response(detector, title, lead_in, changed))
    heading = f"Response to a change at time 0, after {source}"
    heading += " (output of the transforms)" * bool(front_end.transforms)
    return [
        Section(heading + ", continued" * bool(n), 3.2, partial(_draw_responses, front_end, row))
        for n, row in enumerate(batched(responses, _COLUMN_COUNT, strict=False))
    ]


def _measure_response(detector: Detector, title: str, lead_in: Floats, changed: Floats) -> Response:
    samples, change = np.vstack([lead_in, changed]), len(lead_in)
    starts = [event.index for event in detector.stream().update(samples) if event.event == "start"]
    delay = next((start - change for start in starts if start >= change), None)
    plotted_count = len(changed) if delay is None else max(3 * delay, _MIN_PLOTTED_SAMPLES)
    timeline, first_plotted = Timeline(detector), max(change - plotted_count // 2, 0)
    timeline.add_lead_in(lead_in[:first_plotted])
    timeline.update(samples[first_plotted : change + plotted_count])
    timeline.end_recording()
    return Response(title, timeline, change - first_plotted, delay)


def _draw_responses(front_end: Pipeline, responses: Sequence[Response], figure: SubFigure) -> None:
    rate, decimation = front_end.rate, front_end.decimation
    # Input samples from a change until the first output sample that represents it.
    latency = front_end.map_index(0) + front_end.memory // 2
    columns = figure.subfigures(1, len(responses), squeeze=False).flat
    for (title, timeline, change_index, delay), column in zip(responses, columns, strict=True):
        time_axis = timeline_axes.TimeAxis(rate, change_index * decimation - latency, decimation)
        channels = timeline_axes.select_channels(timeline, 1)
        subplots = timeline_axes.draw_timeline(column, timeline, channels, time_axis)
        for axes in subplots:
            axes.axvline(0, color="#555555", linestyle=":", linewidth=1)
            axes.yaxis.label.set(rotation=90, ha="center", va="bottom")
            axes.locator_params(axis="x", nbins=5)
        outcome = "no alarm"
        if delay is not None:
            outcome = f"alarm after {describe_duration(delay * decimation + latency, rate)}"
        if len(timeline.detector.targets) > 1 and timeline.episodes:
            outcome += f"\nlatest label: {sanitise_text(timeline.episodes[-1].label, 24)}"
        subplots[0].set_title(f"{title}\n{outcome}")
