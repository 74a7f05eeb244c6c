"""Real brokers, engines and clients, all on loopback."""

import getpass
import json
import os
import queue
import re
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import msgpack
import paho.mqtt.client as mqtt
import zmq

from streamdet.testing.scenarios import split_chunks

COMMAND = [sys.executable, "-m", "streamdet_tools"]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def find_free_address():
    return f"tcp://127.0.0.1:{find_free_port()}"


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def make_messages(stream, samples, size=256, first=0):
    return [
        {"stream": stream, "index": first + number * size, "samples": chunk.tolist()}
        for number, chunk in enumerate(split_chunks(samples, size))
    ]


@contextmanager
def open_zmq_socket(socket_type, *, bind=None, connect=None):
    with zmq.Context() as context, context.socket(socket_type) as sock:
        sock.linger = sock.rcvtimeo = sock.sndtimeo = 60_000
        if socket_type == zmq.SUB:
            sock.subscribe("")
        sock.bind(bind) if bind else sock.connect(connect)
        yield sock


def push_payloads(address, payloads):
    with open_zmq_socket(zmq.PUSH, connect=address) as sender:
        for payload in payloads:
            sender.send(payload if isinstance(payload, bytes) else msgpack.packb(payload))


class Broker:
    def __init__(self, program, directory):
        self.port = find_free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self.config = config = directory / "mosquitto.conf"
        config.write_text(f"listener {self.port} 127.0.0.1\nallow_anonymous true\n")
        self.command = [program, "-c", config]

    def start(self):
        self.process = subprocess.Popen(self.command, stderr=subprocess.DEVNULL)
        wait_until(self.is_listening)

    def enable_persistence(self):
        """Restart with the example config."""
        text = (Path(__file__).parents[2] / "configs/mosquitto.conf").read_text()
        text = text.replace("1883", str(self.port))
        text = text.replace("/var/lib/mosquitto", str(self.config.parent))
        self.stop()
        self.config.write_text(f"user {getpass.getuser()}\n{text}")
        self.start()

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def stop(self):
        self.process.terminate()
        self.process.wait()

    @contextmanager
    def client(self, topic="unused"):
        """Yield a client, and a queue of the decoded JSON messages on `topic`."""
        client, received = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2), queue.Queue()
        client.on_subscribe = lambda *_: received.put(None)
        client.on_message = lambda _, __, message: received.put(json.loads(message.payload))
        client.connect("127.0.0.1", self.port)
        client.subscribe(topic, qos=1)
        client.loop_start()
        received.get(timeout=20)
        try:
            yield client, received
        finally:
            client.disconnect()
            client.loop_stop()

    def publish(self, topic, payloads, encode=json.dumps, qos=1):
        with self.client() as (client, _):
            for info in [client.publish(topic, encode(item), qos) for item in payloads]:
                info.wait_for_publish(20)


class Engine:
    def __init__(self, config, environment, options=(), limits=(), command=None):
        self.config, command = config, command or ["run", config]
        self.output, self.errors = config.with_suffix(".out"), config.with_suffix(".log")
        with self.output.open("w") as output, self.errors.open("w") as errors:
            self.process = subprocess.Popen(
                [*(["prlimit", *limits] if limits else []), *COMMAND, *command, *options],
                stdout=output,
                stderr=errors,
                env=os.environ | environment,
            )

    @property
    def log(self):
        return self.errors.read_text()

    def wait_for_log(self, text):
        wait_until(lambda: text in self.log or self.process.poll() is not None)
        assert text in self.log

    def read_events(self, count=0):
        wait_until(lambda: self.output.read_text().count("\n") >= count)
        return [json.loads(line) for line in self.output.read_text().splitlines()]

    @property
    def url(self):
        return re.search(r"serving (\S+)", self.log)[1]

    def get(self, path, **headers):
        """Return the status and body of a GET request to the engine's HTTP server."""
        with closing(HTTPConnection(self.url.removeprefix("http://"), timeout=20)) as connection:
            connection.request("GET", path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def get_metric(self, name):
        values = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", self.get("/metrics")[1], re.M)
        return sum(map(float, values))

    def wait_for_checkpoint(self, send_marker):
        """Wait for a checkpoint that began after this call. `send_marker` must change the state."""
        for _ in range(2):  # The first may have been in progress already.
            count = self.get_metric("streamdet_checkpoints_total")
            send_marker()
            wait_until(lambda count=count: self.get_metric("streamdet_checkpoints_total") > count)

    def stop(self):
        self.process.terminate()
        assert self.process.wait(30) == 0, self.log
        assert "Traceback" not in self.log
        return self.read_events()


class Engines:
    def __init__(self, directory):
        self.directory, self.started = directory, []

    def start(self, text, ready=True, options=(), limits=(), **environment):
        config = self.directory / f"engine{len(self.started)}.toml"
        detector_table = (
            "" if "[[detector]]" in text else '\n[[detector]]\nfile = "pump.detector"\n'
        )
        config.write_text(text + detector_table)
        self.started.append(engine := Engine(config, environment, options, limits))
        if ready:
            engine.wait_for_log("streamdet ready")
        return engine

    def start_with_zmq_source(self, extra_config="", **options):
        address = find_free_address()
        return self.start(
            f'[[source]]\ntype = "zmq"\nbind = "{address}"\n{extra_config}', **options
        ), address

    def kill(self):
        for engine in self.started:
            engine.process.kill()
            engine.process.wait()
