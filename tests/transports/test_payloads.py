"""Decoding any bytes returns a message or raises BadMessage, in bounded memory."""

import json
import random
import tracemalloc
from contextlib import suppress

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamdet.errors import BadMessage
from streamdet.transports.payloads import ENCODINGS, MAX_NAME, MAX_PAYLOAD, native
from streamdet.transports.payloads.json_paths import JsonPaths
from streamdet.transports.payloads.native import MAX_LISTED, MAX_PACKED
from streamdet.transports.payloads.nesting import MAX_DEPTH

ENCODERS = {
    "msgpack": msgpack.packb,
    "json": lambda sent: json.dumps(sent, default=bytes.hex, separators=",:").encode(),
}
each_format = pytest.mark.parametrize("format", ENCODINGS)

numbers = st.none() | st.floats() | st.integers(-(2**63), 2**64 - 1)
any_value = st.recursive(
    numbers | st.booleans() | st.text(max_size=4) | st.binary(max_size=16),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=6,
)
fields = st.fixed_dictionaries(
    {"samples": st.lists(numbers | st.lists(numbers, max_size=2), max_size=3) | any_value},
    optional={
        "stream": st.text(max_size=3) | numbers,
        "index": numbers,
        "time": numbers,
        "dtype": st.sampled_from(["<f4", ">i2", "c8", "f2", "O", "V0", "(9,)f8", ""]),
        "other": any_value,
    },
)


def try_decode(format, payload):
    with suppress(BadMessage):
        message = ENCODINGS[format].decode_message("topic", payload)
        assert 0 < len(message.stream) <= MAX_NAME and message.stream.encode()
        assert len(message.values) % (8 * max(message.width, 1)) == 0
        assert message.time is None or np.isfinite(message.time)
        return message


def make_array_header(count):
    return b"\xdd" + count.to_bytes(4)


@each_format
@settings(max_examples=150)
@given(fields)
def test_small_and_large_payload_decoders_agree(format, sent):
    payload = ENCODERS[format](sent)
    small = try_decode(format, payload)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "_MAX_UNCOUNTED_BYTES", 0)
        assert try_decode(format, payload) == small


@each_format
def test_any_bytes_are_a_message_or_a_bad_message(format):
    shapes = 1.5, [1, None, np.nan], [[1, 2], None], bytes(8), 2**63
    other_fields = {"stream": "é", "index": 3, "time": 1e9, "dtype": "<f4", "other": {"a": [[]]}}
    valid = [ENCODERS[format]({"samples": samples} | other_fields) for samples in shapes]
    fragments = [
        make_array_header(2**32 - 1),
        b"\xc6\xff\xff",
        b"9" * 400,
        b"\\ud800",
        b"NaN",
        b"e999",
        b"[",
        b"",
    ]
    rng, accepted_count = random.Random(0), 0
    for _ in range(20_000):
        payload = bytearray(rng.choice(valid))
        for _ in range(rng.randint(1, 3)):
            offset = rng.randrange(len(payload) + 1)
            fragment = rng.choice([rng.randbytes(rng.randint(1, 3)), rng.choice(fragments)])
            payload[offset : offset + rng.randint(0, 3)] = fragment
        accepted_count += try_decode(format, bytes(payload)) is not None
        try_decode(format, rng.randbytes(rng.randrange(12)))
    assert 200 < accepted_count < 19_000


PREFIX, ITEM_COUNT = b"\x81\xa7samples", MAX_PAYLOAD - 100
EXPANDING_PAYLOADS = {
    "a claimed length": ("msgpack", lambda: PREFIX + make_array_header(2**32 - 1)),
    "small numbers": (
        "msgpack",
        lambda: PREFIX + make_array_header(ITEM_COUNT) + bytes(ITEM_COUNT),
    ),
    "empty rows": (
        "msgpack",
        lambda: PREFIX + make_array_header(ITEM_COUNT) + b"\x90" * ITEM_COUNT,
    ),
    "many rows": (
        "msgpack",
        lambda: PREFIX + make_array_header(5000) + (make_array_header(5000) + bytes(5000)) * 5000,
    ),
    "missing rows": ("msgpack", lambda: msgpack.packb({"samples": [[0] * 9000] + [None] * 9000})),
    "deep": ("msgpack", lambda: b"\x81\xa1x" + b"\x91" * ITEM_COUNT),
    "JSON numbers": ("json", lambda: b'{"samples":[' + b"0," * (ITEM_COUNT // 2) + b"0]}"),
    "JSON objects": ("json", lambda: b'{"samples":NaN,"x":[' + b"{}," * (ITEM_COUNT // 3) + b"0]}"),
    "JSON deep": ("json", lambda: b'{"samples":NaN,"x":' + b"[" * 10**6),
}


@pytest.mark.parametrize("name", EXPANDING_PAYLOADS)
def test_an_expanding_payload_is_rejected_before_allocation(name):
    format, make = EXPANDING_PAYLOADS[name]
    payload = make()
    tracemalloc.start()
    try:
        assert try_decode(format, payload) is None
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


@each_format
@pytest.mark.parametrize("width", [0, 1023])
def test_the_limit_on_listed_numbers(format, width):
    item, count = [0] * width or 0, MAX_LISTED // (width + 1)
    message = try_decode(format, ENCODERS[format]({"samples": [item] * count}))
    assert (message.width, len(message.values)) == (width, 8 * count * max(width, 1))
    assert try_decode(format, ENCODERS[format]({"samples": [item] * (count + 1)})) is None


def test_the_limit_on_packed_numbers():
    assert try_decode("msgpack", msgpack.packb({"samples": bytes(MAX_PACKED), "dtype": "u1"}))
    assert not try_decode(
        "msgpack", msgpack.packb({"samples": bytes(MAX_PACKED + 1), "dtype": "u1"})
    )


@each_format
def test_the_limits_on_names_and_nesting(format):
    def is_accepted(**sent):
        return try_decode(format, ENCODERS[format]({"samples": 1} | sent)) is not None

    assert is_accepted(stream="é" * MAX_NAME) and not is_accepted(stream="a" * (MAX_NAME + 1))
    assert is_accepted(samples=[[1]]) and not is_accepted(samples=[[[1]]])
    assert is_accepted(other=json.loads("[" * 100 + "]" * 100))


def nest_json(depth, text):
    """A message of `depth` levels, with `text` as a string before and inside the nested lists."""
    string, count = json.dumps(text).encode(), depth - 1
    return b'{"samples":1,"a":%b,"b":%b%b%b}' % (string, b"[" * count, string, b"]" * count)


def nest_msgpack(depth, value):
    fields = b"".join(map(msgpack.packb, ["samples", [0.5] * 200, "a", value, "b"]))
    containers = [b"\x91", b"\x81\xa1k", b"\xdc\x00\x01", b"\xde\x00\x01\xa1k"] * depth
    return b"\x83" + fields + b"".join(containers[: depth - 1]) + b"\xc0"


@given(st.text('[]{}"\\é', max_size=6), st.sampled_from([1, 20_000]))
def test_json_depth_limit_ignores_strings(text, repeat_count):
    readers = ENCODINGS["json"].decode_message, JsonPaths(paths=("samples",)).read
    for read in readers:
        assert read("topic", nest_json(MAX_DEPTH, text * repeat_count))
        with pytest.raises(BadMessage, match=f"more than {MAX_DEPTH} levels"):
            read("topic", nest_json(MAX_DEPTH + 1, text * repeat_count))


@given(any_value)
def test_msgpack_depth_limit_skips_every_type(value):
    binaries = [b"\x91" * size for size in (1, 2, 3, 4, 8, 16, 300, 70_000)]
    extensions = [msgpack.ExtType(1, binary) for binary in binaries]
    values = [value, binaries, extensions, "é" * 20, "é" * 200, -100, 200, 2**15, -(2**20)]
    assert try_decode("msgpack", nest_msgpack(MAX_DEPTH, values))
    with pytest.raises(BadMessage, match=f"more than {MAX_DEPTH} levels"):
        ENCODINGS["msgpack"].decode_message("topic", nest_msgpack(MAX_DEPTH + 1, values))


def test_msgpack_value_limit_in_other_fields(monkeypatch):
    monkeypatch.setattr(native, "MAX_LISTED", 2000)
    assert try_decode("msgpack", msgpack.packb({"samples": 1, "other": [0] * 1900}))
    assert not try_decode("msgpack", msgpack.packb({"samples": 1, "other": [0] * 2000}))


def test_a_cause_does_not_quote_a_long_field():
    with pytest.raises(BadMessage, match=r"^.{1,200}$"):
        ENCODINGS["msgpack"].decode_message(
            "a", msgpack.packb({"samples": b"", "dtype": "x" * 9999})
        )


@pytest.mark.parametrize("extra_value", [1.5, 2**63, None, 7, float("inf")])
@pytest.mark.parametrize("count", [100, 70_000])
def test_a_long_list_of_mixed_types_is_decoded(extra_value, count):
    values = [*np.random.default_rng(0).normal(size=count).tolist(), extra_value, 0.25]
    message = ENCODINGS["msgpack"].decode_message("a", msgpack.packb({"samples": values}))
    np.testing.assert_array_equal(np.frombuffer(message.values), np.array(values, float))
