"""The CPU time to decode one payload, in each format and with each kind of joining."""

import json
import struct
import time
import timeit

import msgspec

from streamdet.engine.config.limits import Limits
from streamdet.engine.counters import EngineCounters
from streamdet.engine.ingest.decoder import Decoder
from streamdet.transports import SOURCES
from streamdet.transports.building import build_transport

COUNT, REPEATS = 3072, 15
JOINED = {"topic": "{stream}/{channel}", "channels": ["x", "y", "z"]}


def encode_json(**fields):
    return json.dumps(fields).encode()


CASES = {
    "msgpack, one sample": (
        {"format": "msgpack"},
        lambda n: msgspec.msgpack.encode({"stream": "a", "index": n, "samples": 0.5}),
    ),
    "json, one sample": ({}, lambda n: encode_json(stream="a", index=n, samples=0.5)),
    "number": ({"format": "number"}, lambda n: b"21.5"),
    "json-paths, two paths": (
        {"format": "json-paths", "paths": ["ENERGY.Power", "ENERGY.Current"]},
        lambda n: encode_json(ENERGY={"Power": 56, "Current": 0.39, "Voltage": 230}),
    ),
    "influx, a line of two fields": ({"format": "influx"}, lambda n: b"cpu,host=a u=1.5,s=2i 1700"),
    "raw, 1,024 complex samples": (
        {"format": "raw", "dtype": "complex64", "tags": True},
        lambda n: struct.pack("<HBQQ", 0x5FF0, 1, n, 0) + bytes(8192),
    ),
    "json, one value joined by index": (JOINED, lambda n: encode_json(index=n // 3, samples=0.5)),
    "json, one value joined by time": (
        JOINED | {"interval": 1},
        lambda n: encode_json(time=n // 3, samples=0.5),
    ),
    "json, 256 values joined by index": (
        JOINED,
        lambda n: encode_json(index=n // 3 * 256, samples=[0.5] * 256),
    ),
}


def main():
    for name, (settings, build_payload) in CASES.items():
        table = {"type": "mqtt", "url": "mqtt://127.0.0.1", "topic": "#"} | settings
        source = build_transport(SOURCES, table, name)
        deliveries = [(f"a/{'xyz'[n % 3]}", build_payload(n)) for n in range(COUNT)]
        seconds = []
        for _ in range(REPEATS):
            decoder, start_time = Decoder(source, EngineCounters(), Limits()), time.process_time()
            decoder.decode(deliveries, 0)
            seconds.append(time.process_time() - start_time)
        print(f"{name:36}{min(seconds) / COUNT * 1e6:7.2f} µs")
    print(f"{'saving 10,000 streams on a grid':36}{measure_saving() * 1e3:7.2f} ms")


def measure_saving():
    table = {"type": "mqtt", "url": "mqtt://127.0.0.1", "interval": 1} | JOINED
    decoder = Decoder(build_transport(SOURCES, table, "saving"), EngineCounters(), Limits())
    topics = [f"{stream}/{channel}" for stream in range(10_000) for channel in "xyz"]
    decoder.decode([(topic, encode_json(time=0, samples=0.5)) for topic in topics], 0)
    return min(timeit.repeat(decoder.joiner.save, timer=time.process_time, number=1))


if __name__ == "__main__":
    main()
