"""`learn --report`: a detector's fit, and its output on its training recordings."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from itertools import accumulate

import numpy as np
from matplotlib.figure import SubFigure

from streamdet.arrays import Floats
from streamdet.detection.detector import Detector
from streamdet.detection.rules.likelihood_ratio import get_rungs
from streamdet.errors import StreamdetError
from streamdet.io.samples import as_samples
from streamdet_tools import labelling
from streamdet_tools.conversion import RecordingConverter
from streamdet_tools.learning import provenance
from streamdet_tools.modes.stops import hide_modes
from streamdet_tools.reports import model_fit, onsets, timeline_axes
from streamdet_tools.reports.descriptions import build_rows, describe_change, sanitise_text
from streamdet_tools.reports.pages import Report, Section
from streamdet_tools.reports.summaries import (
    DetectorSummary,
    get_recording_uses,
    summarise_detector,
)
from streamdet_tools.reports.timeline_axes import (
    HELD_OUT_COLOUR,
    NORMAL_COLOUR,
    TimeAxis,
    get_colour,
)
from streamdet_tools.reports.timelines import Timeline
from streamdet_tools.reports.verdict import build_verdict
from streamdet_tools.training.corpus import Recordings, as_recordings

_MAX_CHANNELS, _MAX_TARGETS, _MAX_DELAY_BARS = 4, 6, 24

type _Intervals = Sequence[Sequence[labelling.Label]]


def report(
    detector: Detector,
    normal: Recordings | None = None,
    targets: Mapping[str, Recordings] | None = None,
    *,
    labels: labelling.Labels | None = None,
    names: Sequence[str] = (),
    warnings: Sequence[str] = (),
) -> Report:
    """Report a verdict on a detector, and its fit, threshold and delays.

    Parameters
    ----------
    normal : a recording, (T,) or (T, channels), or a list of them. Only those that were given to
        `learn` are marked as training or held-out data.
    targets : recordings of each target, by name.
    labels : (start, end, name) intervals of `normal` that are targets; a list for each recording.
    names : those of the recordings, to list.
    warnings : those that training gave, to repeat in the verdict.

    Returns
    -------
    A report, with `save(path)`, `figure()` and `html()`.
    """
    if not isinstance(detector, Detector):
        raise StreamdetError(f"a report needs a detector, not {type(detector).__name__}")
    converter = RecordingConverter.for_detector(detector)
    normal, labels = converter.convert_normal(normal, labels)
    summary, targets = summarise_detector(detector), converter.convert_targets(targets)
    rows, sections, false_alarm_count = build_rows(summary), [], None
    examples = {name: _validate_recordings(detector, x) for name, x in (targets or {}).items()}
    if unknown_names := set(examples) - {*detector.targets, *detector.modes.names}:
        raise StreamdetError(f"the detector has no target {min(unknown_names)!r}")
    if normal is not None:
        recordings, (front_end, _) = (
            _validate_recordings(detector, normal),
            detector.split_front_end(),
        )
        transient = front_end.memory // front_end.decimation  # outputs before the filter is full
        examples = {k: [front_end.apply(x)[transient:] for x in xs] for k, xs in examples.items()}
        running = hide_modes(detector.modes, recordings, detector.pipeline)
        unlabelled, labelled = labelling.split_labelled(running, labels, front_end)
        shown = [name for name in detector.targets if name in labelled or name in examples]
        is_ignored = np.isin(range(front_end.output_channels), summary.ignored)
        unlabelled = [np.where(is_ignored, 0, x) for x in unlabelled]  # zero, as in training
        examples = {
            k: [np.where(is_ignored, 0, x) for x in labelled.get(k, []) + examples.get(k, [])]
            for k in shown[:_MAX_TARGETS]
        }
        if len(examples) < len(shown):
            rows.append(("Figures", f"of the first {len(examples)} of {len(shown)} targets"))
        by_digest = {use.digest: use.held_out_from for use in get_recording_uses(detector.record)}
        splits = [by_digest.get(provenance.compute_digest(x)) for x in recordings]
        timeline = Timeline(detector)
        for recording in converter.normal:
            timeline.update(recording)
            timeline.end_recording()
        channels = timeline_axes.select_channels(timeline, _MAX_CHANNELS)
        intervals = [] if labels is None else labelling.parse_labels(recordings, labels)
        rows.append(("On these data", _describe_episodes(timeline, intervals)))
        offsets = [0, *accumulate(map(len, recordings))]
        false_alarm_count = _count_false_alarms(timeline, offsets, intervals)
        draw = partial(_draw_normal_data, timeline, channels, offsets, splits, intervals)
        selection = timeline_axes.describe_selection(timeline, channels)
        height = timeline_axes.compute_height(len(channels))
        sections.append(Section(f"The detector on the normal data{selection}", height, draw))
        if not detector.background.learning_samples:
            groups = _group_recordings(detector, unlabelled, splits, examples)
            scored = detector.background.scored
            channel = next((n for n in channels if n in scored), scored[0])
            heading = "Model fit" + " (output of the transforms)" * bool(front_end.transforms)
            draw = partial(_draw_fit, detector, groups, channel)
            sections.append(Section(heading, max(2.8, 1.4 + 0.4 * len(examples)), draw))
        sections += onsets.build_sections(detector, max(unlabelled, key=len), examples)
    elif examples or labels:
        raise StreamdetError("targets need a normal recording to be compared with")
    elif detector.background.learning_samples:
        sections += onsets.build_sections(detector, None, {})
    if len(summary.delays) > 1:
        height = 0.7 + 0.24 * min(len(summary.delays), _MAX_DELAY_BARS)
        heading = "Expected delay, on simulated changes"
        sections.append(Section(heading, height, partial(_draw_delays, detector, summary)))
    title = "Detector report" + f": {detector.name}" * (detector.name != Detector.kind)
    opening = build_verdict(summary, false_alarm_count, warnings)
    opening.append(("Date", datetime.now().astimezone().isoformat(" ", "minutes")))
    opening += [("Recordings", ", ".join(names))] * bool(names)
    return Report(title, opening + rows, sections)


def _count_false_alarms(timeline: Timeline, offsets: Sequence[int], intervals: _Intervals) -> int:
    """The episodes that overlap no labelled interval, among those that `timeline` lists."""
    spans = [
        (offset + start, offset + end)
        for offset, labels in zip(offsets, intervals, strict=False)
        for start, end, name in labels
        if name.casefold() != labelling.NORMAL
    ]
    starts, ends = np.reshape(spans, (-1, 2)).T
    return sum(
        not ((starts <= (x.end or offsets[-1])) & (ends >= x.onset)).any()
        for x in timeline.episodes
    )


def _validate_recordings(detector: Detector, recordings: Recordings) -> list[Floats]:
    return [as_samples(recording, detector.channels) for recording in as_recordings(recordings)]


def _describe_episodes(timeline: Timeline, intervals: _Intervals) -> str:
    counts = timeline_axes.describe_episode_counts(timeline)
    text = f"episodes: {counts}" if counts else "no episodes"
    if count := sum(name in timeline.detector.targets for each in intervals for *_, name in each):
        text += f", where the labels mark {count:,}"
    return f"{text}. An independent test needs recordings that were not given to learn"


def _group_recordings(
    detector: Detector,
    normal: Sequence[Floats],
    splits: Sequence[int | None],
    examples: Mapping[str, list[Floats]],
) -> list[model_fit.Group]:
    """The recordings are outputs of the front end, and `splits` count input samples."""
    pairs, background = list(zip(normal, splits, strict=True)), detector.background
    training = [x[: split // detector.decimation] for x, split in pairs if split is not None]
    held_out = [x[split // detector.decimation :] for x, split in pairs if split is not None]
    others = [x for x, split in pairs if split is None]
    groups = [
        model_fit.Group("normal, training", NORMAL_COLOUR, training, None),
        model_fit.Group("normal, held out", HELD_OUT_COLOUR, held_out, background),
        model_fit.Group("normal", NORMAL_COLOUR, others, background),
    ]
    if not detector.record.get("clean_targets"):  # those models describe the target plus noise
        for name, recordings in examples.items():
            model, colour = get_rungs(detector.targets[name]).get(None), get_colour(name, detector)
            groups.append(model_fit.Group(sanitise_text(name, 24), colour, recordings, model))
    return groups


def _draw_normal_data(
    timeline: Timeline,
    channels: Sequence[int],
    offsets: Sequence[int],
    splits: Sequence[int | None],
    intervals: _Intervals,
    figure: SubFigure,
) -> None:
    detector, time_axis = (
        timeline.detector,
        TimeAxis(timeline.detector.rate, dates=timeline.get_dates()),
    )
    subplots = timeline_axes.draw_timeline(figure, timeline, channels, time_axis)
    draw_bars = partial(timeline_axes.shade_spans, subplots[0], time_axis=time_axis, clip_on=False)
    band = 1.03, 0.1  # just above the first subplot
    bounds = [
        (start, start + split, end)
        for start, split, end in zip(offsets, splits, offsets[1:], strict=False)
        if split is not None
    ]
    for spans, colour, label in (
        ([(a, b) for a, b, _ in bounds if a < b], "#b8c0cc", "training data"),
        ([(b, c) for _, b, c in bounds if b < c], HELD_OUT_COLOUR, "held-out data"),
    ):
        draw_bars(spans, band=band, color=colour, label=label, lw=0)
    for name in list(detector.targets)[:_MAX_TARGETS]:
        spans = [
            (offset + start, offset + end)
            for offset, labels in zip(offsets, intervals, strict=False)
            for start, end, label in labels
            if label == name
        ]
        label = f"labelled {sanitise_text(name, 24)}"
        draw_bars(spans, band=band, color=get_colour(name, detector), label=label, lw=0.3)
    subplots[0].set_title(" ", pad=4)  # reserves space for the bars
    timeline_axes.draw_legend(figure, subplots)


def _draw_fit(
    detector: Detector, groups: Sequence[model_fit.Group], channel: int, figure: SubFigure
) -> None:
    spectra, scores = figure.subplots(1, 2, width_ratios=[1.3, 1])
    model_fit.draw_spectra(spectra, groups, channel, (detector.rate or 1) / detector.decimation)
    name = sanitise_text(
        timeline_axes.get_channel_names(detector.split_front_end()[1])[channel], 22
    )
    spectra.set_title(f"Spectrum of {name}: recorded (solid), drawn from its model (dashed)")
    spectra.set(xlabel="Hz" if detector.rate else "cycles per input sample", ylabel="power, dB")
    model_fit.draw_scores(scores, groups, detector.background)
    scores.set_title("Log-likelihood under the background (5% to 95%)")
    unit = "sample" if detector.decimation == 1 else f"{detector.decimation} samples"
    scores.set_xlabel(f"nats per {unit}, relative to normal (higher fits better)")


def _draw_delays(detector: Detector, summary: DetectorSummary, figure: SubFigure) -> None:
    axes, time_axis = figure.subplots(), TimeAxis(summary.rate)
    changes = summary.delays[:_MAX_DELAY_BARS]
    lengths = time_axis.convert([x.delay or 0 for x in changes])
    colours = [get_colour(change.label, detector) for change in changes]
    bars = axes.barh(np.arange(len(changes)), lengths, 0.6, color=colours)
    labels = [x.describe_outcome(summary.rate) for x in changes]
    axes.bar_label(bars, labels, padding=4)
    axes.set_yticks(range(len(changes)), [describe_change(change, 32) for change in changes])
    axes.set(xlim=(0, 1.4 * max(*lengths, time_axis.convert(1))), ylim=(len(changes) - 0.5, -0.5))
    axes.set_xlabel(f"{time_axis.unit} from the change to the alarm")
