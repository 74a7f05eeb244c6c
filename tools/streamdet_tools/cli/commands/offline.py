"""Commands that apply models and detectors to files."""

import logging
from collections.abc import Sequence
from pathlib import Path

import click

from streamdet_tools.cli.outputs import REPORT_SUFFIXES, check_outputs, check_report_path
from streamdet_tools.cli.printing import write_json, write_numbers, write_stdout
from streamdet_tools.cli.reading import FILE, MultiFileCommand, RecordingReader, add_reader_options

log = logging.getLogger(__name__)


@click.command()
@click.argument("model_file", type=FILE, metavar="MODEL")
@click.argument("file", type=FILE)
@add_reader_options
def score(model_file: Path, file: Path, reader: RecordingReader) -> None:
    """Print each sample's log-likelihood, in nats."""
    from streamdet.detection.loading import load_model

    check_outputs([model_file, file], uses_stdout=True)
    model = load_model(model_file)
    reader.match_training(model.record, model.record.get("rate"))
    stream = model.stream()
    for block in reader.read_blocks(file, model.channels):
        write_numbers(stream.update(block.samples))


@click.command()
@click.argument("detector_file", type=FILE, metavar="DETECTOR")
@click.argument("file", type=FILE)
@click.option("--stream", help="The stream's name in events. [default: the file's stem]")
@click.option("--plot", type=FILE, help=f"Plot the episodes and waveform: {REPORT_SUFFIXES}.")
@add_reader_options
def detect(
    detector_file: Path, file: Path, stream: str | None, plot: Path | None, reader: RecordingReader
) -> None:
    """Print a recording's events as JSON lines."""
    import msgspec

    from streamdet.detection.loading import load_detector
    from streamdet.timeseries.sampling.ordering import UnsortedRowsError
    from streamdet_tools.reports.timelines import Timeline

    check_report_path(plot)
    check_outputs([detector_file, file], {"the plot": plot}, uses_stdout=True)
    detector = load_detector(detector_file)
    reader.match_training(detector.record, detector.rate)
    name = click.format_filename(stream or file.stem)
    can_reread = str(file) != "-" and file.is_file()
    for in_memory in False, True:
        timeline = Timeline(detector, name) if plot else None
        detector_stream, pending = timeline or detector.stream(name), bytearray()
        try:
            for block in reader.read_blocks(file, detector.channels, in_memory=in_memory):
                pending += msgspec.json.Encoder().encode_lines(detector_stream.update(block))
                if block.times is None or not can_reread:  # Otherwise a later row may come first.
                    write_stdout(bytes(pending))
                    pending.clear()
            break
        except UnsortedRowsError:
            if not can_reread:
                raise
            log.info("%s: rows are out of order, so it is read again, into memory", file)
            pending.clear()
        finally:
            write_stdout(bytes(pending))
    detector_stream.warn_if_warming_up()
    if plot and timeline:
        from streamdet_tools.reports.detections import plot_timeline

        plot_timeline(timeline, rate=reader.rate).save(plot)


@click.command(cls=MultiFileCommand)
@click.argument("files", type=FILE, nargs=-1, required=True, metavar="FILE...")
@click.option("--enrolled", type=FILE, multiple=True, required=True, metavar="FILE...")
@add_reader_options
def verify(files: Sequence[Path], enrolled: Sequence[Path], reader: RecordingReader) -> None:
    """Test whether each recording matches the enrolled ones, as JSON lines."""
    from streamdet.errors import StreamdetError
    from streamdet_tools.verification import enroll

    check_outputs([*files, *enrolled], uses_stdout=True)
    reader.options["gaps"] = reader.options["gaps"] or "skip"  # A pen lift is not data loss.
    enrolment = enroll([reader.read_samples(path) for path in enrolled])
    for path in files:
        samples = reader.read_samples(path, enrolment.channels)
        try:
            similarity = enrolment.similarity(samples)
        except StreamdetError as error:
            raise StreamdetError(f"{path}: {error}") from None
        result = {
            "file": click.format_filename(path),
            "similarity": similarity,
            "threshold": enrolment.threshold,
            "accepted": similarity >= enrolment.threshold,
        }
        write_json(result)


COMMANDS = [score, detect, verify]
