"""What `streamdet run` does by default: where it keeps state, and when it fails."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import streamdet
from streamdet import StreamdetError
from streamdet.engine.config_loader import read_config
from streamdet.engine.service import serve
from streamdet_tools.cli import main
from support.examples import summarise_events
from support.processes import COMMAND, find_free_address, make_messages, push_payloads
from support.transports import run_async


@pytest.fixture
def write_config(tmp_path, detector):
    detector.save(tmp_path / "pump.detector")

    def write(extra_text="", name="engine.toml", address="tcp://127.0.0.1:*"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        source = f'[[source]]\ntype = "zmq"\nbind = "{address}"\n'
        path.write_text(f'{source}[[detector]]\nfile = "{tmp_path}/pump.detector"\n{extra_text}')
        return path

    return write


def test_each_config_file_has_its_own_default_state(write_config, state_home, monkeypatch):
    path = write_config()
    state = read_config(path).state
    assert state.path.parent == state_home / "streamdet" and not state_home.exists()
    assert read_config(write_config(name="other/engine.toml")).state != state
    monkeypatch.chdir(path.parent / "other")
    assert read_config(Path("../engine.toml")).state == state
    assert read_config(write_config("[state]\nevery = 5")).state == state._replace(every=5)
    assert read_config(write_config("[state]\nenabled = false")).state is None
    monkeypatch.setenv("STATE_DIRECTORY", "/var/lib/first:/var/lib/second")
    assert read_config(write_config()).state.path == Path("/var/lib/first", state.path.name)


def test_a_state_directory_that_cannot_be_created_is_named(write_config, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(path := write_config()))
    with pytest.raises(StreamdetError, match=r"state directory .* `enabled = false`"):
        asyncio.run(serve(lambda: read_config(path)))


@pytest.mark.parametrize("keeps_state", [False, True])
@run_async
async def test_an_embedded_engine_ends_an_episode_unless_it_keeps_state(
    write_config, state_home, detector, episode, keeps_state
):
    async with streamdet.Engine(write_config("[state]" * keeps_state)) as engine:
        await engine.send("a", episode[:1500])
        await engine.send("quiet", episode[:500])
    start, *ends = [event async for event in engine.events()]
    assert summarise_events([start]) == summarise_events(detector.detect(episode)[:1])
    assert state_home.exists() == keeps_state
    assert [(end.event, end.index) for end in ends] == ([] if keeps_state else [("end", 1499)])
    with pytest.raises(StreamdetError, match="`path` is required"):
        streamdet.Engine({"state": {}}, detectors={"pump": detector})


def test_a_closed_pipe_fails_the_run_and_its_events_are_kept(write_config, detector, episode):
    address = find_free_address()
    command = [*COMMAND, "run", write_config(address=address)]
    read_end, write_end = os.pipe()
    os.close(read_end)
    with subprocess.Popen(command, stdout=write_end, stderr=subprocess.PIPE, text=True) as process:
        try:
            os.close(write_end)
            push_payloads(address, make_messages("a", episode, len(episode)))
            log = process.communicate(timeout=90)[1]
        finally:
            process.kill()
    assert process.returncode == 2 and "the reader of standard output has exited" in log
    assert "2 events for stdout standard output wait in the state file" in log


def test_windows_gets_a_clear_error(write_config, monkeypatch):
    arguments = ["run", str(write_config())]
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.delattr("signal.SIGHUP")
        result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 2 and "WSL" in result.stderr
