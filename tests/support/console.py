"""An engine with its HTTP API, in the test's own process."""

import io
from contextlib import asynccontextmanager

import aiohttp
import msgpack
import numpy as np
import pandas as pd

import streamdet_tools
from streamdet.engine.config.schema import Config, DetectorBinding
from streamdet.engine.config_loader import parse_config
from streamdet.engine.loop import Engine
from support.in_process import ListSink, ReplayingSource, run_until_exit
from support.release_replay import wait_until


class Console:
    def __init__(self, engine, source, sink, session):
        self.engine, self.source, self.sink, self.session = engine, source, sink, session

    async def send(self, stream, samples, **fields):
        """Return the events that the sink gets."""
        count, message = len(self.sink.events), {"stream": stream, "samples": np.asarray(samples)}
        self.source.payloads.append(msgpack.packb(message | fields, default=np.ndarray.tolist))
        await self.wait_until_idle()
        return self.sink.events[count:]

    async def wait_until_idle(self):
        engine, source = self.engine, self.source
        await wait_until(
            lambda: (
                source.position == len(source.payloads)
                and not engine.consumers["replay"].backlog.size
                and not any(engine.dispatcher.count_waiting().values())
            )
        )

    async def request(self, method, path, **options):
        """Return the response, with its body in `body`."""
        url = f"{self.engine.url}/api/{path}"
        async with self.session.request(method, url, **options) as response:
            is_json = response.content_type == "application/json"
            response.body = await (response.json() if is_json else response.text())
        return response

    async def get(self, path, **query):
        response = await self.request("GET", path, params=query)
        assert response.status == 200, response.body
        return response.body

    async def export(self, **query):
        text = await self.get("export", **query)
        return pd.read_csv(io.StringIO(text), converters={"value": float})

    async def decide(self, action, **fields):
        response = await self.request("POST", "feedback", json={"action": action} | fields)
        assert response.status == 200, response.body
        return response.body

    async def undo(self, decision):
        response = await self.request("DELETE", f"feedback/{decision['id']}")
        assert response.status == 204, response.body


def _update_detector(*arguments, **options):
    return streamdet_tools.update_detector(*arguments, **options)


@asynccontextmanager
async def run_console(detector, directory=None, update_detector=_update_detector, **tables):
    """`detector` may be a [[detector]] table. The state is in `directory`."""
    source, sink = ReplayingSource(), ListSink()
    source.receipt = lambda: None
    tables = {"http": {"port": 0}} | tables
    tables |= {"state": {"path": str(directory / "state")}} if directory else {}
    if isinstance(detector, dict):
        tables["detector"], detector = [detector], None
    base = Config({"replay": source}, [DetectorBinding(detector)] * bool(detector), {"list": sink})
    engine = Engine(parse_config(tables, base=base), 1, update_detector)
    async with run_until_exit(engine), aiohttp.ClientSession() as session:
        yield Console(engine, source, sink, session)
