"""Replays the inputs of tests/fixtures/release_1, through public names only.

The scripts that wrote the fixtures and the tests that read them both use this module.
"""

import asyncio
import gzip
import json
from contextlib import asynccontextmanager, closing, suppress
from functools import cache
from pathlib import Path

import msgpack
import numpy as np
import zmq
import zmq.asyncio

import streamdet

FIXTURE_DIRECTORY = Path(__file__).absolute().parents[1] / "fixtures/release_1"
SCORED_RANGE = slice(750, 1150)
EVENT_TYPES = {"start", "label", "end", "gap", "silent", "resumed"}
EVENT_FIELDS = [
    *("id", "detector", "stream", "event", "label", "index", "onset"),
    *("time", "score", "threshold", "snr_db", "channel"),
]
TIMEOUT_SECONDS = 90
# A checkpoint identifies each source and sink by its address, so these cannot vary. The paths of
# the sockets are relative to the working directory.
SINK_ADDRESS = "ipc://events"
MQTT_PORT = 21883
CONNECT, SUBSCRIBE, PINGREQ, DISCONNECT = 1, 8, 12, 14  # MQTT packet types
MQTT_SOURCE = {
    "type": "mqtt",
    "url": f"mqtt://127.0.0.1:{MQTT_PORT}",
    "topic": "sensors",
    "format": "msgpack",
}
JOINER_OPTIONS = {
    "topic": "{stream}/{stream}/{channel}",
    "channels": ["x", "y", "z", "unused"],
    "wait": 3600,
}
ZMQ_SOURCES = {"direct": {}, "joined": JOINER_OPTIONS, "grid": JOINER_OPTIONS | {"interval": 0.01}}


def read_fixture(name):
    content = (FIXTURE_DIRECTORY / name).read_bytes()
    return gzip.decompress(content) if name.endswith(".gz") else content


@cache
def read_json(name):
    return json.loads(read_fixture(name))


@cache
def read_arrays(name):
    with np.load(FIXTURE_DIRECTORY / name) as arrays:
        return dict(arrays)


@cache
def load_detector(name):
    return streamdet.load(FIXTURE_DIRECTORY / f"detectors/{name}.detector")


def convert_events(events):
    """Events or their dicts, reduced to the event types and fields that the release has."""
    rows = (
        {
            key: event[key] if isinstance(event, dict) else getattr(event, key)
            for key in EVENT_FIELDS
        }
        for event in events
    )
    return [row for row in rows if row["event"] in EVENT_TYPES]


def encode_message(stream, message):
    """The topic and the payload for a message, which names a range of one of the inputs."""
    samples = read_arrays("inputs.npz")[message["input"]][message["start"] : message["stop"]]
    fields = {key: message[key] for key in ("index", "time") if key in message}
    if "channel" in message:
        topic = f"{stream}/{JOINER_OPTIONS['channels'][message['channel']]}"
        return topic, msgpack.packb(fields | {"samples": samples[:, message["channel"]].tolist()})
    fields |= {"stream": stream, "samples": samples.astype("<f4").tobytes(), "dtype": "<f4"}
    return stream, msgpack.packb(fields)


def feed_watcher(watcher, messages, now):
    read_payload = watcher.reader("msgpack")
    payloads = (encode_message(watcher.stream, message) for message in messages)
    return watcher.take([each for payload in payloads for each in read_payload(*payload)[0]], now)


def build_config(*other_sources, **limits):
    """The config of the engine whose state is the file `state` in the working directory."""
    sources = [
        {"type": "zmq", "bind": f"ipc://{name}", **options} for name, options in ZMQ_SOURCES.items()
    ]
    return {
        "source": [*sources, *other_sources],
        "detector": [
            {"file": str(FIXTURE_DIRECTORY / f"detectors/{name}.detector"), "streams": f"{name}/*"}
            for name in read_json("detectors.json")
        ],
        "sink": [{"type": "zmq", "socket": "push", "bind": SINK_ADDRESS, "format": "json"}],
        "state": {"path": "state"},
        "limits": {"reorder_seconds": 3600, "silent_seconds": 3600, "expire_seconds": 1e9} | limits,
    }


async def wait_until(condition):
    async with asyncio.timeout(TIMEOUT_SECONDS):
        while not condition():
            await asyncio.sleep(0.01)


async def send_messages(engine, streams, phase):
    """Send each stream's messages of one phase, and wait until the engine has read them."""
    message_count = engine.counts.get("messages", 0)
    with zmq.asyncio.Context() as context:
        for source in ZMQ_SOURCES:
            with context.socket(zmq.PUSH) as sender:
                sender.linger, sender.sndhwm = 0, 0
                sender.connect(f"ipc://{source}")
                for name, stream in streams.items():
                    for message in stream[phase] if stream["source"] == source else ():
                        topic, payload = encode_message(name, message)
                        await sender.send_multipart([topic.encode(), payload])
                        message_count += 1
                await wait_until(lambda n=message_count: engine.counts.get("messages", 0) >= n)


@asynccontextmanager
async def receive_sink_events():
    """Connect to the ZeroMQ sink, and yield a list that grows by each event that it delivers."""
    events = []

    async def receive_forever(receiver):
        while True:
            events.extend(convert_events([await receiver.recv_json()]))

    with zmq.asyncio.Context() as context, context.socket(zmq.PULL) as receiver:
        receiver.linger = 0
        receiver.connect(SINK_ADDRESS)
        task = asyncio.create_task(receive_forever(receiver))
        try:
            yield events
        finally:
            task.cancel()


@asynccontextmanager
async def serve_mqtt(payloads, redelivered_id=0):
    """A minimal MQTT 5 broker, which sends `payloads` at QoS 1 to its subscriber.

    Packet ids count from 1. With a `redelivered_id` it resumes a session: that packet is a
    duplicate, and those before it were acknowledged. It yields the list of client ids.
    """
    client_ids = []

    async def serve_client(reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError), closing(writer):
            while True:
                packet_type = (await reader.readexactly(1))[0] >> 4
                body = await reader.readexactly(await read_packet_length(reader))
                if packet_type == CONNECT:
                    start = 11 + body[10]  # after the variable header and its properties
                    length = int.from_bytes(body[start : start + 2])
                    client_ids.append(body[start + 2 : start + 2 + length].decode())
                    writer.write(encode_packet(0x20, bytes([redelivered_id > 0, 0, 0])))
                elif packet_type == SUBSCRIBE:
                    writer.write(encode_packet(0x90, body[:2] + b"\0\1"))
                    for packet_id, payload in enumerate(payloads, 1):
                        header = b"\0\7sensors" + packet_id.to_bytes(2) + b"\0"
                        flags = 0x3A if packet_id == redelivered_id else 0x32
                        if packet_id >= redelivered_id:
                            writer.write(encode_packet(flags, header + payload))
                elif packet_type == PINGREQ:
                    writer.write(encode_packet(0xD0, b""))
                elif packet_type == DISCONNECT:
                    return

    async with asyncio.timeout(TIMEOUT_SECONDS):
        while True:
            with suppress(OSError):  # another test run may hold the port
                server = await asyncio.start_server(serve_client, "127.0.0.1", MQTT_PORT)
                break
            await asyncio.sleep(0.1)
    async with server:
        yield client_ids


async def read_packet_length(reader):
    length, shift = 0, 0
    while (byte := (await reader.readexactly(1))[0]) >= 128:
        length, shift = length | (byte - 128) << shift, shift + 7
    return length | byte << shift


def encode_packet(first_byte, body):
    header, length = [first_byte], len(body)
    while length >= 128:
        header.append(length % 128 + 128)
        length //= 128
    return bytes([*header, length]) + body
