"""`streamdet run` with checkpoints, and its peers. Each has one core, and the sender another."""

import subprocess
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import zmq

import harness
import streamdet
from streamdet_tools import learn
from timing import make_random_hfhmm, measure_seconds, print_comparison

_WORKLOADS = [  # samples per message, stream count, message count
    (1, 1, 50_000),
    (1, 10_000, 30_000),
    (1, 100_000, 100_000),
    (256, 100, 15_000),
    (4096, 10, 1000),
    (250_000, 1, 3),
]


def make_command(address: str, detector: streamdet.Detector | None = None) -> list[object]:
    return harness.make_engine_command(harness.make_pull_source(address), detector)


def measure_engine(
    command: Sequence[object], address: str, payloads: list[bytes]
) -> tuple[float, float]:
    """Return the seconds per message, up to a final stream's alarm, and the peak memory in MB."""
    with harness.run_process(command) as process, zmq.Context() as context:
        with context.socket(zmq.PUSH) as socket:
            socket.linger, socket.sndtimeo = 0, 300_000  # ms, in case the process has exited
            socket.connect(address)
            times = []
            for repetition in range(3):  # The first includes compilation.
                start_time = time.perf_counter()
                for payload in payloads:
                    socket.send(payload)
                socket.send(harness.make_alarm_payload(f"end{repetition}", has_burst=True))
                harness.wait_for_alarm(process, f"end{repetition}")
                times.append(time.perf_counter() - start_time)
        status = Path(f"/proc/{process.pid}/status").read_text()
        return min(times[1:]) / len(payloads), int(status.split("VmHWM:")[1].split()[0]) * 1.024e-3


def throughput() -> None:
    for sample_count, stream_count, message_count in _WORKLOADS:
        address = harness.find_free_address()
        payloads = harness.make_payloads(sample_count, stream_count, message_count)
        engine_seconds, megabytes = measure_engine(make_command(address), address, payloads * 3)
        if harness.PEER_CHECKOUT:
            command = harness.make_peer_command(make_command(address))
            peer_seconds, _ = measure_engine(command, address, payloads * 3)
        else:
            subset = (
                payloads if stream_count > len(payloads) // 2 else payloads[: len(payloads) // 3]
            )
            peer_seconds, _ = measure_engine(
                harness.make_baseline_command(address), address, subset
            )
        label = f"per message: {sample_count} sample(s), {stream_count:,} streams"
        print_comparison(label, engine_seconds, peer_seconds, "µs", f"   {megabytes:.0f} MB")


def learned() -> None:
    """Detectors from `learn`, in messages of 256. The baseline is `detect` on the same samples."""
    normal, targets = harness.get_noise()[:20_000], {"t": harness.get_signal()[:20_000]}
    detectors = {
        "no target": learn(normal),
        "an HFHMM target": learn(normal, targets, states=30, order=10),
        "a KDE target": learn(normal[:3000], {"t": targets["t"][:3000]}, kind="kde", statistics=2),
    }
    payloads = harness.make_payloads(256, 100, 4000)
    for name, detector in detectors.items():
        address = harness.find_free_address()
        engine_seconds, _ = measure_engine(make_command(address, detector), address, payloads)
        offline_seconds = (
            measure_seconds(partial(detector.detect, harness.get_noise()[:256_000]), 3) / 1000
        )
        print_comparison(f"per message, learned with {name}", engine_seconds, offline_seconds, "µs")


def measure_workers() -> None:
    address, payloads = harness.find_free_address(), harness.make_payloads(256, 100, 3000)
    large_model = make_random_hfhmm(256, 20)
    detector = streamdet.Detector(
        background=harness.get_detector().background, targets={"t": large_model}, threshold=20
    )
    times = []
    for worker_count in 2, 1:
        command = [*make_command(address, detector), "--workers", worker_count]
        with harness.run_process(command, harness.ALL_CORES, subprocess.PIPE) as process:
            harness.wait_until_ready(process)
            with zmq.Context() as context, context.socket(zmq.PUSH) as socket:
                socket.connect(address)
                durations = []
                for repetition in range(1, 4):
                    start_time = time.perf_counter()
                    for payload in payloads:
                        socket.send(payload)
                    while harness.fetch_metrics()["samples_total"] < repetition * 256 * len(
                        payloads
                    ):
                        time.sleep(0.02)
                    durations.append(time.perf_counter() - start_time)
        times.append(min(durations) / len(payloads))
    print_comparison("per message at 256 states: 2 workers against 1", *times, "µs")


def measure_startup() -> None:
    times = []
    for _ in range(6):
        command, start_time = make_command(harness.find_free_address()), time.perf_counter()
        with harness.run_process(command, harness.ALL_CORES, subprocess.PIPE) as process:
            harness.wait_until_ready(process)
            times.append(time.perf_counter() - start_time)
    print(f"launch to ready, with a warm cache: {np.median(times[1:]):.2f} s")


def main() -> None:
    throughput()
    learned()
    measure_workers()
    measure_startup()
