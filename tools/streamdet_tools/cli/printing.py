"""Writes the commands' results, to standard output or to a file."""

import errno
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

_LINES_PER_WRITE = 2**16


def _set_log_level(context: click.Context, parameter: click.Parameter, is_verbose: bool) -> None:
    if is_verbose:
        logging.getLogger("streamdet_tools").setLevel(logging.DEBUG)


add_verbose_option = click.option(
    "-v",
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=_set_log_level,
    help="Also log the models and the thresholds.",
)


class _WarningCollector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """The list grows by each warning that is logged."""
    logging.getLogger().addHandler(collector := _WarningCollector())
    try:
        yield collector.messages
    finally:
        logging.getLogger().removeHandler(collector)


def write_stdout(content: bytes) -> None:
    """Write all of `content` or raise OSError.

    click.echo drops it silently if standard output is closed, and drops the rest of a partial
    write under PYTHONUNBUFFERED.
    """
    if sys.stdout is None:
        raise OSError(errno.EBADF, "standard output is closed")
    remaining = memoryview(content)
    while remaining:
        remaining = remaining[sys.stdout.buffer.write(remaining) :]
    sys.stdout.buffer.flush()


def write_json(value: object, *, indent: int = -1) -> None:
    """Write `value` to standard output: as one line, unless `indent` is positive."""
    import msgspec

    write_stdout(msgspec.json.format(msgspec.json.encode(value), indent=indent) + b"\n")


def write_numbers(values: Any, output: Path | None = None) -> None:
    """Write a .npy file, or text with one sample per line at round-trip precision."""
    import numpy as np

    if output is None:
        return _write_text(values, write_stdout)
    try:
        with output.open("wb") as file:
            if output.suffix.lower() == ".npy":
                np.save(file, values)
            else:
                _write_text(values, file.write)
    except OSError as error:
        raise click.UsageError(f"cannot write {output}: {error.strerror}") from None


def _write_text(values: Any, write: Callable[[bytes], object]) -> None:
    import msgspec

    for start in range(0, len(values), _LINES_PER_WRITE):
        lines = msgspec.json.Encoder().encode_lines(
            values[start : start + _LINES_PER_WRITE].tolist()
        )
        write(lines.translate(None, b"[]").replace(b"null", b"NaN"))
