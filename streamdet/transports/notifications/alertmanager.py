"""The alerts of Alertmanager's API v2.

Labels identify an alert, so they hold only what is constant in an episode. No alert has `startsAt`,
since a sender's clock may be ahead of Alertmanager's.
"""

from datetime import UTC, datetime
from typing import Any

from streamdet.transports.notifications.text import format_summary

_ALERT_NAMES = dict.fromkeys(["start", "label", "update", "end"], "StreamdetEpisode")
_ALERT_NAMES |= dict.fromkeys(["degraded", "restored"], "StreamdetDegraded")
_ALERT_NAMES |= dict.fromkeys(["silent", "resumed"], "StreamdetSilent")
_RESOLVING_KINDS = "end", "restored", "resumed"
_ANNOTATIONS = "label", "severity", "feature", "direction", "channel_name", "reason", "time"

ALERT_KINDS = frozenset(_ALERT_NAMES)


def build_alert(event: Any) -> dict[str, Any]:
    """`event` must be of one of ALERT_KINDS."""
    values = {name: getattr(event, name) for name in _ANNOTATIONS}
    annotations = {name: str(value) for name, value in values.items() if value is not None}
    labels = {"detector": event.detector, "stream": event.stream}
    alert: dict[str, Any] = {
        "labels": {"alertname": _ALERT_NAMES[event.event]} | labels,
        "annotations": {"summary": format_summary(event)} | annotations,
    }
    if event.event in _RESOLVING_KINDS:
        alert["endsAt"] = datetime.now(UTC).isoformat()
    return alert
