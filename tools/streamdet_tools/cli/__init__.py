"""The `streamdet` command. Subcommands import lazily, so that --help is fast."""

import atexit
import gc
import logging
import signal
import sys
from typing import Any

import click

from streamdet_tools.cli.commands import (
    feedback,
    generation,
    inspection,
    keys,
    live,
    measurement,
    monitor,
    offline,
    training,
)

# They run until interrupted, and their sockets and sinks close in a normal interpreter exit.
_LIVE_COMMANDS = "run", "monitor", "watch", "feed"


class _CommandGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            result = super().invoke(ctx)
            _flush_stdout()
            return result
        except KeyboardInterrupt:
            if ctx.invoked_subcommand not in _LIVE_COMMANDS:
                # A normal exit would join the worker threads, which cannot be interrupted.
                signal.signal(signal.SIGINT, signal.SIG_DFL)
                signal.raise_signal(signal.SIGINT)
            raise
        except BrokenPipeError:
            raise  # click exits with status 1 and no message
        except (OSError, ValueError) as error:
            from streamdet.errors import StreamdetError

            if not isinstance(error, OSError | StreamdetError):
                raise
            click.echo(f"streamdet: {error}", err=True)
            try:
                _flush_stdout()
            except OSError:
                sys.stdout = None  # Otherwise the flush at exit reports the error again.
            sys.exit(2)


def _flush_stdout() -> None:
    if sys.stdout is not None:
        sys.stdout.flush()


@click.group(
    cls=_CommandGroup,
    commands=[
        command
        for module in (
            training,
            offline,
            inspection,
            measurement,
            generation,
            monitor,
            live,
            feedback,
            keys,
        )
        for command in module.COMMANDS
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="streamdet")
def main() -> None:
    """Detect changes in the dynamics of sensor streams. Start with `streamdet demo`."""
    atexit.register(gc.freeze)  # Otherwise collections at exit traverse all numba's objects.
    logging.basicConfig(format="%(message)s")
    for package in ("streamdet", "streamdet_tools"):
        logging.getLogger(package).setLevel(logging.INFO)
