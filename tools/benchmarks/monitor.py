"""`streamdet monitor` on a real Mosquitto, against `detect` on the same timestamped recordings.

The fridges send Tasmota's JSON, the office one JSON object with all its sensors, and the metrics
line protocol. All share one broker, at QoS 1 and at full speed. The monitor is killed halfway.
"""

import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from shutil import which

import pandas as pd

import streamdet_tools
from events.tasks import fridges, metrics

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.monitoring import Monitor
from support.processes import Broker, wait_until

DETECTION_KINDS = "start", "update", "label", "end"
FIELDS = "event", "time", "severity", "feature", "direction", "reason", "index", "onset"
BATCH_SIZE = 500  # messages in flight; Mosquitto's default queue holds 1,000

type Detections = list[tuple]


@dataclass
class Device:
    group: str
    series: dict[str, pd.Series]
    """By the name that `monitor` gives the stream."""
    messages: list[tuple[str, str]]


def load_devices(data: Path, row_count: int | None = None) -> Iterator[Device]:
    for path in sorted((data / "fridges").glob("*.csv")):
        watts = pd.read_csv(path, index_col=0, parse_dates=True)["watts"][:row_count].dropna()
        topic = f"tele/{path.stem}/SENSOR"
        payloads = ({"Time": t.isoformat(), "ENERGY": {"Power": x}} for t, x in watts.items())
        messages = [(topic, json.dumps(payload)) for payload in payloads]
        yield Device("fridges", {f"{topic}/ENERGY.Power": watts}, messages)
    tables = (pd.read_csv(path, parse_dates=["date"]) for path in (data / "office").glob("*.txt"))
    office = pd.concat(tables).set_index("date").sort_index()[:row_count].astype(float)
    payloads = ({"timestamp": 1000 * t.timestamp(), **row} for t, row in office.iterrows())
    series = {f"office/{name}": office[name] for name in office}
    yield Device("office", series, [("office", json.dumps(payload)) for payload in payloads])
    for path in sorted(set((data / "metrics").glob("*.csv")) - {data / "metrics/windows.csv"}):
        values = pd.read_csv(path, index_col=0, parse_dates=True)["value"][:row_count].astype(float)
        lines = (f"nab,series={path.stem} value={x!r} {t.value}" for t, x in values.items())
        messages = [("telegraf", line) for line in lines]
        yield Device("metrics", {f"nab/{path.stem}/value": values}, messages)


def replay_devices(devices: list[Device], broker: Broker, directory: Path) -> dict[str, Detections]:
    """Each stream's detections, without the duplicates that the kill causes."""
    rounds = zip_longest(*(device.messages for device in devices))
    messages, events = list(filter(None, chain.from_iterable(rounds))), {}
    middle = len(messages) // 2
    for is_last, part in enumerate([messages[:middle], messages[middle:]]):
        with Monitor(directory, broker.url, "--state", directory / "state") as monitor:
            with broker.client() as (client, _):
                for start in range(0, len(part), BATCH_SIZE):
                    batch = part[start : start + BATCH_SIZE]
                    [client.publish(*message, qos=1) for message in batch][-1].wait_for_publish(60)
                    wait_until(lambda start=start: monitor.count_messages() >= start)
            if is_last:
                monitor.stop()
            else:
                monitor.kill()
            events |= {event["id"]: event for event in monitor.read_events()}
    detections = defaultdict(list)
    for event in events.values():
        if event["event"] in DETECTION_KINDS:
            detections[event["stream"]].append(tuple(event[field] for field in FIELDS))
    return detections


def detect_offline(series: pd.Series) -> Detections:
    """As the event benchmarks do, but with the timestamps: the rate is that of the median step."""
    rate = 1 / series.index.diff().median().total_seconds()
    events = streamdet_tools.learn(rate=rate).detect(series)
    detections = (event for event in events if event.event in DETECTION_KINDS)
    return [tuple(getattr(event, field) for field in FIELDS) for event in detections]


def main() -> None:
    if not (data := os.environ.get("STREAMDET_DATA")):
        return print("set STREAMDET_DATA for the replay")
    devices, start_time = list(load_devices(Path(data))), time.perf_counter()
    with tempfile.TemporaryDirectory() as directory:
        broker = Broker(which("mosquitto") or "/usr/sbin/mosquitto", Path(directory))
        broker.start()
        try:
            live = replay_devices(devices, broker, Path(directory))
        finally:
            broker.stop()
    message_count = sum(len(device.messages) for device in devices)
    print(f"{message_count:,} messages in {time.perf_counter() - start_time:.0f} s")
    offline = {name: detect_offline(x) for device in devices for name, x in device.series.items()}
    print_agreement(devices, offline, live)
    print_event_figures(Path(data), offline, live)


def print_agreement(
    devices: list[Device], offline: dict[str, Detections], live: dict[str, Detections]
) -> None:
    rows = []
    for device in devices:
        for name in device.series:
            expected, actual = offline[name], live.get(name, [])
            matches = [x[:-2] for x in actual] == [x[:-2] for x in expected]
            rows.append((device.group, 1, actual == expected, matches, len(expected), len(actual)))
            if actual != expected:
                print(f"{name} differs{' only in indexes' * matches}")
    columns = "set", "streams", "identical", "but for indexes", "offline detections", "live"
    print(pd.DataFrame(rows, columns=columns).groupby("set").sum().to_string())
    print(f"other streams with detections: {sorted(live.keys() - offline.keys())}")


def print_event_figures(
    data: Path, offline: dict[str, Detections], live: dict[str, Detections]
) -> None:
    """The event benchmarks' figures, from their own runs and from the timestamped detections."""
    scores = defaultdict(lambda: defaultdict(list))
    for task, template in (fridges, "tele/{}/SENSOR/ENERGY.Power"), (metrics, "nab/{}/value"):
        directory = data / task.DIRECTORY
        for name in task.list_recordings(directory):
            recording, stream = task.load_recording(directory, name), template.format(name)
            dates = pd.read_csv(directory / f"{name}.csv", index_col=0, parse_dates=True).index
            times = dates.as_unit("s").asi8
            runs = {"consecutive, no dates": task.run_streamdet(recording)}
            for label, detections in ("offline, dated", offline), ("monitor", live):
                events = [(x[0], int(times.searchsorted(x[1]))) for x in detections.get(stream, [])]
                undated = runs["consecutive, no dates"]
                runs[label] = undated | {"unmodified": events} if task is fridges else events
            for label, events in runs.items():
                scores[label][task].append(task.score_events(recording, events))
    for label, by_task in scores.items():
        alarm_count = sum(score["other_alarms"] for score in by_task[fridges])
        nab_score = metrics.compute_nab_score(by_task[metrics])
        print(f"{label}: NAB score {nab_score:.1f}; {alarm_count} other alarms on the fridges")
