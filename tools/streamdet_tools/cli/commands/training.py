"""Commands that create models and detectors."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from streamdet_tools.cli.outputs import REPORT_SUFFIXES, check_outputs, check_report_path
from streamdet_tools.cli.printing import add_verbose_option, collect_warnings
from streamdet_tools.cli.reading import (
    FILE,
    MultiFileCommand,
    RecordingReader,
    add_label_options,
    add_reader_options,
    add_recordings_option,
    combine_options,
    list_recordings,
)

if TYPE_CHECKING:
    from streamdet.timeseries.recording import Recording

log = logging.getLogger(__name__)

_COUNT = click.IntRange(0)
_MAX_LISTED_NAMES = 8


_model_options = combine_options(
    click.option("--kind", metavar="ar|hfhmm|kde", help="Or a plugin's kind. [default: auto]"),
    click.option("--states", type=_COUNT, help="HFHMM: hidden states."),
    click.option("--order", type=_COUNT, help="AR, HFHMM: past samples in each prediction."),
    click.option("--history", type=_COUNT, help="KDE: past samples in each prediction."),
    click.option("--statistics", type=_COUNT, help="KDE: learned statistics of the past."),
    click.option("--layers", type=_COUNT, help="KDE: layers in each statistic's network."),
    click.option("--examples", type=_COUNT, help="KDE: maximum number of stored examples."),
    click.option(
        "--bandwidth", metavar="variable|per-dimension|global", help="KDE: bandwidth type."
    ),
    click.option("--objective", metavar="leave-one-out|ise", help="KDE: training objective."),
    click.option("--coordinates", metavar="level,difference,time", help="KDE: any of these."),
    click.option("--given", multiple=True, help="KDE: a channel that is side information."),
    click.option("--given-as", metavar="appended|input", help="KDE: how --given channels enter."),
    click.option("--seed", type=_COUNT, default=0, help="Random seed."),
)
_threshold_options = combine_options(
    click.option(
        "--false-alarm-every",
        metavar="N",
        help="Mean interval: samples, 8h, 30d. [default: 30d, or 1e9]",
    ),
    click.option(
        "--costs",
        type=(float, float),
        metavar="FALSE MISS",
        help="Use the Bayes threshold for these costs.",
    ),
    click.option("--prior", type=float, help="With --costs: a target's prior probability."),
    click.option("--threshold", type=float, metavar="NATS", help="Set the threshold directly."),
)
_target_option = click.option(
    "--target",
    multiple=True,
    metavar="NAME=FILE",
    help="A condition to detect. FILE may be a directory.",
)
_equal_power_option = click.option(
    "--equal-power", is_flag=True, help="Scale the mixture to the noise power."
)


def _resolve_options(
    options: dict[str, Any], reader: RecordingReader, channels: int
) -> dict[str, Any]:
    """Drop the unset options, and resolve --given to channel indices."""
    from streamdet.timeseries.columns import resolve_columns

    options["given"] = (
        resolve_columns(options["given"], reader.column_names, channels, "--given") or None
    )
    return {name: value for name, value in options.items() if value is not None}


def _describe_recordings(recordings: Sequence[Recording]) -> str:
    """Such as "1,440 samples (1 d) of 'flow', 'head', from 2026-05-04 08:00:00"."""
    from datetime import UTC, datetime

    from streamdet_tools.durations import describe_duration

    first = recordings[0]
    text = describe_duration(sum(map(len, recordings)), first.rate)
    if first.names and len(first.names) <= _MAX_LISTED_NAMES:
        text += f" of {', '.join(map(repr, first.names))}"
    elif (channel_count := first.samples.shape[1]) > 1:
        text += f" of {channel_count} channels"
    if len(recordings) > 1:
        return f"{text}, in {len(recordings)} recordings"
    if first.start_time is not None:
        text += f", from {datetime.fromtimestamp(first.start_time, first.time_zone or UTC):%F %X}"
    return text


def _parse_targets(pairs: Sequence[str]) -> dict[str, list[Path]]:
    files: dict[str, list[Path]] = {}
    for pair in pairs:
        name, _, text = pair.partition("=")
        if not name or not text:
            raise click.UsageError(f"--target takes NAME=FILE or NAME=DIRECTORY; got {pair!r}")
        path = Path(os.path.expanduser(text))  # noqa: PTH111 (it never raises)
        files.setdefault(name, []).extend(list_recordings([path]))
    return files


@click.command(cls=MultiFileCommand)
@add_recordings_option("--normal")
@_target_option
@add_label_options
@_threshold_options
@click.option(
    "--rule",
    metavar="cusum|typicality|window",
    help="Or a plugin's rule, as NAME:key=value. [default: cusum or brief, if there are targets]",
)
@click.option("--window", metavar="N", help="Window length of the window rule.")
@click.option("--hold-off", metavar="N", help="Fixed episode length, for short, repeated events.")
@click.option("--min-duration", metavar="N", help="Least time for which an episode stays open.")
@click.option("--warm-up", metavar="N", help="Time for each stream to learn its own baseline.")
@click.option("--channels", type=_COUNT, help="Channel count, if there is no recording.")
@click.option(
    "--state-bytes", type=_COUNT, help="Most state for each stream, if there is no recording."
)
@click.option(
    "--multiscale/--no-multiscale",
    default=True,
    help="Detect anything atypical, at any time scale.",
)
@click.option("--faint/--no-faint", default=True, help="Also detect each target at lower SNRs.")
@click.option(
    "--follow-drift/--no-follow-drift", default=True, help="Compensate gain and level drift."
)
@click.option(
    "--valid-range",
    type=(float, float),
    multiple=True,
    metavar="LOW HIGH",
    callback=lambda context, option, ranges: ranges or None,
    help="Treat other values as missing. Give it once, or once for each channel.",
)
@click.option("--run-signal", metavar="COLUMN", help="Detect only while this channel is positive.")
@click.option(
    "--min-level",
    type=float,
    help="Detect only from this level up: of the run signal, of readings, or of a waveform's RMS.",
)
@click.option("--transition-time", metavar="N", help="Time that the machine takes to run up.")
@click.option(
    "--envelope",
    type=(float, float),
    metavar="LOW HIGH",
    help="Use the amplitude envelope of this band, in Hz.",
)
@click.option(
    "--decimate", type=_COUNT, metavar="N", help="Low-pass filter, and keep one sample in N."
)
@click.option(
    "--feature", "features", multiple=True, metavar="NAME", help="Add a plugin's feature."
)
@click.option(
    "--snr",
    type=float,
    multiple=True,
    metavar="DB",
    help="Detect clean targets in the normal noise at this SNR. Repeat it for a range.",
)
@_equal_power_option
@_model_options
@add_reader_options
@add_verbose_option
@click.option("--report", type=FILE, help=f"Write a training report: {REPORT_SUFFIXES}.")
@click.option("-o", "--output", type=FILE, required=True, metavar="DETECTOR")
def learn(
    normal: Sequence[Path],
    target: Sequence[str],
    labels: Sequence[Path],
    label_units: str | None,
    snr: Sequence[float],
    reader: RecordingReader,
    report: Path | None,
    output: Path,
    **options: Any,
) -> None:
    """Train a detector on recordings of normal operation and, optionally, of targets.

    With no recording, each stream learns from its own past. The model options apply to every
    model, except that the background for HFHMM targets is selected automatically.
    """
    files = _parse_targets(target)
    inputs = [*normal, *labels, *(path for paths in files.values() for path in paths)]
    check_report_path(report)
    check_outputs(inputs, {"the detector": output, "the report": report})

    from streamdet_tools.learning import learner

    warnings = click.get_current_context().with_resource(collect_warnings())
    recordings = [reader.read_recording(path) for path in normal]
    targets = {
        name: [reader.read_recording(path) for path in paths] for name, paths in files.items()
    }
    intervals = reader.read_labels(labels, label_units, normal, recordings)
    for name, parts in {"normal": recordings, **targets}.items():
        if parts:
            log.info("%s: %s", name, _describe_recordings(parts))
    detector = learner.learn(
        recordings or None,
        targets,
        labels=intervals,
        snr_db=(min(snr), max(snr)) if snr else None,
        rate=reader.rate,
        **_resolve_options(options, reader, recordings[0].samples.shape[1] if recordings else 1),
    )
    detector.record |= reader.describe_columns()
    detector.save(output)
    log.info("wrote %s", output)
    if report:
        from streamdet_tools.reports import training_report

        detector.name = output.stem
        names = [path.name for path in (*normal, *labels)]
        names += [f"{path.name} ({name})" for name, paths in files.items() for path in paths]
        training_report.report(
            detector, recordings or None, targets, labels=intervals, names=names, warnings=warnings
        ).save(report)


@click.command(cls=MultiFileCommand)
@click.argument("detector_file", type=FILE, metavar="DETECTOR")
@add_recordings_option("--normal", required=True)
@add_label_options
@_threshold_options
@add_reader_options
@add_verbose_option
@click.option("-o", "--output", type=FILE, required=True, metavar="DETECTOR")
def calibrate(
    detector_file: Path,
    normal: Sequence[Path],
    labels: Sequence[Path],
    label_units: str | None,
    reader: RecordingReader,
    output: Path,
    **goal: Any,
) -> None:
    """Recalibrate a detector's thresholds on normal data that it was not trained on.

    The false-alarm goal is unchanged unless one is given. Labelled intervals are excluded.
    """
    from streamdet.detection.loading import load_detector
    from streamdet_tools import calibration

    # `output` may be `detector_file`, which is replaced atomically and keeps its models.
    check_outputs([*normal, *labels], {"the detector": output})
    detector = load_detector(detector_file)
    reader.match_training(detector.record, detector.rate)
    recordings = [reader.read_recording(path, detector.channels) for path in normal]
    intervals = reader.read_labels(labels, label_units, normal, recordings)
    calibration.calibrate(detector, recordings, labels=intervals, rate=reader.rate, **goal).save(
        output
    )


@click.command(cls=MultiFileCommand)
@click.argument("detector_file", type=FILE, metavar="DETECTOR")
@add_recordings_option("--normal")
@_target_option
@add_reader_options
@click.option("-o", "--output", type=FILE, required=True, metavar="DETECTOR")
def update(
    detector_file: Path,
    normal: Sequence[Path],
    target: Sequence[str],
    reader: RecordingReader,
    output: Path,
) -> None:
    """Accept recorded changes as normal, or name them, without the original recordings.

    A recording may have normal samples around the change.
    """
    from streamdet.detection.loading import load_detector
    from streamdet_tools.modes.updating import update_detector

    files = _parse_targets(target)
    check_outputs(
        [*normal, *(x for paths in files.values() for x in paths)], {"the detector": output}
    )
    detector = load_detector(detector_file)
    reader.match_training(detector.record, detector.rate)
    recordings, *examples = (
        [reader.read_recording(path, detector.channels) for path in paths]
        for paths in (normal, *files.values())
    )
    targets = dict(zip(files, examples, strict=True))
    update_detector(detector, normal=recordings or None, targets=targets).save(output)


@click.command()
@click.argument("files", type=FILE, nargs=-1, required=True)
@_model_options
@add_reader_options
@click.option("-o", "--output", type=FILE, required=True, metavar="MODEL")
def train(files: Sequence[Path], reader: RecordingReader, output: Path, **options: Any) -> None:
    """Fit one model to recordings."""
    from streamdet_tools.training.fitting import fit

    check_outputs(files, {"the model": output})
    recordings = [reader.read_samples(path) for path in files]
    model = fit(recordings, **_resolve_options(options, reader, recordings[0].shape[1]))
    model.record |= reader.describe_columns() | {"rate": reader.rate}
    model.save(output)
    log.info("%s: %r %s", output, model, model.record.get("choice", ""))


@click.command()
@click.argument("signal", type=FILE)
@click.argument("noise", type=FILE)
@click.option("--snr", "snr_db", type=float, metavar="DB")
@_equal_power_option
@click.option("--weights", type=(float, float), metavar="A B", help="Model A × SIGNAL + B × NOISE.")
@click.option("--order", type=_COUNT, help="[default: the models' order, and at least 10]")
@click.option("-o", "--output", type=FILE, required=True, metavar="MODEL")
def compose(signal: Path, noise: Path, output: Path, **options: Any) -> None:
    """Build the model of the sum of two AR models or HFHMMs."""
    from streamdet.detection.loading import load_model
    from streamdet_tools.training import composition

    check_outputs([signal, noise], {"the model": output})
    model = composition.compose(load_model(signal), load_model(noise), **options)
    model.save(output)
    log.info("%s: %r", output, model)


COMMANDS = [learn, calibrate, update, train, compose]
