"""Each format round-trips, whole or in blocks, from a file or a pipe."""

import io
import json
import sys
import zipfile
from pathlib import Path

import edfio
import h5py
import matio
import nptdms
import numpy as np
import pandas as pd
import pymseed
import pytest
import soundfile
from click.testing import CliRunner
from scipy.io import savemat

import streamdet
import streamdet_tools as tools
from streamdet import StreamdetError
from streamdet_tools.cli import main
from support.examples import NORMAL_AR

SAMPLES = np.random.default_rng(0).integers(-999, 999, (500, 2)).astype(float)
TIMES = np.arange(len(SAMPLES)) / 250


def run_cli(command, stdin=None):
    return CliRunner().invoke(main, command.split(), input=stdin, catch_exceptions=False)


@pytest.fixture(autouse=True)
def use_small_blocks_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("streamdet.timeseries.tables._VALUES_PER_BLOCK", 300)
    monkeypatch.setattr("streamdet_tools.recordings.formats.delimited._CHUNK_BYTES", 3000)
    monkeypatch.setattr("streamdet.timeseries.assembly._LOOKAHEAD_VALUES", 1000)


def make_frame(times=TIMES):
    return pd.DataFrame({"time (s)": times, "a": SAMPLES[:, 0], "b": SAMPLES[:, 1]})


def make_dated_frame():
    return make_frame(pd.Timestamp("2026-01-01") + pd.to_timedelta(TIMES, "s"))


def write_matlab_73(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["run/x"], file["run/Fs"], file["t"] = SAMPLES.T, [[250.0]], TIMES[None]
    with Path(path).open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def write_miniseed(path, segments=((0, 500),), version=2):
    traces = pymseed.MS3TraceList()
    for name, values in zip("EN", SAMPLES.T, strict=True):
        for start, stop in segments:
            counts, time = values[start:stop].astype(np.int32), 1e9 + start / 250
            traces.add_data(f"FDSN:XX_AB__H_H_{name}", counts, "i", 250, starttime_seconds=time)
    traces.to_file(path, max_record_length=512, format_version=version)


def write_tdms(path):
    step = {"wf_increment": 0.004}
    with nptdms.TdmsWriter(path) as file:
        file.write_segment(
            [nptdms.ChannelObject("g", f"c{k}", SAMPLES[:, k], step) for k in (0, 1)]
        )


def write_dated_tdms(path):
    channels = {"time": make_dated_frame()["time (s)"].to_numpy("M8[us]"), "z": SAMPLES @ [1, 1j]}
    with nptdms.TdmsWriter(path) as file:
        file.write_segment([nptdms.ChannelObject("g", *each) for each in channels.items()])


def write_timetable(path, version):
    frame = make_dated_frame().set_index("time (s)").rename_axis("Time")
    matio.save_to_mat(path, {"run": frame}, version=version)


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file["run/x"] = SAMPLES
        file["run/x"].attrs["sample_rate"] = 250


def write_hdf5_records(path):
    with h5py.File(path, "w") as file:
        file["log"] = make_frame().to_records(index=False)


def write_json_lines(path):
    make_dated_frame().to_json(path, orient="records", lines=True, date_format="iso")


def write_edf(path, file_type=edfio.Edf, signal_type=edfio.EdfSignal):
    ranges = {"physical_range": (-999, 999), "digital_range": (-999, 999)}
    file_type([signal_type(values, 250, **ranges) for values in SAMPLES.T]).write(path)


def write_sigmf(path):
    SAMPLES.astype("<f4").tofile(path)
    global_fields = {"core:datatype": "cf32_le", "core:sample_rate": 250, "core:version": "1.2.0"}
    meta = {"global": global_fields, "captures": [{"core:sample_start": 0}], "annotations": []}
    Path(path).with_suffix(".sigmf-meta").write_text(json.dumps(meta))


# name: (writer, sample rate)
WRITERS = {
    "a.csv": (lambda path: make_frame().to_csv(path), 250),
    "dates.tsv": (
        lambda path: make_dated_frame().to_csv(path, sep="\t", decimal=",", index=False),
        250,
    ),
    "a.npy": (lambda path: np.save(path, SAMPLES), None),
    "wide.npy": (lambda path: np.save(path, SAMPLES.T.astype(">i2")), None),
    "timed.npy": (lambda path: np.save(path, make_frame().to_numpy()), 250),
    "records.npy": (lambda path: np.save(path, make_frame().to_records(index=False)), 250),
    "complex.npy": (lambda path: np.save(path, SAMPLES @ [1, 1j]), None),
    "a.npz": (lambda path: np.savez(path, x=SAMPLES, fs=250, note="pump"), 250),
    "a.mat": (lambda path: savemat(path, {"s": {"t": TIMES, "x": SAMPLES.T}, "note": "pump"}), 250),
    "hdf.mat": (write_matlab_73, 250),
    "a.wav": (lambda path: soundfile.write(path, SAMPLES, 250, "FLOAT"), 250),
    "a.flac": (lambda path: soundfile.write(path, SAMPLES.astype(np.int16), 250), 250),
    "a.parquet": (lambda path: make_dated_frame().set_index("time (s)").to_parquet(path), 250),
    "a.edf": (write_edf, 250),
    "a.bdf": (lambda path: write_edf(path, edfio.Bdf, edfio.BdfSignal), 250),
    "2.mseed": (write_miniseed, 250),
    "3.mseed": (lambda path: write_miniseed(path, version=3), 250),
    "a.tdms": (write_tdms, 250),
    "dated.tdms": (write_dated_tdms, 250),
    "timetable.mat": (lambda path: write_timetable(path, "v7"), 250),
    "timetable73.mat": (lambda path: write_timetable(path, "v7.3"), 250),
    "a.h5": (write_hdf5, 250),
    "records.h5": (write_hdf5_records, 250),
    "a.jsonl": (write_json_lines, 250),
    "a.xlsx": (lambda path: make_dated_frame().to_excel(path, index=False), 250),
    **{
        f"a.csv.{suffix}": (lambda path: make_frame().to_csv(path), 250)
        for suffix in ("gz", "bz2", "xz", "zip")
    },
    "a.sigmf-data": (write_sigmf, 250),
    "a.cf32": (lambda path: SAMPLES.astype("<f4").tofile(path), None),
}


@pytest.mark.parametrize("name", WRITERS)
def test_round_trip(name, monkeypatch):
    write, rate = WRITERS[name]
    write(name)
    assert len(list(tools.read_blocks(name))) > 1
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path(name).read_bytes())))
    for path in [name] if name in ("a.sigmf-data", "a.cf32") else [name, "-"]:
        recording = tools.read(path)
        assert (recording.samples * (2**15 if "flac" in name else 1)).tolist() == SAMPLES.tolist()
        assert recording.rate == rate


@pytest.mark.parametrize("name", [name for name in WRITERS if name[-2:] != "sv"])
@pytest.mark.parametrize("kept_bytes", [0, 21])
def test_truncated_file_error_names_the_file(name, kept_bytes):
    WRITERS[name][0](name)
    Path(name).write_bytes(
        Path(name).read_bytes()[: kept_bytes and (1 if "sigmf" in name else kept_bytes)]
    )
    with pytest.raises(StreamdetError, match=name):
        tools.read(name)


def test_raw_binary():
    SAMPLES.astype(">i2").tofile("a.bin")
    assert tools.read("a.bin", [1], dtype=">i2", interleaved=2).samples[:, 0].tolist() == [
        *SAMPLES[:, 1]
    ]
    for options, message in [
        ({}, "raw binary.*--dtype"),
        ({"dtype": "short int"}, "--dtype takes"),
        ({"dtype": "int16", "interleaved": 3}, "2 byte.* into a sample"),
    ]:
        with pytest.raises(StreamdetError, match=message):
            tools.read("a.bin", **options)


def test_miniseed_gap_becomes_missing_samples():
    write_miniseed("a.mseed", [(0, 140), (160, 500)])
    expected = SAMPLES.copy()
    expected[140:160] = np.nan
    np.testing.assert_array_equal(tools.read("a.mseed").samples, expected)


def test_arrays_of_different_lengths_require_column_selection():
    np.savez("a.npz", x=SAMPLES, marks=[3, 9, 4])
    with pytest.raises(StreamdetError, match=r"differ in length.*'marks' has 3.*--column"):
        tools.read("a.npz")
    assert tools.read("a.npz", "x").samples.tolist() == SAMPLES.tolist()


def test_miniseed_segment_from_an_unset_clock_is_a_bounded_gap():
    traces = pymseed.MS3TraceList()
    for time, values in (0, SAMPLES[:100, 0]), (1.8e9, SAMPLES[100:, 0]):
        traces.add_data(
            "FDSN:XX_AB__H_H_Z", values.astype(np.int32), "i", 100, starttime_seconds=time
        )
    traces.to_file("a.mseed", max_record_length=512)
    recording = tools.read("a.mseed")
    assert recording.samples[np.isfinite(recording.samples)].tolist() == SAMPLES[:, 0].tolist()
    assert len(recording) == 1500 and recording.times[1100] == 1.8e9


@pytest.mark.parametrize(
    "position", [{"core:global_index": 250}, {"core:datetime": "2026-01-01T00:00:01.000Z"}]
)
def test_sigmf_captures_give_headers_gaps_and_times(position):
    parts = (
        b"head",
        SAMPLES[:200].astype("<f4").tobytes(),
        b"header..",
        SAMPLES[200:].astype("<f4").tobytes(),
    )
    write_sigmf("a.sigmf-data")
    Path("a.sigmf-data").write_bytes(b"".join(parts))
    meta = json.loads(Path("a.sigmf-meta").read_text())
    meta["captures"] = [
        {"core:sample_start": 0, "core:header_bytes": 4, "core:datetime": "2026-01-01T00:00:00Z"},
        {"core:sample_start": 200, "core:header_bytes": 8} | position,
    ]
    Path("a.sigmf-meta").write_text(json.dumps(meta))
    recording = tools.read("a.sigmf-meta")
    np.testing.assert_array_equal(recording.samples, np.insert(SAMPLES, [200] * 50, np.nan, 0))
    assert recording.times[250] == pd.Timestamp("2026-01-01 00:00:01").timestamp()


def test_bdf_status_is_a_channel_only_if_selected():
    ranges = {"physical_range": (-999, 999), "digital_range": (-999, 999)}
    labelled = zip(["Cz", "Status"], SAMPLES.T, strict=True)
    edfio.Bdf([edfio.BdfSignal(x, 250, label=name, **ranges) for name, x in labelled]).write(
        "a.bdf"
    )
    assert tools.read("a.bdf").names == ["Cz"]
    assert tools.read("a.bdf", "Status").samples[:, 0].tolist() == SAMPLES[:, 1].tolist()


def test_workbook_sheets_and_error_cells(caplog):
    frame = make_dated_frame().astype({"a": object})
    frame.loc[3, "a"] = "#DIV/0!"
    with pd.ExcelWriter("a.xlsx") as writer:
        pd.DataFrame({"x": [4, 1, 7, 2]}).to_excel(writer, sheet_name="notes", index=False)
        frame.to_excel(writer, sheet_name="data", index=False, startrow=2)
    recording = tools.read("a.xlsx")
    assert recording.names == ["a", "b"] and np.argwhere(np.isnan(recording.samples)).tolist() == [
        [3, 0]
    ]
    assert "1 cell(s) of text" in caplog.text
    assert tools.read("a.xlsx", sheet="notes").names == ["x"]
    with pytest.raises(StreamdetError, match="--sheet takes 'notes', 'data'"):
        tools.read("a.xlsx", sheet="other")


@pytest.mark.parametrize("module", ["gzip", "bz2", "lzma", "compression.zstd"])
def test_damaged_compressed_file_error_names_the_file(module):
    content = bytearray(pytest.importorskip(module).compress(make_frame().to_csv().encode()))
    content[12:60] = bytes(48)
    Path("a").write_bytes(content)
    with pytest.raises(StreamdetError, match=r"\ba: "):
        tools.read("a")


def test_zip_with_several_members_requires_a_choice():
    with zipfile.ZipFile("a.zip", "w") as file:
        file.writestr("x.csv", make_frame().to_csv())
        file.writestr("y.csv", "y\n1\n")
    with pytest.raises(StreamdetError, match=r"--sheet takes one of 'x\.csv', 'y\.csv'"):
        tools.read("a.zip")
    assert tools.read("a.zip", sheet="x.csv").samples.tolist() == SAMPLES.tolist()


def test_missing_library_error_names_the_extra(monkeypatch):
    write_edf("a.edf")
    monkeypatch.setitem(sys.modules, "edfio", None)
    monkeypatch.delitem(sys.modules, "streamdet_tools.recordings.formats.edf", raising=False)
    with pytest.raises(StreamdetError, match=r"EDF file needs .* pip install '\.\[formats\]'"):
        tools.read("a.edf")


def test_matlab_73_without_h5py_names_the_extra(monkeypatch):
    write_matlab_73("a.mat")
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(StreamdetError, match=r"MATLAB file needs the package h5py.*\.\[formats\]"):
        tools.read("a.mat")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_errors_in_later_blocks_report_line_numbers(newline):
    lines = make_frame()[["a", "b"]].to_csv(index=False).splitlines()
    for row, message in (
        ("1,1.2.3", "451: '1.2.3'"),
        ("1,2,3", "451 has"),
        ("1,2,3,4", "451, saw 4"),
    ):
        Path("a.csv").write_bytes(newline.join([*lines[:450], row, *lines[450:]]).encode())
        with pytest.raises(StreamdetError, match=f"line {message}"):
            tools.read("a.csv")


def test_empty_rows_are_kept_across_blocks():
    with_missing = np.insert(SAMPLES, [300] * 4000, np.nan, axis=0)
    pd.DataFrame(with_missing, columns=["a", "b"]).to_csv("a.csv", index=False)
    np.testing.assert_array_equal(tools.read("a.csv", empty_rows="missing").samples, with_missing)


TEXT_VARIANTS = {
    "clean": lambda text: text,
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "title": lambda text: "Pump 2, June\n\n" + text,
    "bom": lambda text: "\ufeff" + text,
    "cr": lambda text: text.replace("\n", "\r"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
}


@pytest.mark.parametrize("transform", TEXT_VARIANTS.values(), ids=TEXT_VARIANTS)
def test_streamed_results_equal_in_memory_results(transform, detector, episode):
    text = pd.DataFrame({"t": np.arange(len(episode)) / 50, "x": episode}).to_csv(index=False)
    Path("a.csv").write_bytes(content := transform(text).encode())
    NORMAL_AR.save("m")
    detector.save("detector")
    assert [*map(float, run_cli("score m -", content).stdout.split())] == [
        *NORMAL_AR.score(episode)
    ]
    event_ids = [
        json.loads(line)["id"] for line in run_cli("detect detector a.csv").stdout.splitlines()
    ]
    assert event_ids == [event.id for event in detector.detect(episode, "a")] != []


def test_detect_reports_a_gap_and_a_file_that_ends_in_the_warm_up(detector, episode, caplog):
    detector.replace(warm_up=2048).save("d")
    np.save("a.npy", np.append(episode[:500], np.full(300, np.nan)))
    (line,) = run_cli("detect d a.npy").stdout.splitlines()
    assert json.loads(line)["event"] == "degraded"
    assert "ends inside the warm-up" in caplog.text


def test_rate_is_stored_and_enforced(episode):
    jitter = np.random.default_rng(0).normal(0, 5e-4, len(episode))
    for name, rate, noise in ("a", 100, 0), ("near", 100.8, jitter), ("far", 128, 0):
        times = np.arange(len(episode)) / rate + noise
        pd.DataFrame({"time (s)": times, "x": episode}).to_csv(name, index=False)
    assert run_cli("train a near --kind ar --order 1 -o m").exit_code == 0
    assert streamdet.load("m").record["rate"] == 100
    assert run_cli("learn --normal a --kind ar --order 1 --threshold 30 -o d").exit_code == 0
    assert streamdet.load("d").rate == 100
    assert run_cli("detect d near").exit_code == 0
    for command, message in [
        ("detect d far", "far is at 128 Hz, but training was at 100 Hz"),
        ("score m far", "far is at 128 Hz, but training was at 100 Hz"),
        ("train a far -o m", "far is at 128 Hz, but a is at 100 Hz"),
        ("train a --rate 50 -o m", "a is at 100 Hz, but --rate is 50 Hz"),
    ]:
        result = run_cli(command)
        assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr


def test_rate_option_overrides_unitless_timestamps():
    make_frame(TIMES * 1000 + 0.5).rename(columns={"time (s)": "t"}).to_csv("a", index=False)
    assert run_cli("train a --rate 250 --kind ar --order 1 -o m").exit_code == 0
    assert "give --rate" in run_cli("score m a").stderr
    assert run_cli("score m a --rate 250").exit_code == 0
