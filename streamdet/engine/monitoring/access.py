"""Who may use the HTTP server. See docs/console.md."""

import hmac
import ipaddress
import logging
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from yarl import URL

from streamdet.engine.config.schema import HttpSettings
from streamdet.engine.feedback.decisions import TOKEN_NAME, DecisionStore

log = logging.getLogger(__name__)

_PROXY_HEADERS = "Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-IP", "Via"


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return host == "localhost"


def load_token(http: HttpSettings, store: DecisionStore) -> bytes | None:
    """The configured token or, off loopback, one that is kept with the state."""
    if (token := http.read_token()) or is_loopback(http.host) or not store.directory:
        return token
    log.info("feedback needs the token in %s", store.directory / TOKEN_NAME)
    return store.load_or_create_token()


def create_access_check(http: HttpSettings, token: bytes | None) -> Middleware:
    is_local_server, allowed_hosts = is_loopback(http.host), {x.lower() for x in http.allowed_hosts}

    def check_write(request: web.Request, url: URL) -> None:
        if (text := request.headers.get("Origin")) is not None:
            origin = _parse_url(text)
            is_same = origin.host and origin.raw_authority.lower() == request.host.lower()
            if not (is_same or origin.host in allowed_hosts):
                raise web.HTTPForbidden(text="feedback from a page of another origin is refused")
        if request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
            raise web.HTTPForbidden(text="feedback from a page of another origin is refused")
        if token:
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if not hmac.compare_digest(given, b"Bearer " + token):
                headers = {"WWW-Authenticate": "Bearer"}
                raise web.HTTPUnauthorized(text="the token is missing or wrong", headers=headers)
        elif not (is_local_server and is_loopback(url.host)) or any(
            name in request.headers for name in _PROXY_HEADERS
        ):
            raise web.HTTPForbidden(
                text="feedback from another machine needs `token_file` or `token_env` in [http]"
            )

    @web.middleware
    async def check_access(request: web.Request, handler: Handler) -> web.StreamResponse:
        """A page that reaches the server by DNS rebinding has its own name in Host."""
        url = _parse_url(f"http://{request.host}")
        is_known = is_loopback(url.host) or url.host in {*allowed_hosts, http.host}
        if (is_local_server or allowed_hosts) and not is_known:
            raise web.HTTPForbidden(
                text="use the host name localhost, or add this one to `allowed_hosts` in [http]"
            )
        if request.method not in ("GET", "HEAD"):
            check_write(request, url)
        return await handler(request)

    return check_access


def _parse_url(text: str) -> URL:
    with suppress(ValueError):
        if (url := URL(text)).host:
            return url
    return URL()
