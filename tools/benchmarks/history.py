"""What the history and an open page cost with 10,000 streams, and the disk that they use."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgpack
import numpy as np
import psutil
import zmq

import harness

STREAM_COUNT, SOAK_BUDGET = 10_000, 32 * 2**20
_ROUND_COUNT = 8
_WRITE_METRIC = "history_write_seconds_total"
_WORKLOADS = {1: 25, 256: 3}  # by samples per message: each stream's messages in a round
_PAGE_REQUESTS = ["status?filter=s99", "episodes", "events", "feedback"]
_PAGE_REQUESTS += [f"chart?stream=s{number}&columns=850" for number in range(4)]
"""What a page with a search and the most charts asks for."""
_REFRESH_SECONDS = 4  # the page's interval while the engine is busy


class Engine:
    def __init__(self, process: subprocess.Popen, socket: zmq.Socket, port: int) -> None:
        self._process, self._socket, self._port = psutil.Process(process.pid), socket, port
        self.directory, self._sent_count = Path(process.args[-1]).parent, 0

    def score_payloads(self, payloads: list[bytes]) -> None:
        for payload in payloads:
            self._socket.send(payload)
        self._sent_count += len(payloads)

    def wait_until_idle(self) -> None:
        """Metrics cost the engine CPU time, so they are fetched only when it seems idle."""
        while True:
            cpu_seconds = self.get_cpu_seconds()
            time.sleep(0.1)
            if self.get_cpu_seconds() == cpu_seconds:
                metrics = self.fetch_metrics()
                if metrics["messages_total"] >= self._sent_count and not metrics["backlog_bytes"]:
                    return

    def fetch_metrics(self) -> dict[str, float]:
        return harness.fetch_metrics(self._port)

    def refresh_page(self) -> None:
        for request in _PAGE_REQUESTS:
            harness.fetch_text(f"api/{request}", self._port)

    def get_cpu_seconds(self) -> float:
        """Of all its threads, in the kernel too."""
        return sum(self._process.cpu_times()[:2])


@contextmanager
def run_engine(has_history: bool, tables: str = "") -> Iterator[Engine]:
    address, port = harness.find_free_address(), harness.find_free_port()
    tables += (
        harness.make_pull_source(address) + f'sink = [{{type = "file", path = "{os.devnull}"}}]\n'
    )
    tables += "limits = {silent_seconds = 1e6}\n"
    command = harness.make_engine_command(tables, has_history=has_history, port=port)
    with (
        harness.run_process(command, stderr=subprocess.PIPE) as process,
        zmq.Context() as context,
        context.socket(zmq.PUSH) as socket,
    ):
        harness.wait_until_ready(process)
        socket.linger, socket.sndtimeo, socket.sndhwm = 0, 300_000, 0
        socket.connect(address)
        yield Engine(process, socket, port)


def measure_overhead() -> None:
    """Two engines share a core, and take the same messages. One has a history and a page.

    The page and the periodic writes follow the clock, and neither engine has a whole core. So the
    page refreshes by the engine's CPU time, and the writes are counted as their share of the
    elapsed time. Both are then what they would be for an engine that fills its core.
    """
    for sample_count, repetitions in _WORKLOADS.items():
        payloads = harness.make_payloads(sample_count, STREAM_COUNT, STREAM_COUNT * repetitions)
        with run_engine(True) as engine, run_engine(False) as baseline:
            engines, totals, refresh_count = (engine, baseline), [], 0
            for _ in range(_ROUND_COUNT + 1):  # The first adds the streams, and is not counted.
                for first in range(0, len(payloads), STREAM_COUNT):
                    for each in engines:
                        each.score_payloads(payloads[first : first + STREAM_COUNT])
                for each in engines:
                    each.wait_until_idle()
                while (
                    totals
                    and refresh_count < (engine.get_cpu_seconds() - totals[0][0]) / _REFRESH_SECONDS
                ):
                    engine.refresh_page()
                    refresh_count += 1
                write_seconds = engine.fetch_metrics()[_WRITE_METRIC]
                baseline.fetch_metrics()  # so that both have the same requests
                cpu_seconds = [each.get_cpu_seconds() for each in engines]
                totals.append([*cpu_seconds, write_seconds, time.monotonic()])
        with_history, without, writing, elapsed = np.subtract(totals[-1], totals[0])
        write_share = writing / elapsed
        cost = 1 - (1 - write_share) * without / (with_history - writing)
        message_count = _ROUND_COUNT * len(payloads)
        print(
            f"{sample_count:>4} per message: {1e6 * without / message_count:.2f} µs of CPU "
            f"without, and {1e6 * (with_history - writing) / message_count:.2f} with; writes took "
            f"{write_share:.1%} of the time. Together, {cost:.1%} of the throughput "
            f"({1 - without / with_history:.1%} of the CPU time of this run, in which the engine "
            f"had {with_history / elapsed:.0%} of a core)",
            flush=True,
        )


def measure_disk() -> None:
    """For SOAK_MINUTES (2), every stream sends 32 samples a second, and 20 an episode."""
    duration = 60 * harness.SCALE * float(os.environ.get("SOAK_MINUTES", 2))
    payloads = harness.make_payloads(32, STREAM_COUNT, STREAM_COUNT)
    signal, sizes = harness.get_signal()[:256].tolist(), []
    with run_engine(True, f"history = {{disk_bytes = {SOAK_BUDGET}}}\n") as engine:
        start_time, step = time.monotonic(), 0
        while (elapsed := time.monotonic() - start_time) < duration:
            if elapsed >= step:
                names = (f"s{(20 * step + k) % STREAM_COUNT}" for k in range(20))
                alarms = [msgpack.packb({"stream": name, "samples": signal}) for name in names]
                engine.score_payloads(payloads + alarms)
                step += 1
            with suppress(FileNotFoundError):
                sizes.append(sum(x.stat().st_size for x in engine.directory.glob("state.history*")))
            time.sleep(0.01)
        engine.wait_until_idle()
        metrics = engine.fetch_metrics()
    print(
        f"{metrics['samples_total']:,.0f} samples and {metrics['events_total']:,.0f} events in "
        f"{duration:.0f} s: at most {max(sizes) / 2**20:.1f} MiB of {SOAK_BUDGET >> 20} on disk, "
        f"and {max(sizes[: len(sizes) // 2]) / 2**20:.1f} in the first half; "
        f"{'healthy' if metrics['healthy'] else 'NOT HEALTHY'}"
    )


def main() -> None:
    measure_overhead()
    measure_disk()
