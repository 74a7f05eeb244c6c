"""Draw a timeline: one subplot per channel, above the test statistic and its threshold."""

from collections.abc import Sequence
from datetime import UTC
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
from matplotlib.figure import SubFigure
from matplotlib.ticker import MaxNLocator

from streamdet.arrays import Floats
from streamdet.detection.descriptions import UNKNOWN
from streamdet.detection.detector import Detector
from streamdet_tools.reports.descriptions import join_names, sanitise_text
from streamdet_tools.reports.summaries import summarise_detector
from streamdet_tools.reports.timelines import MinMaxBins, Timeline

NORMAL_COLOUR, HELD_OUT_COLOUR = "#44546a", "#1f9bd1"
_COLOURS = "#e6800b", "#2a9d4b", "#9552c4", "#d6459b", "#8c564b", "#a3a500", "#11a8a0", "#3558d6"
_MAX_LEGEND_LABELS, _MAX_DIVIDERS, _MAX_MARKERS = 10, 60, 100  # more would be illegible
_MAX_LINEAR_RANGE = 4  # times the threshold, which so stays above a fifth of the axis


class TimeAxis(NamedTuple):
    """`rate` and `origin` refer to input samples, of which each index spans `decimation`."""

    rate: float | None
    origin: int = 0
    decimation: int = 1
    dates: tuple[Floats, Floats] | None = None
    """Sample indices and their Unix times. With them the axis is in matplotlib's days."""

    def convert(self, index: Any) -> Any:
        if self.dates:
            return date2num(np.datetime64(0, "s")) + np.interp(index, *self.dates) / 86_400
        return (np.asarray(index, float) * self.decimation - self.origin) / (self.rate or 1)

    @property
    def unit(self) -> str:
        return "seconds" if self.rate else "samples"


def get_colour(label: str, detector: Detector) -> str:
    if label not in detector.targets:
        return "#777777" if label == UNKNOWN else _COLOURS[0]
    return _COLOURS[list(detector.targets).index(label) % len(_COLOURS)]


def get_channel_names(detector: Detector, default: list[str] | None = None) -> list[str]:
    numbered = [f"channel {channel}" for channel in range(detector.channels)]
    return (
        summarise_detector(detector).columns
        or default
        or (numbered if len(numbered) > 1 else ["signal"])
    )


def select_channels(timeline: Timeline, max_count: int) -> list[int]:
    """Channels that started episodes have priority, and ignored channels come last."""
    ignored, counts = summarise_detector(timeline.detector).ignored, timeline.channel_counts
    ranked = sorted(range(timeline.detector.channels), key=lambda n: (-counts[n], n in ignored))
    return sorted(ranked[:max_count])


def describe_selection(timeline: Timeline, channels: Sequence[int]) -> str:
    total = timeline.detector.channels
    return f" ({len(channels)} of {total} channels)" if len(channels) < total else ""


def describe_episode_counts(timeline: Timeline) -> str:
    return join_names([f"{n:,} {label}" for label, n in timeline.label_counts.most_common()])


def compute_height(channel_count: int) -> float:
    """In inches."""
    return 2.3 + max(1.2, 0.7 * channel_count)


def draw_timeline(
    figure: SubFigure, timeline: Timeline, channels: Sequence[int], time_axis: TimeAxis
) -> list[Axes]:
    """Return the subplots. The last is that of the statistic."""
    heights = [max(1.2 / len(channels), 0.7)] * len(channels) + [1.4]
    subplots = list(figure.subplots(len(heights), sharex=True, height_ratios=heights))
    names, offsets = (
        get_channel_names(timeline.detector, timeline.channel_names),
        timeline.recording_offsets,
    )
    for axes, channel in zip(subplots, channels, strict=False):
        _draw_extrema(axes, timeline.waveform, channel, time_axis, NORMAL_COLOUR)
        axes.set_ylabel(sanitise_text(names[channel], 22), rotation=0, ha="right", va="center")
        axes.yaxis.set_major_locator(MaxNLocator(3))
        axes.ticklabel_format(axis="y", useOffset=False)
        if len(gaps := time_axis.convert(timeline.waveform.find_missing(channel))):
            transform = axes.get_xaxis_transform()
            axes.vlines(gaps, 0, 0.08, "#c9a400", transform=transform, label="missing samples")
    _draw_statistic(subplots[-1], timeline, time_axis)
    _draw_episodes(subplots, timeline, time_axis)
    if (warm_up := summarise_detector(timeline.detector).warm_up) and not timeline.has_lead_in:
        spans = [(start, min(start + warm_up, end)) for start, end in pairwise(offsets)]
        style = {"facecolor": "none", "edgecolor": "#cccccc", "hatch": "//", "linewidth": 0}
        shade_spans(subplots[-1], spans, time_axis, (0, 1), label="warm-up", **style)
    if len(offsets) <= _MAX_DIVIDERS:
        for axes in subplots:
            dividers, transform = time_axis.convert(offsets[1:-1]), axes.get_xaxis_transform()
            axes.vlines(dividers, 0, 1, "#999999", linewidth=0.6, transform=transform)
    limits = time_axis.convert([0, max(timeline.waveform.sample_count, 1)])
    note = ", with the recordings concatenated" if len(offsets) > 2 else ""
    subplots[-1].set(xlabel=time_axis.unit + note, xlim=limits)
    if time_axis.dates:
        locator = AutoDateLocator(zone := timeline.time_zone or UTC)
        subplots[-1].xaxis.set_major_locator(locator)
        subplots[-1].xaxis.set_major_formatter(ConciseDateFormatter(locator, zone))
        subplots[-1].set_xlabel(f"time ({timeline.time_zone})" if timeline.time_zone else "time")
    figure.align_ylabels(subplots)
    return subplots


def shade_spans(
    axes: Axes, spans: Any, time_axis: TimeAxis, band: tuple[float, float], **style: Any
) -> None:
    """Fill (start, end) index spans. `band` is (bottom, height), in axes coordinates."""
    bars = [(start, end - start) for start, end in time_axis.convert(np.reshape(spans, (-1, 2)))]
    if bars:
        axes.broken_barh(bars, band, transform=axes.get_xaxis_transform(), **style)


def draw_legend(figure: SubFigure, subplots: Sequence[Axes]) -> None:
    handles = {
        label: handle
        for axes in reversed(subplots)
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=6)


def _draw_extrema(
    axes: Axes, bins: MinMaxBins, channel: int, time_axis: TimeAxis, colour: str
) -> None:
    centres, minima, maxima = bins.get_extrema(channel)
    times = time_axis.convert(centres)
    if bins.width == 1:
        marker = "." if len(times) < _MAX_MARKERS or len(bins.find_missing(channel)) else ""
        axes.plot(times, minima, color=colour, linewidth=0.7, marker=marker, markersize=1.5)
    else:
        axes.fill_between(times, minima, maxima, color=colour, linewidth=0.6, zorder=2)


def _draw_statistic(axes: Axes, timeline: Timeline, time_axis: TimeAxis) -> None:
    """A CUSUM grows without bound in an episode, so large values get a logarithmic scale."""
    threshold = timeline.detector.threshold
    _draw_extrema(axes, timeline.trace, 0, time_axis, "#6b6b6b")
    axes.axhline(threshold, color="#d62728", ls="--", lw=1, label=f"threshold, {threshold:.4g}")
    axes.set_ylabel("test statistic", rotation=0, ha="right", va="center")
    _, minima, maxima = timeline.trace.get_extrema(0)
    lowest, highest = np.nanmin([0, threshold, *minima]), np.nanmax([0, threshold, *maxima])
    linear_limit = max(abs(threshold), 1, -np.nanmedian([0, *minima]))  # moving sums are negative
    if (magnitude := max(highest, -lowest)) > _MAX_LINEAR_RANGE * linear_limit:
        decades = np.log10(magnitude / linear_limit)
        axes.set_yscale("symlog", linthresh=linear_limit, linscale=max(0.6 * decades, 0.5))
        ends = [float(f"{end:.1g}") for end in (lowest, highest) if abs(end) >= linear_limit]
        ends = [end for end in ends if end < 0 or end > 3 * linear_limit]
        ticks = sorted({0, *ends, *([threshold] if abs(threshold) >= 1 else [])})
        axes.set_yticks(ticks, [f"{y:,.0f}" if abs(y) < 1e7 else f"{y:.1g}" for y in ticks])
        axes.minorticks_off()
        axes.yaxis.label.set_text("test statistic\n(log scale\nwhen large)")
        axes.set_ylim(min(1.6 * lowest, -0.05 * linear_limit), 1.6 * max(highest, linear_limit))
    else:
        margin = 0.04 * max(highest - lowest, 1)
        axes.set_ylim(lowest - margin, highest + 3 * margin)


def _draw_episodes(subplots: Sequence[Axes], timeline: Timeline, time_axis: TimeAxis) -> None:
    bottom = subplots[-1]
    for rank, (label, _) in enumerate(timeline.label_counts.most_common()):
        colour = get_colour(label, timeline.detector)
        name = f"episode: {sanitise_text(label, 24)}" if rank < _MAX_LEGEND_LABELS else None
        alarms, onsets = timeline.alarm_spans[label], timeline.onset_spans[label]
        for axes in subplots:
            shade_spans(
                axes, alarms, time_axis, (0, 1), color=colour, alpha=0.3, lw=0.5, label=name
            )
            shade_spans(axes, onsets, time_axis, (0, 1), color=colour, alpha=0.09, lw=0)
        starts = time_axis.convert(timeline.start_indices[label])
        size = 6 if len(starts) < _MAX_MARKERS else 3
        (markers,) = bottom.plot(
            starts,
            np.ones(len(starts)),
            "v",
            color=colour,
            markersize=size,
            transform=bottom.get_xaxis_transform(),
        )
        markers.set(clip_on=False, in_layout=False)
    if timeline.label_counts:
        bottom.plot([], [], "v", color="#555555", label="alarm raised")
        bottom.fill([], [], color="#555555", alpha=0.12, lw=0, label="since estimated onset")
