"""The engine over MQTT at QoS 1.

On Mosquitto it runs with checkpoints, against a paho subscriber that does nothing. On RabbitMQ,
which allows 10 unacknowledged messages, it runs with checkpoints and without. Each subscriber
processes the same messages, which the broker has queued while it was paused.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import paho.mqtt.client as mqtt

import harness
from timing import print_comparison

MESSAGE_COUNT = 30_000
WORKLOADS = (256, 100), (1, 10_000)  # samples per message, stream count

NO_OP_SUBSCRIBER = """
import sys, paho.mqtt.client as mqtt
client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, protocol=mqtt.MQTTv5)
client.on_subscribe = lambda *_: print("streamdet ready", file=sys.stderr, flush=True)
client.on_message = lambda _, __, m: b"end" in m.payload[:14] and print("end", flush=True)
client.connect("127.0.0.1", int(sys.argv[1]))
client.subscribe("in", qos=1)
client.loop_forever()
"""


def measure_seconds_per_message(
    command: Sequence[object], payloads: list[bytes], port: int, topic: str = "in"
) -> float:
    times = []
    with harness.run_process(command, stderr=subprocess.PIPE) as process:
        harness.wait_until_ready(process)
        sender = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
        sender.max_inflight_messages_set(1000)
        sender.connect("127.0.0.1", port)
        sender.loop_start()
        for repetition in range(3):
            process.send_signal(signal.SIGSTOP)
            for payload in payloads:
                sender.publish(topic, payload, qos=1)
            sender.publish(
                topic, harness.make_alarm_payload(f"end{repetition}"), qos=1
            ).wait_for_publish()
            start_time = time.perf_counter()
            process.send_signal(signal.SIGCONT)
            harness.wait_for_alarm(process, "end")
            times.append(time.perf_counter() - start_time)
        sender.disconnect()
    return min(times) / len(payloads)


def make_engine_command(port: int, topic: str = "in", has_state: bool = True) -> list[object]:
    keys = f'type = "mqtt", url = "mqtt://127.0.0.1:{port}", topic = "{topic}", format = "msgpack"'
    return harness.make_engine_command(f"source = [{{{keys}}}]", has_state=has_state)


def benchmark_mosquitto() -> None:
    port, config = harness.find_free_port(), harness.TEMPORARY_DIRECTORY / "mosquitto.conf"
    lines = f"listener {port} 127.0.0.1", "allow_anonymous true", "max_queued_messages 0"
    config.write_text("\n".join([*lines, "max_inflight_messages 1000", "set_tcp_nodelay true\n"]))
    broker = [shutil.which("mosquitto") or "/usr/sbin/mosquitto", "-c", config]
    for sample_count, stream_count in WORKLOADS:
        payloads, times = harness.make_payloads(sample_count, stream_count, MESSAGE_COUNT), []
        peer: list[object] = [sys.executable, "-c", NO_OP_SUBSCRIBER, port]
        if harness.PEER_CHECKOUT:
            peer = harness.make_peer_command(make_engine_command(port))
        for command in make_engine_command(port), peer:
            cores = os.sched_getaffinity(0)
            with harness.run_process(broker, harness.SENDER_CORES):
                os.sched_setaffinity(0, cores)
                times.append(measure_seconds_per_message(command, payloads, port))
        print_comparison(f"per MQTT message: {sample_count} sample(s)", *times, "µs")


def benchmark_rabbitmq() -> None:
    root = Path(__file__).parents[2]
    program = shutil.which("rabbitmq-server", path=f"{os.environ['PATH']}:{root}/.rabbitmq/bin")
    if program is None:
        return print("put rabbitmq-server on PATH, or run .ci/rabbitmq, for its figures")
    sys.path.append(str(root / "tests"))
    from support.rabbitmq import run_rabbitmq

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, harness.SENDER_CORES)
    with run_rabbitmq(program, Path(tempfile.mkdtemp(dir=harness.TEMPORARY_DIRECTORY))) as broker:
        os.sched_setaffinity(0, cores)
        for sample_count, stream_count in WORKLOADS:
            payloads, times = (
                harness.make_payloads(sample_count, stream_count, MESSAGE_COUNT // 3),
                [],
            )
            for has_state in True, False:
                topic = (
                    f"in/{sample_count}/{has_state}"  # Earlier sessions must not queue these too.
                )
                command = make_engine_command(broker.port, topic, has_state)
                times.append(measure_seconds_per_message(command, payloads, broker.port, topic))
            label = f"on RabbitMQ, peer without state: {sample_count} sample(s)"
            print_comparison(label, *times, "µs")


def main() -> None:
    benchmark_mosquitto()
    benchmark_rabbitmq()
