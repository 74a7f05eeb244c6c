"""Measure the figures in docs/performance.md and docs/sensors.md.

`speed` stands for every section that times something, and `avx2` for the headline rows on that
target. Speeds are taken on one core, beside the peer in the same run. Run nothing else.

`events` runs the event benchmarks, `events.quick` a subset of each, and `events.TASK` one task.
"""

import argparse
import importlib
import os
import subprocess
import sys
from pathlib import Path

from events.tasks import TASK_NAMES

SPEED = ["learned", "filtering", "streaming", "kde_speed", "training", "offline", "commands"]
SPEED += ["reading", "decoding", "engine", "history", "latency", "brokered", "avx2"]
OTHERS = ["soak", "large_message", "accuracy", "kde_accuracy", "buried", "false_alarms"]
OTHERS += ["bearings", "missing_samples", "transforms", "field", "monitor", "events"]
EVENT_SECTIONS = ["events", *(f"events.{part}" for part in ("quick", *TASK_NAMES))]
HEADLINES = [
    "learned",
    "filtering.measure_headlines",
    "streaming.measure_chunks",
    "training.measure_headline",
    "kde_speed.measure_headline",
]
AVX2 = {  # for the peer too
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2,+lzcnt,+popcnt,+sse4.2,+f16c",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", default=["speed", *OTHERS], metavar="SECTION[.PART]")
    group = parser.add_argument_group("event benchmarks", f"TASK is one of {', '.join(TASK_NAMES)}")
    group.add_argument("--jobs", type=int, default=1, metavar="N", help="use N worker processes")
    group.add_argument(
        "--half",
        choices=["even", "odd", "both"],
        help="run only one half of each set, or report both halves beside the whole",
    )
    group.add_argument("--json", type=Path, metavar="FILE", help="save per-recording results")
    group.add_argument(
        "--reuse",
        type=Path,
        metavar="FILE",
        help="score the events that --json saved, and run streamdet only on other recordings",
    )
    arguments = parser.parse_args()
    event_sections = [name for name in arguments.sections if name.partition(".")[0] == "events"]
    if unknown := [name for name in event_sections if name not in EVENT_SECTIONS]:
        parser.error(f"unknown section {unknown[0]}; expected one of {', '.join(EVENT_SECTIONS)}")
    if arguments.jobs < 1:
        parser.error(f"--jobs must be at least 1; got {arguments.jobs}")
    if arguments.json and len(event_sections) != 1:
        parser.error(f"--json needs exactly one events section; got {len(event_sections)}")
    return arguments


def run_events(selection: str, arguments: argparse.Namespace) -> None:
    # Imported here, since NumPy must load after main has set the CPU affinity.
    from events.runner import run_benchmarks

    if not (data_directory := os.environ.get("STREAMDET_DATA")):
        print("set STREAMDET_DATA for the event benchmarks")
        return
    run_benchmarks(
        selection,
        Path(data_directory),
        job_count=arguments.jobs,
        half=arguments.half,
        output_path=arguments.json,
        reuse_path=arguments.reuse,
    )


def main() -> None:
    arguments = parse_arguments()
    sections = [
        section for name in arguments.sections for section in (SPEED if name == "speed" else [name])
    ]
    if set(sections) <= set(EVENT_SECTIONS):
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as on one core, so that results are the same
    else:
        cores = sorted(os.sched_getaffinity(0))
        os.environ.setdefault("SPARE_CORE", str(cores[-1]))
        os.sched_setaffinity(0, cores[:1])  # before NumPy and JAX size their thread pools
    for section in sections:
        print(f"\n== {section}", flush=True)
        module, _, part = section.partition(".")
        if section == "avx2":
            subprocess.run(
                [sys.executable, __file__, *HEADLINES], env=os.environ | AVX2, check=True
            )
        elif module == "events":
            run_events(part, arguments)
        else:
            getattr(importlib.import_module(module), part or "main")()


if __name__ == "__main__":
    main()
