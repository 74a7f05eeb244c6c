"""Commands that use sockets and brokers."""

import logging
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from streamdet_tools.cli.printing import write_json
from streamdet_tools.cli.reading import FILE, RecordingReader, add_reader_options


@click.command()
@click.option("--seed", type=click.IntRange(0), default=0, help="Random seed.")
@click.option("--page", is_flag=True, help="Then keep streaming, and open the live page.")
def demo(seed: int, page: bool) -> None:
    """Detect a chaotic signal in noise of the same spectrum, end to end."""
    from streamdet_tools.cli import demonstration

    if not demonstration.run_demo(seed, page):
        raise click.ClickException("the detections do not match the ground truth")


@click.command()
@click.argument("config", type=FILE)
@click.option("--workers", type=click.IntRange(1, 256), default=1, help="Scoring threads.")
def run(config: Path, workers: int) -> None:
    """Run the engine, until SIGINT or SIGTERM. SIGHUP reloads CONFIG and the detectors."""
    run_engine(config, workers)


def run_engine(config: Path | dict[str, Any], workers: int = 1) -> None:
    """Run a config file, or the tables that `monitor` has built."""
    if sys.platform != "win32":  # `check_platform` refuses it below.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until `serve` installs its handler.
    import asyncio

    from streamdet.engine.config_loader import parse_config, read_config
    from streamdet.engine.service import check_platform, serve

    check_platform()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
    if isinstance(config, Path):
        asyncio.run(serve(lambda: read_config(config), workers, _update_detector))
    else:
        asyncio.run(serve(lambda: parse_config(config, "monitor"), workers, _update_detector))


def _update_detector(*arguments: Any, **options: Any) -> Any:
    """Imported at the first feedback, so that the engine starts without SciPy."""
    from streamdet_tools import update_detector

    return update_detector(*arguments, **options)


@click.command()
@click.argument("config", type=FILE)
def check(config: Path) -> None:
    """Validate a config file and the detectors, keys and secrets that it names.

    It opens no socket, so it is safe to use while the engine runs.
    """
    from streamdet.engine.config_loader import read_config

    loaded = read_config(config)
    for name in loaded.sources:
        click.echo(f"source    {name}")
    for detector, streams, self_starting in loaded.bindings:
        kind = ", self-starting" if self_starting else ""
        click.echo(f"detector  {detector.name}{kind}, on streams {streams!r}")
    for name in loaded.sinks:
        click.echo(f"sink      {name}")
    click.echo(f"state     {loaded.state.path if loaded.state else 'not kept'}")
    if loaded.history and loaded.history.path:
        click.echo(f"history   {loaded.history.path}")


def _add_address_options(
    *types: str,
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for option in (
            click.option("--format", help="msgpack or json. [default: json on MQTT, else msgpack]"),
            click.option("--bind", is_flag=True, help="Bind the ZeroMQ socket. [default: connect]"),
            click.option("--socket", type=click.Choice(types), help=f"[default: {types[0]}]"),
            click.argument("url"),
        ):
            command = option(command)
        return command

    return decorate


def _drop_unset(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


@click.command()
@click.argument("file", type=FILE)
@_add_address_options("push", "pub")
@click.option("--stream", help="[default: the topic on MQTT, else the file's stem]")
@click.option("--chunk", type=click.IntRange(1), help="Samples per message. [default: <= 256]")
@click.option("--flat-out", is_flag=True, help="Send at full speed, not in real time.")
@click.option("--now", is_flag=True, help="Date the samples from now, not as the file does.")
@add_reader_options
def feed(
    file: Path,
    url: str,
    stream: str | None,
    chunk: int | None,
    flat_out: bool,
    now: bool,
    reader: RecordingReader,
    **settings: Any,
) -> None:
    """Send a recording to tcp://HOST:PORT (ZeroMQ) or mqtt://HOST:PORT/TOPIC.

    It sends in real time if the sample rate is known, and otherwise at full speed.
    """
    from streamdet import Publisher
    from streamdet.transports.building import make_table_from_url
    from streamdet_tools.cli import playback

    recording = reader.read_recording(file)
    times = recording.times if recording.has_dates and not now else None
    name = click.format_filename(stream or make_table_from_url(url).get("topic") or file.stem)
    publisher = Publisher(url, name, **_drop_unset(settings))
    playback.play_recording(
        recording.samples, publisher, chunk=chunk, rate=reader.rate, flat_out=flat_out, times=times
    )


@click.command()
@_add_address_options("sub", "pull")
@click.option("-n", "--count", type=click.IntRange(1), help="Stop after this many events.")
def watch(url: str, socket: str | None, bind: bool, count: int | None, **settings: Any) -> None:
    """Print the events from tcp://HOST:PORT (ZeroMQ) or mqtt://HOST:PORT/TOPIC as JSON lines."""
    import asyncio
    from contextlib import aclosing

    from streamdet.transports import SOURCES
    from streamdet.transports.building import build_transport, make_table_from_url
    from streamdet_tools.cli import playback

    async def print_events() -> None:
        table = make_table_from_url(url, socket or "sub", bind) | _drop_unset(settings)
        source, event_count = build_transport(SOURCES, table, "URL"), 0
        source.open()
        async with aclosing(playback.receive_events(source)) as events:
            async for event in events:
                write_json(event)
                if (event_count := event_count + 1) == count:
                    return

    asyncio.run(print_events())


COMMANDS = [demo, run, check, feed, watch]
