"""Validate a command's output paths before it starts work."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import click

from streamdet_tools.cli.sidecar_files import find_companion_files

REPORT_SUFFIXES = ".png, .svg, .pdf or .html"


def check_report_path(path: Path | None, *, allow_html: bool = True) -> None:
    """Raise StreamdetError for an unknown suffix or an unwritable path."""
    if path is not None:
        from streamdet_tools.reports import formats

        formats.validate_path(path, formats.SUFFIXES if allow_html else formats.IMAGE_SUFFIXES)


def check_outputs(
    inputs: Iterable[Path | None],
    outputs: Mapping[str, Path | None] | None = None,
    *,
    uses_stdout: bool = False,
) -> None:
    """Refuse an output that has no directory, or that would overwrite an input or another output.

    `outputs` maps a description, such as "the model", to a path. None is an option not given.
    """
    from streamdet.overwrites import STANDARD_OUTPUT, FileUse, check_overwrites

    written = [FileUse(name, path) for name, path in (outputs or {}).items() if path]
    for output in written:
        if not output.path.absolute().parent.is_dir():
            cause = f"there is no directory {output.path.parent}"
            raise click.UsageError(f"cannot write {output.path}: {cause}")
    if uses_stdout:
        written.append(STANDARD_OUTPUT)
    check_overwrites(written, (FileUse(*use) for use in _list_input_files(inputs)))


def _list_input_files(inputs: Iterable[Path | None]) -> Iterator[tuple[str, Path]]:
    for path in filter(None, inputs):
        for companion in find_companion_files(path):
            yield f"a file of the recording {path}", companion
        yield "the input", path
        if str(path) == "-":
            yield "standard input", Path("/dev/stdin")
