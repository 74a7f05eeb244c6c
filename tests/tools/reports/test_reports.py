import base64
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import streamdet
import streamdet_tools as tools
from streamdet.detection.settings import Calibration
from streamdet.errors import StreamdetError
from streamdet.io import container
from streamdet.preprocessing.decimation import Decimator
from streamdet_tools.cli import main
from streamdet_tools.reports.timelines import MAX_LISTED_EPISODES, MinMaxBins, Timeline
from support.examples import NORMAL_AR, TARGET_HMM
from support.factories import DETECTORS, MODELS, build_detector, draw_eventful_samples
from support.guides import Guide

pytestmark = pytest.mark.slow

SPECIAL_NAME = "_<script>$x^$ & 泵\x1b"


def run_cli(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def extract_svg_text(page):
    """All the text of a page's SVG images, which must be well-formed."""
    images = map(base64.b64decode, re.findall(r'base64,([^"]*)', page))
    return "\n".join(text for svg in images for text in ElementTree.XML(svg).itertext())


def get_bar_spans(report, label):
    """The (start, end) of each bar with that label."""
    bars = [c for axes in report.figure().axes for c in axes.collections if c.get_label() == label]
    return [tuple(path.get_extents().intervalx) for bar in bars for path in bar.get_paths()]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, detector, episode):
    monkeypatch.chdir(tmp_path)
    detector.save("d")
    np.save("live.npy", episode)


def test_guide(tmp_path):
    output = Guide("learn-from-recordings", tmp_path).run()
    start, end = map(json.loads, output.splitlines())
    assert 6000 < start["index"] < 6500 and 9000 < end["index"] < 11_000
    assert Path("today.png").read_bytes().startswith(b"\x89PNG")
    page = Path("pump.html").read_text()
    assert "rattle: 2 examples" in page and "seconds" in extract_svg_text(page)
    assert "under its own model" in extract_svg_text(page)
    assert not re.search(r"<script|<link|https?:", page)


@given(st.lists(st.integers(0, 9000), max_size=6))
def test_bins_hold_the_extrema_for_any_chunking(split_indices):
    x = np.random.default_rng(0).normal(size=(9000, 2))
    x[17, 1], x[4000:4100] = np.inf, np.nan
    bins = MinMaxBins(2)
    for chunk in np.split(x, sorted(split_indices)):
        bins.add_samples(chunk)
    binned = np.ma.masked_invalid(x[:, 1]).reshape(-1, 8)
    centres, low, high = bins.get_extrema(1)
    np.testing.assert_array_equal(
        [low, high], np.ma.filled(np.ma.array([binned.min(1), binned.max(1)]), np.nan)
    )
    np.testing.assert_array_equal(bins.find_missing(1), centres[binned.mask.any(1)])


def test_timeline_counts_all_episodes_in_bounded_memory(detector):
    x, repeating = TARGET_HMM.sample(400_000, seed=0), detector.replace(hold_off=1)
    timeline = Timeline(repeating)
    events = [event for chunk in np.array_split(x, 7) for event in timeline.update(chunk)]
    timeline.end_recording()
    assert events == repeating.detect(x)
    assert (
        timeline.label_counts["rough"] == sum(event.event == "start" for event in events) > 10_000
    )
    assert (
        len(timeline.episodes) == MAX_LISTED_EPISODES
        and len(timeline.start_indices["rough"]) < 5000
    )


def test_plot_shades_each_episode_in_seconds(detector, episode):
    start, end = detector.detect(episode)
    report = tools.plot(detector.replace(rate=100), episode)
    shaded = [c for c in report.figure().axes[-1].collections if c.get_label() == "episode: rough"]
    assert tuple(shaded[0].get_paths()[0].get_extents().intervalx) == pytest.approx(
        (start.index / 100, end.index / 100)
    )


@pytest.mark.parametrize(("suffix", "magic"), [("SVG", b"<?xml"), ("pdf", b"%PDF")])
def test_plot_option_does_not_change_the_events(suffix, magic):
    assert (
        run_cli(f"detect d live.npy --plot x.{suffix}").stdout
        == run_cli("detect d live.npy").stdout
    )
    assert Path(f"x.{suffix}").read_bytes().startswith(magic)


@pytest.mark.parametrize(
    ("x", "incomplete_count"),
    [([], 0), ([np.nan] * 9, 9), (draw_eventful_samples(1), 4)],
    ids=["empty", "missing", "extreme"],
)
def test_any_samples_can_be_plotted(detector, x, incomplete_count):
    detector = detector.replace(rule="window", window=20, threshold=-5, calibration=None)
    page = tools.plot(detector, x).html()
    missing = f"; {incomplete_count} with a missing value" if incomplete_count else ""
    assert f"<td>{len(x)} samples{missing}</td>" in page
    assert "threshold, -5" in (text := extract_svg_text(page))
    assert ("missing samples" in text) == bool(incomplete_count)


def test_threshold_stays_visible_in_a_long_episode():
    detector = streamdet.Detector(background=NORMAL_AR, threshold=30)
    x = np.concatenate([NORMAL_AR.sample(1000, seed=0), 5 * NORMAL_AR.sample(50_000, seed=1)])
    axes, peak = tools.plot(detector, x).figure().axes[-1], detector.trace(x).max()
    assert peak > 100 * detector.threshold
    to_axes = axes.transData + axes.transAxes.inverted()
    zero, threshold, top = to_axes.transform([(0, 0), (0, 30), (0, peak)])[:, 1]
    assert zero + 0.2 < threshold < top < 1


@pytest.mark.parametrize("rate", [None, 100])
def test_report_of_a_decimating_detector_counts_input_samples(rate):
    white, loud = (streamdet.AR(intercept=0, coefficients=[], variance=v) for v in (0.25, 25))
    detector = streamdet.Detector(
        background=white, targets={"loud": loud}, transforms=[Decimator(4)], threshold=20, rate=rate
    )
    # After a step in level each sample gives the most evidence, so the delay is not random.
    normal, target = np.random.default_rng(0).normal(size=(2, 4000)) + np.array([[0], [8]])
    figure = tools.report(detector, normal, {"loud": target}).figure()
    _, waveform, _, spectra, _, response, statistic = figure.axes
    scale = rate or 1
    assert waveform.get_xlim() == (0, 4000 / scale)
    assert spectra.lines[0].get_xdata().max() == pytest.approx(scale / 8, rel=0.15)
    delay = int(re.search(r"alarm after (\d+) samples", response.get_title("left"))[1])
    start = detector.detect(np.concatenate([normal, target]))[0]
    assert delay == pytest.approx(start.index - len(normal), abs=8)
    marker = next(line for line in statistic.lines if line.get_marker() == "v")
    assert marker.get_xdata() == pytest.approx([delay / scale])

    (span,) = get_bar_spans(
        tools.plot(detector, np.concatenate([normal, target])), "episode: loud"
    )[:1]
    assert span == pytest.approx((start.index / scale, 8000 / scale))
    assert "shorter than the filter" in str(tools.plot(detector, target[:47]).rows)
    short = tools.report(detector, normal, {"loud": target[:20]}).figure()
    assert "no alarm" in short.axes[-2].get_title("left")


def test_inspect_of_a_decimating_detector_counts_input_samples():
    background = streamdet.models.AdaptiveAR(order=2, samples=200)
    streamdet.Detector(
        background=background, transforms=[Decimator(4)], threshold=30, warm_up=800, rate=100
    ).save("d")
    summary = json.loads(run_cli("inspect --json d").stdout)
    assert (summary["decimation"], summary["filter_length"], summary["rate"]) == (4, 48, 100)
    assert (summary["warm_up"], summary["background"]["sizes"]) == (
        1600,
        {"order": 2, "samples": 800},
    )
    text = " ".join(tools.describe("d").split())
    assert "own first 800 samples" in text and "(25 Hz)" in text and "48 samples (480 ms)" in text


def test_names_are_escaped(episode):
    detector = streamdet.Detector(
        background=NORMAL_AR,
        targets={SPECIAL_NAME: TARGET_HMM},
        threshold=20,
        record={"columns": [SPECIAL_NAME]},
    )
    page = tools.report(detector, episode, {SPECIAL_NAME: episode[1000:2000]}).html()
    assert "<script" not in page and "&lt;script&gt;$x^$ &amp; 泵" in page
    assert f"episode: {SPECIAL_NAME[:-1]}" in extract_svg_text(page)
    assert "\x1b" not in tools.describe(detector)
    tools.plot(detector, episode, SPECIAL_NAME).save("x.png")


def test_only_held_out_data_are_marked_as_held_out():
    normal = [NORMAL_AR.sample(1000, seed=seed) for seed in range(8)]
    cross_validated = tools.learn(normal[0], kind="ar")
    assert "each quarter was held out in turn" in tools.describe(cross_validated)
    assert get_bar_spans(tools.report(cross_validated, normal[0]), "training data") == [(0, 1000)]
    targets = {"loud": 3 * normal[0]}
    many, one = (tools.learn(x, targets, kind="ar") for x in (normal, normal[0]))
    assert "every fourth recording, 2,000 samples" in tools.describe(many)
    assert get_bar_spans(tools.report(many, normal[::-1]), "held-out data") == [
        (0, 1000),
        (4000, 5000),
    ]
    assert get_bar_spans(tools.report(one, normal[1::-1]), "held-out data") == [(1749, 2000)]
    recalibrated = tools.describe(tools.calibrate(one, normal[1]))
    assert "by calibrate" in recalibrated and "to set the threshold" not in recalibrated


def test_diverged_draws_are_omitted_from_the_spectra(episode):
    unstable = streamdet.AR(intercept=0, coefficients=[1.5], variance=1)
    detector = streamdet.Detector(
        background=NORMAL_AR,
        targets={"unstable": unstable},
        threshold=20,
        calibration=Calibration(outlier_thresholds=[-9, -9]),
    )
    figure = tools.report(detector, episode[:1000], {"unstable": episode}).figure()
    (spectra,) = (axes for axes in figure.axes if axes.get_ylabel() == "power, dB")
    assert spectra.get_ylim()[1] < 40 and "32 of 32 draws diverged" in spectra.texts[0].get_text()


def test_report_without_a_recording():
    assert run_cli("learn --warm-up 1000 -o any --report any.html").exit_code == 0
    assert "no recording has verified" in Path("any.html").read_text()


def test_report_rejects_invalid_arguments(detector, episode):
    with pytest.raises(StreamdetError, match="no target 'smooth'"):
        tools.report(detector, episode, {"smooth": episode})
    with pytest.raises(StreamdetError, match="needs a detector"):
        tools.report(NORMAL_AR)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("learn --normal absent -o x --report x.jpg", ".png, .svg, .pdf, .html"),
        ("learn --normal absent -o x --report nowhere/x.png", "no directory nowhere"),
        ("learn --normal absent -o x.png --report x.png", "overwrite the detector"),
        ("learn --normal absent --target a=empty -o x", "no recordings directly in"),
        ("detect d absent --plot x", ".png, .svg, .pdf, .html"),
        ("inspect live.npy", "not a streamdet model or detector"),
    ],
)
def test_invalid_paths_are_rejected_before_reading_input(line, cause):
    Path("empty/below").mkdir(parents=True)
    Path("empty/.hidden").touch()
    Path("empty/below/a.npy").touch()
    result = run_cli(line)
    assert result.exit_code == 2 and cause in result.stderr


@pytest.mark.parametrize(("kind", "rule"), DETECTORS)
def test_inspect_describes_every_kind_under_every_rule(kind, rule):
    build_detector(kind, rule).save("d")
    MODELS[kind].save("m")
    summary, model = (json.loads(run_cli(f"inspect --json {name}").stdout) for name in "dm")
    assert (summary["rule"], summary["background"], model["kind"]) == (rule, model, kind)
    assert summary["state_bytes"] == sum(
        table.nbytes for table in build_detector(kind, rule).create_tables(1)
    )
    assert "100 Hz" in run_cli("inspect d").stdout and "plugin" not in run_cli("inspect m").stdout


def test_inspect_handles_missing_plugins_and_malformed_records(detector):
    root, background, target = detector.to_parts()
    root.fields["rule"] = "novel"
    container.write_parts("foreign", [root, background, target._replace(kind="wavelet")])
    assert json.loads(run_cli("inspect --json foreign").stdout)["needs"] == [
        "model 'wavelet'",
        "rule 'novel'",
    ]
    assert "not installed" in run_cli("inspect foreign").stdout
    malformed = dict.fromkeys(["delays", "normal", "targets", "columns", "held_out_samples"], "?")
    assert "not measured" in tools.describe(detector.replace(record=malformed))
