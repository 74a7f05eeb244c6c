"""Who may give feedback."""

import asyncio

import pytest

from streamdet import StreamdetError
from streamdet.engine.config.schema import HttpSettings
from streamdet.engine.feedback.decisions import DecisionStore
from streamdet.engine.monitoring import access
from support.commands import run_command
from support.console import run_console
from support.in_process import build_engine
from support.transports import run_async

MUTE = {"action": "mute", "stream": "a", "seconds": 60}
TOKEN = {"Authorization": "Bearer secret"}


async def post_mute(console, headers):
    """Return the status, after checking that only a success has had an effect."""
    response = await console.request("POST", "feedback", json=MUTE, headers=headers)
    decisions = await console.get("feedback")
    assert bool(decisions) == (response.status == 200)
    for decision in decisions:
        await console.request("DELETE", f"feedback/{decision['id']}", headers=headers)
    return response.status


@run_async
async def test_on_loopback_only_programs_and_the_page_itself_may_write(detector):
    async with run_console(detector) as console:
        await console.send("a", [0.0])
        for headers, status in [
            ({}, 200),
            ({"Origin": console.engine.url, "Sec-Fetch-Site": "same-origin"}, 200),
            ({"Origin": "http://other.example"}, 403),
            ({"Origin": "http://127.0.0.1:1"}, 403),
            ({"Origin": "null"}, 403),
            ({"Origin": "http://["}, 403),
            ({"Sec-Fetch-Site": "same-site"}, 403),
            ({"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
            ({"X-Forwarded-For": "192.0.2.1"}, 403),
            ({"Content-Type": "text/plain"}, 415),
        ]:
            assert await post_mute(console, headers) == status, headers
        response = await console.request("GET", "events", headers={"Host": "rebound.example"})
        assert response.status == 403


@pytest.mark.parametrize("has_token", [False, True])
@run_async
async def test_through_a_proxy_a_write_needs_the_token(detector, has_token, tmp_path):
    (path := tmp_path / "token").write_text("secret\n")
    http = {"port": 0, "allowed_hosts": ["plant.example"]}
    proxied = {"Host": "plant.example", "Origin": "https://plant.example"}
    async with run_console(
        detector, http=http | {"token_file": str(path)} if has_token else http
    ) as console:
        await console.send("a", [0.0])
        assert (await console.request("GET", "events", headers=proxied)).status == 200
        assert await post_mute(console, proxied) == (401 if has_token else 403)
        assert await post_mute(console, proxied | TOKEN) == (200 if has_token else 403)
        assert await post_mute(console, {"Authorization": "Bearer é"}) == (
            401 if has_token else 200
        )
        assert await post_mute(console, TOKEN | {"Origin": "http://other.example"}) == 403
        if has_token:
            line = f"feedback mute a 1h --url {console.engine.url}"
            assert "give --token-file" in (await asyncio.to_thread(run_command, line)).output
            await asyncio.to_thread(run_command, f"{line} --token-file {path}")
            assert len(await console.get("feedback")) == 1


@pytest.mark.parametrize("has_state", [False, True])
@run_async
async def test_off_loopback_a_write_needs_a_token_that_is_kept_with_the_state(
    detector, has_state, tmp_path, monkeypatch
):
    monkeypatch.setattr(access, "is_loopback", lambda host: host == "localhost")
    async with run_console(detector, tmp_path if has_state else None) as console:
        await console.send("a", [0.0])
        assert await post_mute(console, {"Host": "localhost"}) == (401 if has_state else 403)
        if has_state:
            token = (directory := tmp_path / "state.feedback").joinpath("token").read_text()
            assert await post_mute(console, {"Authorization": f"Bearer {token}"}) == 200
            assert directory.stat().st_mode & 0o077 == 0
            http = HttpSettings(host="0.0.0.0")
            assert access.load_token(http, DecisionStore(directory)) == token.encode()


@pytest.mark.parametrize(("content", "cause"), [(None, "token_file"), (" \n", "token is empty")])
def test_a_bad_token_is_an_error_of_the_config(detector, content, cause, tmp_path):
    if content:
        (tmp_path / "token").write_text(content)
    with pytest.raises(StreamdetError, match=cause):
        build_engine(detector, {"http": {"token_file": str(tmp_path / "token")}})
