"""`streamdet monitor`, with a real broker."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from streamdet_tools.cli import main
from support.guides import Guide
from support.homeassistant import read_retained, read_sensors
from support.monitoring import Monitor
from support.processes import find_free_port, wait_until
from support.transports import write_certificate

sys.path.append(str(Path(__file__).parents[3] / "tools/benchmarks"))


def invoke(*arguments, **environment):
    return CliRunner().invoke(main, list(map(str, arguments)), env=environment)


def make_payloads(count):
    values = np.random.default_rng(0).normal(size=count) + 20 * (np.arange(count) >= 300)
    return [{"ts": 1.8e9 + 60 * n, "x": value} for n, value in enumerate(values.tolist())]


def test_the_written_config_is_valid_and_holds_no_secret(tmp_path):
    path, secrets = tmp_path / "a.toml", {"PASSWORD": "s3cret", "NOTIFY": "json://127.0.0.1/s3cret"}
    options = "--username", "u", "--password-env", "PASSWORD", "--notify-env", "NOTIFY"
    arguments = "monitor", "mqtt://127.0.0.1:1/a/#", *options, "--write-config", path
    assert invoke(*arguments, **secrets).exit_code == 0
    tables, result = tomllib.loads(text := path.read_text()), invoke("check", path, **secrets)
    assert "monitor, self-starting" in result.output and "s3cret" not in text + result.output
    assert (tables["source"][0]["topic"], tables["http"]["host"]) == ("a/#", "127.0.0.1")
    assert [sink["type"] for sink in tables["sink"]] == ["stdout", "apprise"]
    assert "File exists" in invoke(*arguments, **secrets).output and path.read_text() == text


def test_tls_options_reach_the_source_and_the_sinks_as_absolute_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_certificate(tmp_path, "client")
    options = "--ca-file", "client.crt", "--cert-file", "client.crt", "--key-file", "client.key"
    invoke("monitor", "mqtts://127.0.0.1:1", *options, "--publish", "a", "--write-config", "a.toml")
    tables = tomllib.loads((tmp_path / "a.toml").read_text())
    for table in tables["source"][0], tables["sink"][1]:
        assert table["ca_file"] == table["cert_file"] == str(tmp_path / "client.crt")
        assert table["key_file"] == str(tmp_path / "client.key")


@pytest.mark.parametrize(
    "url", ["mqtt://u:s3cret@127.0.0.1/a", "mqtt://u:s3cret/x@127.0.0.1/a", "tcp://127.0.0.1:1"]
)
def test_a_bad_url_is_rejected_without_being_quoted(tmp_path, url):
    result = invoke("monitor", url, "--write-config", tmp_path / "a.toml")
    assert result.exit_code == 2 and "s3cret" not in result.output
    assert not (tmp_path / "a.toml").exists()


@pytest.mark.slow
def test_it_logs_in_keeps_state_and_publishes_nothing_by_default(broker, tmp_path):
    passwords = tmp_path / "passwords"
    subprocess.run(["mosquitto_passwd", "-b", "-c", passwords, "u", "s3cret"], check=True)
    broker.enable_persistence()
    broker.stop()
    broker.config.write_text(f"{broker.config.read_text()}\npassword_file {passwords}\n")
    broker.start()
    options = "--username", "u", "--password-env", "PASSWORD"
    with broker.client("#") as (_, received):
        for payloads in make_payloads(320)[:250], make_payloads(320)[250:]:
            with Monitor(tmp_path, broker.url, *options, PASSWORD="s3cret") as monitor:
                broker.publish("a", payloads)
                wait_until(lambda payloads=payloads: monitor.count_messages() == len(payloads))
                assert monitor.url.startswith("http://127.0.0.1:") and monitor.get("/")[0] == 200
                events = monitor.stop()
        assert received.qsize() == 320 and not read_retained(broker)
    assert [(x["event"], x["stream"], x["onset"]) for x in events[:1]] == [("start", "a/x", 300)]
    assert "s3cret" not in monitor.log


@pytest.mark.slow
def test_home_assistant_follows_a_stream_and_our_own_topics_are_ignored(broker, engines, tmp_path):
    def wait_for_states(detector_state, stream_state):
        expected = {("monitor", None): detector_state, ("monitor", "a/x"): stream_state}
        wait_until(lambda: read_sensors(broker) == expected, 20)

    options = "--home-assistant", "--publish", "alarms", "--port", 0
    invoke("monitor", broker.url, *options, "--write-config", path := tmp_path / "a.toml")
    text = path.read_text() + "\n[limits]\nsilent_seconds = 4\n# [[detector]] is above.\n"
    engine, payloads = engines.start(text), make_payloads(320)
    for part, states in (
        (payloads[:1], ("OFF", "None")),
        (payloads[1:250], ("OFF", "OFF")),
        (payloads[250:], ("ON", "ON")),
        ([], ("ON", "unavailable")),
    ):
        broker.publish("a", part)
        wait_for_states(*states)
    assert engine.get_metric("streamdet_messages_total") > len(payloads)
    assert {event["stream"] for event in engine.stop()} == {"a/x"}


@pytest.mark.slow
def test_replayed_recordings_give_the_offline_detections(broker, data, tmp_path):
    from monitor import detect_offline, load_devices, replay_devices

    names = "fridge3", "office", "nyc_taxi", "ambient_temperature", "rogue_agent"
    devices = load_devices(data, 2500)
    devices = [x for x in devices if any(name in next(iter(x.series)) for name in names)]
    expected = {name: detect_offline(x) for device in devices for name, x in device.series.items()}
    expected = {name: detections for name, detections in expected.items() if detections}
    assert len(devices) == len(names) and len(expected) >= 3
    assert replay_devices(devices, broker, tmp_path) == expected


@pytest.mark.slow
def test_the_guide(broker, server, tmp_path, monkeypatch):
    server.default_response = 200
    monkeypatch.setenv("NOTIFY_URL", f"ntfy://127.0.0.1:{server.server_port}/a?mode=private")
    guide = Guide("monitor-a-broker", tmp_path, {"1883": broker.port, "8642": find_free_port()})
    output = guide.run(lambda: wait_until(lambda: server.posts, 30))
    events = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert (events[0]["event"], events[0]["stream"]) == ("start", "home/cellar/temperature")
    assert json.loads(server.posts[0][2])["message"] == events[0]["summary"]
    assert events[0]["summary"].partition(" over ")[0] in guide.text
