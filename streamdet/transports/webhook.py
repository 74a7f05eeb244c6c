"""POSTs each event to a URL. The URL is treated as a secret, since for many services it is one."""

import asyncio
import hashlib
import os
import re
import ssl
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from itertools import batched
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import msgspec

from streamdet.errors import StreamdetError
from streamdet.transports.backoff import REFUSAL_STATUSES
from streamdet.transports.contract import ALONE, Host, RetryAfterError, Sink, Transport
from streamdet.transports.notifications.alertmanager import ALERT_KINDS, build_alert
from streamdet.transports.secrets import UrlSettings, read_file, read_secret
from streamdet.transports.tls import create_tls_context

_MAX_RETRY_AFTER_SECONDS = 300.0
_RESEND_SECONDS = 60.0  # Alertmanager resolves an alert that is not sent again within 5 minutes
_ALERTS_PER_REQUEST = 500
_PRINTABLE_ASCII = re.compile(r"[!-~]+")


class WebhookSettings(UrlSettings):
    token_env: str | None = None
    token_file: Path | None = None
    token_header: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_-]+\Z")] | None = None
    ca_file: Path | None = None
    resend_seconds: Annotated[float, msgspec.Meta(gt=0, le=86_400)] | None = None
    """Set if and only if the body is Alertmanager's. `format` is then its encoding, JSON."""

    def __post_init__(self) -> None:
        if self.format == "alertmanager":
            self.format, self.resend_seconds = "json", self.resend_seconds or _RESEND_SECONDS
        elif self.resend_seconds:
            raise StreamdetError('`resend_seconds` applies only with `format = "alertmanager"`')
        super().__post_init__()
        if self.token_header and not (self.token_env or self.token_file):
            raise StreamdetError("`token_header` needs a `token_env` or a `token_file`")


class WebhookSink(Sink):
    settings_type = WebhookSettings

    def __init__(self, settings: WebhookSettings) -> None:
        super().__init__(settings)
        self._url, secret_address = settings.read_url()
        origin = _parse_origin(self._url)
        # The digest distinguishes URLs on the same host.
        digest = hashlib.sha256(self._url.encode()).hexdigest()[:6]
        self.address = secret_address or f"{origin}/#{digest}"
        self._headers = {"Content-Type": f"application/{settings.format}"}
        self._headers |= _build_auth_headers(settings)
        self._ca_certificates = settings.ca_file and read_file("ca_file", settings.ca_file)
        is_https = origin.startswith("https:")
        if settings.ca_file and not is_https:
            raise StreamdetError("`ca_file` applies only to a URL that begins https://")
        self._tls = create_tls_context(settings.ca_file) if is_https else None

    def same_as(self, other: Transport) -> bool:
        is_same = isinstance(other, WebhookSink) and self._get_secrets() == other._get_secrets()
        return is_same and super().same_as(other)

    def _get_secrets(self) -> tuple[Any, ...]:
        return self._url, self._headers, self._ca_certificates

    def open(self, host: Host = ALONE) -> None:
        import aiohttp  # slow to import

        self._host = host
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=self._tls or True),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(self.settings.timeout),
        )
        self._alert_lock = asyncio.Lock()  # so that no resend overtakes an alert's resolution
        self._resend_task = self.settings.resend_seconds and asyncio.create_task(self._resend())

    async def deliver(self, event: Any) -> None:
        headers = {"Idempotency-Key": f'"{event.id}"'}
        if not self._resend_task:
            await self._post(self.format.encode(event), headers)
        elif event.event in ALERT_KINDS:
            async with self._alert_lock:
                await self._post(self.format.encode([build_alert(event)]), headers)

    async def _resend(self) -> None:
        """Keep Alertmanager's active alerts from timing out, and restore those that it has lost."""
        host, kinds = self._host, self.event_filter.event_kinds or ALERT_KINDS
        getters = {"start": host.episodes, "degraded": host.degradations, "silent": host.silences}
        while True:
            await asyncio.sleep(self.settings.resend_seconds)
            async with self._alert_lock:
                events = [event for kind in kinds & getters.keys() for event in getters[kind]()]
                try:
                    for alerts in batched(
                        map(build_alert, events), _ALERTS_PER_REQUEST, strict=False
                    ):
                        await self._post(self.format.encode(alerts), {}, is_resend=True)
                except OSError as error:
                    host.trouble("failed writes", f"{self.address}: {error}", 1)

    async def send(self, payload: bytes) -> None:
        await self._post(payload, {})

    async def _post(self, payload: bytes, headers: dict[str, str], is_resend: bool = False) -> None:
        import aiohttp

        try:
            async with self._session.post(
                self._url, data=payload, headers=headers, allow_redirects=False
            ) as response:
                status, response_headers = response.status, response.headers
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise OSError(_describe_error(error)) from None
        if status in REFUSAL_STATUSES and not is_resend:
            self._host.report_refusal(payload, f"HTTP status {status}")
        elif not 200 <= status < 300:
            note = ", and redirects are not followed" if 300 <= status < 400 else ""
            delay_seconds = _parse_retry_after(response_headers)
            raise RetryAfterError(f"HTTP status {status}{note}", delay_seconds)

    async def close(self, timeout: float | None) -> bool:
        if self._resend_task:
            self._resend_task.cancel()
        await self._session.close()
        return True


def _parse_retry_after(headers: Mapping[str, str]) -> float:
    """The delay in seconds, or 0. A date counts from the server's `Date`, as clocks differ."""
    value, seconds = headers.get("Retry-After", "").strip(), 0.0
    if re.fullmatch(r"[0-9]+", value):
        seconds = float(value)
    elif retry_date := _parse_http_date(value):
        now = _parse_http_date(headers.get("Date", "")) or datetime.now(UTC)
        seconds = (retry_date - now).total_seconds()
    return min(max(seconds, 0.0), _MAX_RETRY_AFTER_SECONDS)


def _parse_http_date(text: str) -> datetime | None:
    try:
        date = parsedate_to_datetime(text)
    except ValueError, OverflowError:
        return None
    return date if date.tzinfo else date.replace(tzinfo=UTC)


def _parse_origin(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = _PRINTABLE_ASCII.fullmatch(url) and "@" not in parts.netloc
        if is_valid and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            parts.hostname.encode("idna")
            return f"{parts.scheme}://{parts.netloc}"
    except ValueError:
        pass  # its message quotes the URL
    raise StreamdetError(
        "the URL must be http[s]://HOST[:PORT]/PATH, in ASCII, with no spaces and no credentials"
    )


def _build_auth_headers(settings: WebhookSettings) -> dict[str, str]:
    if (secret := read_secret(settings, "token")) is None:
        return {}
    if not _PRINTABLE_ASCII.fullmatch((token := secret.decode("latin-1")).replace(" ", "")):
        raise StreamdetError("the token must be one line of ASCII")
    if settings.token_header:
        return {settings.token_header: token}
    return {"Authorization": f"Bearer {token}"}


def _describe_error(error: BaseException) -> str:
    """aiohttp's own messages quote the URL."""
    if isinstance(error, TimeoutError):
        return "the request timed out"
    if isinstance(tls := error.__cause__, ssl.SSLError):
        return f"TLS failed ({getattr(tls, 'reason', None)})"
    if isinstance(error, OSError) and (error.errno or 0) > 0:
        return os.strerror(error.errno or 0)
    return f"the request failed ({type(error).__name__})"
