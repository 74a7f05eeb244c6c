"""Commands that generate samples."""

from pathlib import Path
from typing import Any

import click

from streamdet_tools.cli.outputs import check_outputs
from streamdet_tools.cli.printing import write_numbers
from streamdet_tools.cli.reading import FILE, RecordingReader, add_reader_options

_COUNT = click.IntRange(1, 10**9)
_seed_option = click.option("--seed", type=click.IntRange(0), default=0, help="Random seed.")
_output_option = click.option(
    "-o", "--output", type=FILE, help="A .npy or text file. [default: standard output]"
)


@click.command()
@click.argument("signal", type=click.Choice(["double-scroll", "lorenz", "noise", "telegraph"]))
@click.option("-n", "--samples", "count", type=_COUNT, default=100_000, help="Sample count.")
@click.option("--snr", "snr_db", type=float, metavar="DB", help="Add noise of equal spectrum.")
@click.option("--memory", type=int, help="Telegraph wave's memory, in samples. [default: 4]")
@click.option("--like", type=FILE, help="Match this spectrum. [default: double-scroll's]")
@_seed_option
@add_reader_options
@_output_option
def simulate(
    output: Path | None, like: Path | None, reader: RecordingReader, **options: Any
) -> None:
    """Simulate a chaotic signal, coloured noise, or a random telegraph wave."""
    from streamdet_tools.simulation import simulators

    check_outputs([like], {"the output": output}, uses_stdout=not output)
    if like is None:
        return write_numbers(simulators.simulate(**options), output)
    if options["signal"] != "noise" or {options["snr_db"], options["memory"]} != {None}:
        raise click.UsageError("--like requires the signal `noise`, and no --snr or --memory")
    reference = reader.read_samples(like)
    write_numbers(
        simulators.simulate_matched_noise(reference, options["count"], seed=options["seed"]), output
    )


@click.command()
@click.argument("model_file", type=FILE, metavar="MODEL")
@click.option(
    "--show",
    type=click.Choice(["draws", "most-likely", "density", "entropy-rate"]),
    default="draws",
    help="A random path, each step's mode, the next sample's density, or nats per sample.",
)
@click.option("-n", "--samples", "count", type=_COUNT, help="[default: 1,000; entropy 100,000]")
@click.option("--past", type=FILE, help="A recording to continue.")
@click.option("--given", type=FILE, help="The new samples' side-information channels only.")
@click.option("--between", type=(float, float), metavar="LOW HIGH", help="The density's range.")
@_seed_option
@add_reader_options
@_output_option
def sample(
    model_file: Path,
    show: str,
    count: int | None,
    past: Path | None,
    given: Path | None,
    between: tuple[float, float] | None,
    seed: int,
    reader: RecordingReader,
    output: Path | None,
) -> None:
    """Draw samples from a model, or print its predictions."""
    import numpy as np

    from streamdet.detection.loading import load_model

    check_outputs([model_file, past, given], {"the output": output}, uses_stdout=not output)
    if past and show == "entropy-rate":
        raise click.UsageError("the entropy rate does not depend on --past")
    if between and not np.isfinite(between).all():
        raise click.UsageError("--between needs two finite numbers")
    model = load_model(model_file)
    reader.match_training(model.record, model.record.get("rate"))
    stream = model.stream()
    if past:
        stream.update(reader.read_samples(past, model.channels))
    side_reader = reader.copy_without_columns()
    side_information = side_reader.read_samples(given)[:count] if given else None
    step_count = count or (1000 if side_information is None else len(side_information))
    if show == "draws":
        values = stream.sample(step_count, seed, given=side_information)
    elif show == "most-likely":
        values = stream.most_likely(step_count, given=side_information)
    elif show == "entropy-rate":
        draw_count = (count or 100_000) if side_information is None else len(side_information)
        values = np.array([model.entropy_rate(draw_count, seed, given=side_information)])
    elif len(model.scored) > 1:
        raise click.UsageError("--show density needs one scored channel; in Python, use predict")
    else:
        mixture = stream.predict(given=None if side_information is None else side_information[:1])
        low, high = between or mixture.extent()[:, 0]
        grid = np.linspace(low, high, count or 1000)
        values = np.column_stack([grid, mixture.density(grid)])
    write_numbers(values, output)


COMMANDS = [simulate, sample]
