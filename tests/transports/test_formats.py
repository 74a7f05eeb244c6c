"""Third-party payload formats: decoded values and error messages."""

import math
import random
import struct
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamdet.engine.config.limits import Limits
from streamdet.engine.counters import EngineCounters
from streamdet.engine.ingest import decoder
from streamdet.engine.ingest.decoder import Decoder
from streamdet.errors import BadMessage, StreamdetError
from streamdet.transports import SINKS, SOURCES
from streamdet.transports.building import build_transport
from streamdet.transports.payloads import FORMATS, Format, Reading

NAN = math.nan
TASMOTA = b'{"Time":"2027-01-04T12:00:00","ENERGY":{"Power":[52,5],"Voltage":235},"S.1":"ON"}'
# A tag at offset 7 whose key is "ab" and whose value is {"a": 1}, from no source.
TAG = struct.pack("<Q", 7) + bytes.fromhex("0200026162 090702000161030000000106 01")
TAGGED = struct.pack("<HBQQ", 0x5FF0, 1, 7, 2) + 2 * TAG + struct.pack("<4f", 1, 2, 3, 4)
LINES = b'cpu,host=a\\ b,cpu=0 idle=9.5,n=2i,on=t,s="x,y=1 \\"\n" 1500000000\n# note\n\nmem used=1'


def build_source(**keys):
    table = {"type": "mqtt", "url": "mqtt://127.0.0.1", "topic": "#"}
    return build_transport(SOURCES, table | keys, "source")


def decode_payloads(*payloads, received_topic="t", **keys):
    decoder = Decoder(build_source(**keys), counters := EngineCounters(), Limits())
    messages = decoder.decode([(received_topic, payload) for payload in payloads], 0)
    return messages, counters.counts


def get_values(messages):
    return np.frombuffer(b"".join(message.values for message in messages))


def test_bare_numbers():
    messages, counts = decode_payloads(
        b"21.5", b" -1e3\n", b"nan", b"ON", b"", b"online", format="number"
    )
    np.testing.assert_array_equal(get_values(messages), [21.5, -1000, NAN, 1])
    assert (counts["ignored messages"], counts["bad messages"]) == (1, 1)


def test_paths_into_json():
    paths = ["ENERGY.Power.1", "ENERGY.Voltage", ["S.1"], "ENERGY.Absent"]
    (message,), _ = decode_payloads(TASMOTA, format="json-paths", paths=paths, time_path="Time")
    np.testing.assert_array_equal(get_values([message]), [5, 235, 1, NAN])
    assert (message.width, message.time) == (4, 1799064000)


@pytest.mark.parametrize(
    "timestamp", ["1799064000", "1799064000000", '"2027-01-04T13:00:00+01:00"']
)
def test_times_in_json(timestamp):
    payload = f'{{"v":null,"t":{timestamp}}}'.encode()
    (message,), _ = decode_payloads(payload, format="json-paths", paths=["v"], time_path="t")
    assert message.time == 1799064000


def test_other_messages_on_a_topic_are_counted_and_logged_once(caplog):
    others = [b"Online", b'{"state":"online"}', b"[]", b""] * 50
    messages, counts = decode_payloads(*others, format="json-paths", paths=["power"])
    assert (messages, counts["ignored messages"], len(caplog.records)) == ([], 200, 1)


def test_line_protocol():
    *valid, bad, last = build_source(format="influx").format.read(
        "", LINES + b"\r\nmem used\nmem v=2 -1"
    )
    fields = {"idle": 9.5, "n": 2, "on": 1}
    expected = [Reading("cpu/0/a b", value, name, 1.5) for name, value in fields.items()]
    assert valid == [*expected, Reading("mem", 1, "used")] and "mem used" in str(bad)
    assert last == Reading("mem", 2, "v", -1e-9)


def test_fields_are_streams_unless_they_are_channels():
    keys = {"format": "influx", "measurement": "cpu", "stream_tags": ["host"]}
    assert decode_payloads(LINES, **keys)[0][0].stream == "cpu/a b/idle"
    (message,), counts = decode_payloads(LINES, channels=["n", "idle"], **keys)
    assert (message.stream, get_values([message]).tolist()) == ("cpu/a b", [2, 9.5])
    assert counts["ignored readings"] == 1


names = st.text('ab ,="é', min_size=1, max_size=4)
finite = st.floats(allow_nan=False, allow_infinity=False)


@given(names, st.dictionaries(names, names), st.dictionaries(names, finite, min_size=1))
def test_any_line_is_read_back(measurement, tags, fields):
    def escape(text, special=" ,="):
        return "".join("\\" + c if c in special else c for c in str(text))

    def format_pairs(table):
        return [f"{escape(key)}={escape(value)}" for key, value in table.items()]

    series = ",".join([escape(measurement, " ,"), *format_pairs(tags)])
    line = f"{series} {','.join(format_pairs(fields))} 3"
    stream = "/".join([measurement, *(tags[key] for key in sorted(tags))])
    readings = build_source(format="influx", precision="s").format.read("", line.encode())
    assert list(readings) == [Reading(stream, value, key, 3) for key, value in fields.items()]


@pytest.mark.parametrize("part", [b'a b="\n', b'a b=\\"\n', b"a,", b"1", b" ", b"a b=1,"])
def test_line_protocol_takes_linear_time(part):
    start_time = time.process_time()
    list(build_source(format="influx").format.read("", b'a b="' + part * 20_000))
    assert time.process_time() - start_time < 1


def test_the_limit_on_readings_in_a_payload(monkeypatch):
    monkeypatch.setattr(decoder, "MAX_ITEMS", 5)
    messages, counts = decode_payloads(b"a b=1\n" * 6, format="influx")
    assert (len(messages), counts["bad messages"]) == (5, 1)


def test_raw_samples_with_and_without_tags():
    keys = {"format": "raw", "dtype": "complex64", "stream": "radio", "received_topic": None}
    (tagged,), _ = decode_payloads(TAGGED, tags=True, **keys)
    (plain,), _ = decode_payloads(TAGGED[-16:], **keys)
    assert (tagged.stream, tagged.index, tagged.width, plain.index) == ("radio", 7, 2, None)
    assert get_values([tagged]).tolist() == get_values([plain]).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("keys", "payload", "cause"),
    [
        ({"format": "raw", "dtype": "u1"}, TAGGED, "set tags = true"),
        ({"format": "raw", "dtype": "u1", "tags": True}, bytes(40), "Pass Tags"),
        ({"format": "raw", "dtype": "u1", "tags": True}, TAGGED[:30], "truncated"),
        ({"format": "raw", "dtype": "f4", "vector": 3}, bytes(16), "whole number"),
        (
            {"format": "raw", "dtype": "f4", "received_topic": None},
            bytes(16),
            "the source's `stream`",
        ),
        ({"format": "json-paths", "paths": ["ENERGY"]}, TASMOTA, "add a key"),
        ({"format": "json-paths", "paths": [["S.1"]], "time_path": "T"}, TASMOTA, "ISO 8601"),
        ({"format": "influx", "stream_tags": ["rack"]}, b"a b=1", "lacks the tag 'rack'"),
        ({"format": "influx"}, b"a" * 1025 + b" b=1,c=2", "too long a name"),
    ],
)
def test_a_bad_payload_is_logged_with_its_cause(keys, payload, cause, caplog):
    assert decode_payloads(payload, **keys)[1]["bad messages"] == 1 and cause in caplog.text


@pytest.mark.parametrize(
    ("keys", "valid"),
    [
        ({"format": "raw", "dtype": "f4", "tags": True}, TAGGED),
        ({"format": "number"}, b"-21.5"),
        ({"format": "json-paths", "paths": ["ENERGY.Power.1"], "time_path": "Time"}, TASMOTA),
        ({"format": "influx"}, LINES),
    ],
)
def test_damaged_payloads_raise_only_bad_message(keys, valid):
    rng, read, accepted_count = random.Random(0), build_source(**keys).format.read, 0
    fragments = [b"9" * 400, b"\\", b'"', b",", b"=", b" ", b"[" * 2000, b"\xff\xff", b"\x0a", b""]
    for _ in range(3000):
        payload = bytearray(valid)
        for _ in range(rng.randint(1, 3)):
            offset = rng.randrange(len(payload) + 1)
            payload[offset : offset + rng.randint(0, 3)] = rng.choice(
                [rng.randbytes(1), *fragments]
            )
        try:
            accepted_count += not any(isinstance(x, BadMessage) for x in read("t", bytes(payload)))
        except BadMessage:
            continue
    assert 30 < accepted_count < 2900


@pytest.mark.parametrize(
    ("topic", "stream"),
    [
        ("#", "a/b/c"),
        ("a/{stream}/#", "b"),
        ("{stream}/+/{stream}", "a/c"),
        ("a/{stream}/{channel}", "b/c"),
        ("a/{channel}/+", "a/c/b"),
    ],
)
def test_a_topic_names_the_stream(topic, stream):
    assert (
        decode_payloads(b"1", received_topic="a/b/c", format="number", topic=topic)[0][0].stream
        == stream
    )


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"format": "raw"}, "missing required field `dtype`"),
        ({"format": "raw", "dtype": "O"}, "NumPy type"),
        ({"format": "number", "dtype": "f4"}, "unknown field `dtype`"),
        ({"format": "csv"}, "format must be one of"),
        ({"topic": "pump-{stream}"}, "a whole level"),
        ({"topic": "{device}/power"}, "only {stream}"),
        ({"channels": ["x", "x"]}, "duplicate"),
        ({"interval": 0}, "interval"),
        ({"wait": 1}, "applies only"),
        ({"channels": ["x", "y"], "columns": ["a"]}, "`columns` has 1 names"),
        ({"columns": ["a", "a"]}, "duplicate"),
        ({"format": "json-paths", "paths": ["a"], "time_zone": "UTC"}, "only with `time_path`"),
        *(
            ({"format": "json-paths", "paths": ["a"], "time_path": "t", "time_zone": zone}, "IANA")
            for zone in ("Europe/Nowhere", "Europe", "../zone", "")
        ),
    ],
)
def test_a_bad_key_raises_with_its_cause(keys, cause):
    with pytest.raises(StreamdetError, match=cause):
        build_source(**keys)


def test_the_format_in_the_manual(monkeypatch):
    page, scope = (Path(__file__).parents[2] / "docs" / "payloads.md").read_text(), {}
    exec(page.split("```python")[1].split("```")[0], scope)
    monkeypatch.setitem(FORMATS, "pairs", scope["Pairs"])
    keys = {"format": "pairs", "separator": "&", "channels": ["y", "x"], "interval": 1}
    decoder = Decoder(build_source(**keys), counters := EngineCounters(), Limits())
    decoder.decode([("t", b"x=1.5&y=2"), ("t", b"x")], 0)
    decoder.joiner.flush(0)
    assert get_values(decoder.joiner.collect()).tolist() == [2, 1.5]
    assert counters.counts["bad messages"] == 1


def test_an_exception_in_a_format_drops_only_that_payload(monkeypatch, caplog):
    class Inverse(Format, frozen=True):
        def read(self, topic, payload):
            return [Reading(topic, 1 / float(payload))]

    monkeypatch.setitem(FORMATS, "inverse", Inverse)
    assert get_values(decode_payloads(b"0", b"2", format="inverse")[0]).tolist() == [0.5]
    assert "ZeroDivisionError" in caplog.text


def test_a_sink_accepts_only_event_encodings():
    with pytest.raises(StreamdetError, match="msgpack, json"):
        build_transport(SINKS, {"type": "zmq", "bind": 5555, "format": "number"}, "sink")


def test_same_as_compares_the_format_and_the_layout():
    keys = {"format": "raw", "dtype": "f4"}
    assert build_source(**keys).same_as(build_source(**keys))
    assert not any(
        build_source(**keys).same_as(build_source(**keys | k))
        for k in [{"tags": True}, {"stream": "a"}]
    )
