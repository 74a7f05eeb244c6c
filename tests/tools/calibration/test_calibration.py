import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from scipy.signal import lfilter

import streamdet
from streamdet import AR, StreamdetError
from streamdet_tools import calibrate, learn, mix
from streamdet_tools.cli import main
from streamdet_tools.recordings import labels
from support.examples import NORMAL_AR, TARGET_HMM, make_random_ar
from support.factories import find_starts

pytestmark = pytest.mark.slow

NORMAL = NORMAL_AR.sample(12_000, seed=10)
TONE = AR(intercept=0, coefficients=[-1.5, -0.81], variance=25)
AS_AR = {"kind": "ar"}


def draw_noise(count, seed, freedom=1e9, gain=1.0, pole=0.7):
    return lfilter([gain], [1, -pole], np.random.default_rng(seed).standard_t(freedom, count))


@pytest.fixture(scope="module")
def tone_detector():
    return learn(NORMAL, {"tone": TONE.sample(6000, seed=0)}, **AS_AR)


@pytest.mark.parametrize("freedom", [3, 1e9])
def test_typicality_keeps_its_rate(freedom):
    counts = [
        len(
            find_starts(
                learn(draw_noise(4000, seed, freedom), false_alarm_every=100_000, **AS_AR),
                draw_noise(500_000, 50 + seed, freedom),
            )
        )
        for seed in range(5)
    ]
    assert np.median(counts) <= 5 and max(counts) <= 25


@pytest.mark.parametrize("recorded", [True, False])
def test_a_fleet_keeps_its_rate_after_warm_up(recorded):
    normal = draw_noise(12_000, 0) if recorded else None
    detector = learn(normal, warm_up=2000, false_alarm_every=50_000, **AS_AR if recorded else {})
    false_count = detected_count = 0
    for seed, (gain, pole) in enumerate(
        np.random.default_rng(1).normal([1, 0.7], [0.1, 0.02], (50, 2))
    ):
        x = draw_noise(13_000, seed, gain=gain, pole=pole)
        x[12_000:] *= 2
        indices = np.array(find_starts(detector, x))
        false_count, detected_count = (
            false_count + (indices < 12_000).sum(),
            detected_count + (indices >= 12_000).any(),
        )
    assert false_count <= 20 and detected_count >= 48


def test_no_recording_is_needed_for_any_units_or_channels():
    detector = learn(warm_up="20s", rate=100, channels=3)
    x = make_random_ar(2, 3).sample(9000, seed=0) * [1e-9, 1, 1e9] + [0, 1e6, 0]
    x[8000:, 2] *= 2
    (start,) = detector.detect(x)
    assert 8000 <= start.index < 8200 and start.channel == 2
    assert detector.record["held_out_samples"] == 0


def test_a_fault_recorded_at_a_high_snr_is_found_at_a_low_one(tone_detector):
    quiet = NORMAL_AR.sample(5000, seed=1)
    x = np.append(quiet[:2000], mix(TONE.sample(3000, seed=2), quiet[2000:], -15))
    (start,) = tone_detector.detect(x)
    assert 2000 < start.index < 4000 and -18 <= start.snr_db <= -11
    assert learn(NORMAL, {"tone": TONE.sample(6000, seed=0)}, faint=False, **AS_AR).detect(x) == []


def test_faint_rungs_ignore_a_small_change_of_gain():
    detector = learn(NORMAL, {"louder": 5 * NORMAL_AR.sample(6000, seed=0)}, **AS_AR)
    assert detector.detect(1.2 * NORMAL_AR.sample(100_000, seed=1)) == []
    assert find_starts(detector, 1.8 * NORMAL_AR.sample(1000, seed=1))


def test_the_recorded_delay_matches_the_measured_one(tone_detector):
    loud, faint, *_ = tone_detector.record["delays"]
    assert tone_detector.record["held_out_samples"] == pytest.approx(3000, abs=20)
    for expected in loud, faint:
        rung = tone_detector.targets["tone"].rungs[expected["snr_db"]]
        trials = (np.append(NORMAL[:500], rung.sample(20_000, seed=100 + k)) for k in range(15))
        delay = np.median([find_starts(tone_detector, x)[0] - 500 for x in trials])
        assert 0.6 < delay / expected["delay"] < 1.6


def test_calibrating_on_site_restores_the_rate_and_keeps_the_models():
    detector = learn(NORMAL, false_alarm_every=10**6, **AS_AR)
    site, unseen = (1.3 * NORMAL_AR.sample(count, seed=count) for count in (10_000, 200_000))
    recalibrated = calibrate(detector, site)
    assert find_starts(detector, unseen) and not find_starts(recalibrated, unseen)
    assert (
        recalibrated.background is detector.background
        and recalibrated.record["false_alarm_every"] == 10**6
    )
    assert calibrate(detector, site, false_alarm_every=1e12).threshold > recalibrated.threshold + 10


@pytest.mark.parametrize("costs", [(10, 2), [[1, 5], [11, 3]]])
def test_bayes_costs_give_frasers_threshold(costs):
    detector = learn(
        NORMAL,
        {"r": TARGET_HMM.sample(2000, seed=0)},
        rule="window",
        window=50,
        costs=costs,
        prior=0.2,
        **AS_AR,
    )
    assert detector.threshold == pytest.approx(np.log(10 * 0.8 / (2 * 0.2)))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"costs": (1, 1)}, "go together"),
        ({"costs": (1, -1), "prior": 0.5}, "cost more"),
        ({"costs": (1, 1), "prior": 1}, "prior"),
        ({"costs": (1, 9), "prior": 0.5}, "must be positive"),
        ({"threshold": 5, "false_alarm_every": 100}, "one of"),
        ({"normal": None, "warm_up": 200}, "or leave it out"),
        ({"warm_up": 5}, "warm_up"),
        ({"hold_off": "1s"}, "sample rate"),
        ({"snr_db": 0}, "targets"),
        ({"labels": [(50, 20, "a")]}, "end after"),
        ({"labels": [(1.5, 20, "a")]}, "whole samples"),
        ({"labels": [(99_000, 99_100, "a")]}, "past the recording"),
        ({"targets": {"unknown": NORMAL, "b": NORMAL}}, "rename"),
    ],
)
def test_invalid_options_raise_an_error_that_names_the_cause(options, cause):
    with pytest.raises(StreamdetError, match=cause):
        learn(**{"normal": NORMAL} | options)


def draw_beats(seed):
    x, onsets = NORMAL_AR.sample(20_000, seed=seed), range(300, 19_800, 400)
    for onset in onsets:
        x[onset : onset + 80] = TONE.sample(80, seed=[seed, onset])
    return x, onsets


def test_labels_cut_targets_out_of_the_normal_data(tmp_path, monkeypatch):
    def run_command(line):
        result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    monkeypatch.chdir(tmp_path)
    (x, onsets), (later, _) = draw_beats(0), draw_beats(1)
    np.save("x.npy", x)
    np.save("later.npy", later)
    Path("l.txt").write_text(
        "".join(f"{a / 100:.6f}\t{a / 100 + 0.805:.6f}\tbeat\n" for a in onsets)
    )
    run_command("learn --normal x.npy --labels l.txt --rate 100 --hold-off 1s --kind ar -o d")
    assert streamdet.load("d").background.variance == pytest.approx(1, abs=0.05)
    run_command("calibrate d --normal later.npy --labels l.txt --false-alarm-every 1y -o d")
    events = [json.loads(line) for line in run_command("detect d later.npy").splitlines()]
    assert [e["index"] // 100 * 100 for e in events if e["event"] == "start"] == list(onsets)
    run_command("train x.npy --states 2 --order 2 -o a")
    run_command("simulate noise --like x.npy -n 5000 -o n.npy")
    run_command("train n.npy --kind ar -o b")
    run_command("compose a b --snr -3 --order 20 -o c")
    assert (streamdet.load("c").states, streamdet.load("c").order) == (2, 20)


LABEL_FILES = {
    "plain": "100,250,inner race\n300,425,ball\n500,600,ball\n",
    "header": "start,end,name\n100,250,inner\xa0race\n300,425,ball\n500,600,ball\n",
    "reordered": ",Label,From,To\n0,inner race,100,250\n1,ball,300,425\n2,Ball,500,600\n",
    "audacity": "1.000000\t2.500000\tinner race\n3.000000\t4.250000\tball\n5.0\t6.0\tball\n",
    "spreadsheet": "\ufeffRun 4;;\r\n\r\nStart (s);End (s);Name\r\n"
    "1;2,5;inner race\r\n;;\r\n3;4,25;ball\r\n5;6;ball\r\n",
    "units row": "start,end,name\nus,us,-\n1e6,2.5e6,inner race\n3e6,4.25e6,ball\n5e6,6e6,ball\n",
    "milliseconds": "start_ms,end_ms,name\n1000,2500,inner race\n3000,4250,ball\n5000,6000,ball",
}


@pytest.mark.parametrize("text", LABEL_FILES.values(), ids=LABEL_FILES)
def test_every_form_gives_the_same_labels(text, tmp_path):
    (tmp_path / "l").write_bytes(text.encode())
    assert labels.read_labels(tmp_path / "l", 100) == [
        (100, 250, "inner race"),
        (300, 425, "ball"),
        (500, 600, "ball"),
    ]


@pytest.mark.parametrize(
    ("text", "rate", "cause"),
    [
        ("1.5,2.5,a\n", None, "--rate"),
        ("1.0,2.0,a\n", 100, "--label-units"),
        ("1,2,a\n3,4,\n5,6,a\n", None, "line 2"),
        ("1,2,a\n3,x,a\n5,6,a\n7,8,a\n", None, "line 2: 'x'"),
        ("1,2,a\n3,x,a\n", None, "line 2: 'x'"),
        ("x,2,a\n3,4,a\n5,6,a\n", None, "line 1: 'x'"),
        ("start,end,name\n#DIV/0!,60,a\n150,160,b\n", None, "line 2"),
        ("start,end,name\n50,60,\n150,160,\n", None, "line 2 lacks"),
        ("start;end;name\n5.000;6.000;a\n15.000;16.500;b\n", 100, "--label-units"),
        ("start,duration,name\n1,2,a\n", None, "three columns"),
    ],
)
def test_an_invalid_label_file_raises_an_error_that_names_the_cause(text, rate, cause, tmp_path):
    (tmp_path / "l").write_text(text)
    with pytest.raises(StreamdetError, match=cause):
        labels.read_labels(tmp_path / "l", rate)


def test_a_heavy_tailed_background_keeps_its_faint_rungs():
    detector = learn(draw_noise(20_000, 0, 4), {"tone": TONE.sample(6000, seed=0)})
    x = mix(TONE.sample(5000, seed=1), draw_noise(5000, 1, 4), -10)
    assert detector.background.states > 1 and len(find_starts(detector, x)) == 1


def test_a_change_of_gain_is_no_faint_target(tone_detector):
    assert tone_detector.detect(1.25 * NORMAL_AR.sample(200_000, seed=1)) == []


@pytest.mark.parametrize("defect", ["flat start", "outlier", "heavy tails"])
def test_a_defective_warm_up_neither_starts_nor_hides_an_episode(defect):
    detector = learn(warm_up=2000)
    for seed in range(5):
        x = draw_noise(100_000, seed, 3 if defect == "heavy tails" else 1e9)
        x[:1200] *= defect != "flat start"
        x[1500] += 1e4 * (defect == "outlier")
        x[97_000:] *= 2
        assert 97_000 < find_starts(detector, x)[0] < 98_500


def test_calibrate_keeps_explicit_thresholds_and_warns_of_a_fault(tone_detector, caplog):
    given = calibrate(tone_detector, NORMAL, threshold=50).replace(end_threshold=60)
    again = calibrate(given, NORMAL)
    assert (again.threshold, again.end_threshold) == (50, 60)
    calibrate(tone_detector, np.concatenate([NORMAL, TONE.sample(400, seed=0), NORMAL]))
    assert "held a fault" in caplog.text
