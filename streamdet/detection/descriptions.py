"""The fields of an event that say what changed, and the sentence that sums them up."""

from collections.abc import Sequence
from typing import Any

from streamdet.detection.episodes import SequentialTest
from streamdet.detection.rules.contract import ATYPICAL
from streamdet.kernels.brief.lasting_changes import SUPERSEDED
from streamdet.kernels.episodes.crossings import (
    ACCEPTED,
    ADAPTED,
    DEAD_CHANNEL,
    DEGRADED,
    END,
    HOLD_OFF,
    LABEL,
    LOSS,
    MISSING,
    NO_CHANNEL,
    NO_FEATURE,
    NO_REASON,
    OUT_OF_RANGE,
    RECOVERED,
    RESTORED,
    START,
    STOPPED,
    STUCK,
    UPDATE,
    Crossing,
)
from streamdet.kernels.scales import limits

UNKNOWN = "unknown"
_EVENT_NAMES = {
    START: "start",
    END: "end",
    LABEL: "label",
    UPDATE: "update",
    DEGRADED: "degraded",
    RESTORED: "restored",
}
_REASONS = {NO_REASON: None, RECOVERED: "recovered", ADAPTED: "adapted", HOLD_OFF: "hold_off"}
_REASONS |= {ACCEPTED: "accepted", STOPPED: "stopped", SUPERSEDED: "superseded"}
FEATURE_NAMES = {
    limits.SAMPLE: "level",
    limits.LEVEL: "level",
    limits.VARIANCE: "variance",
    limits.BAND: "spectrum",
    limits.SHAPE: "shape",
    limits.DETAIL: "shape",
    limits.TIME_OF_DAY: "time_of_day",
    limits.TIME_OF_WEEK: "time_of_week",
}
_DIRECTIONS = {1: "up", -1: "down", 0: None}
_CHANGES = {
    "stuck": "stuck value",
    "shape": "unusual waveform",
    "dynamics": "unusual dynamics",
    "time_of_day": "unusual for the time of day",
    "time_of_week": "unusual for the time of week",
}
_ENDINGS = {"recovered": "has ended", "adapted": "is the new normal", "hold_off": "has ended"}
_ENDINGS |= {"accepted": "has ended in an accepted mode", "stopped": "has ended in a stop"}
_ENDINGS |= {"superseded": "is superseded by a target"}
_DEGRADATIONS = {
    MISSING: ("missing", "not monitored, since its samples are missing."),
    LOSS: ("loss", "hardly monitored, since too many of its samples are lost."),
    DEAD_CHANNEL: ("dead_channel", "not monitored, since its values are missing."),
    OUT_OF_RANGE: ("out_of_range", "not monitored, since its values are out of range."),
    STUCK: ("stuck", "not monitored, since its value is stuck."),
    NO_REASON: (None, "monitored again."),
}
_UNITS = (86_400, "d"), (3600, "h"), (60, "min"), (1, "s"), (0.001, "ms")


def describe_crossing(
    crossing: Crossing,
    test: SequentialTest,
    stream: str,
    rate: float | None,
    channel_names: Sequence[str | None],
) -> dict[str, Any]:
    """Keywords for `Event`. `test` is the rule's test that names the episode."""
    fields: dict[str, Any] = {
        "event": _EVENT_NAMES[crossing.kind],
        "label": test.label,
        "snr_db": test.snr_db,
        "channel": test.channel,
        "severity": float(f"{crossing.severity:.3g}") or None,
        "feature": test.feature,
        "direction": test.direction,
        "time_scale": crossing.time_scale or None,
        "reason": _REASONS.get(crossing.reason),
    }
    sentence = ""
    if crossing.kind in (DEGRADED, RESTORED):
        reason, sentence = _DEGRADATIONS[crossing.reason]
        fields = {"event": fields["event"], "reason": reason, "channel": None}
    if crossing.feature != NO_FEATURE:
        fields["feature"] = FEATURE_NAMES[crossing.feature]
        fields["direction"] = _DIRECTIONS[crossing.direction]
    if crossing.channel != NO_CHANNEL:
        fields["channel"] = crossing.channel
    channel = fields["channel"] if len(channel_names) > 1 else 0
    name = fields["channel_name"] = None if channel is None else channel_names[channel]
    if not name and channel is not None and len(channel_names) > 1:
        name = f"channel {channel}"
    subject = ", ".join(dict.fromkeys(filter(None, [stream, name])))
    sentence = sentence or _write_summary(fields, rate)
    return fields | {"summary": f"{subject}: {sentence}" if subject else sentence}


def _write_summary(fields: dict[str, Any], rate: float | None) -> str:
    label, feature, direction = fields["label"], fields["feature"], fields["direction"]
    change = " ".join(filter(None, [feature, direction])) or f"{label} condition"
    if feature in _CHANGES:
        change = _CHANGES[feature] + f" ({direction})" * (direction is not None)
    if label not in (ATYPICAL, UNKNOWN):
        change = f"{label} ({change})" if feature else label
    severity = f"severity {fields['severity']:.3g}" if fields["severity"] else ""
    match fields["event"]:
        case "end":
            return f"{change} {_ENDINGS[fields['reason']]}{severity and f', peak {severity}'}."
        case "label":
            return "the episode fits no target." if label == UNKNOWN else f"the episode is {label}."
    if feature and (time_scale := fields["time_scale"]):
        change += f" over {_describe_length(time_scale, rate)}"
    verb = "now" if fields["event"] == "update" else "detected"
    return f"{verb} {change}{severity and f', {severity}'}."


def _describe_length(sample_count: int, rate: float | None) -> str:
    if rate is None or sample_count == 1:
        return f"{sample_count:,} sample{'s' * (sample_count > 1)}"
    seconds = sample_count / rate
    size, unit = next((pair for pair in _UNITS if seconds >= pair[0]), _UNITS[-1])
    return f"{seconds / size:.3g} {unit}"
