"""Commands that read a running engine's history, and give it feedback."""

import functools
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from streamdet_tools.cli.outputs import check_outputs
from streamdet_tools.cli.printing import write_json

if TYPE_CHECKING:
    from streamdet_tools.cli.engine_client import EngineClient

_UNITS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_ID_LENGTH = 8  # of an episode's id, as listed


def _parse_duration(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    number = text.rstrip("smindh")
    try:
        return float(number) * _UNITS[text.removeprefix(number)]
    except ValueError, KeyError:
        raise click.BadParameter(
            f"expected a time such as 90s, 30m, 2h or 7d; got {text!r}"
        ) from None


def _parse_time(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
    try:
        return None if text is None else datetime.fromisoformat(text).timestamp()
    except ValueError:
        raise click.BadParameter(
            f"expected a date such as 2027-01-08T14:30; got {text!r}"
        ) from None


def _pass_client(command: Callable[..., None]) -> Callable[..., None]:
    @click.option(
        "--url",
        default="http://127.0.0.1:8642",
        envvar="STREAMDET_URL",
        show_envvar=True,
        help="The engine's page.",
    )
    @click.option(
        "--token-file",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        envvar="STREAMDET_TOKEN_FILE",
        show_envvar=True,
        help="For an engine that has a token.",
    )
    @functools.wraps(command)
    def run_command(url: str, token_file: Path | None, **arguments: Any) -> None:
        from streamdet_tools.cli.engine_client import EngineClient

        command(EngineClient(url, token_file), **arguments)

    return run_command


def _format_time(time: float | None) -> str:
    return "open" if time is None else f"{datetime.fromtimestamp(time):%Y-%m-%d %H:%M:%S}"


def _print_line(*cells: str) -> None:
    """Names come from senders, and could hold terminal control codes."""
    click.echo("".join(c if c.isprintable() else ascii(c)[1:-1] for c in "  ".join(cells)).rstrip())


@click.command("episodes")
@click.option("--stream", help="Only this stream's.")
@click.option("-n", "--count", type=click.IntRange(1, 10_000), default=20, help="The newest.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON lines.")
@_pass_client
def list_episodes(client: EngineClient, stream: str | None, count: int, as_json: bool) -> None:
    """List a running engine's episodes, oldest first, in local time."""
    for episode in reversed(client.fetch_json("episodes", stream=stream, limit=count)):
        if as_json:
            write_json(episode)
            continue
        note = episode["decision"]["action"] if episode["decision"] else "acknowledged"
        _print_line(
            episode["id"][:_ID_LENGTH],
            _format_time(episode["start_time"]),
            f"{_format_time(episode['end_time']):19}",
            episode["summary"] or f"{episode['stream']}: {episode['label']}",
            f"[{note}]" * bool(episode["acknowledged"] or episode["decision"]),
        )


@click.command("export")
@click.argument("stream", required=False)
@click.option("--episode", help="An episode's id, in place of STREAM and the times.")
@click.option("--from", "start", callback=_parse_time, help="ISO 8601; local time by default.")
@click.option("--to", "end", callback=_parse_time, help="[default: the latest sample]")
@click.option("--last", "span", callback=_parse_duration, help="In place of --from, such as 2h.")
@click.option("--detector", help="If several watch the stream.")
@click.option("--coarse", is_flag=True, help="Write ranges and means, which reach further back.")
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), required=True)
@_pass_client
def export_history(client: EngineClient, output: Path, coarse: bool, **query: Any) -> None:
    """Save a stretch of a running engine's history as CSV, for `learn`."""
    times = [query[name] for name in ("start", "end", "span") if query[name] is not None]
    if (query["stream"] is None) == (query["episode"] is None) or (query["episode"] and times):
        raise click.UsageError("give STREAM, with any times, or else --episode")
    if query["start"] is not None and query["span"] is not None:
        raise click.UsageError("give --from or --last, not both")
    check_outputs([client.token_file], {"the export": output})
    headers, content = client.send("GET", "export", query | {"coarse": int(coarse)})
    output.write_bytes(content)
    exact, others = (int(headers[f"Streamdet-{x}-Samples"]) for x in ("Exact", "Coarse"))
    click.echo(f"wrote {exact:,} samples to {output}", err=True)
    if others:
        outcome = "which the file includes" if coarse else "so the file lacks them; see --coarse"
        click.echo(f"only coarse values are left of {others:,} more, {outcome}", err=True)


@click.group("feedback")
def give_feedback() -> None:
    """Tell a running engine about an episode or a stream.

    EPISODE is an id that `streamdet episodes` lists.
    """


def _print_decision(decision: dict[str, Any]) -> None:
    subject = decision["stream"]
    if decision.get("scope") == "detector":
        subject = f"every stream of {decision['detector']}"
    _print_line(
        decision["id"],
        _format_time(decision["time"]),
        decision["action"],
        subject,
        *([f"as {decision['label']}"] if "label" in decision else []),
        *([f"until {_format_time(decision['until'])}"] if "until" in decision else []),
    )


def _send_request(client: EngineClient, **request: Any) -> None:
    _print_decision(client.post_json("feedback", request))


_add_scope_option = click.option(
    "--scope",
    type=click.Choice(["stream", "detector"]),
    default="stream",
    help="The episode's own stream, or all the streams of its detector.",
)


@give_feedback.command("acknowledge")
@click.argument("episode")
@_pass_client
def acknowledge_episode(client: EngineClient, episode: str) -> None:
    """Mark an episode as seen."""
    _send_request(client, action="acknowledge", episode=episode)


@give_feedback.command("accept")
@click.argument("episode")
@_add_scope_option
@_pass_client
def accept_episode(client: EngineClient, **request: str) -> None:
    """Accept an episode as normal, so that the same change raises no alarm."""
    _send_request(client, action="accept", **request)


@give_feedback.command("name")
@click.argument("episode")
@click.argument("label")
@_add_scope_option
@_pass_client
def name_episode(client: EngineClient, **request: str) -> None:
    """Make an episode a target, so that the same change gets LABEL."""
    _send_request(client, action="name", **request)


@give_feedback.command("mute")
@click.argument("stream")
@click.argument("duration", callback=_parse_duration)
@_pass_client
def mute_stream(client: EngineClient, stream: str, duration: float) -> None:
    """Keep a stream's events from the sinks for DURATION, such as 30m or 2h."""
    _send_request(client, action="mute", stream=stream, seconds=duration)


@give_feedback.command("retire")
@click.argument("stream")
@_pass_client
def retire_stream(client: EngineClient, stream: str) -> None:
    """Delete a stream's state, and ignore its messages. Its history stays."""
    _send_request(client, action="retire", stream=stream)


@give_feedback.command("list")
@_pass_client
def list_decisions(client: EngineClient) -> None:
    """List the decisions that are in force."""
    for decision in client.fetch_json("feedback"):
        _print_decision(decision)


@give_feedback.command("undo")
@click.argument("decision")
@_pass_client
def undo_decision(client: EngineClient, decision: str) -> None:
    """Undo a decision, by its id. An episode's id undoes its acknowledgement."""
    client.delete("feedback", decision)


COMMANDS = [list_episodes, export_history, give_feedback]
