"""Time Spark beside `streamdet run` on the same messages: `python benchmark.py`.

Both report wall time, and the CPU time of all their processes. It needs the `test` extra.
With `--large` it runs instead one stream that is larger than an executor's memory.
"""

import json
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import msgspec
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import zmq
from pyspark.sql import DataFrame, SparkSession
from streamdet_spark import detect
from streamdet_spark.local import cluster

import streamdet
from streamdet_tools import fit
from streamdet_tools.simulation.simulators import simulate

NOISE, SIGNAL = simulate("noise", 1_000_000), simulate("double-scroll", 50_000, snr_db=20)


class Load(NamedTuple):
    size: int
    streams: int
    message_count: int
    micro_batches: int = 0

    def __str__(self) -> str:
        return (
            f"{self.streams:,} streams × {self.message_count:,} messages × {self.size:,} sample(s)"
        )

    def build_messages(self, name: str) -> pa.Table:
        """One stream in ten has the signal in its second half."""
        length = self.message_count * self.size
        x = np.stack([NOISE[50 * k :][:length] for k in range(self.streams)])
        x[::10, length // 2 :] = np.resize(SIGNAL, length - length // 2)
        values = x.reshape(self.streams, self.message_count, self.size).swapaxes(0, 1).ravel()
        return pa.table(
            {
                "stream": [f"{name}-{k}" for k in range(self.streams)] * self.message_count,
                "index": np.arange(0, length, self.size).repeat(self.streams),
                "samples": pa.ListArray.from_arrays(range(0, len(values) + 1, self.size), values),
            }
        )


LOADS = {
    "warm-up": Load(256, 100, 20),
    "long": Load(256, 100, 1000),
    "single": Load(1, 1000, 300),
    "few": Load(256, 100, 120, micro_batches=3),
    "many": Load(256, 5000, 2, micro_batches=2),
}


def get_cpu_seconds() -> float:
    total = 0.0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:4])
    return total


@contextmanager
def measure(label: str, samples: int) -> Iterator[None]:
    start_time, cpu_seconds = time.perf_counter(), get_cpu_seconds()
    yield
    wall_seconds, cpu_seconds = time.perf_counter() - start_time, get_cpu_seconds() - cpu_seconds
    rate = f"{samples / wall_seconds / 1e6:6.2f} M samples/s"
    print(f"{label:<72} {wall_seconds:6.2f} s  {cpu_seconds:6.2f} CPU s  {rate}", flush=True)


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def get_scored_count(port: int) -> float:
    """Return the engine's scored sample count, or -1 if its server is not up."""
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
        return float(re.findall(r"^streamdet_samples_total (\S+)", text, re.MULTILINE)[0])
    return -1


def run_on_engine(directory: Path) -> list[dict]:
    """Return the events of all loads, from an engine with one worker and checkpoints."""
    address, port, sent_count = f"tcp://127.0.0.1:{find_free_port()}", find_free_port(), 0
    (directory / "bench.toml").write_text(
        f'source = [{{type = "zmq", bind = "{address}"}}]\nhttp = {{port = {port}}}\n'
        'detector = [{file = "bench.detector"}]\nsink = [{type = "file", path = "events"}]\n'
        'state = {path = "state"}\nlimits = {silent_seconds = 600}\n'
    )
    command = [
        sys.executable,
        "-m",
        "streamdet_tools",
        "run",
        directory / "bench.toml",
        "--workers=1",
    ]
    with (
        subprocess.Popen(command, stderr=subprocess.DEVNULL) as engine,
        zmq.Context() as context,
        context.socket(zmq.PUSH) as sender,
    ):
        try:
            sender.linger, sender.sndtimeo = 0, 100_000
            sender.connect(address)
            for name, load in LOADS.items():
                batches = load.build_messages(name).to_batches(1000)
                payloads = [msgspec.msgpack.encode(row) for b in batches for row in b.to_pylist()]
                sent_count += (samples := len(payloads) * load.size)
                with measure(f"engine, {name}: {load}", samples):
                    for payload in payloads:
                        sender.send(payload)
                    while get_scored_count(port) < sent_count:
                        if engine.poll() is not None:
                            sys.exit("the engine stopped")
                        time.sleep(0.02)
        finally:
            engine.terminate()
    return [json.loads(line) for line in (directory / "events").read_text().splitlines()]


def run_on_spark(spark: SparkSession, directory: Path, name: str, load: Load) -> DataFrame:
    table, source = load.build_messages(name), directory / name
    detector, parts = directory / "bench.detector", load.micro_batches or 4
    rows = len(table) // parts
    source.mkdir()
    for part in range(parts):
        pq.write_table(table.slice(part * rows, rows), directory / f"{part}", use_dictionary=False)
    schema, output_path = "stream string, index long, samples array<double>", f"{source}.events"
    if not load.micro_batches:
        for part in range(parts):
            (directory / f"{part}").rename(source / f"{part}")
        with measure(f"Spark batch, {name}: {load}", len(table) * load.size):
            detect(spark.read.schema(schema).parquet(str(source)), detector).write.parquet(
                output_path
            )
        return spark.read.parquet(output_path)
    events = detect(spark.readStream.schema(schema).parquet(str(source)), detector)
    query = events.writeStream.start(
        output_path, "parquet", checkpointLocation=f"{source}.checkpoint"
    )
    for part in range(parts):
        part_load = load._replace(message_count=load.message_count // parts)
        label = f"Spark micro-batch {part + 1}, {name}: {part_load}"
        with measure(label, rows * load.size):
            (directory / f"{part}").rename(source / f"{part}")
            query.processAllAvailable()
    query.stop()
    return spark.read.parquet(output_path)


def run_large_stream(directory: Path) -> None:
    """1.6 GB of one stream, last part first, on executors of 1 GiB."""
    size, rows, parts = 4096, 244, 200
    samples = pa.ListArray.from_arrays(range(0, size * rows + 1, size), NOISE[: size * rows])
    (source := directory / "large").mkdir()
    for part in range(parts):
        index = size * (np.arange(rows) + (parts - 1 - part) * rows)
        table = pa.table({"stream": ["one"] * rows, "index": index, "samples": samples})
        pq.write_table(table, source / f"{part}", use_dictionary=False)
    with cluster() as spark:
        with measure(f"Spark batch, {Load(size, 1, rows * parts)}", size * rows * parts):
            events = detect(spark.read.parquet(str(source)), directory / "bench.detector").collect()
        print(f"{sum(row.event in ('gap', 'trouble') for row in events)} gaps and troubles")
        workers = [p for p in psutil.Process().children(recursive=True) if p.name() != "java"]
        print(f"largest Python worker: {max(p.memory_info().rss for p in workers) / 2**20:.0f} MiB")


def main(directory: Path) -> None:
    background = fit(NOISE[:50_000], "ar", order=10)
    target = fit(SIGNAL, "hfhmm", states=30, order=10)
    detector = streamdet.Detector(background=background, targets={"t": target}, threshold=20)
    detector.save(directory / "bench.detector")
    if "--large" in sys.argv:
        return run_large_stream(directory)
    expected, start_time = run_on_engine(directory), time.perf_counter()
    with cluster(2, {"spark.sql.streaming.noDataMicroBatches.enabled": "false"}) as spark:
        print(f"Spark's driver starts in {time.perf_counter() - start_time:.1f} s")
        for name, load in LOADS.items():
            ids = {row.id for row in run_on_spark(spark, directory, name, load).collect()}
            if not ids or ids != {e["id"] for e in expected if e["stream"].startswith(name)}:
                sys.exit(f"{name}: Spark's {len(ids)} events differ from the engine's")
        descendants = psutil.Process().children(recursive=True)
        memory = sum(child.memory_info().rss for child in descendants) / 2**30
        print(f"all events match the engine's; Spark's processes use {memory:.1f} GiB")


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        main(Path(directory))
