"""From the examples of brief targets to a detector for them, and for any lasting targets."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from streamdet.arrays import Floats
from streamdet.detection.detector import Detector
from streamdet.detection.rules.brief import Brief
from streamdet.detection.settings import Settings
from streamdet.errors import StreamdetError
from streamdet.models import AR, BriefTarget
from streamdet.preprocessing import Transform
from streamdet.preprocessing.pipeline import Pipeline
from streamdet_tools.calibration.brief import record_examples, set_brief_thresholds
from streamdet_tools.calibration.goals import ThresholdGoal
from streamdet_tools.calibration.peaks import Peaks, maximise_f1
from streamdet_tools.labelling import Label, Labels, map_labels
from streamdet_tools.learning.brief.densities import Fit, compute_f1_margin, fit_density
from streamdet_tools.learning.brief.selection import is_brief_target, locate_events
from streamdet_tools.learning.brief.timeline import (
    Clip,
    Timeline,
    build_timeline,
    compute_median,
    shorten_timeline,
)
from streamdet_tools.training import levinson
from streamdet_tools.training.corpus import Corpus

log = logging.getLogger(__name__)

_MARGIN = 4  # times an event's length: more than any window
_MAX_EVENT_LENGTHS = 8192  # of normal data that train, in lengths of the shortest target
_MAX_VALUES = 2**23  # of normal data that train, over all channels
_SPACING_FRACTION = 0.75  # of the least spacing of labels, which a default hold-off stays within
_MAX_AR_SAMPLES, _MAX_AR_ORDER = 2**15, 16
_MIN_LAG_RATIO = 1.25  # at which one target is confirmed clearly before another
_UNREACHABLE = 1e300


class BriefExamples(NamedTuple):
    """The training data after the front end, with those of lasting targets as counterexamples."""

    names: list[str]
    timeline: Timeline
    has_context: dict[str, bool]
    hold_off: int


def collect_brief_examples(
    normal: Sequence[Floats],
    labels: Labels | None,
    examples: Mapping[str, Sequence[Floats]],
    front_end: Pipeline,
    settings: Settings,
) -> BriefExamples | None:
    """None if no target is brief.

    `normal` is before `front_end`, and the rest after it. A target's `examples` are its labelled
    intervals, followed by its own recordings.
    """
    intervals = map_labels(list(normal), labels, front_end)
    clips, lengths, has_context = dict[str, list[Clip]](), {}, {}
    for name, parts in examples.items():
        count = sum(label[2] == name for own_labels in intervals for label in own_labels)
        own = clips[name] = locate_events(parts[count:])
        if settings.rule == Brief.name or is_brief_target(
            parts[:count], own, settings.hold_off, settings.rate
        ):
            events = [*parts[:count], *(clip.get_event() for clip in own)]
            if not (length := int(np.median(list(map(len, events))))):
                raise StreamdetError(f"{name}: most of its examples have no samples")
            lengths[name] = length
            has_context[name] = all(len(x.get_event()) < len(x.samples) for x in own)
    if not lengths:
        return None
    margin = _MARGIN * max(lengths.values()) + 32
    recordings = [front_end.apply(x).copy() for x in normal]
    # Only the beginning of a lasting episode could be taken for a brief event.
    for recording, own_labels in zip(recordings, intervals, strict=True):
        for start, end, name in own_labels:
            recording[start + margin : end if name not in lengths else 0] = np.nan
    for name in clips.keys() - lengths.keys():
        clips[name] = [
            Clip(x.samples[:margin], 0, min(len(x.samples), margin)) for x in clips[name]
        ]
    clips = {name: [x for x in own if len(x.samples)] for name, own in clips.items()}
    timeline = build_timeline(recordings, intervals, clips, margin)
    max_length = min(
        _MAX_EVENT_LENGTHS * max(min(lengths.values()), 24),
        _MAX_VALUES // front_end.output_channels,
    )
    timeline = shorten_timeline(timeline, max_length, 8 * margin)
    hold_off = _choose_hold_off(intervals, lengths, settings.hold_off)
    return BriefExamples(list(lengths), timeline, has_context, hold_off)


def _choose_hold_off(
    intervals: Sequence[Sequence[Label]], lengths: Mapping[str, int], hold_off: int | None
) -> int:
    """By default an event's length, but less than the spacing of two, down to a quarter of it."""
    starts = ([start for start, _, name in own if name in lengths] for own in intervals)
    spacings = np.concatenate([[np.inf], *(np.diff(np.unique(own)) for own in starts)])
    if hold_off and (count := (spacings <= hold_off).sum()):
        log.warning(
            "%d labelled event(s) follow another within hold_off, and such events get no start; "
            "without hold_off, the labels set it",
            count,
        )
    length = max(lengths.values())
    return hold_off or max(int(min(length, _SPACING_FRACTION * spacings.min())), length // 4, 1)


def build_brief_detector(
    examples: BriefExamples, goal: ThresholdGoal, stages: Sequence[Transform], **arguments: Any
) -> Detector:
    """A detector of brief targets alone. `arguments` are its `rate`, and a `record` with a seed."""
    pipeline = Pipeline(stages, examples.timeline.samples.shape[1])
    timeline = _apply_back_end(pipeline, examples.timeline)
    targets, peaks = _fit_targets(examples, timeline, goal, arguments["record"]["seed"])
    normal = timeline.mask_intervals()
    draft = Detector(
        background=fit_dynamics(np.array_split(normal, len(normal) // _MAX_AR_SAMPLES + 1)),
        targets=targets,
        transforms=stages,
        rule=Brief.name,
        threshold=1,
        hold_off=examples.hold_off * pipeline.decimation,
        **arguments,
    )
    return set_brief_thresholds(goal, draft, peaks, None)


def add_brief_targets(examples: BriefExamples, goal: ThresholdGoal, lasting: Detector) -> Detector:
    """`lasting` is the calibrated detector of the other targets."""
    timeline = _apply_back_end(lasting.pipeline, examples.timeline)
    targets, peaks = _fit_targets(examples, timeline, goal, lasting.record["seed"])
    rises = _measure_lasting_evidence(lasting.split_front_end()[1], timeline, examples)
    draft = lasting.replace(
        targets=lasting.targets | targets,
        rule=Brief.name,
        hold_off=examples.hold_off * lasting.decimation,
        calibration=replace(lasting.calibration, test_weights=None),
        record=lasting.record | {"brief_evidence": rises},
    )
    return set_brief_thresholds(goal, draft, peaks, lasting)


def _apply_back_end(pipeline: Pipeline, timeline: Timeline) -> Timeline:
    stages = pipeline.transforms[len(pipeline.get_front_end().transforms) :]
    return timeline._replace(
        samples=Pipeline(stages, pipeline.output_channels).apply(timeline.samples)
    )


def _fit_targets(
    examples: BriefExamples, timeline: Timeline, goal: ThresholdGoal, seed: int
) -> tuple[dict[str, BriefTarget], dict[str, Peaks]]:
    needs_tail = goal.interval is not None and not goal.is_default

    def fit_target(name: str, data: Timeline) -> Fit:
        has_context = examples.has_context[name]
        return fit_density(data, name, has_context, examples.hold_off, seed, needs_tail)

    fits = {name: fit_target(name, timeline) for name in examples.names}
    lags = {name: fit.density.onset_lag for name, fit in fits.items()}
    targets = {}
    for name, fit in fits.items():
        events = timeline.get_examples(name)
        # A short target cannot be told from a part of a longer one, until that one is over.
        if longer := [other for other in lags if lags[other] > _MIN_LAG_RATIO * lags[name]]:
            masked_fit = fit_target(
                name, timeline._replace(samples=timeline.mask_intervals(longer))
            )
            if maximise_f1(masked_fit.peaks)[1] > maximise_f1(fit.peaks)[1] + compute_f1_margin(
                len(events)
            ):
                lag = int(_MIN_LAG_RATIO * max(lags.values()))
                delay = max(lag - masked_fit.density.onset_lag, 0)
                density = masked_fit.density._replace(
                    onset_lag=masked_fit.density.onset_lag + delay, delay=delay
                )
                fits[name] = fit = masked_fit._replace(density=density)
        targets[name] = BriefTarget(fit_dynamics(events), fit.density)
        record_examples(targets[name], fit.candidate.name, len(events), fit.peaks)
    return targets, {name: fit.peaks for name, fit in fits.items()}


def fit_dynamics(recordings: Sequence[Floats]) -> AR:
    """A small AR model, or white noise where there are too few samples or they are constant."""
    parts = [x[: max(_MAX_AR_SAMPLES // len(recordings), 256)] for x in recordings]
    try:
        corpus = Corpus(parts, quiet=True)
        return levinson.fit_ar(corpus, levinson.select_order(corpus, _MAX_AR_ORDER))
    except StreamdetError:
        joined = np.concatenate(parts)
        level = compute_median(joined)
        variances = compute_median(np.square(joined - level))
        return AR(
            intercept=level,
            coefficients=np.zeros((len(level), 0)),
            variance=np.diag(np.where(variances > 1e-80, variances, 1)),
        )


def _measure_lasting_evidence(
    detector: Detector, timeline: Timeline, examples: BriefExamples
) -> list[float]:
    """For each lasting test, the most that its sum rises during an example of a brief target."""
    probe = detector.replace(transforms=(), threshold=_UNREACHABLE)
    rises = np.zeros(len(probe.decision_rule.tests))
    for start, end in np.concatenate([timeline.intervals[name] for name in examples.names]):
        samples = timeline.samples[max(start - probe.memory, 0) : 2 * end - start]
        steps = probe.stream().iterate_steps(samples)
        sums = np.hstack([np.zeros((len(rises), 1)), *(step.evidence for step in steps)]).cumsum(1)
        rises = np.maximum(rises, (sums - np.minimum.accumulate(sums, 1)).max(1))
    return list(rises.tolist())
