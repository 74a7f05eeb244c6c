"""The HTTP API of the page and of the command line. See docs/console.md."""

import asyncio
import math
from typing import Annotated, Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from streamdet.engine.feedback.feedback import Feedback, Request
from streamdet.engine.history import export
from streamdet.engine.history.history import MAX_READ_VALUES, History, NotFoundError
from streamdet.engine.history.records import Episode, Series
from streamdet.engine.monitoring import status
from streamdet.engine.monitoring.engine_view import EngineView
from streamdet.errors import StreamdetError
from streamdet.kernels.history import BRANCHING, MAX_TIME

_DEFAULT_SPAN_SAMPLES, _MIN_SPAN_SECONDS = 4000, 1e-4
_MAX_CHART_VALUES = 2**18  # of one level
_MAX_CHART_EPISODES = 200

type _Time = Annotated[float, msgspec.Meta(ge=-MAX_TIME, le=MAX_TIME)]
type _Limit = Annotated[int, msgspec.Meta(ge=1, le=10_000)]


class _Query(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class _StatusQuery(_Query):
    filter: str = ""
    limit: _Limit = 100


class _ListQuery(_Query):
    stream: str | None = None
    limit: _Limit = 50


class _StretchQuery(_Query):
    stream: str | None = None
    detector: str | None = None
    start: _Time | None = None
    end: _Time | None = None
    span: Annotated[float, msgspec.Meta(ge=_MIN_SPAN_SECONDS, le=1e10)] | None = None
    """Seconds before `end`, or before the latest sample. It applies without `start`."""

    def __post_init__(self) -> None:
        if self.start is not None and self.end is not None and self.start >= self.end:
            raise ValueError(f"`start` must precede `end`; got {self.start} and {self.end}")


class _ChartQuery(_StretchQuery):
    columns: Annotated[int, msgspec.Meta(ge=10, le=2000)] = 500


class _ExportQuery(_StretchQuery):
    episode: str | None = None
    coarse: bool = False


@web.middleware
async def translate_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except NotFoundError as error:
        raise web.HTTPNotFound(text=str(error)) from None
    except (StreamdetError, msgspec.DecodeError) as error:
        raise web.HTTPBadRequest(text=str(error)) from None


class Api:
    def __init__(self, engine: EngineView, history: History, feedback: Feedback) -> None:
        self._engine, self._history, self._feedback = engine, history, feedback

    def list_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/status", self._get_status),
            web.get("/api/events", self._get_events),
            web.get("/api/episodes", self._get_episodes),
            web.get("/api/episodes/{id}", self._get_episode),
            web.get("/api/chart", self._get_chart),
            web.get("/api/export", self._get_export),
            web.get("/api/feedback", self._get_feedback),
            web.post("/api/feedback", self._post_feedback),
            web.delete("/api/feedback/{id}", self._delete_feedback),
        ]

    async def _get_status(self, request: web.Request) -> web.Response:
        query = _parse_query(request, _StatusQuery)
        parts = self._engine, self._history, self._feedback
        return _encode_response(status.build_status(*parts, query.filter, query.limit))

    async def _get_events(self, request: web.Request) -> web.Response:
        query = _parse_query(request, _ListQuery)
        return _encode_response(await self._history.read_events(query.stream, query.limit))

    async def _get_episodes(self, request: web.Request) -> web.Response:
        query = _parse_query(request, _ListQuery)
        episodes = await self._history.read_episodes(query.stream, query.limit)
        return _encode_response(self._describe_episodes(episodes))

    async def _get_episode(self, request: web.Request) -> web.Response:
        episode = await self._history.find_episode(request.match_info["id"])
        return _encode_response(self._describe_episodes([episode])[0])

    def _describe_episodes(self, episodes: list[Episode]) -> list[dict[str, Any]]:
        decisions = {x.episode: x for x in self._feedback.store.decisions}
        return [status.describe_episode(x) | {"decision": decisions.get(x.id)} for x in episodes]

    def _get_series(self, query: _StretchQuery) -> Series:
        if query.stream is None:
            raise StreamdetError("`stream` is required")
        return self._history.get_series(query.stream, query.detector)

    async def _get_chart(self, request: web.Request) -> web.Response:
        query, history = _parse_query(request, _ChartQuery), self._history
        state = status.describe_named_stream(
            self._engine, history, self._feedback, query.stream or "", query.detector
        )
        if state and not history.samples.list_series(state["stream"]):
            return _encode_response({"state": state})
        series = self._get_series(query)
        earliest, latest = await history.find_recent_times(series, _DEFAULT_SPAN_SAMPLES)
        end = query.end
        if end is None:  # a silent stream's chart goes on, empty
            end = latest + (state["idle"] if state and state["silent"] else 0)
        span = query.span or max(end, latest) - earliest or 1.0
        start = min(end - span if query.start is None else query.start, end - _MIN_SPAN_SECONDS)
        limit = min(BRANCHING * query.columns // 2, _MAX_CHART_VALUES // series.channels + 1)
        stretch = await history.read_stretch(series, start, end, limit)
        episodes = [
            episode
            for episode in await history.read_episodes(series.stream, _MAX_CHART_EPISODES)
            if episode.series_id == series.id
            and episode.onset.time <= end
            and not (episode.recovery and max(episode.recovery.time, episode.start_time) < start)
        ]
        return _encode_response(
            stretch.reduce(start, end, query.columns)
            | {"start": start, "end": end, "latest": latest, "state": state}
            | {"threshold": series.threshold, "channel_names": export.get_channel_names(series)}
            | {"is_exact": bool(stretch.is_exact.all())}
            | {"episodes": self._describe_episodes(episodes)}
        )

    async def _get_export(self, request: web.Request) -> web.Response:
        query, history = _parse_query(request, _ExportQuery), self._history
        if query.episode is not None:
            series, stretch = await history.read_episode(
                await history.find_episode(query.episode), 0
            )
        else:
            series, start, end = self._get_series(query), query.start, query.end
            if start is None and query.span:
                start = (end or (await history.find_recent_times(series, 1))[1]) - query.span
            bounds = -math.inf if start is None else start, math.inf if end is None else end
            stretch = await history.read_stretch(
                series, *bounds, MAX_READ_VALUES // series.channels
            )
        if not len(stretch.times):
            raise NotFoundError(f"the history has nothing of {series.stream!r} in that time")
        if not (query.coarse or stretch.is_exact.any()):
            raise StreamdetError(
                "only coarse values are left of that stretch, and `learn` needs samples; "
                "export with `coarse` to get their minimum, mean and maximum"
            )
        limit = MAX_READ_VALUES // series.channels
        if not query.coarse and stretch.is_exact.sum() >= limit:
            raise StreamdetError(f"an export has under {limit:,} samples; choose a shorter stretch")
        write = export.export_summaries if query.coarse else export.export_samples
        result = await asyncio.to_thread(write, series, stretch)
        headers = {
            "Content-Disposition": 'attachment; filename="history.csv"',
            "Streamdet-Exact-Samples": str(result.sample_count),
            "Streamdet-Coarse-Samples": str(result.coarse_count),
        }
        return web.Response(body=result.content, content_type="text/csv", headers=headers)

    async def _get_feedback(self, _: web.Request) -> web.Response:
        return _encode_response(self._feedback.list_decisions())

    async def _post_feedback(self, request: web.Request) -> web.Response:
        if request.content_type != "application/json":  # a form of another site cannot send it
            raise web.HTTPUnsupportedMediaType(text="Content-Type must be application/json")
        self._check_scoring()
        try:
            body: Request = msgspec.json.decode(await request.read(), type=Request)
        except UnicodeError as error:
            raise StreamdetError(str(error)) from None
        # A client that disconnects must not leave a decision half applied.
        return _encode_response(await asyncio.shield(self._feedback.decide(body)))

    async def _delete_feedback(self, request: web.Request) -> web.Response:
        self._check_scoring()
        await asyncio.shield(self._feedback.undo(request.match_info["id"]))
        return web.Response(status=204)

    def _check_scoring(self) -> None:
        if not self._engine.is_scoring:
            raise web.HTTPServiceUnavailable(text="the engine is starting or stopping")


def _parse_query[T](request: web.Request, query_type: type[T]) -> T:
    return msgspec.convert(dict(request.query), query_type, strict=False)


def _encode_response(content: Any) -> web.Response:
    return web.Response(body=msgspec.json.encode(content), content_type="application/json")
