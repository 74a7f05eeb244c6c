"""Entry points, and the guide to the example plugin."""

import json
import re
import subprocess
import sys

import pytest

import streamdet
from streamdet import StreamdetError, plugin, testing
from streamdet.detection.rules import RULES
from streamdet.models import KINDS
from streamdet.transports import SINKS, SOURCES
from streamdet.transports.building import build_transport
from streamdet.transports.payloads import FORMATS
from support.examples import NORMAL_AR
from support.guides import ROOT, Guide
from support.prerequisites import skip_or_fail
from support.processes import wait_until

MODULE = """
import streamdet
from streamdet import plugin
from streamdet.transports import SINKS, SOURCES

class Mine(streamdet.AR):
    kind = "mine"

class Out(SINKS["stdout"]): ...
class In(SOURCES["zmq"]): ...
class Incomplete(plugin.StatisticRule): ...
"""


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    def install_plugin(package, entry_points):
        (directory := tmp_path / f"{package}-1.dist-info").mkdir()
        (directory / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
        (directory / "entry_points.txt").write_text(entry_points)
        (tmp_path / "mine.py").write_text(MODULE)
        monkeypatch.syspath_prepend(tmp_path)

    for registry in KINDS, RULES, SINKS, SOURCES:
        monkeypatch.setattr(registry, "_loaded", {})
    return install_plugin


def test_a_package_adds_a_model_a_source_and_a_sink(install_plugin):
    groups = {"models": "Mine", "sources": "In", "sinks": "Out"}
    install_plugin(
        "extra", "".join(f"[streamdet.{g}]\nmine = mine:{c}\n" for g, c in groups.items())
    )
    testing.check_model(KINDS["mine"](intercept=0, coefficients=[0.5], variance=1))
    assert type(build_transport(SINKS, {"type": "mine"}, "sink")).__name__ == "Out"
    assert (
        type(build_transport(SOURCES, {"type": "mine", "bind": "5555"}, "source")).__name__ == "In"
    )
    with pytest.raises(StreamdetError, match=r"`type` must be one of .*, mine, not 'min'"):
        build_transport(SINKS, {"type": "min"}, "sink")


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("absent:Rule", "cannot be imported: ModuleNotFoundError: No module named 'absent'"),
        ("mine:Mine", "must be a subclass of Rule"),
        ("mine:Incomplete", "does not define measure, prepare"),
        ("streamdet.detection.rules.typicality:Typicality", "must have name = 'odd'"),
    ],
)
def test_a_broken_plugin_is_named_and_other_rules_still_load(install_plugin, target, cause):
    install_plugin("extra", f"[streamdet.rules]\nodd = {target}\ntypicality = {target}\n")
    with pytest.raises(StreamdetError, match=f"plugin 'odd' .*from extra. {cause}"):
        streamdet.Detector(background=NORMAL_AR, rule="odd", threshold=9)
    with pytest.raises(
        StreamdetError, match="the rules are cusum, window, typicality, brief, multiscale, odd"
    ):
        streamdet.Detector(background=NORMAL_AR, rule="od", threshold=9)
    streamdet.Detector.parse_settings([], "typicality", threshold=9)


def test_two_packages_cannot_register_one_name(install_plugin):
    install_plugin("one", "[streamdet.sinks]\nmine = mine:Out\n")
    install_plugin("two", "[streamdet.sinks]\nmine = other:Out\n")
    with pytest.raises(StreamdetError, match="from one and two"):
        SINKS["mine"]


def test_built_ins_load_without_entry_points_or_test_frameworks():
    script = """
import sys, importlib.metadata, streamdet.plugin, streamdet.testing
from streamdet.transports import SINKS, building
importlib.metadata.entry_points = None
streamdet.Detector.parse_settings([], threshold=1)
building.build_transport(SINKS, {"type": "stdout"}, "")
assert not {"pytest", "hypothesis", "aiohttp"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_public_name_is_documented():
    text = (ROOT / "docs/plugins.md").read_text()
    assert [name for name in [*plugin.__all__, *testing.__all__] if f"`{name}" not in text] == []


def test_the_plugin_guide_runs(tmp_path, broker):
    if "senml" not in FORMATS:
        skip_or_fail("plugins/example is not installed")
    guide, log = Guide("write-a-plugin", tmp_path, {"1883": broker.port}), tmp_path / "events.jsonl"
    output = guide.run(lambda: wait_until(lambda: log.read_text().count("\n") >= 2, 30))
    offline = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    live = [json.loads(line) for line in log.read_text().splitlines()]
    assert [(e["event"], e["index"]) for e in live] == [(e["event"], e["index"]) for e in offline]
    assert len(live) == 2 and 3000 <= live[0]["index"] < 3020
    assert (live[0]["stream"], live[0]["time"]) == ("station-1/z", 1.7e9 + live[0]["index"] / 100)
    for excerpt in re.findall(r"^```(?:python|toml)\n(.*?)^```", guide.text, re.M | re.S):
        files = (ROOT / "plugins/example").rglob("*")
        assert any(excerpt in f.read_text() for f in files if f.suffix in (".py", ".toml")), excerpt
