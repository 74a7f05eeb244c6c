"""The engine's HTTP server: the page, its API, the metrics and the health check."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from streamdet.engine.config.schema import HttpSettings
from streamdet.engine.monitoring import access, api, metrics
from streamdet.engine.monitoring.engine_view import EngineView
from streamdet.errors import StreamdetError

log = logging.getLogger(__name__)

_ASSETS = Path(__file__).with_name("assets")
_MAX_URL_BYTES = 2**15  # enough for a stream name of maximum length
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'self'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@asynccontextmanager
async def serve_http(engine: EngineView, http: HttpSettings) -> AsyncIterator[str]:
    """Run the server, and yield its URL."""
    assert engine.history and engine.feedback
    registry = metrics.build_registry(engine)

    async def get_page(_: web.Request) -> web.FileResponse:
        return web.FileResponse(_ASSETS / "index.html")

    async def get_metrics(_: web.Request) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_LATEST}
        return web.Response(body=generate_latest(registry), headers=headers)

    async def get_health(_: web.Request) -> web.Response:
        faults = metrics.find_faults(engine)
        return web.json_response(
            {"ok": not faults, "faults": faults}, status=503 if faults else 200
        )

    check_access = access.create_access_check(http, access.load_token(http, engine.feedback.store))
    app = web.Application(middlewares=[check_access, api.translate_errors])
    app.add_routes([web.get("/metrics", get_metrics), web.get("/health", get_health)])
    app.add_routes([web.get("/", get_page), web.static("/assets", _ASSETS)])
    app.add_routes(api.Api(engine, engine.history, engine.feedback).list_routes())
    app.on_response_prepare.append(_add_headers)
    runner = web.AppRunner(app, access_log=None, max_line_size=_MAX_URL_BYTES, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, http.host, http.port).start()
        except OSError as error:
            raise StreamdetError(f"[http] cannot listen on `port` {http.port}: {error}") from None
        host = f"[{http.host}]" if ":" in http.host else http.host
        url = f"http://{host}:{runner.addresses[0][1]}"
        log.info("serving %s", url)
        yield url
    finally:
        await runner.cleanup()


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
