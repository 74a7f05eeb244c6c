"""MQTT sources and sinks on the topics under s/."""

from support.transports import TroubleRecorder, make_sink, make_source


async def subscribe(url, troubles=None, keys=None, **host):
    source = make_source("mqtt", url=url, topic="s/#", **(keys or {}))
    source.open((TroubleRecorder() if troubles is None else troubles).host(**host))
    await source.listening()
    return source


async def publish(url, payloads, **keys):
    sink = make_sink("mqtt", url=url, topic="s/a", **keys)
    sink.open()
    for payload in payloads:
        await sink.send(payload)
    assert await sink.close(20) and sink.unconfirmed() == 0
