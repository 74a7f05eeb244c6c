"""Queries on two executors, compared with the engine."""

import ipaddress
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import msgspec
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from streamdet_spark import detect

import fleet
from fleet import COLUMNS, DETECTOR
from streamdet import StreamdetError


def write_parquet(directory, name, rows):
    """Write `rows` shuffled, and atomically."""
    directory.mkdir(exist_ok=True)
    pq.write_table(
        pa.Table.from_pylist(random.Random(0).sample(rows, len(rows))), directory / ".new"
    )
    (directory / ".new").rename(directory / f"{name}.parquet")


def add_offsets(messages):
    return [item | {"offset": offset} for offset, item in enumerate(messages)]


def list_executors():
    """Return the executor processes that descend from this one."""
    java = [item for item in psutil.Process().children(recursive=True) if item.name() == "java"]
    return [item for item in java if "CoarseGrainedExecutorBackend" in " ".join(item.cmdline())]


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


@contextmanager
def kill_executor_during(spark):
    """Kill an executor as soon as a stage is active. Spark then starts another."""
    tracker = spark.sparkContext.statusTracker()
    wait_until(lambda: len(list_executors()) == 2)
    wait_until(lambda: len(tracker._jtracker.getExecutorInfos()) == 3)  # The driver counts too.
    executor = list_executors()[0]

    def kill():
        wait_until(tracker.getActiveStageIds)
        executor.kill()

    with ThreadPoolExecutor(1) as pool:
        kill_future = pool.submit(kill)
        yield
        assert kill_future.done(), "the work ended before the executor did"
        kill_future.result()
    assert executor not in list_executors()


def test_a_batch_query_matches_the_engine_and_survives_executor_loss(
    spark, messages, expected, tmp_path
):
    rows = add_offsets(messages)
    for part in range(3):
        write_parquet(tmp_path / "in", part, rows[part::3])
    DETECTOR.save(tmp_path / "pump.detector")
    archive = spark.read.schema(COLUMNS).parquet(str(tmp_path / "in"))
    events, troubles = fleet.split_rows(detect(archive, tmp_path / "pump.detector").collect())
    assert events == expected
    assert {(item.stream, item.label) for item in troubles} == {
        ("repeated", "repeated or late samples"),
        ("gap", "samples lost in gaps"),
        ("late-gap", "samples lost in gaps"),
        ("restarted", "restarts"),
        ("missing", "missing samples"),
    }
    with kill_executor_during(spark):
        retried = detect(archive, DETECTOR, order="offset").collect()
    assert fleet.split_rows(retried)[0] == expected


def test_narrow_column_types_match_the_engine(spark, tmp_path):
    stream = [
        item | {"stream": "7", "time": 1.7e9 + k, "samples": list(map(round, item["samples"]))}
        for k, item in enumerate(fleet.simulate_stream("7", 0))
    ]
    write_parquet(tmp_path, "all", stream)
    narrow = spark.read.parquet(str(tmp_path)).selectExpr(
        "int(stream) stream",
        "int(index) index",
        "timestamp_seconds(time) time",
        "cast(samples as array<short>) samples",
    )
    detector = DETECTOR.replace(rate=25)  # One message of 25 samples per second.
    rows = detect(narrow, detector, order="time").collect()
    assert fleet.split_rows(rows) == (fleet.detect_with_engine(stream, detector), [])


def test_kafka_style_payloads_match_the_engine(spark, messages, expected, tmp_path):
    values = [*map(msgspec.json.encode, messages), b"\xff{", None, b'{"samples": 1}']
    write_parquet(tmp_path, "all", add_offsets([{"value": value} for value in values]))
    result = detect(spark.read.parquet(str(tmp_path)), DETECTOR, format="json", order="offset")
    events, troubles = fleet.split_rows(result.collect())
    assert events == expected
    assert sum(item.label == "bad messages" for item in troubles) == 3


def test_a_streaming_query_survives_executor_loss_and_a_restart(
    spark, messages, expected, tmp_path
):
    source, output_path = tmp_path / "in", str(tmp_path / "out")
    rows = add_offsets([*messages, messages[0] | {"stream": None}])

    def start_query(wait=600):
        messages = spark.readStream.schema(COLUMNS).parquet(str(source))
        writer = detect(messages, DETECTOR, order="offset", wait=wait).writeStream
        return writer.start(output_path, "parquet", checkpointLocation=str(tmp_path / "checkpoint"))

    def read_output():
        return fleet.split_rows(spark.read.parquet(output_path).collect())

    # Each file ends with episodes open and messages buffered.
    write_parquet(source, 0, rows[:300])
    query = start_query()
    try:
        query.processAllAvailable()
        with kill_executor_during(spark):
            write_parquet(source, 1, rows[300:560])
            query.processAllAvailable()
        query.stop()
        assert 0 < len(read_output()[0]) < len(expected)

        # Only a timer can close the gap near the end, once no more data comes.
        spark.conf.set("spark.sql.streaming.noDataMicroBatches.enabled", "true")
        write_parquet(source, 2, rows[560:])
        query = start_query(wait=0.5)
        wait_until(lambda: query.exception() or len(query.recentProgress) > 1)
        wait_until(lambda: query.exception() or len(read_output()[0]) >= len(expected))
        assert query.exception() is None
    finally:
        query.stop()
        spark.conf.set("spark.sql.streaming.noDataMicroBatches.enabled", "false")
    events, troubles = read_output()
    assert events == expected
    assert [item.stream for item in troubles if item.label == "bad messages"] == [None]


def test_a_query_without_timers_ends_with_its_data(spark, tmp_path):
    stream = fleet.simulate_stream("a", 0)
    write_parquet(tmp_path / "in", 0, [{"value": msgspec.msgpack.encode(item)} for item in stream])
    payloads = spark.readStream.schema("value binary").parquet(str(tmp_path / "in"))
    writer = detect(payloads, DETECTOR, format="msgpack", wait=None, expire=None).writeStream
    query = writer.trigger(availableNow=True).format("memory").queryName("events").start()
    assert query.awaitTermination(120)
    assert fleet.split_rows(spark.table("events").collect()) == (
        fleet.detect_with_engine(stream),
        [],
    )


@pytest.mark.parametrize(
    ("columns", "arguments", "cause"),
    [
        ("index long, samples double", {}, "no column `stream`"),
        ("value binary", {}, "give `format`"),
        ("stream string, samples double", {}, "no order"),
        ("stream string, samples array<string>, index long", {}, "not array<string>"),
        ("stream string, samples double, index double", {}, "`index` must hold integers"),
        ("stream string, samples binary, index long", {}, "`dtype`"),
        (COLUMNS, {"order": "stream"}, "numbers or timestamps"),
        (COLUMNS, {"wait": 0}, "`wait`"),
        (COLUMNS, {"options": {"dtype": "f4"}}, "none is given"),
        (COLUMNS, {"detector": fleet.NORMAL_AR}, "not AR"),
        ("value binary", {"format": "xml"}, "must be one of"),
        ("value binary", {"format": "raw"}, "dtype"),
        ("value binary", {"format": "json", "options": {"channels": ["x"]}}, "needs the engine"),
    ],
)
def test_bad_calls_are_refused_before_any_job(spark, columns, arguments, cause):
    with pytest.raises(StreamdetError, match=cause):
        detect(spark.createDataFrame([], columns), **{"detector": DETECTOR} | arguments)


def test_the_cluster_listens_only_on_loopback(spark):
    wait_until(lambda: len(list_executors()) == 2)
    assert spark.sparkContext.uiWebUrl is None
    descendants = psutil.Process().children(recursive=True)
    sockets = [
        item for child in descendants if child.name() == "java" for item in child.net_connections()
    ]
    hosts = {item.laddr.ip.removeprefix("::ffff:") for item in sockets if item.status == "LISTEN"}
    assert hosts and all(ipaddress.ip_address(host).is_loopback for host in hosts)
