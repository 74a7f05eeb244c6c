import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.signal import welch

import streamdet
from support.commands import run_command
from support.examples import NORMAL_AR, TARGET_HMM, summarise_events
from support.processes import COMMAND

pytestmark = pytest.mark.usefixtures("input_files")


def test_train_then_score(episode):
    assert (
        run_command("train live.npy live.npy --kind hfhmm --states 3 --order 2 -o new").exit_code
        == 0
    )
    scores = [float(line) for line in run_command("score new live.npy").stdout.splitlines()]
    assert scores == streamdet.load("new").score(episode).tolist()


def test_score_reads_a_pipe_to_its_end(episode):
    text = "\n".join(map(repr, episode.tolist())).encode()
    output = subprocess.check_output([*COMMAND, "score", "m", "/dev/stdin"], input=text)
    assert list(map(float, output.split())) == NORMAL_AR.score(episode).tolist()


def test_detect_selects_the_training_column_by_name(episode):
    recordings = {
        "n1": NORMAL_AR.sample(3000, 5),
        "n2": NORMAL_AR.sample(3000, 6),
        "f": TARGET_HMM.sample(3000, 7),
    }
    for name, x in (recordings | {"live": episode}).items():
        columns = {"vib": x, "other": x[::-1]} if name == "live" else {"other": x[::-1], "vib": x}
        np.savetxt(
            name, np.column_stack([*columns.values()]), "%.17g", ",", header=",".join(columns)
        )
    line = "learn --normal n1 n2 --target rough=f --column vib --rate 9 --false-alarm-every 8h -o e"
    assert run_command(line).exit_code == 0
    events = [json.loads(line) for line in run_command("detect e live").stdout.splitlines()]
    assert (
        summarise_events(events) == summarise_events(streamdet.load("e").detect(episode))
        and len(events) == 2
    )
    assert (events[0]["detector"], events[0]["stream"], events[0]["time"]) == ("e", "live", None)
    assert run_command("detect e live --rate 50").exit_code == 2


def test_a_valid_range_and_the_excluded_codes_reach_inspect():
    normal = np.random.default_rng(0).normal(size=(2000, 2))
    normal[500:520, 0], normal[900:905, 1] = -9999, 85
    np.save("coded.npy", normal)
    ranges = "--valid-range -40 125 --valid-range -inf 500"
    assert run_command(f"learn --normal coded.npy {ranges} --kind ar -o ranged").exit_code == 0
    text = " ".join(run_command("inspect ranged").stdout.split())
    assert "a valid range of -40 to 125, -inf to 500" in text
    assert "5 sample(s) of the error code 85" in text and "9999" not in text


@pytest.mark.parametrize(
    ("option", "transform", "decimation"),
    [("--decimate 4", "decimat", 4), ("--envelope 20 120", "envelope", 10)],
)
def test_a_learned_transform_reaches_detect_and_inspect(option, transform, decimation):
    noise = np.random.default_rng(0).normal(size=(2, 16_000))
    noise[1, 8000:] += 8 * np.sin(2 * np.pi * 0.07 * np.arange(8000))  # 70 Hz, in both passbands.
    np.save("normal.npy", noise[0])
    np.save("tone.npy", noise[1])
    result = run_command(f"learn --normal normal.npy --rate 1000 {option} --kind ar -o new")
    assert result.exit_code == 0, result.stderr
    summary = json.loads(run_command("inspect new --json").stdout)
    (description,) = summary["transforms"]
    assert transform in description.lower() and description in run_command("inspect new").stdout
    assert summary["decimation"] == decimation
    events = [json.loads(line) for line in run_command("detect new tone.npy").stdout.splitlines()]
    assert [event["event"] for event in events] == ["start"]
    assert 8000 <= events[0]["index"] < 8500  # In input samples.


INTERRUPTED_COMMAND = """
import signal, sys, threading
from streamdet_tools.cli import main

def interrupt(**_):
    if sys.argv[1] == "train":
        threading.Thread(target=threading.Event().wait).start()  # A worker that never returns.
    signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
main.commands[sys.argv[1]].callback = interrupt
main()
"""


@pytest.mark.parametrize(
    ("line", "status"),
    [("train x -o y", -signal.SIGINT), ("run x", 1), ("watch x", 1), ("feed x y", 1)],
)
def test_sigint_kills_offline_commands_and_aborts_live_ones(line, status):
    command = [sys.executable, "-c", INTERRUPTED_COMMAND, *line.split()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert (result.returncode, result.stderr.strip()) == (status, "Aborted!" * (status == 1))


def test_sample_prints_draws_modes_densities_and_entropy(episode):
    def read_numbers(options):
        return np.loadtxt(
            run_command(f"sample m --past live.npy {options}").stdout.splitlines(), delimiter=","
        )

    mean = episode[-2:] @ [-0.4, 0.9]
    np.testing.assert_array_equal(
        read_numbers("-n 5 --seed 3"), NORMAL_AR.sample(5, 3, past=episode)
    )
    assert read_numbers("--show most-likely -n 2")[0] == pytest.approx(mean)
    grid, density = read_numbers("--show density").T
    np.testing.assert_allclose(density, np.exp(-((grid - mean) ** 2) / 2) / np.sqrt(2 * np.pi))
    assert np.trapezoid(density, grid) == pytest.approx(1, abs=1e-3)
    assert float(run_command("sample m --show entropy-rate").stdout) == pytest.approx(
        1.419, abs=0.01
    )


def test_a_given_channel_is_selected_by_name(episode):
    np.savetxt("a.csv", episode[:600].reshape(-1, 2), delimiter=",", header="flow,speed")
    assert (
        run_command(
            "train a.csv --kind kde --history 1 --statistics 1 --given speed -o k"
        ).exit_code
        == 0
    )
    assert streamdet.load("k").given == (1,)
    np.save("side.npy", [0.5, 1.5])
    assert [
        line.split(",")[1] for line in run_command("sample k --given side.npy").stdout.split()
    ] == [
        "0.5",
        "1.5",
    ]


def test_verify_prints_a_result_for_each_file():
    times = np.linspace(0, 1, 100)
    for index, frequency in enumerate([20, 20.2, 19.8, 20.1, 33]):
        np.save(f"{index}.npy", np.sin(frequency * times**2))
    lines = run_command("verify 3.npy 4.npy --enrolled 0.npy 1.npy 2.npy").stdout.splitlines()
    assert [(v["file"], v["accepted"]) for v in map(json.loads, lines)] == [
        ("3.npy", True),
        ("4.npy", False),
    ]


def test_simulated_noise_has_the_spectrum_of_the_signal():
    run_command("simulate double-scroll --snr 0 -n 200000 -o a.npy")
    run_command("simulate noise -n 200000 -o b.csv")
    ratio = welch(np.load("a.npy"), nperseg=64)[1] / welch(np.loadtxt("b.csv"), nperseg=64)[1]
    np.testing.assert_allclose(ratio, 1, atol=0.15)


SOURCE = '[[source]]\ntype = "zmq"\nbind = "tcp://127.0.0.1:*"\n'
DETECTOR = '[[detector]]\nfile = "d"\n'


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("[", "not TOML"),
        (DETECTOR, "`source`"),
        (SOURCE + "bnd = 1\n" + DETECTOR, "source 1: Object contains unknown field `bnd`"),
        (SOURCE + DETECTOR + "[other]", "`other`"),
        (SOURCE + 'format = "xml"\n' + DETECTOR, "format"),
        (SOURCE + 'connect = "x"\n' + DETECTOR, "either"),
        (SOURCE.replace("tcp://", "") + DETECTOR, "`bind` must be"),
        (SOURCE + DETECTOR * 2, "two detectors"),
        (SOURCE + DETECTOR.replace('"d"', '"m"'), "is a model"),
        (SOURCE + DETECTOR + '[[sink]]\ntype = "file"\npath = "no/such"', "cannot write"),
        (
            SOURCE + DETECTOR + '[[sink]]\ntype = "file"\npath = "e"\n[state]\npath = "d"',
            "state file",
        ),
        (
            '[[source]]\ntype = "mqtt"\nurl = "mqtt://127.0.0.1"\ntopic = "a#"\n' + DETECTOR,
            "whole level",
        ),
    ],
)
def test_a_bad_config_names_the_cause(config, cause):
    Path("c.toml").write_text(config)
    result = run_command("run c.toml")
    assert result.exit_code == 2 and cause in result.stderr


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("detect d absent.npy", "absent.npy"),
        ("detect live.npy live.npy", "not a streamdet"),
        ("detect m live.npy", "is a model"),
        ("score d live.npy", "is a detector"),
        ("score m live.npy --column 1", "no column"),
        ("score m live.npy --column 0 --column 0", "2 channel(s)"),
        ("train live.npy --kind other -o x", "unknown kind"),
        ("train live.npy --kind ar --order 201 -o x", "order"),
        ("train live.npy -o live.npy", "overwrite"),
        ("train live.npy -o no/x", "no directory"),
        ("learn --normal live.npy --target live.npy -o x", "NAME=FILE"),
        ("learn --normal live.npy --feature absent -o x", "got ('absent',)"),
        ("learn --normal live.npy --envelope 10 20 -o x", "sample rate"),
        ("feed live.npy mqtt://127.0.0.1", "topic"),
    ],
)
def test_bad_input_exits_2_with_the_cause(line, cause):
    result = run_command(line)
    assert result.exit_code == 2 and cause in result.stderr and not result.stdout


def test_it_runs_where_no_kernel_cache_can_be_written(tmp_path):
    # A file in place of each cache directory blocks even root, unlike permissions.
    package = tmp_path / "site/streamdet"
    shutil.copytree(Path(streamdet.__file__).parent, package, ignore=lambda *_: ["__pycache__"])
    for path in list(package.rglob("__init__.py")):
        (path.parent / "__pycache__").touch()
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("NUMBA", "XDG"))}
    script = "import streamdet as s; print(s.__file__, s.load('../m').sample(1, seed=0))"
    output = subprocess.check_output(
        [sys.executable, "-c", script],
        cwd=package.parent,
        env=environment | {"HOME": str(tmp_path / "m")},
    )
    assert output.decode().split(" ", 1) == [
        f"{package}/__init__.py",
        f"{streamdet.load(tmp_path / 'm').sample(1, seed=0)}\n",
    ]
