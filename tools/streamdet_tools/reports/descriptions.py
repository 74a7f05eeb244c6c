"""Text descriptions of models and detectors."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from streamdet.detection.rules.multiscale import Multiscale
from streamdet.models import AdaptiveAR, BriefTarget
from streamdet_tools.calibration.brief import Expectation, describe_expectation
from streamdet_tools.calibration.delays import Delay, describe_bluntness
from streamdet_tools.durations import describe_duration
from streamdet_tools.reports.summaries import (
    Describable,
    DetectorSummary,
    HeaderSummary,
    ModelSummary,
    Summary,
    get_record_entry,
    get_recording_uses,
    summarise_subject,
)
from streamdet_tools.training.cleaning import Exclusion

type Row = tuple[str, str]
"""A heading and its text."""

_MAX_NAMES = 12
_RULE_DESCRIPTIONS = {
    "brief": "one episode at each peak of a brief target's log-likelihood ratio",
    "cusum": "a cumulative sum of each target's log-likelihood ratio against the background",
    "multiscale": "self-starting; each stream is compared with its own past, at every time scale",
    "typicality": "control charts on features of the stream, which detect departures from normal",
    "window": "each target's log-likelihood ratio, summed over a moving window",
}


def describe(subject: Describable) -> str:
    """Describe a model or a detector, as `streamdet inspect` does.

    Parameters
    ----------
    subject : a model, a detector, or the path of a file that holds either.
    """
    rows = build_rows(summarise_subject(subject))
    return "\n".join(f"{heading:<16}{line}" for heading, line in wrap_rows(rows, 84))


def wrap_rows(rows: Sequence[Row], width: int) -> list[Row]:
    """One row per wrapped line. A repeated heading is blank."""
    lines, previous = [], None
    for heading, text in rows:
        for line in textwrap.wrap(sanitise_text(text), width):
            lines.append(("" if heading == previous else heading, line))
            previous = heading
    return lines


def sanitise_text(text: str, max_length: int | None = None) -> str:
    """Replace control characters, which a terminal would interpret and SVG forbids."""
    text = "".join(char if char.isprintable() else "\N{REPLACEMENT CHARACTER}" for char in text)
    if max_length is None or len(text) <= max_length:
        return text
    return f"{text[: max_length - 7]}…{text[-6:]}"


def join_names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMES:,} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(names[:_MAX_NAMES]) + more


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe_change(delay: Delay, max_length: int | None = None) -> str:
    snr = "" if delay.snr_db is None else f" at {delay.snr_db:g} dB"
    return sanitise_text(delay.label, max_length) + snr


def describe_delays(summary: DetectorSummary) -> list[str]:
    return [
        f"{describe_change(each)}: {each.describe_outcome(summary.rate)}" for each in summary.delays
    ]


def build_rows(summary: Summary) -> list[Row]:
    match summary:
        case DetectorSummary():
            return list(_describe_detector(summary))
        case ModelSummary():
            return list(_describe_model(summary))
        case _:
            return list(_describe_header(summary))


def describe_front_end(summary: DetectorSummary) -> Iterator[Row]:
    if summary.transforms:
        yield "Transforms", "; then ".join(summary.transforms)
    if summary.filter_length:
        yield (
            "Transforms",
            f"filter length: {describe_duration(summary.filter_length, summary.rate)}",
        )
    if summary.decimation > 1:
        rate = f" ({summary.rate / summary.decimation:,.6g} Hz)" if summary.rate else ""
        ratio = f"1/{summary.decimation} of the input's{rate}"
        yield "Model rate", f"{ratio}; all lengths count input samples"


def describe_threshold(summary: DetectorSummary) -> Iterator[Row]:
    """The thresholds, and the false-alarm interval that the data verify."""
    end = f"{summary.end_threshold:.4g} of contrary evidence to end one"
    if summary.hold_off:
        held = f"ends after {describe_duration(summary.hold_off, summary.rate)}"
        is_mixed = "brief_evidence" in summary.record
        end = f"{end}, but a brief one {held}" if is_mixed else f"each {held}"
    start = f"{summary.threshold:.4g} {summary.unit}".strip()
    if summary.rule == Multiscale.name:
        yield "Threshold", f"{start} times each test's own limit, which each stream learns"
    else:
        yield "Threshold", f"{start} to start an episode; {end}"
    goal = "no rate was specified: the threshold was set explicitly"
    if interval := summary.false_alarm_every:
        goal = f"the goal is at most one in {describe_duration(interval, summary.rate)}"
    elif costs := summary.record.get("costs"):
        prior = summary.record.get("prior")
        goal = f"no rate was specified: costs {costs} and prior {prior} set the threshold"
    elif summary.record.get("maximises_f1"):
        goal = "no rate was specified: the threshold has the best cross-validated F1"
    yield "False alarms", goal
    expectations = get_record_entry(summary.record, "expected", dict[str, Expectation]) or {}
    for name, expected in expectations.items():
        yield "Expected", f"{name}: {describe_expectation(expected, summary.rate)}"
    if not summary.verified_samples:
        is_simulated = bool(interval and not get_recording_uses(summary.record))
        is_simulated &= summary.rule != Multiscale.name
        source = ": the threshold comes from simulated noise" * is_simulated
        yield "False alarms", f"no recording has verified their rate{source}"
    elif interval:
        verified = describe_duration(summary.verified_samples, summary.rate)
        caveat = "; beyond that it is extrapolated" if interval > summary.verified_samples else ""
        yield "False alarms", f"the held-out data can verify an interval of {verified}{caveat}"


def _describe_detector(summary: DetectorSummary) -> Iterator[Row]:
    yield "Rule", f"{summary.rule}: {_RULE_DESCRIPTIONS.get(summary.rule, 'from a plugin')}"
    if summary.options:
        yield "Options", _format_entries(summary.options)
    if summary.window:
        yield "Window", describe_duration(summary.window, summary.rate)
    yield from _describe_input(summary)
    yield from describe_front_end(summary)
    if summary.features:
        yield "Added features", ", ".join(summary.features)
    if summary.ignored:
        has_input_channels = summary.background.channels == summary.channels
        yield (
            "Ignored",
            _format_channels(summary.ignored, summary.columns if has_input_channels else None),
        )
    if summary.rule != Multiscale.name:
        yield "Background", summary.background.structure
    for name, target in summary.targets.items():
        yield "Targets", f"{name}: {target.structure}"
    if not summary.targets:
        yield "Targets", "none"
    if summary.warm_up:
        length = describe_duration(summary.warm_up, summary.rate)
        yield "Warm-up", f"each stream is assumed to be normal for its first {length}"
    yield from _describe_scales(summary)
    yield from (("Modes", mode) for mode in summary.modes)
    if summary.rule != Multiscale.name:
        state = "on" if summary.follows_drift else "off"
        yield "Drift", f"drift compensation, for slow changes of gain and level, is {state}"
    yield from describe_threshold(summary)
    enabled = [test.threshold for test in summary.tests if test.threshold is not None]
    if (count := len(summary.tests)) > 1:
        kind = "control chart" if summary.rule == "typicality" else "sequential test"
        disabled = f"; {count - len(enabled)} disabled" * (len(enabled) < count)
        limits = " to ".join(f"{limit:.4g}" for limit in sorted({min(enabled), max(enabled)}))
        yield "Tests", f"{format_count(len(enabled), kind)}, with thresholds of {limits}{disabled}"
    for text in describe_delays(summary):
        yield "Expected delay", text + ", in simulation" * (summary.rule != "brief")
    if not summary.delays:
        yield "Expected delay", "not measured"
    elif summary.modes:
        yield "Expected delay", "a mode may defer a start by longer than these"
    if missed := get_record_entry(summary.record, "too_blunt_for", list[str]):
        yield "Self-test", describe_bluntness([sanitise_text(name) for name in missed])
    for key in "exclusions", "calibration_exclusions":
        for exclusion in get_record_entry(summary.record, key, list[Exclusion]) or ():
            yield "Invalid data", sanitise_text(exclusion.describe())
    for line in _describe_training(summary):
        yield "Training", line
    yield _describe_state(summary)


def _describe_scales(summary: DetectorSummary) -> Iterator[Row]:
    if not (scales := summary.scales):
        yield (
            "Time scales",
            "no scale monitor, so only the rule detects, and episodes are not merged",
        )
        return
    features = ", ".join(name.replace("_", " ") for name in scales.features) or "nothing"
    longest = describe_duration(scales.longest_window, summary.rate)
    if summary.rule == "brief":
        yield "Time scales", f"a lasting, gross change of {features} over {longest} is unknown"
        return
    yield (
        "Time scales",
        f"{format_count(scales.test_count, 'test')} per channel, of {features}, "
        f"over {scales.shortest_window:,} to {longest}",
    )
    source = "the normal recordings, so a lasting change stays one open episode"
    if scales.learns and summary.warm_up:
        source = "each stream's warm-up"
    elif scales.learns:
        source = "each stream's own past, so a lasting change is reported and then becomes normal"
    yield "Time scales", f"their normal ranges come from {source}"
    if summary.min_duration:
        length = describe_duration(summary.min_duration, summary.rate)
        yield "Time scales", f"each episode stays open for at least {length}"


def _describe_training(summary: DetectorSummary) -> Iterator[str]:
    record, rate = summary.record, summary.rate
    if uses := get_recording_uses(record):
        total, trained = sum(use.samples for use in uses), sum(use.held_out_from for use in uses)
        are_unsplit = all(use.held_out_from in (0, use.samples) for use in uses)
        part = "every fourth recording" if are_unsplit else "the end" + " of each" * (len(uses) > 1)
        length, held_out = (describe_duration(n, rate) for n in (total, total - trained))
        count = format_count(len(uses), "recording")
        text = f"normal: {count}, {length}; {part}, {held_out}, was held out"
        sets_threshold = summary.false_alarm_every and not record.get("recalibrated")
        if summary.rule == "brief" and trained == total:
            yield f"normal: {count}, {length}; each window was held out in turn"
        elif "folds" in record:
            yield f"normal: {count}, {length}; each quarter was held out in turn, then all trained"
        else:
            yield f"{text} of training" + " to set the threshold" * bool(sets_threshold)
        if summary.keeps_shapes:
            yield "afterwards, the held-out data were added to the shape feature's references"
    elif summary.rule == Multiscale.name:
        yield "no recording: each stream learns for as long as it runs"
    elif summary.background.kind == AdaptiveAR.kind:
        yield "no recording: self-starting, so each stream fits its own background"
    else:
        yield "the record lists no recordings"
    clean = ", recorded clean" if record.get("clean_targets") else ""
    for name, lengths in (get_record_entry(record, "targets", dict[str, list[int]]) or {}).items():
        length = describe_duration(sum(lengths), rate)
        is_brief = name in summary.targets and summary.targets[name].kind == BriefTarget.kind
        use = "each held out in turn" if is_brief else "none held out"
        use = "up to an eighth was held out" if "recall" in record and not is_brief else use
        yield f"{name}: {format_count(len(lengths), 'example')}{clean}, {length}; {use}"
    if record.get("recalibrated"):
        yield "the threshold was set again later, by calibrate"


def _describe_model(summary: ModelSummary) -> Iterator[Row]:
    record = summary.record
    yield "Model", summary.structure
    yield from _describe_input(summary)
    if summary.given:
        yield (
            "Given",
            f"{_format_channels(summary.given, summary.columns)}: side information, not scored",
        )
    lines = []
    if samples := get_record_entry(record, "samples", int):
        lines.append(f"fitted to {describe_duration(samples, summary.rate)}")
    if (converged := get_record_entry(record, "converged", bool)) is not None:
        lines.append("it converged" if converged else "it stopped before it converged")
    if choice := get_record_entry(record, "choice", str):
        lines.append(f"chosen by {choice}")
    described_keys = {"samples", "converged", "choice", "columns", "rate"}
    if others := _format_entries(
        {key: value for key, value in record.items() if key not in described_keys}
    ):
        lines.append(others)
    for line in lines or ["no record"]:
        yield "Training", line
    yield _describe_state(summary)


def _describe_header(summary: HeaderSummary) -> Iterator[Row]:
    yield "Kind", summary.kind
    yield "Needs", f"a plugin that is not installed, for {', '.join(summary.needs)}"
    yield "Models", join_names(summary.models)
    yield "Settings", _format_entries(summary.fields) or "none"
    if record := get_record_entry(summary.fields, "record", dict[str, Any]):
        yield "Training", _format_entries(record)


def _describe_input(summary: ModelSummary | DetectorSummary) -> Iterator[Row]:
    yield (
        "Channels",
        f"{summary.channels}" + (f": {join_names(summary.columns)}" if summary.columns else ""),
    )
    yield (
        "Rate",
        f"{summary.rate:,.6g} Hz" if summary.rate else "unknown, so lengths are in samples",
    )


def _format_channels(channels: Sequence[int], columns: Sequence[str] | None) -> str:
    return join_names([columns[n] if columns else f"channel {n}" for n in channels])


def _describe_state(summary: ModelSummary | DetectorSummary) -> Row:
    return "State", f"{summary.state_bytes:,} bytes for each stream"


def _format_entries(entries: dict[str, Any]) -> str:
    """Only the scalar entries. `inspect --json` has the rest."""
    return "; ".join(
        f"{key.replace('_', ' ')} {format(value, '.4g' if isinstance(value, float) else '')}"
        for key, value in entries.items()
        if isinstance(value, str | int | float)
    )
