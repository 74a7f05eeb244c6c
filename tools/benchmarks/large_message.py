"""The peak memory of `streamdet run` for the largest message, and for a payload of many streams."""

import json
import resource
import time
from pathlib import Path

import msgpack
import numpy as np
import zmq

import harness
import streamdet
from streamdet.transports.payloads.native import MAX_PACKED
from streamdet_tools import learn

TARGET_COUNT, FIELD_COUNT, ADDRESS_SPACE_BYTES = 10, 140_000, 3_500_000_000


def learn_detector() -> tuple[streamdet.Detector, np.ndarray]:
    """A detector of resonances in white noise, and a recording that has each of them once."""
    generator = np.random.default_rng(0)
    models = [
        streamdet.AR(intercept=0, coefficients=[1.8 * np.cos(angle), -0.81], variance=1)
        for angle in np.linspace(0.3, 2.8, TARGET_COUNT)
    ]
    targets = {f"t{number}": model.sample(3000, seed=number) for number, model in enumerate(models)}
    detector = learn(generator.normal(size=20_000), targets)
    recording = generator.normal(size=MAX_PACKED)
    for number, model in enumerate(models, 1):
        recording[number * 700_000 :][:2000] = model.sample(2000, seed=100 + number)
    return detector, recording.astype("<f4")


def run_engine(
    detector: streamdet.Detector,
    source_keys: str,
    payload: bytes,
    event_count: int = 0,
    address_space_bytes: int = resource.RLIM_INFINITY,
) -> tuple[float, dict[str, float], list[dict]]:
    """The peak resident MB, the metrics and the events, once a checkpoint covers `payload`."""
    address = harness.find_free_address()
    tables = f'source = [{{type = "zmq", bind = "{address}", {source_keys}}}]\n'
    # The default of 32 MiB is a few bytes short of MAX_PACKED float32 samples and their fields.
    command = harness.make_engine_command(
        tables + f"limits = {{message_bytes = {2**25 + 100}}}", detector
    )
    with harness.run_process(command) as process, zmq.Context() as context:
        resource.prlimit(process.pid, resource.RLIMIT_AS, (address_space_bytes,) * 2)
        with context.socket(zmq.PUSH) as sender:
            sender.linger = 60_000
            sender.connect(address)
            sender.send(payload)
        events = [json.loads(process.stdout.readline()) for _ in range(event_count)]
        metrics = wait_for_checkpoint(process)
        status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6, metrics, events


def wait_for_checkpoint(process) -> dict[str, float]:
    """The metrics after the first checkpoint that follows the scoring."""
    checkpoint_count = None
    while process.poll() is None:
        time.sleep(0.2)
        try:
            metrics = harness.fetch_metrics()
        except OSError:  # The server has not started.
            continue
        if not metrics["samples_total"] or metrics["backlog_bytes"]:
            checkpoint_count = metrics["checkpoints_total"]
        elif metrics["checkpoints_total"] > (checkpoint_count or 0):
            return metrics
    raise RuntimeError(f"the engine exited with status {process.returncode}")


def main() -> None:
    detector, recording = learn_detector()
    expected = [(e.event, e.label, e.index, e.score) for e in detector.detect(recording)]
    fields = {"stream": "a", "index": 0, "dtype": "<f4", "samples": recording.tobytes()}
    source_keys = 'format = "msgpack"'
    peak_mb, _, events = run_engine(detector, source_keys, msgpack.packb(fields), len(expected))
    is_equal = [(e["event"], e["label"], e["index"], e["score"]) for e in events] == expected
    print(
        f"{MAX_PACKED:,} samples, {len(detector.decision_rule.models)} models:"
        f" peak {peak_mb:.0f} MB, {len(events)} events, equal to those of detect: {is_equal}"
    )
    payload = b"m " + b",".join(b"f%d=1" % number for number in range(FIELD_COUNT))
    peak_mb, metrics, _ = run_engine(detector, 'format = "influx"', payload, 0, ADDRESS_SPACE_BYTES)
    print(
        f"{FIELD_COUNT:,} fields in {ADDRESS_SPACE_BYTES / 1e9} GB of address space:"
        f" peak {peak_mb:.0f} MB, {metrics['streams']:,.0f} streams admitted"
    )


if __name__ == "__main__":
    main()
