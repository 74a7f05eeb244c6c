"""The command that watches a broker with no config file and no detector file."""

from pathlib import Path
from typing import Any

import click

from streamdet_tools.cli.commands.live import run_engine

_PATH = click.Path(dir_okay=False, path_type=Path)
_DETECTOR_NAME = "monitor"
_STREAM_SENSORS = 1000  # since each field of each device is a stream


@click.command()
@click.argument("url")
@click.option("--ignore", metavar="GLOB", multiple=True, help="Streams to leave out.")
@click.option("--time-zone", help="The IANA zone of timestamps with no offset. [default: UTC]")
@click.option("--port", type=click.IntRange(0, 65535), default=8642, help="Of the page.")
@click.option("--state", type=click.Path(path_type=Path), help="[default: one file for each URL]")
@click.option("--username", help="For the broker.")
@click.option("--password-env", metavar="NAME", help="The variable that holds the password.")
@click.option("--password-file", type=_PATH, help="The file that holds the password.")
@click.option("--ca-file", type=_PATH, help="Trusted certificates, for mqtts://.")
@click.option("--cert-file", type=_PATH, help="A client certificate, for mqtts://.")
@click.option("--key-file", type=_PATH, help="Its key.")
@click.option("--key-password-env", metavar="NAME", help="The variable with the key's password.")
@click.option("--key-password-file", type=_PATH, help="The file with the key's password.")
@click.option("--notify-env", metavar="NAME", help="The variable that holds an Apprise URL.")
@click.option("--notify-file", type=_PATH, help="The file that holds an Apprise URL.")
@click.option("--publish", metavar="TOPIC", help="Publish the events to the broker.")
@click.option("--home-assistant", is_flag=True, help="Publish a sensor for each stream.")
@click.option("--write-config", type=_PATH, help="Write the equivalent config to a new file; exit.")
def monitor(url: str, write_config: Path | None, **options: Any) -> None:
    """Watch every numeric stream at mqtt://HOST[:PORT]/TOPIC, with no config and no training.

    TOPIC may have wildcards, and is # if left out. Events go to standard output.
    """
    tables = build_config_tables(url, **options)
    if write_config is None:
        return run_engine(tables)
    import tomli_w

    from streamdet.engine.config_loader import parse_config

    parse_config(tables, "monitor", config_path=write_config.absolute())
    with write_config.open("xb") as file:
        tomli_w.dump(tables, file)
    click.echo(f"wrote {write_config}; start it with `streamdet run`", err=True)


def build_config_tables(
    url: str,
    *,
    ignore: tuple[str, ...],
    time_zone: str | None,
    port: int,
    state: Path | None,
    notify_env: str | None,
    notify_file: Path | None,
    publish: str | None,
    home_assistant: bool,
    **credentials: str | Path | None,
) -> dict[str, Any]:
    """The tables of a config file. They name the secrets' locations, and hold no secret."""
    from streamdet.transports.building import make_table_from_url

    source = make_table_from_url(url)
    if source["type"] != "mqtt":
        raise click.BadParameter("it must begin with mqtt:// or mqtts://", param_hint="URL")
    if "@" in url.partition("://")[2].partition("/")[0]:
        raise click.BadParameter(
            "it may not hold credentials; use --username, and --password-env or --password-file",
            param_hint="URL",
        )
    broker = {"url": source["url"]} | _convert_options(**credentials)
    source |= broker | {"topic": source["topic"] or "#", "format": "auto"}
    source |= _convert_options(ignore=list(ignore), time_zone=time_zone)
    sinks: list[dict[str, Any]] = [{"type": "stdout"}]
    if notification := _convert_options(url_env=notify_env, url_file=notify_file):
        sinks.append({"type": "apprise"} | notification)
    if publish:
        sinks.append({"type": "mqtt", "topic": publish} | broker)
    if home_assistant:
        sinks.append({"type": "homeassistant", "stream_sensors": _STREAM_SENSORS} | broker)
    return {
        "source": [source],
        "detector": [{"name": _DETECTOR_NAME}],
        "sink": sinks,
        "state": _convert_options(path=state or _prepare_state_path(source)),
        "http": {"host": "127.0.0.1", "port": port},
    }


def _convert_options(**options: Any) -> dict[str, Any]:
    """The options that are set, with absolute paths, so that a config can be stored anywhere."""
    return {
        key: str(value.absolute()) if isinstance(value, Path) else value
        for key, value in options.items()
        if value
    }


def _prepare_state_path(source: dict[str, Any]) -> Path:
    """The default state file for the source's broker and topic. Its directory is created."""
    from streamdet.engine.config_loader import get_default_state_path

    key = f"{source['url']}/{source['topic']}".encode(errors="replace")
    if (path := get_default_state_path(_DETECTOR_NAME, key)) is None:
        raise click.UsageError("there is no home directory for the state; give --state")
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    return path


COMMANDS = [monitor]
