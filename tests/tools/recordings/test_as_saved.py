"""Real instrument files, compared with reference parsers that share no library with streamdet."""

import csv
import struct
import wave
import zlib

import numpy as np
import pytest

import streamdet_tools as tools
from streamdet import StreamdetError

# name: header line count, separator, signal columns, length, rate
TEXT_FILES = {
    "excel_semicolon_decimal_comma.csv": (1, ";", [0, 1, 2, 3], 13, None),
    "keysight_scope_0.csv": (2, ",", [1, 2], 2000, 1e9),
    "labview_decimal_comma.lvm": (23, "\t", [1, 2], 10, 25600),
    "labview_multi_ch.lvm": (22, "\t", [1, 2, 3], 16384, 1 / 0.000977),
    "phyphox_comma.csv": (1, ",", [1, 2, 3, 4], 1741, 1740 / (8.873459431 - 0.052503337)),
    "phyprakit_Wellenform.csv": (3, ",", [1], 7817, 781250),
    "rigol_DS1052E.csv": (16, ",", [1, 2], 8192, 5e8),
    "rigol_DS1054Z-A.csv": (2, ",", [1, 2, 3, 4], 1200, 2e9),
    "rohde_schwarz_rtp_02.Wfm.csv": (0, ",", [0, 1], 4000, None),
    "tektronix_TEK0000.CSV": (0, ",", [4], 2500, 5e5),
}


def read_reference_csv(path, header_line_count, separator, columns):
    rows = list(csv.reader(path.read_text().splitlines()[header_line_count:], delimiter=separator))
    return [[float(row[k].replace(",", ".")) for k in columns] for row in rows if any(row)]


def assert_recording_equal(recording, samples, length, rate):
    assert len(recording.samples) == length
    np.testing.assert_array_equal(recording.samples, samples, strict=False)
    assert recording.rate == (rate and pytest.approx(rate, rel=1e-4))


@pytest.mark.parametrize("name", TEXT_FILES)
def test_text_files(data, name):
    path, (*layout, length, rate) = data / "as-saved" / name, TEXT_FILES[name]
    assert_recording_equal(tools.read(path), read_reference_csv(path, *layout), length, rate)


def test_pump_files_with_expected_names(data):
    paths = sorted(data.glob("pump/*/*.csv"))
    assert len(paths) == 35
    names = tools.read(data / "pump/anomaly-free/anomaly-free.csv").names
    for path in paths:
        rows = read_reference_csv(path, 1, ";", range(1, 9))
        assert_recording_equal(tools.read(path, expected=names), rows, len(rows), 1)


def test_wav(data):
    path = data / "as-saved/wav_stereo_24bit.wav"
    with wave.open(str(path)) as file:
        sample_bytes = np.frombuffer(file.readframes(file.getnframes()), np.uint8).reshape(-1, 3)
    counts = np.pad(sample_bytes, [(0, 0), (1, 0)]).view("<i4").reshape(-1, 2)
    assert_recording_equal(tools.read(path), counts / 2**31, 352_800, 44_100)


def test_matlab_4(data):
    path = data / "as-saved/physionet_a103l.mat"
    assert_recording_equal(
        tools.read(path), np.fromfile(path, "<i2", offset=24).reshape(-1, 3), 82_500, None
    )


def test_matlab_5(data):
    path = data / "as-saved/IR007_0.mat"
    content, arrays = path.read_bytes()[128:], []
    while content:
        element_type, size = struct.unpack_from("<II", content)
        element, content = content[8 : 8 + size], content[8 + size :]
        arrays.append((zlib.decompress(element) if element_type == 15 else element)[-8 * 121_265 :])
    signals = np.column_stack([np.frombuffer(array, "<f8") for array in arrays[:3]])
    assert_recording_equal(tools.read(path), signals, 121_265, None)
    assert_recording_equal(tools.read(path, "*_FE_time"), signals[:, 1:2], 121_265, None)


@pytest.mark.parametrize("suffix", ["data", "meta"])
def test_sigmf(data, suffix):
    counts = np.fromfile(data / "as-saved/sigmf_logo.sigmf-data", "<i2").reshape(-1, 2)
    recording = tools.read(data / f"as-saved/sigmf_logo.sigmf-{suffix}")
    assert_recording_equal(recording, counts / 2**15, 288_000, 48_000)


def test_edf(data, monkeypatch):
    monkeypatch.setattr("streamdet.timeseries.tables._VALUES_PER_BLOCK", 7000)
    path = data / "as-saved/short_psg.edf"
    content, count = path.read_bytes(), 7

    def read_header_field(offset):
        return np.frombuffer(content, "S8", count, 256 + offset * count).astype(float)

    physical_min, physical_max, digital_min, digital_max, sizes = map(
        read_header_field, (104, 112, 120, 128, 216)
    )
    records = np.frombuffer(content, "<i2", offset=256 * (count + 1)).reshape(-1, int(sizes.sum()))
    for k, counts in enumerate(np.split(records, sizes.cumsum()[:-1].astype(int), axis=1)):
        gain = (physical_max[k] - physical_min[k]) / (digital_max[k] - digital_min[k])
        values = physical_min[k] + (counts.ravel() - digital_min[k]) * gain
        recording = tools.read(path, [k])
        np.testing.assert_allclose(recording.samples[:, 0], values, atol=1e-9)
        assert (len(values), recording.rate) == ((30_000, 100) if k < 3 else (300, 1))
    with pytest.raises(StreamdetError, match=r"differ in rate.*'Temp rectal' has 1 Hz.*--column"):
        tools.read(path)


@pytest.mark.parametrize("suffix", ["hea", "dat"])
def test_wfdb(data, suffix):
    a, b, c = np.fromfile(data / "ecg/100.dat", np.uint8).reshape(-1, 3).astype(int).T
    counts = np.column_stack([a + 256 * (b & 15), c + 256 * (b >> 4)])  # Format 212.
    recording = tools.read(data / f"ecg/100.{suffix}")
    assert_recording_equal(recording, (counts - 1024) / 200, 650_000, 360)
    assert recording.names == ["MLII", "V5"]


@pytest.mark.parametrize("name", ["datatest", "datatest2", "datatraining"])
def test_office_files_with_row_names(data, name):
    path = data / f"office/{name}.txt"
    header, *rows = csv.reader(path.read_text().splitlines())
    recording = tools.read(path)
    assert recording.names == header[1:]
    assert_recording_equal(recording, [[*map(float, row[2:])] for row in rows], len(rows), 1 / 60)
    assert recording.times.tolist() == [np.datetime64(row[1]).astype(int) for row in rows]
