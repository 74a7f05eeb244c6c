"""Each command's time from launch to exit, with a warm cache, on CSV files.

`detect` and `score` are compared with baseline.py. The others have no peer, and are compared with
a Python process that only imports pandas and SciPy.
"""

import pandas as pd

import harness
from timing import format_growth, measure_process, print_comparison

SIZES = 100_000, 1_000_000
COMMAND_LINES = [
    "detect {detector} {file}",
    "score {model} {file}",
    "detect {detector} {file} --plot {out}.png",
    "train {file} --kind ar --order 10 -o {out}",
    "learn --normal {file} -o {out}",
    "calibrate {detector} --normal {file} -o {out}",
    "sample {model} -n {size}",
]


def time_best(*arguments: object) -> tuple[float, float]:
    return min(measure_process(*arguments) for _ in range(2))


def main() -> None:
    paths = {name: harness.TEMPORARY_DIRECTORY / name for name in ("detector", "model", "out")}
    harness.get_detector().save(paths["detector"])
    harness.get_detector().models[1].save(paths["model"])
    files = {size: harness.TEMPORARY_DIRECTORY / f"{size}.csv" for size in (2000, *SIZES)}
    for size, path in files.items():
        pd.DataFrame({"a": harness.get_noise()[:size]}).to_csv(path, index=False)

    def time_command(line: str, size: int) -> tuple[float, float]:
        arguments = [word.format(file=files[size], size=size, **paths) for word in line.split()]
        return time_best("-m", "streamdet_tools", *arguments)

    print_comparison(
        "--help, beside importing click",
        time_command("--help", 2000)[0],
        time_best("-c", "import click")[0],
        "ms",
    )
    import_time, _ = time_best("-c", "import pandas, scipy.signal")
    print_comparison("inspect", time_command("inspect {detector}", 2000)[0], import_time, "ms")
    small_peer, large_peer = (
        time_best(*harness.make_baseline_command(files[size])[1:])[0] for size in (2000, SIZES[0])
    )
    print_comparison("detect, 2,000", time_command(COMMAND_LINES[0], 2000)[0], small_peer, "ms")
    for line in COMMAND_LINES:
        (elapsed, memory), (scaled_time, scaled_memory) = (time_command(line, n) for n in SIZES)
        name = line.split()[0] + " --plot" * ("--plot" in line)
        peer = large_peer if line in COMMAND_LINES[:2] else import_time
        growth = format_growth(scaled_time / elapsed, memory, scaled_memory)
        print_comparison(f"{name}, {SIZES[0]:,}", elapsed, peer, "ms", growth)
