"""The Apprise sink and Alertmanager's format, against mock services on loopback."""

import asyncio
import email
import email.policy
import json
import logging
import re
from datetime import UTC, datetime

import pytest
from apprise.plugins.discord import NotifyDiscord
from apprise.plugins.slack import NotifySlack
from msgspec.structs import replace

from streamdet import StreamdetError
from streamdet.transports import SINKS
from streamdet.transports.building import build_transport
from streamdet.transports.contract import Host
from support.in_process import build_event
from support.transports import make_sink, run_async, wait_until_async

MARKUP = "<!channel> <b>x</b> @everyone *y* [z](http://127.0.0.1/)\r\nBcc: &"


def build_alarm(stream="boiler/flow", kind="start"):
    summary = f"{stream}: detected level up, severity 3."
    return replace(
        build_event(kind, stream=stream), summary=summary, severity=3.0, label="atypical"
    )


async def notify(url, event, host=None):
    sink = make_sink("apprise", url=url)
    sink.open(host or Host())
    await sink.deliver(event)
    assert await sink.close(1)


def read_bodies(server):
    return [json.loads(body) for _, _, body in server.posts]


def get_ntfy_url(server):
    server.default_response = 200
    return f"ntfy://127.0.0.1:{server.server_port}/s3cret?mode=private"


@run_async
async def test_ntfy_gets_the_summary_and_a_sentence_for_events_without_one(server):
    for event in build_alarm(), build_event("silent"):
        await notify(get_ntfy_url(server), event)
    assert [(x["topic"], x["title"], x["message"]) for x in read_bodies(server)] == [
        ("s3cret", "streamdet: alarm", build_alarm().summary),
        ("s3cret", "streamdet: stream silent", "a: no samples are arriving."),
    ]
    assert not any("X-Markdown" in headers for _, headers, _ in server.posts)


@run_async
async def test_names_stay_text_in_slack(server, monkeypatch):
    monkeypatch.setattr(NotifySlack, "webhook_url", f"http://127.0.0.1:{server.server_port}")
    server.default_response, server.body = 200, b"ok"
    await notify("slack://T1/B2/s3cret", build_alarm(MARKUP))
    (body,) = read_bodies(server)
    text = body["attachments"][0]["text"]
    assert body["mrkdwn"] is False and "detected level up" in text
    assert not re.search(r"[<>\r\n]|@everyone|http://", text)


@run_async
async def test_names_stay_text_in_discord(server, monkeypatch):
    monkeypatch.setattr(NotifyDiscord, "notify_url", f"http://127.0.0.1:{server.server_port}")
    await notify(f"discord://{'1' * 18}/{'a' * 64}", build_alarm(MARKUP))
    content = read_bodies(server)[0]["content"]
    assert r"\*y\*" in content and not re.search(r"@everyone|\]\(|<!", content)


@pytest.mark.parametrize("query", ["", "&format=html"])
@run_async
async def test_names_stay_text_in_e_mail(query):
    async def serve_smtp(reader, writer):
        writer.write(b"220 mock\r\n")
        while (line := await reader.readline()) and not line.upper().startswith(b"QUIT"):
            if line.upper().startswith(b"DATA"):
                writer.write(b"354 continue\r\n")
                messages.append(await reader.readuntil(b"\r\n.\r\n"))
            writer.write(b"250 ok\r\n")
        writer.write(b"221 closing\r\n")
        writer.close()

    messages = []
    async with await asyncio.start_server(serve_smtp, "127.0.0.1", 0) as smtp:
        port = smtp.sockets[0].getsockname()[1]
        keys = f"smtp=127.0.0.1&from=a@example.com&to=b@example.com{query}"
        await notify(f"mailto://127.0.0.1:{port}?{keys}", build_alarm(MARKUP))
    message = email.message_from_bytes(messages[0], policy=email.policy.default)
    body = message.get_body()
    assert (message["Subject"], message["Bcc"]) == ("streamdet: alarm", None)
    assert body.get_content_subtype() == ("html" if query else "plain")
    assert ("&lt;" if query else "<") + "\u200bb" in body.get_content()


@run_async
async def test_a_failure_is_retried_or_dead_lettered_and_shows_no_secret(server, caplog):
    caplog.set_level(logging.DEBUG)
    url, refusals = get_ntfy_url(server), []
    server.responses = [503, "disconnect", 400]
    for cause in "HTTP status 503", "Apprise reports a failure":
        with pytest.raises(OSError, match=f"^{cause}$"):
            await notify(url, build_alarm())
    await notify(url, build_alarm(), Host(report_refusal=lambda *x: refusals.append(x)))
    assert [(json.loads(x)["id"], cause) for x, cause in refusals] == [
        ("start0", "HTTP status 400")
    ]
    with pytest.raises(StreamdetError, match="Apprise supports") as error:
        make_sink("apprise", url="nothing://s3cret")
    assert "s3cret" not in f"{error.value}{make_sink('apprise', url=url).address}"
    # pytest attaches its handler to loggers that do not propagate, too.
    assert not any(logging.getLogger(name).propagate for name in ("apprise", "urllib3"))


def test_notifications_are_of_detections_unless_other_kinds_are_listed(server):
    def get_kinds(table):
        return build_transport(SINKS, table, "sink").event_filter.event_kinds

    url = get_ntfy_url(server)
    table = {"type": "apprise", "url": url}
    assert get_kinds(table) == {"start", "label", "update", "end"}
    assert get_kinds(table | {"event_kinds": ["silent"]}) == {"silent"}


@run_async
async def test_an_episode_is_one_alert_that_its_end_resolves(server):
    sink = make_sink("webhook", url=server.url, format="alertmanager")
    sink.open()
    for kind in "start", "gap", "update", "end":
        await sink.deliver(build_alarm(MARKUP, kind))
    await sink.close(1)
    (start,), (update,), (end,) = read_bodies(server)
    labels = {"alertname": "StreamdetEpisode", "detector": "d", "stream": MARKUP}
    assert start["labels"] == update["labels"] == end["labels"] == labels
    assert all(isinstance(value, str) for value in start["annotations"].values())
    assert "<!" not in start["annotations"]["summary"] and "endsAt" not in start | update
    assert 0 <= (datetime.now(UTC) - datetime.fromisoformat(end["endsAt"])).total_seconds() < 60
    assert server.posts[0][1]["Content-Type"] == "application/json"


@run_async
async def test_active_alerts_are_resent_also_after_a_failure(server):
    sink = make_sink("webhook", url=server.url, format="alertmanager", resend_seconds=0.02)
    server.responses = [503]
    sink.open(Host(episodes=lambda: [build_alarm()], silences=lambda: [build_event("silent")]))
    await wait_until_async(lambda: len(server.posts) >= 2)
    await sink.close(1)
    names = {alert["labels"]["alertname"] for alert in read_bodies(server)[1]}
    assert names == {"StreamdetEpisode", "StreamdetSilent"}
