"""An engine in the test's own process, with a source and a sink that the test controls."""

import asyncio
from contextlib import asynccontextmanager

import msgpack
import msgspec

from streamdet.detection.events import Event
from streamdet.engine.config.schema import Config, DetectorBinding
from streamdet.engine.config_loader import parse_config
from streamdet.engine.loop import Engine
from streamdet.plugin import ALONE, Sink, Source, TransportSettings


class ReplayingSource(Source):
    """Like a broker, it redelivers every message that the last checkpoint does not cover."""

    settings_type, address = TransportSettings, "replay"

    def __init__(self, messages=()):
        super().__init__(TransportSettings(format="msgpack"))
        self.payloads = [msgpack.packb(message) for message in messages]

    def open(self, host=ALONE):
        self.position = int(host.receipt or 0)

    async def wait(self):
        await asyncio.sleep(0.005)

    def drain(self):
        payloads, self.position = self.payloads[self.position :], len(self.payloads)
        return [(None, payload) for payload in payloads]

    def receipt(self):
        return b"%d" % self.position

    def close(self):
        pass


class ListSink(Sink):
    """It blocks while `is_up` is clear, and takes `latency` seconds for each event."""

    settings_type, address, is_cancellable = TransportSettings, "list", True

    def __init__(self, settings=None, is_up=True, latency=0):
        super().__init__(settings or TransportSettings())
        self.events, self.is_up = [], asyncio.Event()
        self.latency, self.unconfirmed_count = latency, 0
        if is_up:
            self.is_up.set()

    def open(self, host=ALONE):
        self.host = host

    async def send(self, payload):
        await self.is_up.wait()
        if self.latency:
            await asyncio.sleep(self.latency)
        self.events.append(msgspec.json.decode(payload, type=Event))

    def unconfirmed(self):
        return self.unconfirmed_count

    async def close(self, timeout):
        return not self.unconfirmed_count


def build_event(kind, index=0, stream="a"):
    return Event(
        id=f"{kind}{index}",
        detector="d",
        stream=stream,
        event=kind,
        index=index,
        onset=0,
        time=1.8e9,
    )


def build_engine(detector, tables=None, source=None, sink=None, workers=1):
    sinks = {"list": sink} if sink else {}
    base = Config({"replay": source or ReplayingSource()}, [DetectorBinding(detector)], sinks)
    return Engine(parse_config(tables or {}, base=base), workers)


def run_engine(detector, *arguments, **options):
    return run_until_exit(build_engine(detector, *arguments, **options))


@asynccontextmanager
async def run_until_exit(engine):
    run_task = asyncio.create_task(engine.run())
    ready = asyncio.create_task(engine.ready.wait())
    try:
        await asyncio.wait([run_task, ready], return_when=asyncio.FIRST_COMPLETED)
        yield engine
    finally:
        ready.cancel()
        engine.stop()
        await run_task
