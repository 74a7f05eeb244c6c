import numpy as np
import pytest

from streamdet import StreamdetError
from streamdet_tools import recordings

VALUES = [[1.5, -2.25], [0.1, 3.0], [-7.125, 1e-05], [4.0, 0.5], [2.5, 0.75], [0.3, 9.5]]
BODY = "".join(f"{a},{b}\n" for a, b in VALUES)
CLEAN = "x,y\n" + BODY


def prepend_column(name, make_cell):
    return f"{name},x,y\n" + "".join(
        f"{make_cell(n)},{row}\n" for n, row in enumerate(BODY.split())
    )


@pytest.fixture
def read_text(tmp_path):
    def read_text(text, *columns, **options):
        (tmp_path / "a.csv").write_bytes(text.encode())
        return recordings.read(tmp_path / "a.csv", columns, **options)

    return read_text


TEXT_VARIANTS = {
    "clean": CLEAN,
    "no header": BODY,
    "numbered header": "0,1\n" + BODY,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": "# " + CLEAN.replace(",", "   ").replace("\n", " \n  "),
    "title and units": "Run 4, pump 2, June\n\nx,y\nV,V\n" + BODY,
    "empty rows": ",\n" + CLEAN.replace("\n", "\n\n") + ",\n,\n",
    "spacing between timed rows": prepend_column("t", str).replace("\n", "\n,,\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "quoted": "".join('"' + row.replace(",", '","') + '"\n' for row in CLEAN.split()),
    "time": prepend_column("Time (s)", lambda n: n * n),
    "row numbers": prepend_column("", lambda n: n),
    "an empty column": CLEAN.replace("y", "y,z").replace("5\n", "5,\n"),
    "a title above dates": "Report,,\n,,\n" + prepend_column("when", lambda n: f"10:00:0{n}"),
    "a total": prepend_column("when", lambda n: f"10:00:0{n}") + "Total,1.3,11.5\n",
    "a footer": prepend_column("t", str) + "End of data\n",
    "dates": prepend_column("when", lambda n: f"2026-01-0{n + 1} 10:00"),
}


@pytest.mark.parametrize("text", TEXT_VARIANTS.values(), ids=TEXT_VARIANTS)
def test_text_variants_give_the_same_samples(read_text, text):
    assert read_text(text).samples.tolist() == VALUES


def test_column_selection_by_name_index_and_expected_names(read_text):
    swapped = np.fliplr(VALUES).tolist()
    assert read_text(CLEAN, "Y", "0").samples.tolist() == swapped
    assert read_text(CLEAN, expected=["y", "x"]).samples.tolist() == swapped
    assert read_text(TEXT_VARIANTS["title and units"]).names == ["x", "y"]


def test_empty_cells_are_missing(read_text):
    samples = read_text("x,y\n1.5,\nNaN,2\n,3\n4,N/A\n1,1\n2,0\n").samples
    assert np.isnan(samples).tolist()[:4] == [[0, 1], [1, 0], [1, 0], [0, 1]]


def test_separator_only_rows_are_ambiguous(read_text):
    text = CLEAN.replace("0.1,3.0\n", ",\n")
    with pytest.raises(StreamdetError, match=r"line 3 .* --empty-rows"):
        read_text(text)
    assert np.isnan(read_text(text, empty_rows="missing").samples).sum(1).tolist() == [
        0,
        2,
        0,
        0,
        0,
        0,
    ]
    assert read_text(text, empty_rows="skip").samples.tolist() == VALUES[:1] + VALUES[2:]


@pytest.mark.parametrize("separator", ".' \u00a0")
def test_thousands_separators_with_decimal_commas(read_text, separator):
    text = "x;y\n0,5;2_408,35\n1,5;744,5\n-1;1_300\n".replace("_", separator)
    assert read_text(text).samples[:, 1].tolist() == [2408.35, 744.5, 1300]


def test_points_with_decimal_commas_are_ambiguous(read_text):
    text = "x;y\n0,5;2.408\n1,5;744\n-1,5;1.300\n"
    with pytest.raises(StreamdetError, match=r"'2\.408'.*--decimal"):
        read_text(text)
    assert read_text(text, decimal=",").samples[:, 1].tolist() == [2408, 744, 1300]
    assert read_text(text, decimal=".").samples[:, 1].tolist() == [2.408, 744, 1.3]


def test_single_comma_per_row_is_ambiguous(read_text):
    text = "1,5\n2,25\n-3,5\n"
    with pytest.raises(StreamdetError, match="--decimal"):
        read_text(text)
    assert read_text(text, decimal=",").samples.tolist() == [[1.5], [2.25], [-3.5]]
    assert read_text(text, decimal=".").samples.tolist() == [[1, 5], [2, 25], [-3, 5]]


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("", [], "no numeric column"),
        ("x,y\n", [], "no numeric column"),
        (CLEAN, ["z"], "no column 'z'.*'x', 'y'"),
        (CLEAN.replace("0.1", "0.1.2"), [], "line 3: '0.1.2'"),
        (CLEAN.replace("0.1,", "0.1,8,"), [], "more cells"),
        ("x\ty\n1,234\t1\n999\t0\n2,000\t5\n", [], "--decimal"),
        ("x\0y", [], "--dtype"),
    ],
)
def test_invalid_text_error_names_the_cause(read_text, text, columns, message):
    with pytest.raises(StreamdetError, match=message):
        read_text(text, *columns)


def test_npy_never_unpickles(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}]))
    with pytest.raises(StreamdetError, match="Python objects"):
        recordings.read(tmp_path / "a.npy")


ROWS = np.arange(3000)
NOISE = np.random.default_rng(0).normal(size=len(ROWS))
TIME_COLUMNS = {
    "seconds": ("Time (s)", ROWS / 173.61, 173.61),
    "a unit in the name": ("time_ms", ROWS * 4, 250),
    "rounded": ("t [s]", np.round(ROWS / 360, 3), 360),
    "rounded, mostly to one step": ("ms", np.round(ROWS / 0.95), 950),
    "coarser than the samples": ("timestamp", 1_700_000_000 + ROWS // 10, 10),
    "jitter": ("time", ROWS / 100 + NOISE * 1e-3, 100),
    "dropped samples and a pause": (
        "time",
        np.cumsum(1 + (NOISE > 1.5) + 500 * (ROWS == 9)) / 50,
        50,
    ),
    "unix milliseconds": ("epoch", 1_700_000_000_000 + ROWS * 20, 50),
    "no name": ("", ROWS / 2000, 2000),
    "day first": ("when", [f"03.02.2026 10:{n // 60:02}:{n % 60:02}" for n in ROWS], 1),
    "daily": ("day", np.datetime64("2020-01-01") + ROWS, 1 / 86400),
    "spreadsheet days": ("Date", np.round(46083.5 + ROWS / 86400, 10), 1),
    "spreadsheet days named time": ("time", np.round(46083.5 + ROWS / 1440, 8), 1 / 60),
    "spreadsheet hours named time": ("time", np.round(46083.5 + ROWS / 24, 6), 1 / 3600),
    "seconds since midnight": ("time", np.round(46083.5 + ROWS / 100, 2), 100),
    "whole numbers with no unit": ("time", ROWS * 10, None),
    "an index": ("n", ROWS, None),
    "a distance": ("x (m)", ROWS / 10, None),
}


@pytest.mark.parametrize(("name", "times", "rate"), TIME_COLUMNS.values(), ids=TIME_COLUMNS)
def test_time_column_gives_the_rate_and_is_not_a_channel(read_text, name, times, rate):
    rows = (f"{time},{value}\n" for time, value in zip(times, NOISE, strict=True))
    recording = read_text(f"{name},v\n" + "".join(rows))
    assert recording.samples[np.isfinite(recording.samples)].tolist() == NOISE.tolist()
    assert recording.rate == pytest.approx(rate)


@pytest.mark.parametrize(
    "setting", ["Sample rate,2000", "# Fs = 2 kHz", "Sample Interval (ms),0.5", "dt: 5e-4 s"]
)
def test_preamble_setting_gives_the_rate(read_text, setting):
    recording = read_text(f"{setting}\n{CLEAN}")
    assert (recording.samples.tolist(), recording.names) == (VALUES, ["x", "y"])
    assert recording.rate == 2000


ENCODINGS = [("", "utf-8"), ("", "cp1252"), *(("\ufeff", f"utf-{e}") for e in (8, "16le", "16be"))]


@pytest.mark.parametrize("name", ["T °C", "Débit", "€", "“Öl” ±½"])
@pytest.mark.parametrize(("bom", "encoding"), ENCODINGS)
def test_encodings_preserve_names_and_units(tmp_path, bom, encoding, name):
    rows = "".join(f"{n % 3}\t{50 * n}\r\n" for n in range(30))
    (path := tmp_path / "a.txt").write_bytes(f"{bom}{name}\tTime (µs)\r\n{rows}".encode(encoding))
    recording = recordings.read(path)
    assert (recording.names, recording.rate, len(recording.samples)) == ([name], 20_000, 30)


@pytest.mark.parametrize(("bom", "encoding"), ENCODINGS)
def test_non_ascii_text_may_first_appear_in_a_later_chunk(tmp_path, monkeypatch, bom, encoding):
    monkeypatch.setattr("streamdet_tools.recordings.formats.delimited._CHUNK_BYTES", 301)
    text = bom + "x;y\n" + "1,5;2\n0,5;7\n" * 100 + "2,5;1\u00a0300\n"
    (path := tmp_path / "a.csv").write_bytes(text.encode(encoding))
    assert recordings.read(path).samples.tolist() == [[1.5, 2], [0.5, 7]] * 100 + [[2.5, 1300]]


def test_empty_file_logs_no_decoding_warning(read_text, caplog):
    with pytest.raises(StreamdetError, match="no numeric column"):
        read_text("")
    assert not caplog.records


@pytest.mark.parametrize("name", ["seconds_elapsed", "%time", "timeMs", "Temps (s)"])
def test_durations_are_channels_but_irregular_timestamps_are_not(read_text, name):
    rows = (f"{t},{x}\n" for t, x in zip(np.cumsum(NOISE**2), NOISE**2, strict=True))
    assert read_text(f"{name},response time (ms)\n" + "".join(rows)).names == ["response time (ms)"]


@pytest.mark.parametrize("column", ["Current", "3"])
def test_column_selection_is_ignored_for_recorder_files(tmp_path, column):
    np.save(path := tmp_path / "episode.npy", NOISE)
    assert recordings.read(path, [column], expected=["Current"]).samples.shape == (len(NOISE), 1)
    with pytest.raises(StreamdetError, match="no column"):
        recordings.read(path, [column])


@pytest.mark.parametrize("text", ["unavailable", "#DIV/0!", "---", "off", "approx 3", "<0.5"])
@pytest.mark.parametrize("rows", [[0], [0, 1, 2], [7]])
def test_text_among_numbers_is_missing_and_counted(read_text, caplog, text, rows):
    cells = [text if n in rows else f"{n % 3}.5" for n in range(12)]
    lines = [f"2026-03-14 10:00:{n:02},{cell}\n" for n, cell in enumerate(cells)]
    recording = read_text("when,level\n" + "".join(lines))
    assert recording.names == ["level"] and len(recording) == 12
    assert np.flatnonzero(np.isnan(recording.samples)).tolist() == rows
    assert f"{len(rows)} cell(s) of text are missing values, from line {rows[0] + 2}" in caplog.text


def test_full_width_digits_are_numbers(read_text):
    assert read_text(CLEAN.replace("1.5", "\uff11\uff0e\uff15")).samples.tolist() == VALUES


DATED_BODY = prepend_column("", lambda n: f"2026-05-04 08:0{n}:00").partition("\n")[2]
HEADERS = {
    "placeholders for units": "time,x,y\n,-,-\n",
    "placeholders and a trailing separator": "time,x,y,\n,-,-,\n",
    "units in brackets": "time,x,y\n,[V],[A]\n",
    "groups above": "Pump,Pump,Tank\ntime,x,y\n",
    "a date above": "Date,2026-05-04,08:00\ntime,x,y\n",
    "TOA5": '"TOA5","a","b","c","d"\n"TIMESTAMP","x","y"\n"TS","V","m/s"\n"","Avg","Avg"\n',
    "inverter": "sep=,\n\n,Unit 1,Unit 1\n,x,y\n,Analog,Analog\nhh:mm:ss,[Hz],[W]\n",
    "annotations": "#group,false,true\n#datatype,dateTime,double\n_time,x,y\n",
    "a zone in the name": '"Title: shed"\n"Date Time, GMT+00:00",x,y\n',
}


@pytest.mark.parametrize("header", HEADERS.values(), ids=HEADERS)
def test_names_come_from_the_right_header_row(read_text, header):
    recording = read_text(header + DATED_BODY)
    assert (recording.names, recording.samples.tolist()) == (["x", "y"], VALUES)
    assert recording.rate == pytest.approx(1 / 60)


def test_header_may_lack_a_cell_for_row_names(read_text):
    rows = (f'"{n + 140}",{row}\n' for n, row in enumerate(BODY.split()))
    recording = read_text('"x","y"\n' + "".join(rows))
    assert (recording.names, recording.samples.tolist()) == (["x", "y"], VALUES)
