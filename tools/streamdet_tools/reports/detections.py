"""`detect --plot`: a recording's episodes on its waveform."""

import math
from datetime import UTC, datetime

import numpy as np
from matplotlib.figure import SubFigure
from numpy.typing import ArrayLike

from streamdet.detection.detector import Detector
from streamdet_tools.durations import describe_duration
from streamdet_tools.reports import descriptions, timeline_axes
from streamdet_tools.reports.pages import Report, Section
from streamdet_tools.reports.summaries import summarise_detector
from streamdet_tools.reports.timeline_axes import TimeAxis
from streamdet_tools.reports.timelines import Timeline

_MAX_CHANNELS = 8


def plot(
    detector: Detector, recording: ArrayLike, name: str = "", *, rate: float | None = None
) -> Report:
    """Plot the episodes that a detector finds in a recording.

    Parameters
    ----------
    recording : (T,) or (T, channels). NaN is a missing value. A DataFrame gives dates and names.
    name : the recording's name, for the title.
    rate : input samples per second; by default, the detector's.

    Returns
    -------
    A report, with `save(path)`, `figure()` and `html()`. A notebook displays it.
    """
    timeline = Timeline(detector, name)
    timeline.update(converted := detector.convert_recording(recording))
    return plot_timeline(timeline, rate=rate or getattr(converted, "rate", None))


def plot_timeline(timeline: Timeline, *, rate: float | None = None) -> Report:
    """As `plot`, for a recording that `timeline` has processed in chunks. It ends the recording."""
    timeline.end_recording()
    detector, summary = timeline.detector, summarise_detector(timeline.detector)
    rate = summary.rate = Detector.parse_settings((), threshold=1, rate=rate).rate or summary.rate
    time_axis, length = TimeAxis(rate, dates=timeline.get_dates()), timeline.waveform.sample_count
    channels = timeline_axes.select_channels(timeline, _MAX_CHANNELS)
    # Events refer to the channels after the front end, which may differ from the input's.
    names = timeline_axes.get_channel_names(detector.split_front_end()[1])
    shows_channels = bool(timeline.channel_counts) and len(names) > 1

    def draw_section(figure: SubFigure) -> None:
        subplots = timeline_axes.draw_timeline(figure, timeline, channels, time_axis)
        timeline_axes.draw_legend(figure, subplots)

    missing = f"; {n:,} with a missing value" if (n := timeline.incomplete_count) else ""
    rows = [
        ("Recording", describe_duration(length, rate) + missing),
        ("Episodes", timeline_axes.describe_episode_counts(timeline) or "none"),
    ]
    if summary.warm_up and length <= summary.warm_up:
        rows.append(("Episodes", "none could start: the recording ends within the warm-up"))
    elif summary.filter_length and length < summary.filter_length:
        rows.append(("Episodes", "none could start: the recording is shorter than the filter"))
    if shows_channels:
        counts = [
            f"{names[channel]} ({n:,})" for channel, n in timeline.channel_counts.most_common()
        ]
        rows.append(("Episodes", f"started by {descriptions.join_names(counts)}"))
    rows.append(("Detector", f"{detector.name}, with the {detector.rule} rule"))
    rows += [*descriptions.describe_front_end(summary), *descriptions.describe_threshold(summary)]
    rows += [("Modes", mode) for mode in summary.modes]
    if delays := descriptions.describe_delays(summary):
        rows.append(("Expected delay", descriptions.join_names(delays)))
    heading = "Episodes on the waveform" + timeline_axes.describe_selection(timeline, channels)
    listed_count, total = len(timeline.episodes), timeline.label_counts.total()
    title = descriptions.format_count(total, "episode") if total else "No episodes"
    return Report(
        f"{title} in {timeline.name or 'the recording'}",
        rows,
        [Section(heading, timeline_axes.compute_height(len(channels)), draw_section)],
        _tabulate_episodes(timeline, rate, names if shows_channels else []),
        "Each episode" if listed_count == total else f"The first {listed_count} episodes",
    )


def _tabulate_episodes(timeline: Timeline, rate: float | None, names: list[str]) -> list[list[str]]:
    """The table has a channel column unless `names` is empty."""
    decimals = max(math.ceil(math.log10(rate or 1)), 0)  # enough to resolve one sample

    dates = timeline.get_dates()

    def format_time(index: int | None, time: float | None = None) -> str:
        if index is None:
            return "still open"
        if dates:
            date = datetime.fromtimestamp(
                time or np.interp(index, *dates), timeline.time_zone or UTC
            )
            return date.replace(tzinfo=None).isoformat(
                " ", "milliseconds" if decimals else "seconds"
            )
        return f"{index / rate:,.{decimals}f} s" if rate else f"sample {index:,}"

    return [["label", "estimated onset", "alarm raised", "ended"] + ["channel"] * bool(names)] + [
        [
            episode.label,
            format_time(episode.onset),
            format_time(episode.start, episode.start_time),
            format_time(episode.end, episode.end_time),
        ]
        + (["" if episode.channel is None else names[episode.channel]] if names else [])
        for episode in timeline.episodes
    ]
