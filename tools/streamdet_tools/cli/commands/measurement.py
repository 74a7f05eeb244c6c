"""Commands that measure detectors, models and recordings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from streamdet_tools.cli.outputs import check_outputs, check_report_path
from streamdet_tools.cli.printing import write_json
from streamdet_tools.cli.reading import (
    FILE,
    MultiFileCommand,
    RecordingReader,
    add_label_options,
    add_reader_options,
    add_recordings_option,
)

_MATCHING_OPTIONS = "early", "late", "one_to_one"
_TRIAL_OPTIONS = (
    "normal",
    "target",
    "length",
    "snr_db",
    "equal_power",
    "false_alarms",
    "label",
    "delay",
    "plot",
)


@click.command(cls=MultiFileCommand)
@click.argument("detector_file", type=FILE, metavar="DETECTOR")
@click.argument("file", type=FILE, required=False)
@add_label_options
@click.option("--early", metavar="N", default="0", help="An alarm may precede its label by this.")
@click.option("--late", metavar="N", default="0", help="An alarm may follow its label by this.")
@click.option("--one-to-one", is_flag=True, help="Count further alarms in one label as false.")
@add_recordings_option("--normal")
@add_recordings_option("--target")
@click.option("--length", type=click.IntRange(1), default=500, help="Samples per trial.")
@click.option(
    "--snr",
    "snr_db",
    type=float,
    multiple=True,
    metavar="DB",
    help="Mix the target in at this SNR.",
)
@click.option("--equal-power", is_flag=True, help="Scale the mixture to the normal power.")
@click.option("--false-alarms", default=0.01, help="False-alarm probability per trial.")
@click.option("--label", metavar="NAME", help="The target to test. [default: most likely]")
@click.option("--delay/--no-delay", default=True, help="Measure delay against threshold (slower).")
@click.option("--plot", type=FILE, help="Plot the results: .png, .svg or .pdf.")
@add_reader_options
def evaluate(
    detector_file: Path,
    file: Path | None,
    labels: Sequence[Path],
    label_units: str | None,
    normal: Sequence[Path],
    target: Sequence[Path],
    plot: Path | None,
    reader: RecordingReader,
    **options: Any,
) -> None:
    """Measure a detector on recordings that it was not trained on, as JSON.

    With FILE and its labels: event precision and recall, delays, false alarms per day and time in
    alarm. With --normal and --target: the ROC, detection rate against SNR, and delay.
    """
    _check_evaluation_mode(file)
    matching = {name: options.pop(name) for name in _MATCHING_OPTIONS}
    if file:
        check_outputs([detector_file, file, *labels], uses_stdout=True)
        return _print_event_scores(detector_file, file, labels, label_units, reader, matching)

    from streamdet.detection.loading import load_detector
    from streamdet_tools import evaluation

    check_report_path(plot, allow_html=False)
    check_outputs([detector_file, *normal, *target], {"the plot": plot}, uses_stdout=True)
    detector = load_detector(detector_file)
    reader.match_training(detector.record, detector.rate)
    classes = (
        [reader.read_samples(path, detector.channels) for path in paths]
        for paths in (normal, target)
    )
    result = evaluation.evaluate(detector, *classes, **options)
    write_json(result, indent=2)
    if plot:
        from streamdet_tools.evaluation import plots

        title = ": ".join(filter(None, [detector_file.name, options["label"]]))
        plots.plot(result, click.format_filename(title)).savefig(plot)


def _check_evaluation_mode(file: Path | None) -> None:
    """Refuse the options of the other kind of evaluation, which would be ignored."""
    context = click.get_current_context()
    given = {
        parameter.name: parameter.opts[0]
        for parameter in context.command.params
        if context.get_parameter_source(parameter.name or "") is ParameterSource.COMMANDLINE
    }
    is_complete = (
        {"labels", "label_column"} & given.keys() if file else {"normal", "target"} <= given.keys()
    )
    if not is_complete:
        raise click.UsageError(
            "give FILE with --labels or --label-column, or --normal and --target"
        )
    for name in _TRIAL_OPTIONS if file else (*_MATCHING_OPTIONS, "labels", "label_column"):
        if name in given:
            raise click.UsageError(
                f"{given[name]} does not apply {'with' if file else 'without'} FILE"
            )


def _print_event_scores(
    detector_file: Path,
    file: Path,
    labels: Sequence[Path],
    label_units: str | None,
    reader: RecordingReader,
    matching: dict[str, Any],
) -> None:
    from streamdet.detection.loading import load_detector
    from streamdet_tools.evaluation.events import evaluate_events

    detector = load_detector(detector_file)
    reader.match_training(detector.record, detector.rate)
    recording = reader.read_recording(file, detector.channels)
    (intervals,) = reader.read_labels(labels, label_units, [file], [recording])
    scores = evaluate_events(detector.detect(recording), intervals, recording, **matching)
    write_json(scores, indent=2)


@click.command(cls=MultiFileCommand)
@click.argument("files", type=FILE, nargs=-1, metavar="[FILE...]")
@click.option("--against", type=FILE, multiple=True, metavar="FILE...", help="Compare spectra.")
@click.option("--model", "model_file", type=FILE, help="Add this model's cross-entropy.")
@click.option("--flow", metavar="double-scroll|lorenz", help="Add this system's KS entropy.")
@add_reader_options
def bounds(
    files: Sequence[Path],
    against: Sequence[Path],
    model_file: Path | None,
    flow: str | None,
    reader: RecordingReader,
) -> None:
    """Print entropy bounds for linear models and for any model, as JSON."""
    from streamdet.detection.loading import load_model
    from streamdet_tools import bounds

    if not files and (against or model_file or not flow):
        raise click.UsageError("give a FILE; only --flow needs none")
    check_outputs([*files, *against, model_file], uses_stdout=True)
    model = load_model(model_file) if model_file else None
    if model:
        reader.match_training(model.record, model.record.get("rate"))
    recordings = [reader.read_samples(path, model.channels if model else None) for path in files]
    result: dict[str, object] = {}
    if recordings:
        channels = recordings[0].shape[1]
        result["linear"] = bounds.convert_entropy(bounds.linear_bound(recordings), channels)
    if model:
        cross_entropy = bounds.cross_entropy(model, recordings)
        result["model"] = bounds.convert_entropy(cross_entropy, len(model.scored))
    if against:
        references = [reader.read_samples(path, channels) for path in against]
        result["relative_entropy"] = bounds.relative_entropy(recordings, references)
    if flow:
        exponents = bounds.lyapunov_exponents(flow)
        result["ks"] = bounds.convert_entropy(bounds.ks_entropy(exponents))
        result["lyapunov_exponents"] = exponents.tolist()
    write_json(result, indent=2)


@click.command()
@click.option("--paper", type=click.Choice(["fraser", "ihler"]), help="[default: both]")
@click.option(
    "--data",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIRECTORY",
    help="Public recordings. Without it, the results that need them are skipped.",
)
@click.option("--quick", is_flag=True, help="Use few samples, as a smoke test.")
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    metavar="DIRECTORY",
)
def reproduce(paper: str | None, data: Path | None, quick: bool, output: Path) -> None:
    """Reproduce the papers' tables and figures, with the published values."""
    # The names are fixed, so only a link can make a result the same file as another.
    results = [*output.glob("results.*"), *output.glob("*.png")]
    recordings = data.glob("*/**/*.txt", case_sensitive=False) if data else ()
    check_outputs(recordings, {f"the result {path.name}": path for path in results})

    from streamdet_tools.reproduction import exhibits, writing

    papers = [paper] if paper else ["fraser", "ihler"]
    writing.write_exhibits(
        writing.build_exhibits(papers, exhibits.ExhibitOptions(quick, data)), output, quick=quick
    )


COMMANDS = [evaluate, bounds, reproduce]
