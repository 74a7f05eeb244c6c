"""Latency from a message to its event, at half the maximum throughput, against a ZeroMQ relay."""

import sys
import time
from collections.abc import Sequence

import numpy as np
import zmq

import harness
from engine import make_command, measure_engine

RELAY_SCRIPT = """
import sys, zmq
context = zmq.Context()
receiver, sender = context.socket(zmq.PULL), context.socket(zmq.PUSH)
receiver.bind(sys.argv[1]), sender.bind(sys.argv[2])
while True:
    if b"probe" in (payload := receiver.recv())[:20]:
        sender.send(payload[:30])
"""
SEND_INTERVAL = 2e-4  # seconds, about one iteration of the send loop
PROBE_COUNT = max(round(2000 * harness.SCALE), 1)
MEAN_PROBE_INTERVAL = 0.01  # seconds; a fixed interval would synchronise with checkpoints


def measure_latencies(
    command: Sequence[object],
    input_address: str,
    output_address: str,
    payloads: list[bytes],
    rate: float,
) -> np.ndarray:
    probes = [harness.make_alarm_payload(f"probe{number}.") for number in range(PROBE_COUNT + 1)]
    probe_offsets = (
        0.5 + np.random.default_rng(0).exponential(MEAN_PROBE_INTERVAL, PROBE_COUNT).cumsum()
    )
    with (
        harness.run_process(command),
        zmq.Context() as context,
        context.socket(zmq.PUSH) as sender,
        context.socket(zmq.PULL) as receiver,
    ):
        sender.linger = 0
        sender.connect(input_address), receiver.connect(output_address)
        sender.send(probes.pop()), receiver.recv()
        start_time, sent_count, latencies = time.perf_counter(), 0, []
        previous_time = start_time
        for number, probe in enumerate(probes):
            probe_time, name = None, f"probe{number}.".encode()
            while len(latencies) == number:
                now = time.perf_counter()
                # After a stall, the sender catches up at no more than the maximum throughput.
                due_count = int((now - start_time) * rate) - sent_count
                max_count = int(2 * rate * min(now - previous_time, SEND_INTERVAL)) + 1
                for index in range(
                    sent_count, sent_count := sent_count + min(due_count, max_count)
                ):
                    sender.send(payloads[index % len(payloads)])
                previous_time = now
                if probe_time is None and now > start_time + probe_offsets[number]:
                    probe_time = time.perf_counter()
                    sender.send(probe)
                if receiver.get(zmq.EVENTS) & zmq.POLLIN and name in receiver.recv():
                    latencies.append(time.perf_counter() - probe_time)
                time.sleep(5e-5)  # ZeroMQ's own thread needs this core too
        actual_rate = sent_count / (previous_time - start_time)
        assert harness.SCALE < 1 or actual_rate > 0.99 * rate, f"{actual_rate=} is below {rate=}"
        return np.array(latencies)


def main() -> None:
    input_address, output_address = harness.find_free_address(), harness.find_free_address()
    payloads = harness.make_payloads(256, 100, 20_000)
    rate = 0.5 / measure_engine(make_command(input_address), input_address, payloads * 3)[0]
    sink = f'sink = [{{type = "zmq", bind = "{output_address}"}}]'
    commands = {
        "streamdet": harness.make_engine_command(harness.make_pull_source(input_address) + sink),
        "relay": [sys.executable, "-c", RELAY_SCRIPT, input_address, output_address],
    }
    for name, command in commands.items():
        latencies = measure_latencies(command, input_address, output_address, payloads, rate)
        median, p99 = np.percentile(latencies, [50, 99]) * 1e3
        print(f"{name:<10} at {rate:,.0f} messages/s: median {median:.2f}, p99 {p99:.2f} ms")
