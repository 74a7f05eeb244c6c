"""No output overwrites an input or another output, and no lost output goes unreported."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import msgspec
import numpy as np
import pytest
import zmq

import streamdet
from streamdet import StreamdetError
from streamdet.engine.config_loader import parse_config
from streamdet.engine.output_paths import check_output_paths
from streamdet.overwrites import FileUse, check_overwrites
from streamdet.plugin import TransportSettings
from streamdet.transports.files import FileSink
from support.commands import run_command
from support.examples import NORMAL_AR
from support.processes import COMMAND, find_free_address, open_zmq_socket


@pytest.fixture(autouse=True)
def create_directories(input_files):
    Path("sub").mkdir()
    Path("linked").symlink_to("sub")


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(line, cause="would overwrite"):
    before = read_all_files()
    result = run_command(line)
    assert result.exit_code == 2 and cause in result.stderr, result.stderr
    assert read_all_files() == before


@pytest.mark.parametrize("exists", [True, False])
def test_every_alias_of_a_path_is_the_same_file(exists):
    Path("link").symlink_to("sub/x")
    Path("sub/deep").mkdir()
    Path("deep").symlink_to("sub/deep")
    Path("loop").symlink_to("loop")
    aliases = ["linked/x", "link", "deep/../x", "absent/../sub/x", Path("sub/x").absolute()]
    if exists:
        Path("sub/x").touch()
        Path("hard").hardlink_to("sub/x")
        aliases.append("hard")
    use = FileUse("the first", Path("sub/x"))
    for other in (FileUse("the second", Path(path)) for path in aliases):
        for outputs, inputs in ([use, other], []), ([other], [use]):
            with pytest.raises(StreamdetError, match=r"the second .* overwrite the first"):
                check_overwrites(outputs, inputs)
    distinct = [FileUse("", Path(path)) for path in ("x", "sub/y", "loop", os.devnull, os.devnull)]
    check_overwrites(distinct, [use, use])


@pytest.mark.parametrize(
    ("line", "input_path"),
    [
        ("train live.npy -o {}", "live.npy"),
        ("learn --normal live.npy --labels labels.txt -o {}", "labels.txt"),
        ("learn --normal live.npy --target a=sub -o {}", "sub/a.txt"),
        ("learn --normal live.npy -o new --report {}", "live.npy"),
        ("learn --normal live.npy -o d --report {}", "d"),
        ("calibrate d --normal live.npy --labels labels.txt -o {}", "labels.txt"),
        ("compose m m --snr 0 -o {}", "m"),
        ("detect d live.npy --plot {}", "d"),
        ("evaluate d --normal live.npy --target sub/a.txt --plot {}", "sub/a.txt"),
        ("simulate noise --like live.npy -o {}", "live.npy"),
        ("sample m --past live.npy -o {}", "m"),
    ],
)
def test_no_command_overwrites_a_file_through_a_hard_link(line, input_path):
    Path("labels.txt").write_text("1000,2000,rough\n")
    Path("sub/a.txt").write_text("1\n2\n")
    Path("out.png").hardlink_to(input_path)
    assert_refused(line.format("out.png"))


@pytest.mark.parametrize(
    ("recording", "output"),
    [
        ("100.hea", "100.dat"),
        ("100.dat", "100.hea"),
        ("100.hea", "100.atr"),
        ("100.hea", "second.bin"),
        ("segments.hea", "100.hea"),
        ("segments.hea", "second.bin"),
        ("iq.sigmf-meta", "iq.sigmf-data"),
        ("iq.sigmf-data", "iq.sigmf-meta"),
        ("iq.sigmf-meta", "capture.bin"),
        ("log.tdms", "log.tdms_index"),
    ],
)
def test_companion_files_are_inputs(recording, output):
    Path("100.hea").write_text("100 2 360 10\n100.dat 16 200\nsecond.bin 16 200\n")
    Path("segments.hea").write_text("segments/2 2 360 20\n100 10\n~ 10\n")
    Path("iq.sigmf-meta").write_text(json.dumps({"global": {"core:dataset": "capture.bin"}}))
    for name in {recording, output}:
        if not Path(name).exists():
            Path(name).write_bytes(bytes(20))
    assert_refused(f"train {recording} -o {output}")


def test_a_damaged_header_is_reported_by_its_reader():
    Path("100.hea").write_text("?")
    assert_refused("train 100.hea -o new", "WFDB")


def test_reproduce_does_not_overwrite_its_data():
    Path("sub/laser").mkdir()
    Path("sub/laser/laser.txt").write_text("1\n")
    Path("results.md").symlink_to("sub/laser/laser.txt")
    assert_refused("reproduce --quick --data sub -o .")


def test_keygen_follows_no_link():
    Path("engine.pub").symlink_to("absent")
    assert_refused("keygen engine", "never overwritten")


def test_a_detector_can_be_calibrated_in_place():
    np.save("normal.npy", NORMAL_AR.sample(3000, seed=9))
    assert run_command("calibrate d --normal normal.npy --threshold 33 -o d").exit_code == 0
    assert streamdet.load("d").threshold == 33


def write_config(*, sinks=(), source=None, **tables):
    tables |= {"source": [source or {"type": "zmq", "bind": 5555}], "detector": [{"file": "d"}]}
    if sinks:
        tables["sink"] = [{"type": "file", "path": s} if isinstance(s, str) else s for s in sinks]
    lines = []
    for name, value in tables.items():
        for table in value if isinstance(value, list) else [value]:
            lines.append(f"[[{name}]]" if isinstance(value, list) else f"[{name}]")
            lines += [f"{key} = {json.dumps(setting)}" for key, setting in table.items()]
    Path("c.toml").write_text("\n".join(lines))


CURVE = {"type": "zmq", "bind": 5555, "secret_key_file": "k.key", "client_keys_file": "k.pub"}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"sinks": ["state"], "state": {"path": "state"}}, "overwrite the state file"),
        ({"sinks": ["state-journal"], "state": {"path": "state"}}, "journal"),
        ({"sinks": ["linked/checkpoint.sqlite"], "state": {"path": "sub"}}, "the state file"),
        ({"sinks": ["s.dead-letters.jsonl"], "state": {"path": "s"}}, "the dead-letter file"),
        ({"sinks": ["s.crash-marker"], "state": {"path": "s"}}, "the crash marker"),
        ({"sinks": ["linked/s.0a.spool"], "state": {"path": "sub/s"}}, "spool file"),
        ({"sinks": ["s.0a.spool-wal"], "state": {"path": "s"}}, "spool file"),
        ({"sinks": ["d"]}, "overwrite the detector file"),
        ({"sinks": ["c.toml"]}, "overwrite the config file"),
        ({"sinks": ["sub/events", "linked/events"]}, "overwrite `path` of the sink"),
        ({"sinks": ["k.key"], "source": CURVE}, "`secret_key_file` of the source"),
        ({"sinks": [CURVE | {"bind": 5556}, "k.pub"]}, "`client_keys_file` of the sink"),
        ({"state": {"path": "c.toml"}}, "the state file .* the config file"),
        ({"state": {"path": "d"}}, "the state file .* the detector file"),
        ({"state": {"path": "r"}, "recorder": {"path": "r"}}, "recorder's directory"),
        ({"sinks": ["r"], "recorder": {"path": "r"}}, "recorder's directory"),
        ({"sinks": ["linked/d/rough/x.npy"], "recorder": {"path": "sub"}}, "directory .* contains"),
        ({"sinks": ["r/.open-episodes.json"], "recorder": {"path": "r"}}, "manifest"),
        ({"recorder": {"path": "."}}, "directory .* the detector file"),
        ({"source": {"type": "zmq", "bind": "ipc://d"}}, "socket .* the detector file"),
    ],
)
def test_a_config_whose_output_overwrites_a_file_is_refused(config, cause):
    run_command("keygen k")
    write_config(**config)
    result = run_command("check c.toml")
    assert result.exit_code == 2 and re.search(cause, result.stderr), result.stderr


def test_check_refuses_a_hard_link_to_a_spool_file():
    Path("state.0a.spool").touch()
    Path("events").hardlink_to("state.0a.spool")
    write_config(sinks=["events"], state={"path": "state"})
    assert_refused("check c.toml", "spool file")


def test_check_refuses_a_source_of_the_wrong_width():
    write_config(source={"type": "zmq", "bind": 5555, "channels": ["x", "y"]})
    assert_refused("check c.toml", "c.toml, source zmq")


def test_a_config_may_share_a_directory_a_key_and_the_null_device():
    run_command("keygen k")
    Path("null").symlink_to(os.devnull)
    write_config(
        source=CURVE,
        sinks=[CURVE | {"bind": 5556}, "sub/events.jsonl", os.devnull, "null", {"type": "stdout"}],
        state={"path": "sub"},
        recorder={"path": "sub"},
    )
    Path("sub/checkpoint.sqlite.0a.spool").touch()
    before = read_all_files()
    assert run_command("check c.toml").exit_code == 0
    assert read_all_files() == before


class Mirror(msgspec.Struct):
    target: Path


class PluginSettings(TransportSettings):
    path: Path = Path("events")
    mirrors: list[Mirror] = msgspec.field(default_factory=list)
    log_file: Path | None = None


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (PluginSettings(mirrors=[Mirror(Path("state"))]), "`target` .* the state file"),
        (PluginSettings(log_file=Path("state")), "the state file .* `log_file`"),
        (PluginSettings(log_file=Path("d")), "`log_file` .* the detector file"),
    ],
)
def test_a_plugins_paths_are_found_in_its_settings(settings, cause):
    tables = {"source": [{"type": "zmq", "bind": 5555}], "detector": [{"file": "d"}]}
    config = parse_config(tables | {"state": {"path": "state"}})
    with pytest.raises(StreamdetError, match=cause):
        check_output_paths(config._replace(sinks={"plugin": FileSink(settings)}), None, [Path("d")])


def run_shell(line, **environment):
    command = ["bash", "-o", "pipefail", "-c", f"{shlex.join(COMMAND)} {line}"]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_redirected_streams_are_inputs_and_outputs():
    Path("x.txt").write_text("1\n2\n")
    result = run_shell("score m - < x.txt >> x.txt")
    assert result.returncode == 2 and "would overwrite standard input" in result.stderr
    assert Path("x.txt").read_text() == "1\n2\n"


@pytest.mark.parametrize(
    ("redirection", "cause"), [(">&-", "standard output is closed"), ("> /dev/full", "No space")]
)
def test_events_that_cannot_be_written_give_status_2_and_one_line(redirection, cause):
    result = run_shell(f"detect d live.npy {redirection}", PYTHONUNBUFFERED="")
    assert result.returncode == 2 and cause in result.stderr and result.stderr.count("\n") == 1


def test_a_pipe_that_closes_during_a_write_gives_status_1():
    # Two events exceed the pipe's capacity, so the unbuffered write is a partial one.
    line = f"detect d live.npy --stream {'s' * 100_000} | head -c 1"
    result = run_shell(line, PYTHONUNBUFFERED="1")
    assert (result.returncode, result.stdout, result.stderr) == (1, "{", "")


def test_watch_exits_with_status_1_when_its_pipe_is_closed():
    address, (reader, writer) = find_free_address(), os.pipe()
    os.close(reader)
    command = [*COMMAND, "watch", address, "--socket", "pull", "--format", "json", "-n", "1"]
    with subprocess.Popen(command, stdout=writer, stderr=subprocess.PIPE, text=True) as process:
        os.close(writer)
        try:
            with open_zmq_socket(zmq.PUSH, bind=address) as engine:
                assert engine.poll(60_000, zmq.POLLOUT)
                engine.send(b'{"event": "start"}')
                log = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 1 and log == f"listening on {address}\n"
