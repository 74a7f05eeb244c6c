"""`streamdet monitor` as a process, and self-starting detectors in the test's own process."""

import asyncio
import json
import tempfile
from pathlib import Path

from streamdet.engine.config.schema import Config
from streamdet.engine.config_loader import parse_config
from streamdet.engine.loop import Engine as InProcessEngine
from streamdet.transports.payloads.auto import Auto
from support.in_process import ListSink, ReplayingSource, run_until_exit
from support.processes import Engine


class Monitor(Engine):
    """A context manager. The page is on a free port."""

    def __init__(self, directory, url, *options, **environment):
        stem = Path(tempfile.mkdtemp(dir=directory), "monitor")
        super().__init__(stem, environment, ["--port", "0", *options], command=["monitor", url])

    def __enter__(self):
        try:
            self.wait_for_log("streamdet ready")
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def count_messages(self):
        return self.get_metric("streamdet_messages_total")


class TopicSource(ReplayingSource):
    """`payloads` are pairs of a topic and text or JSON, in the auto format."""

    def __init__(self, payloads=()):
        super().__init__()
        self.payloads, self.format = list(payloads), Auto()

    def drain(self):
        return [
            (topic, (payload if isinstance(payload, str) else json.dumps(payload)).encode())
            for _, (topic, payload) in super().drain()
        ]


def build_self_starting_config(source, sink, state_path=None, **keys):
    tables = {"detector": [{"name": "auto"} | keys]}
    tables |= {"state": {"path": str(state_path)}} if state_path else {}
    return parse_config(tables, base=Config({"replay": source}, [], {"list": sink}))


def run_self_starting(payloads, state_path=None, **keys):
    """Run an engine until it has read `payloads`. Return it and its events."""

    async def run():
        config = build_self_starting_config(TopicSource(payloads), sink, state_path, **keys)
        async with run_until_exit(InProcessEngine(config)) as engine:
            return engine

    sink = ListSink()
    return asyncio.run(run()), sink.events


def get_rates(engine):
    """The rate of each stream's detector. A stream that has none yet is left out."""
    tables = [table for table in engine.tables if hasattr(table, "variant")]
    return {name: table.detector.rate for table in tables for name in table.states.streams}
