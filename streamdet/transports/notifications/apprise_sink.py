"""Sends each event's summary to one of Apprise's services. The URL is a secret."""

import hashlib
import logging
import re
from typing import Any

from streamdet.errors import StreamdetError
from streamdet.transports.backoff import REFUSAL_STATUSES, generate_retry_delays
from streamdet.transports.contract import ALONE, Host, RetryAfterError, Sink, Transport
from streamdet.transports.filtering import DETECTION_KINDS
from streamdet.transports.notifications.text import format_summary
from streamdet.transports.secrets import UrlSettings

_MAX_RETRY_SECONDS = 300.0  # since services lock out a client that keeps failing
_HEADINGS = {  # the title, and Apprise's type
    "start": ("alarm", "failure"),
    "update": ("alarm has changed", "failure"),
    "label": ("alarm identified", "info"),
    "end": ("alarm ended", "success"),
    "restored": ("stream restored", "success"),
    "resumed": ("stream resumed", "success"),
}
# These render Markdown in what Apprise sends as plain text.
_MARKDOWN_SERVICES = "Discord", "Guilded", "Mattermost"
_MARKDOWN_CHARACTERS = re.compile(r"[\\*_~`|#>\[\]]")


class AppriseSink(Sink):
    settings_type, default_event_kinds = UrlSettings, DETECTION_KINDS

    def __init__(self, settings: UrlSettings) -> None:
        import apprise  # slow to import

        super().__init__(settings)
        if settings.format != "json":
            raise StreamdetError("a notification is text, so leave `format` out")
        for name in "apprise", "urllib3":  # Their messages quote URLs and responses.
            logging.getLogger(name).propagate = False
        self._url, secret_address = settings.read_url()
        asset = apprise.AppriseAsset(app_id="streamdet", image_url_mask="", image_url_logo="")
        if (service := apprise.Apprise.instantiate(self._url, asset=asset)) is None:
            raise StreamdetError("the URL is not one that Apprise supports, or lacks a part")
        self._client = apprise.Apprise(service, asset=asset)
        digest = hashlib.sha256(self._url.encode()).hexdigest()[:6]
        self.address = secret_address or f"{service.service_name} #{digest}"
        is_text = service.resolve_format("text") == apprise.NotifyFormat.TEXT
        self._escapes_markdown = is_text and str(service.service_name) in _MARKDOWN_SERVICES

    def same_as(self, other: Transport) -> bool:
        return isinstance(other, AppriseSink) and self._url == other._url and super().same_as(other)

    def open(self, host: Host = ALONE) -> None:
        self._host, self._retry_delays = host, generate_retry_delays(_MAX_RETRY_SECONDS)

    async def deliver(self, event: Any) -> None:
        """The title has no name in it, since not every service's title is escaped."""
        title, notify_type = _HEADINGS.get(event.event, (f"stream {event.event}", "warning"))
        body = format_summary(event)
        if self._escapes_markdown:
            body = _MARKDOWN_CHARACTERS.sub(r"\\\g<0>", body)
        result = await self._client.async_notify(
            body, f"streamdet: {title}", notify_type, "text", timeout=self.settings.timeout
        )
        with result:
            messages = " ".join(entry.message for entry in result.logs())
            is_sent, outcome = bool(result), result.status.name.lower()
        if not is_sent:
            status = re.search(r"\berror=(\d{3})\b", messages)
            cause = f"HTTP status {status[1]}" if status else f"Apprise reports a {outcome}"
            if not (status and int(status[1]) in REFUSAL_STATUSES):
                raise RetryAfterError(cause, next(self._retry_delays))
            self._host.report_refusal(self.format.encode(event), cause)
        self._retry_delays = generate_retry_delays(_MAX_RETRY_SECONDS)

    async def send(self, payload: bytes) -> None:
        raise StreamdetError("an Apprise sink takes only events")

    async def close(self, timeout: float | None) -> bool:
        return True
