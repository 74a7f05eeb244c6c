"""Run the tasks, print their figures, and save the per-recording results."""

import importlib
import json
import logging
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from .figures import format_table
from .tasks import TASK_NAMES

type Result = dict[str, Any]  # of one recording

HALVES = ("even", "odd")


def run_benchmarks(
    selection: str,
    data_directory: Path,
    *,
    job_count: int = 1,
    half: str | None = None,
    output_path: Path | None = None,
    reuse_path: Path | None = None,
) -> None:
    """Run the tasks in `selection`: a task's name, "quick", or "" for all of them.

    `half` is "even" or "odd" to run only that half of each set, or "both" to report each half too.
    `reuse_path` is an earlier `output_path`, whose events are scored in place of new ones.
    """
    saved = json.loads(reuse_path.read_text()) if reuse_path else {}
    results_by_task = {}
    for task_name in [selection] if selection in TASK_NAMES else TASK_NAMES:
        task = import_task(task_name)
        all_names = task.list_recordings(data_directory / task.DIRECTORY)
        if not all_names:
            raise FileNotFoundError(f"no recordings in {data_directory / task.DIRECTORY}")
        half_by_name = {name: HALVES[index % 2] for index, name in enumerate(all_names)}
        names = task.select_quick(all_names) if selection == "quick" else all_names
        names = [name for name in names if half not in HALVES or half_by_name[name] == half]
        evaluate = partial(evaluate_recording, task_name, data_directory)
        saved_results = [saved.get(task_name, {}).get(name) for name in names]
        if job_count == 1:
            evaluated = list(map(evaluate, names, saved_results, strict=True))
        else:
            with ProcessPoolExecutor(job_count) as executor:
                evaluated = list(executor.map(evaluate, names, saved_results))
        results = results_by_task[task_name] = {
            name: {"half": half_by_name[name]} | result
            for name, result in zip(names, evaluated, strict=True)
        }
        print(f"\n{task_name}; the baseline is {task.BASELINE}")
        print_figures(task, half if half in HALVES else "all", list(results.values()))
        for subset in HALVES if half == "both" else ():
            print_figures(task, subset, [r for r in results.values() if r["half"] == subset])
        if output_path:
            output_path.write_text(json.dumps(results_by_task) + "\n")


def import_task(task_name: str) -> ModuleType:
    return importlib.import_module(f".tasks.{task_name}", __package__)


def evaluate_recording(
    task_name: str, data_directory: Path, name: str, saved_result: Result | None
) -> Result:
    """Return both methods' events and scores, and streamdet's CPU time."""
    task = import_task(task_name)
    recording = task.load_recording(data_directory / task.DIRECTORY, name)
    if saved_result:
        events, cpu_seconds = saved_result["streamdet"]["events"], saved_result["cpu_seconds"]
    else:
        start_time = time.process_time()
        events = run_without_warnings(task, recording)
        cpu_seconds = time.process_time() - start_time
    events_by_method = {"streamdet": events, "baseline": task.run_baseline(recording)}
    return {"cpu_seconds": cpu_seconds} | {
        method: {"score": task.score_events(recording, events), "events": events}
        for method, events in events_by_method.items()
    }


def run_without_warnings(task: ModuleType, recording: object) -> object:
    """Run streamdet without its advice on short or incomplete data, which would fill the output."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return task.run_streamdet(recording)
    finally:
        logging.disable(logging.NOTSET)


def print_figures(task: ModuleType, subset: str, results: list[Result]) -> None:
    cpu_seconds = sum(result["cpu_seconds"] for result in results)
    scores = ([r[method]["score"] for r in results] for method in ("streamdet", "baseline"))
    print(f" {subset}: {len(results)} recording(s), {cpu_seconds:.0f} s of CPU time in streamdet")
    print(format_table(task.FIGURES, *scores), flush=True)
