"""Shared by the engine benchmarks: detectors, payloads, and the process under test."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import msgpack
import numpy as np

import streamdet
from streamdet.io import container, migrations
from streamdet_tools import fit
from streamdet_tools.simulation.simulators import simulate

ALL_CORES = {min(os.sched_getaffinity(0)), int(os.environ.get("SPARE_CORE", 1))}
MEASURED_CORES, SENDER_CORES = {min(ALL_CORES)}, {max(ALL_CORES)}
_TEMPORARY = tempfile.TemporaryDirectory()
TEMPORARY_DIRECTORY = Path(_TEMPORARY.name)
SCALE = float(os.environ.get("BENCHMARK_SCALE", 1))
"""It multiplies message counts and durations. Small values only check that a section runs."""
PEER_CHECKOUT = os.environ.get("PEER_CHECKOUT")
"""Another version's source tree. Its engine replaces the peer in the throughput rows."""


@cache
def get_noise() -> np.ndarray:
    return simulate("noise", 1_000_000)


@cache
def get_signal() -> np.ndarray:
    return simulate("double-scroll", 50_000, snr_db=20)


@cache
def get_detector() -> streamdet.Detector:
    """30 states of order 10, against AR(10)."""
    background = fit(get_noise()[:50_000], "ar", order=10)
    target = fit(get_signal(), "hfhmm", states=30, order=10)
    return streamdet.Detector(background=background, targets={"t": target}, threshold=20)


def make_payloads(sample_count: int, stream_count: int, message_count: int) -> list[bytes]:
    payloads = []
    for number in range(max(round(message_count * SCALE), 3)):
        chunk_index, stream = divmod(number, stream_count)
        chunk = get_noise()[stream * 5 + chunk_index * sample_count :][:sample_count]
        payloads.append(msgpack.packb({"stream": f"s{stream}", "samples": chunk.tolist()}))
    return payloads


def make_alarm_payload(stream: str, has_burst: bool = False) -> bytes:
    """A message that starts an episode in a new stream; with `has_burst`, even without a target."""
    samples = np.append(get_signal()[:256], 9 * get_noise()[: 256 * has_burst])
    return msgpack.packb({"stream": stream, "samples": samples.tolist()})


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


HTTP_PORT = find_free_port()
"""The port of every engine's HTTP server."""
_NO_HISTORY = "history = {enabled = false}\n"


def find_free_address() -> str:
    return f"tcp://127.0.0.1:{find_free_port()}"


def make_engine_command(
    tables: str,
    detector: streamdet.Detector | None = None,
    has_state: bool = True,
    has_history: bool = False,
    port: int = HTTP_PORT,
) -> list[object]:
    """The command for an engine with a temporary state file. `tables` must define a source."""
    directory = Path(tempfile.mkdtemp(dir=TEMPORARY_DIRECTORY))
    (detector or get_detector()).save(directory / "bench.detector")
    common_tables = 'detector = [{file = "bench.detector"}]\n'
    common_tables += 'state = {path = "state"}\n' if has_state else "state = {enabled = false}\n"
    common_tables += f"http = {{port = {port}}}\n"
    common_tables += "" if has_history else _NO_HISTORY
    (directory / "bench.toml").write_text(common_tables + tables)
    return [sys.executable, "-m", "streamdet_tools", "run", directory / "bench.toml"]


def make_peer_command(engine_command: Sequence[object]) -> list[object]:
    """`engine_command`, run from PEER_CHECKOUT with a version 1 detector file."""
    config_path = Path(str(engine_command[-1]))
    config_path.write_text(config_path.read_text().replace(_NO_HISTORY, ""))
    path = config_path.with_suffix(".detector")
    parts = migrations.downgrade_to_version_1(container.read_parts(path), {})
    assert parts, f"{path} has stages that format version 1 lacks"
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in container._serialise_members(parts, version=1).items():
            archive.writestr(name, content)
    root = Path(str(PEER_CHECKOUT)).resolve(strict=True)
    return ["env", "-C", root, f"PYTHONPATH={root}:{root}/tools", *engine_command]


@cache
def get_baseline_parameters() -> dict[str, np.ndarray]:
    """The parameters of `get_detector()`, for baseline.py."""
    background, target = get_detector().models
    return {
        "initial": target.initial,
        "transitions": target.transitions * (1 - target.leak) + target.leak / target.states,
        "intercepts": target.intercepts,
        "coefficients": target.coefficients,
        "variances": target.variances,
        "ar_intercept": np.array([background.intercept]),
        "ar_coefficients": np.array([background.coefficients]),
        "ar_variance": np.array([background.variance]),
    }


def make_baseline_command(source: object) -> list[object]:
    if find_spec("dynamax") is None:
        sys.exit("baseline.py needs dynamax, which is not installed")
    np.savez(path := TEMPORARY_DIRECTORY / "bench.npz", **get_baseline_parameters())
    return [sys.executable, Path(__file__).with_name("baseline.py"), path, source]


def make_pull_source(address: str) -> str:
    return f'source = [{{type = "zmq", bind = "{address}"}}]\n'


@contextmanager
def run_process(
    command: Sequence[object], cores: set[int] = MEASURED_CORES, stderr: int = subprocess.DEVNULL
) -> Iterator[subprocess.Popen]:
    """Run `command` on `cores`, and pin this process to SENDER_CORES meanwhile."""
    previous_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    # The pipe must buffer all alarms of a repetition, since it is read only afterwards.
    pipes = {"stdout": subprocess.PIPE, "stderr": stderr, "pipesize": 2**20}
    with subprocess.Popen([*map(str, command)], **pipes) as process:
        os.sched_setaffinity(0, SENDER_CORES)
        try:
            yield process
        finally:
            process.kill()
            os.sched_setaffinity(0, previous_cores)


def wait_until_ready(process: subprocess.Popen) -> None:
    next(line for line in process.stderr if b"streamdet ready" in line)


def fetch_text(path: str, port: int = HTTP_PORT) -> str:
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/{path}") as response:
        return response.read().decode()


def fetch_metrics(port: int = HTTP_PORT) -> dict[str, float]:
    matches = re.findall(r"^(\w+)(?:{.*})? (\S+)$", fetch_text("metrics", port), re.MULTILINE)
    return {name.removeprefix("streamdet_"): float(value) for name, value in matches}


def wait_for_alarm(process: subprocess.Popen, stream: str) -> None:
    """Wait until `stream` has raised its alarm, and all earlier messages are scored."""
    next(line for line in process.stdout if stream.encode() in line)
    # A backlog is served round-robin, so the alarm may precede other streams' earlier messages.
    while "run" in process.args and fetch_metrics()["backlog_bytes"]:
        time.sleep(0.005)
