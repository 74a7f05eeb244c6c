import logging
from datetime import datetime
from functools import partial
from html import escape
from pathlib import Path

import numpy as np
import pytest

import streamdet_tools as tools
from tests.support.commands import run_command
from tests.support.operating_modes import draw_signal


@pytest.fixture
def draw():
    return partial(draw_signal, np.random.default_rng(0))


def get_texts(report, heading):
    return " ".join(text for each, text in report.rows if each == heading)


def test_the_verdict_follows_the_checks(draw):
    detector = tools.learn(normal := draw(6000), kind="ar")
    sound = tools.report(detector, normal)
    assert sound.rows[0] == ("Verdict", "READY TO TRY: no check failed")
    assert "ten times the gain" in get_texts(sound, "Passed")
    assert "level, variance" in get_texts(sound, "Time scales")

    faulty = np.append(normal, draw(500, level=9))
    assert get_texts(tools.report(detector, faulty), "Failed") == "1 episode in the normal data"
    assert not get_texts(tools.report(detector, faulty, labels=[(6000, 6500, "x")]), "Failed")

    blind = tools.report(tools.learn(normal, kind="ar", threshold=1e12, multiscale=False), normal)
    assert get_texts(blind, "Verdict").startswith("NOT READY")
    assert "ten times the gain" in get_texts(blind, "Failed")
    assert "record more" in get_texts(blind, "Next")


@pytest.mark.slow
def test_the_page_has_the_warnings_date_and_names(draw, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    np.save("<site>.npy", draw(6000))
    options = "--kind ar --threshold 1e12 --no-multiscale --report a.html"
    run_command(f"learn --normal <site>.npy {options} -o a.detector")
    warnings = [x.getMessage() for x in caplog.records if x.levelno >= logging.WARNING]
    assert warnings
    page = Path("a.html").read_text()
    for text in *warnings, "<site>.npy", datetime.now().astimezone().date().isoformat():
        assert escape(text) in page


@pytest.mark.slow
def test_commands_take_a_self_starting_detector(draw, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.append(draw(6000), draw(500, level=9)))
    Path("labels.csv").write_text("6000,6500,step\n")
    assert run_command("learn --rate 1 --report a.html -o a.detector").exit_code == 0
    assert "UNTESTED" in Path("a.html").read_text()
    description = run_command("inspect a.detector").stdout
    assert "own past" in description
    assert "plugin" not in description
    assert run_command("detect a.detector x.npy --plot a.svg").exit_code == 0
    assert run_command("evaluate a.detector x.npy --labels labels.csv").exit_code == 0
    assert "not a recording" in run_command("simulate noise --like a.detector").stderr
    refusal = run_command("evaluate a.detector --normal x.npy --target x.npy")
    assert (refusal.exit_code, "--labels" in refusal.stderr) == (2, True)
