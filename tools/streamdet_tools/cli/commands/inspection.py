"""The command that describes a model or detector file."""

from pathlib import Path

import click

from streamdet_tools.cli.outputs import check_outputs
from streamdet_tools.cli.printing import write_json
from streamdet_tools.cli.reading import FILE


@click.command()
@click.argument("file", type=FILE)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def inspect(file: Path, as_json: bool) -> None:
    """Describe a model or a detector."""
    from streamdet_tools.reports import descriptions, summaries

    check_outputs([file], uses_stdout=True)
    if as_json:
        write_json(summaries.summarise_subject(file))
    else:
        click.echo(descriptions.describe(file))


COMMANDS = [inspect]
