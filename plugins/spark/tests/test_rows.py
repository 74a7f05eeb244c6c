"""The executors' functions, called directly."""

import math
from itertools import pairwise

import msgspec
import numpy as np
import pyarrow as pa
import pytest
from pyspark.sql import Row
from pyspark.sql.streaming.state import GroupState, GroupStateTimeout
from pyspark.sql.types import BinaryType, StructType
from streamdet_spark import batch, ordering, streaming
from streamdet_spark.serialisation import SerialisedDetector

import fleet
import streamdet
from fleet import DETECTOR


def sort_rows(rows, format=None, streams="*"):
    named = [row | {"stream": row["stream"] and row["stream"].encode()} for row in rows]
    batches = ordering.key_partition([pa.RecordBatch.from_pylist(named)], format, {}, streams)
    return pa.Table.from_batches(batches).sort_by(
        [("stream", "ascending"), ("sort_key", "ascending")]
    )


def detect(rows, detector=DETECTOR, **options):
    batches = batch.process_partition(
        sort_rows(rows, **options).to_batches(7), SerialisedDetector.create(detector)
    )
    return fleet.split_rows(pa.Table.from_batches(batches).to_pylist())


def test_scalar_rows_and_packed_rows_match_the_engine():
    stream = fleet.simulate_stream("a", 0)
    single = [
        {"stream": "a", "index": item["index"] + k, "time": None, "samples": value}
        for item in stream[:40]
        for k, value in enumerate(item["samples"])
    ]
    single[760]["samples"] = None
    assert detect(single[::-1])[0] == fleet.detect_with_engine(single) != []
    packed = [
        item | {"samples": np.array(item["samples"]).tobytes(), "dtype": "f8"} for item in stream
    ]
    assert detect(packed) == (fleet.detect_with_engine(stream), [])


@pytest.mark.parametrize("ragged", [False, True])
def test_multichannel_rows_match_the_engine(ragged):
    normal, target = (
        streamdet.AR(intercept=[0, 0], coefficients=[], variance=[v, v]) for v in (1, 9)
    )
    detector = streamdet.Detector(background=normal, targets={"loud": target}, threshold=20)
    x = np.concatenate([normal.sample(300, seed=0), target.sample(300, seed=1)]).tolist()
    rows = [
        {"stream": "a", "index": k, "time": None, "samples": x[k : k + 50]}
        for k in range(0, 600, 50)
    ]
    bad = [rows[0] | {"stream": "b", "samples": [[1.0, 2.0], [3.0]]}] * ragged
    events, troubles = detect(rows + bad, detector)
    assert events == fleet.detect_with_engine(rows, detector) != []
    assert ["differ in length" in item["cause"] for item in troubles] == [True] * ragged


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"stream": None}, "`stream` or the topic must have"),
        ({"index": -1}, "$.index"),
        ({"time": math.nan}, "$.time"),
        ({"index": None, "time": None}, "needs `index`, `time` or `order`"),
        ({"samples": [[1.0, 2.0]]}, "1 channel"),
        ({"samples": b"123", "dtype": "<f4"}, "whole number"),
        ({"rank0": None}, "is null"),
    ],
)
def test_a_bad_row_is_reported(change, cause):
    events, (trouble,) = detect([fleet.simulate_stream("a", 0)[0] | change])
    assert not events and trouble["label"] == "bad messages" and cause in trouble["cause"]


def test_messages_whose_order_is_unknown_are_reported():
    _, (trouble,) = detect([{"stream": "a", "time": 5.0, "samples": x} for x in (1.0, 2.0)])
    assert trouble["label"] == "unordered messages"


def test_a_glob_selects_streams(messages, expected):
    events, _ = detect(messages, streams="*gap")
    assert events == [event for event in expected if event["stream"].endswith("gap")]


def test_sort_keys_preserve_numeric_order():
    for numbers in [-(2**63), -1, 0, 1, 2**63 - 1], [-math.inf, -2.5, -1e-9, 0.0, 3.0, math.inf]:
        assert all(a < b for a, b in pairwise(map(ordering._encode_sortable, numbers)))


def test_timers_close_a_gap_and_then_expire_the_stream():
    def run_micro_batch(rows, seconds, previous=None):
        state = GroupState(
            optionalValue=previous and Row(*previous.get),
            batchProcessingTimeMs=1000 * seconds,
            eventTimeWatermarkMs=-1,
            timeoutConf=GroupStateTimeout.ProcessingTimeTimeout,
            hasTimedOut=not rows,
            watermarkPresent=False,
            defined=bool(previous),
            updated=False,
            removed=False,
            timeoutTimestamp=-1,
            keyAsUnsafe=b"",
            valueSchema=StructType().add("state", BinaryType()),
        )
        frames = [sort_rows(rows).to_pandas()] if rows else []
        outputs = streaming.process_group(
            ("a",), frames, state, serialised=SerialisedDetector.create(DETECTOR), wait=5, expire=60
        )
        kinds = [kind for frame in outputs for kind in frame["event"] if kind != "trouble"]
        return state, kinds, msgspec.json.decode(state.json())["timeoutTimestamp"] / 1000

    stream = fleet.simulate_stream("a", 0)
    state, kinds, deadline = run_micro_batch(stream[:10] + stream[11:50], 100)
    assert (kinds, deadline) == ([], 105)
    state, kinds, deadline = run_micro_batch([], 106, state)
    assert (kinds, deadline) == (["gap", "start"], 166)
    state, kinds, _ = run_micro_batch([], 167, state)
    assert kinds == ["end"] and not state.exists
