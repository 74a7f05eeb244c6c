"""The webhook sink, against a real HTTP server on loopback."""

import json
import ssl
import threading
import time
from email.utils import formatdate
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest

from streamdet import StreamdetError
from streamdet.engine.monitoring import metrics
from streamdet.transports import SINKS
from streamdet.transports.building import build_transport
from support.examples import summarise_events
from support.http_server import RecordingHandler
from support.in_process import build_event, run_engine
from support.processes import (
    find_free_address,
    find_free_port,
    make_messages,
    push_payloads,
    wait_until,
)
from support.transports import make_sink, run_async, wait_until_async, write_certificate


def test_the_example_config_delivers_through_failures_and_a_crash(
    server, engines, detector, episode
):
    text, address = (
        (Path(__file__).parents[2] / "configs/webhook.toml").read_text(),
        find_free_address(),
    )
    text = text.replace("tcp://127.0.0.1:5555", address) + "every = 0.05\n[http]\nport = 0\n"
    secrets = {"WEBHOOK_URL": server.url, "WEBHOOK_TOKEN": "s3cret"}
    server.responses, server.default_response = ["disconnect", "malformed"], 503
    first = engines.start(text, **secrets)
    push_payloads(address, make_messages("a", episode))
    wait_until(lambda: first.get_metric("streamdet_samples_total") == len(episode))
    first.wait_for_checkpoint(
        lambda: push_payloads(address, [{"stream": "marker", "samples": 0.0}])
    )
    first.wait_for_log("HTTP status 503")
    engines.kill()
    server.default_response, attempt_count = 200, len(server.posts)
    second = engines.start(text, **secrets)
    wait_until(lambda: len(server.posts) >= attempt_count + 2)
    second.stop()
    events = [json.loads(body) for _, _, body in server.posts]
    assert (
        summarise_events(events[attempt_count:]) == summarise_events(detector.detect(episode))
        and events[0] == events[attempt_count]
    )
    _, headers, _ = server.posts[-1]
    assert headers["Authorization"] == "Bearer s3cret"
    assert headers["Content-Type"] == "application/json"
    assert headers["Idempotency-Key"] == f'"{events[-1]["id"]}"'
    assert "s3cret" not in first.log + second.log


@pytest.fixture
def tables(server, tmp_path):
    return {"sink": [{"type": "webhook", "url": server.url}], "state": {"path": tmp_path / "state"}}


def get_posted_ids(server):
    return [json.loads(body)["id"] for _, _, body in server.posts]


@pytest.mark.parametrize("status", [302, 401, 403, 404, 415])
@run_async
async def test_events_are_held_while_the_endpoint_may_be_at_fault(server, detector, tables, status):
    server.default_response = status
    async with run_engine(detector, tables) as engine:
        engine.dispatcher.publish([build_event("start"), build_event("end")])
        await wait_until_async(lambda: metrics.find_faults(engine))
        server.default_response = 204
        await wait_until_async(lambda: "end0" in get_posted_ids(server))
        assert metrics.find_faults(engine) == []
    *attempts, last = get_posted_ids(server)
    assert set(attempts) == {"start0"} and len(attempts) > 1 and last == "end0"
    assert engine.counters.counts["events lost"] == engine.counters.counts["events refused"] == 0


@run_async
async def test_refused_events_are_dead_letters_until_cleared(server, detector, tables, tmp_path):
    statuses, path = [400, 409, 413, 422], tmp_path / "state.dead-letters.jsonl"
    server.responses = statuses[:]
    async with run_engine(detector, tables) as engine:
        engine.dispatcher.publish([build_event("start", index) for index in range(5)])
    async with run_engine(detector, tables) as engine:
        assert metrics.find_faults(engine) == [f"dead letters wait in {path}"]
        text = path.read_text()
        path.unlink()
        assert metrics.find_faults(engine) == []
    assert get_posted_ids(server) == [f"start{index}" for index in range(5)]
    records = [
        (record["event"]["index"], record["cause"]) for record in map(json.loads, text.splitlines())
    ]
    assert records == [(index, f"HTTP status {status}") for index, status in enumerate(statuses)]
    assert "s3cret" not in text


@run_async
async def test_a_failing_health_event_blocks_no_detection(server, detector, tables):
    server.default_response = lambda event: 500 if event["event"] == "silent" else 204
    async with run_engine(detector, tables) as engine:
        engine.dispatcher.publish([build_event("silent"), build_event("start")])
        await wait_until_async(lambda: "start0" in get_posted_ids(server))
        assert metrics.find_faults(engine)
        server.default_response = 204
    assert get_posted_ids(server)[-1] == "silent0"
    assert not any(engine.dispatcher.count_waiting().values())


@run_async
async def test_retry_after_delays_every_event(server, detector, tables):
    server.responses, server.headers = [429], {"Retry-After": "1"}
    async with run_engine(detector, tables) as engine:
        start_time = time.monotonic()
        engine.dispatcher.publish([build_event("silent"), build_event("start")])
        await wait_until_async(lambda: len(server.posts) > 1)
        assert time.monotonic() - start_time > 0.99


@run_async
async def test_the_forms_of_retry_after(server):
    (sink := make_sink("webhook", url=server.url)).open()
    server.default_response, server_date = 503, "Sun, 06 Nov 1994 08:49:00 GMT"
    for value, date, expected in [
        ("120", "", 120),
        ("9" * 400, "", 300),
        ("Sun, 06 Nov 1994 08:49:37 GMT", server_date, 37),
        ("Sunday, 06-Nov-94 08:49:37 GMT", server_date, 37),
        ("Sun Nov  6 08:49:37 1994", server_date, 37),
        (server_date, "", 0),
        (formatdate(time.time() + 200, usegmt=True), "", pytest.approx(200, abs=20)),
        ("never", server_date, 0),
        ("-5", "", 0),
    ]:
        server.headers = {"Retry-After": value, "Date": date}
        with pytest.raises(OSError, match="503") as raised:
            await sink.send(b"1")
        assert raised.value.delay_seconds == expected
    await sink.close(0)


@run_async
async def test_timeouts_and_token_files(server, tmp_path):
    (token := tmp_path / "token").write_text("s3cret\n")
    keys = {"timeout": 0.2, "token_file": str(token), "token_header": "X-Key"}
    sink, server.responses = make_sink("webhook", url=server.url, **keys), ["slow", 429]
    sink.open()
    for cause in "timed out", "429":
        with pytest.raises(OSError, match=cause):
            await sink.send(b"1")
    await sink.send(b"1")
    assert await sink.close(0)
    assert server.posts[-1][1]["X-Key"] == "s3cret"
    token.write_text("new")
    assert not sink.same_as(make_sink("webhook", url=server.url, **keys))


@run_async
async def test_tls_is_verified_and_a_refused_connection_is_reported(tmp_path, monkeypatch):
    (
        write_certificate(tmp_path, "ca", has_key_usage=False),
        write_certificate(tmp_path, "hook", "ca"),
    )
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tmp_path / "hook.crt", tmp_path / "hook.key")
    with ThreadingHTTPServer(("127.0.0.1", 0), RecordingHandler) as server:
        server.posts, server.responses = [], [200, 200]
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"https://127.0.0.1:{server.server_port}/"
        for bad_url, cause in (
            (url, "CERTIFICATE"),
            (f"http://127.0.0.1:{find_free_port()}", "refused"),
        ):
            (sink := make_sink("webhook", url=bad_url)).open()
            with pytest.raises(OSError, match=cause):
                await sink.send(b"1")
            await sink.close(0)
        (sink := make_sink("webhook", url=url, ca_file=str(tmp_path / "ca.crt"))).open()
        await sink.send(b"1")
        assert await sink.close(0) and len(server.posts) == 1
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.crt"))  # the system's certificates
        (sink := make_sink("webhook", url=url)).open()
        await sink.send(b"2")
        assert await sink.close(0) and len(server.posts) == 2
        (sink := make_sink("webhook", url=url.replace("127.0.0.1", "localhost"))).open()
        with pytest.raises(OSError, match="CERTIFICATE"):  # It has no such name.
            await sink.send(b"3")
        await sink.close(0)
        server.shutdown()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({}, "give one of"),
        ({"url": "http://me:s3cret@127.0.0.1/"}, "no credentials"),
        ({"url": "http://127.0.0.1:s3cret/"}, "must be http"),
        ({"url_env": "http://127.0.0.1/s3cret"}, "not set"),
        ({"url_env": "LINES_2"}, "must be http"),
        ({"url": "http://127.0.0.1/", "token_env": "LINES_2"}, "one line"),
    ],
)
def test_bad_keys_are_named_without_their_values(keys, cause, monkeypatch):
    monkeypatch.setenv("LINES_2", "s3cret\nmore")
    with pytest.raises(StreamdetError, match=cause) as raised:
        build_transport(SINKS, {"type": "webhook", **keys}, "sink")
    assert "s3cret" not in str(raised.value)
