"""A 1 GB CSV through `streamdet detect`: its peak memory, and its CPU time beside pandas alone."""

import os
import resource
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from streamdet import AR, Detector
from streamdet_tools import fit
from timing import measure_process

SIZE = int(os.environ.get("READING_BYTES", 10**9))
REPEAT_COUNT = int(os.environ.get("READING_REPEATS", 3))
ROWS = 10**5
PANDAS_SCRIPT = "import sys, pandas\nfor _ in pandas.read_csv(sys.argv[1], chunksize=2**18): pass"
# The channel count, and the format of the timestamps up to their hour.
CASES = {
    "milliseconds, 1 channel": (1, None),
    "milliseconds, 8 channels": (8, None),
    "ISO dates, 1 channel": (1, "%F %H"),
    "day-first dates, 1 channel": (1, "%d.%m.%Y %H"),
    "US dates without zero padding, 1 channel": (1, "%-m/%-d/%Y %-H"),
}


def draw_samples(coefficient: float, channels: int) -> np.ndarray:
    model = AR(intercept=0, coefficients=[coefficient], variance=1)
    return np.column_stack([model.sample(ROWS, seed=k) for k in range(channels)])


def write_csv(path: Path, signal: np.ndarray, size: int, date_format: str | None) -> None:
    """Write at least `size` bytes: timestamps in milliseconds, and `signal` repeated."""
    names = ["time" if date_format else "time (ms)", *(f"ch{k}" for k in range(signal.shape[1]))]
    # Each repeat spans 100 seconds or, with dates, one hour.
    times = pd.to_datetime(36 * np.arange(len(signal)), unit="ms").strftime("@:%M:%S.%f").str[:-3]
    rows = pd.DataFrame(signal, times if date_format else [f"@{n:05d}" for n in range(len(signal))])
    text, repeat = rows.to_csv(header=False, float_format="%.6f"), 0
    with path.open("w") as file:
        file.write(",".join(names) + "\n")
        while not repeat or file.tell() < size:
            hour = pd.Timestamp("2026-01-01") + pd.Timedelta(repeat := repeat + 1, "h")
            file.write(
                text.replace("@", hour.strftime(date_format) if date_format else str(repeat))
            )


def measure_cpu_time(*arguments: object) -> tuple[float, float]:
    """Return a process's user and system seconds, and its peak memory in MB."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    _, memory = measure_process(*arguments)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, memory


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        recording, detector = Path(directory, "big.csv"), Path(directory, "pump.detector")
        detect = "-m", "streamdet_tools", "detect", detector, recording
        for name, (channels, date_format) in CASES.items():
            signal, other = draw_samples(0.8, channels), draw_samples(-0.8, channels)
            background, target = (fit(x, kind="ar", order=2) for x in (signal, other))
            Detector(background=background, targets={"rough": target}, threshold=40).save(detector)
            write_csv(recording, signal[:1000], 1, date_format)
            startup_time, _ = min(measure_cpu_time(*detect) for _ in range(2))
            print(f"{name}, 1,000 rows: detect {startup_time:.2f} s")
            write_csv(recording, signal, SIZE, date_format)
            ours, peers = zip(
                *(
                    (measure_cpu_time(*detect), measure_cpu_time("-c", PANDAS_SCRIPT, recording))
                    for _ in range(REPEAT_COUNT)
                ),
                strict=True,
            )
            (seconds, memory), (peer, _) = min(ours), min(peers)
            print(
                f"  {recording.stat().st_size / 1e9:.2f} GB: detect {seconds:.1f} s in "
                f"{memory:.0f} MB, pandas {peer:.1f} s, {peer / seconds:.2f}×",
                flush=True,
            )
