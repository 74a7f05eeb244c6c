"""Dates in any format, rows in any order, long-format files and values that are held."""

import logging

import numpy as np
import pandas as pd
import pytest

import streamdet_tools as tools
from streamdet import StreamdetError
from streamdet.timeseries.recording import concatenate_recordings
from streamdet.timeseries.sampling.ordering import UnsortedRowsError

GENERATOR = np.random.default_rng(0)
VALUES = GENERATOR.normal(size=(400, 3)).round(6) + np.array([0, 50, 900])
DATES = pd.date_range("2026-05-04 08:00", periods=len(VALUES), freq="17min")


def to_unix(dates):
    return [date.timestamp() for date in dates]


@pytest.fixture(params=["whole", "blocks"])
def read_frame(request, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr("streamdet_tools.recordings.formats.delimited._CHUNK_BYTES", 2000)
    monkeypatch.setattr("streamdet.timeseries.tables._VALUES_PER_BLOCK", 97)
    monkeypatch.setattr("streamdet.timeseries.assembly._LOOKAHEAD_VALUES", 900)

    def read_frame(columns, *selectors, **options):
        pd.DataFrame(columns).to_csv(path := tmp_path / "a.csv", index=False)
        if request.param == "whole":
            return tools.read(path, selectors, **options)
        return concatenate_recordings(list(tools.read_blocks(path, selectors, **options)))

    return read_frame


@pytest.mark.parametrize(
    "format",
    [
        "%d.%m.%Y %H:%M",
        "%d/%m/%Y %H:%M:%S",
        "%m/%d/%y %I:%M:%S %p",
        "%-m/%-d/%Y %-I:%M %p",
        "%Y/%m/%d %H:%M:%S,%f",
        "%d-%b-%y %H:%M:%S",
        "%B %-d, %Y %H:%M",
        "%a %b %e %H:%M:%S %Y",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%d/%m/%Y %H:%M:%S +0000",
        "%Y%m%dT%H%M%SZ",
        "%Y-%m-%d %I:%M:%S %p",
        "%H:%M:%S %d.%m.%Y",
    ],
)
def test_dates_keep_their_day_across_a_gap(read_frame, format):
    kept = np.r_[:150, 350:400]
    recording = read_frame({"when": DATES[kept].strftime(format), "x": VALUES[kept, 0]})
    assert recording.has_dates and recording.times.tolist() == to_unix(DATES)
    assert recording.samples[kept, 0].tolist() == VALUES[kept, 0].tolist()
    assert recording.rows[[149, 200, 350]].tolist() == [149, 149, 150]


@pytest.mark.parametrize("seed", range(5))
def test_fractions_of_any_length_match_pandas(read_frame, seed):
    step = int(np.random.default_rng(seed).integers(1, 5000)) * 125
    dates = pd.date_range("2026-12-31 23:59:58", periods=400, freq=f"{step}us")
    cells = dates.strftime("%-d.%-m.%Y %-H:%M:%S.%f").str.replace(r"\.?0+$", "", regex=True)
    recording = read_frame(
        {
            "time": cells.where(dates.microsecond > 0, dates.strftime("%d.%m.%Y %X")),
            "x": VALUES[:, 0],
        }
    )
    np.testing.assert_allclose(recording.times, to_unix(dates), rtol=0, atol=1e-6)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("format", ["%F %X", "%d.%m.%Y %X"])
def test_unusual_rows_in_later_chunks(tmp_path, monkeypatch, newline, format):
    monkeypatch.setattr("streamdet_tools.recordings.formats.delimited._CHUNK_BYTES", 700)
    expected = np.arange(400.0) % 7
    lines = [
        f"{date},{value:.0f}" for date, value in zip(DATES.strftime(format), expected, strict=True)
    ]
    lines[100], expected[100] = lines[100][:-1], np.nan
    lines[150] += newline
    lines[200] += f"{newline}Subtotal,99"
    lines[250] = f'"{lines[250][:-2]}",{expected[250]}'
    (tmp_path / "a.csv").write_bytes(newline.join(["time,x", *lines]).encode())
    recording = tools.read(tmp_path / "a.csv")
    np.testing.assert_array_equal(recording.samples[:, 0], expected)
    assert recording.times.tolist() == to_unix(DATES) and recording.rows[-1] == 400


def test_date_and_time_columns_are_combined(read_frame):
    columns = {"Date": DATES.strftime("%d/%m/%Y"), "Time": DATES.strftime("%H:%M")}
    assert read_frame(columns | {"x": VALUES[:, 0]}).times.tolist() == to_unix(DATES)


def test_times_of_day_continue_past_midnight(read_frame):
    recording = read_frame({"time": DATES.strftime("%I:%M:%S %p"), "x": VALUES[:, 0]})
    assert not recording.has_dates
    assert recording.times.tolist() == [8 * 3600 + 17 * 60 * n for n in range(400)]


def test_ambiguous_day_and_month_are_reported(read_frame, caplog):
    dates = pd.date_range("2026-05-04", periods=400, freq="s")
    columns = {"time": dates.strftime("%d/%m/%Y %X"), "x": VALUES[:, 0]}
    assert read_frame(columns, date_order="dmy").times.tolist() == to_unix(dates)
    assert "--date-order" not in caplog.text
    read_frame(columns)
    assert "read month first, but may be day first; specify --date-order" in caplog.text


def test_a_later_day_resolves_day_and_month(read_frame, caplog):
    dates = pd.date_range("2026-05-04 22:00", periods=400, freq="min")
    recording = read_frame({"time": dates.strftime("%d/%m/%Y %X"), "x": VALUES[:, 0]})
    assert recording.times.tolist() == to_unix(dates) and "--date-order" not in caplog.text


@pytest.mark.parametrize("format", ["%F %X", "%d.%m.%Y %X"])
@pytest.mark.parametrize("start", ["2026-03-28", "2026-10-24"])
def test_time_zone_resolves_summer_time(read_frame, format, start):
    dates = pd.date_range(start, periods=400, freq="10min", tz="Europe/Paris")
    columns = {"time": dates.strftime(format), "x": VALUES[:, 0]}
    recording = read_frame(columns, time_zone="Europe/Paris")
    assert recording.times.tolist() == to_unix(dates)
    assert recording.samples[:, 0].tolist() == VALUES[:, 0].tolist()


def test_repeated_local_hour_keeps_the_order_of_the_rows(read_frame):
    dates = pd.date_range("2026-10-24", periods=400, freq="10min", tz="Europe/Paris")
    recording = read_frame({"time": dates.strftime("%F %X"), "x": VALUES[:, 0]})
    assert recording.samples[:, 0].tolist() == VALUES[:, 0].tolist()


ORDERS = {
    "newest first": np.r_[399:-1:-1],
    "shuffled": GENERATOR.permutation(400),
    "blocks": np.r_[160:240, :80, 320:400, 80:160, 240:320],
    "one late row": np.r_[:20, 21:60, 20, 60:400],
    "overlapping exports": np.r_[:200, 150:400],
    "each row twice": np.repeat(np.r_[:400], 2),
}


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_rows_are_sorted_by_time(read_frame, order):
    recording = read_frame({"time": DATES[order], "x": VALUES[order, 0]})
    assert recording.samples[:, 0].tolist() == VALUES[:, 0].tolist()
    assert order[recording.rows].tolist() == list(range(400))


LATE_ORDERS = {
    "swapped blocks": np.r_[:360, 380:400, 360:380],
    "older export last": np.r_[40:400, :40],
    "overlapping exports": np.r_[:380, 370:400],
}


@pytest.mark.parametrize("order", LATE_ORDERS.values(), ids=LATE_ORDERS)
def test_disorder_beyond_the_lookahead_is_sorted_or_refused(read_frame, order):
    columns = {"time": DATES[order], "x": VALUES[order, 0]}
    try:
        recording = read_frame(columns)
    except UnsortedRowsError:
        recording = read_frame(columns, in_memory=True)
    assert recording.samples[:, 0].tolist() == VALUES[:, 0].tolist()


@pytest.mark.parametrize(
    "offsets",
    [np.r_[:370, :30], np.r_[:370, 366:396], np.r_[:370, -(10**6), 371:400]],
    ids=["restart", "set back", "wrong timestamp"],
)
def test_a_clock_error_beyond_the_lookahead_keeps_the_order(read_frame, offsets):
    columns = {"time": DATES[0] + offsets * pd.Timedelta("17min"), "x": VALUES[:, 0]}
    assert read_frame(columns).samples[:, 0].tolist() == VALUES[:, 0].tolist()


@pytest.mark.parametrize("value", [np.nan, 7.0])
def test_event_rows_between_samples_are_skipped(read_frame, value):
    events = pd.DataFrame({"time": DATES[[0, 31, 32, 350]] + pd.Timedelta("3min"), "x": value})
    frame = pd.concat([pd.DataFrame({"time": DATES, "x": VALUES[:, 0]}), events])
    recording = read_frame(frame.sort_values("time"))
    assert recording.samples[:, 0].tolist() == VALUES[:, 0].tolist()
    assert recording.rate == pytest.approx(1 / 1020) and recording.rows[-1] == 403


def make_long_frame(key="tag", offsets=(0, 0, 0)):
    parts = [
        pd.DataFrame({key: name, "time": DATES + pd.Timedelta(offset, "s"), "value": values})
        for name, offset, values in zip("abc", offsets, VALUES.T, strict=True)
    ]
    return pd.concat(parts, ignore_index=True)


@pytest.mark.parametrize("key", ["tag", "what"])
@pytest.mark.parametrize("offsets", [(0, 0, 0), (0, 2, 5)])
@pytest.mark.parametrize("ascending", [True, False])
def test_interleaved_series_are_pivoted(read_frame, key, offsets, ascending):
    frame = make_long_frame(key, offsets).sort_values("time", ascending=ascending)
    recording = read_frame(frame.assign(quality=192))
    assert (recording.names, recording.samples.tolist()) == (["a", "b", "c"], VALUES.tolist())
    assert recording.times.tolist() == to_unix(DATES)


def test_stacked_series_are_pivoted_and_selected(read_frame):
    frame = make_long_frame().drop(index=410)
    expected = np.where(np.arange(1200).reshape(3, -1).T == 410, np.nan, VALUES)
    np.testing.assert_array_equal(read_frame(frame).samples, expected)
    np.testing.assert_array_equal(read_frame(frame, "c", "a").samples, VALUES[:, [2, 0]])
    assert read_frame(frame, expected=["c", "a"]).names == ["c", "a"]
    assert read_frame(frame, "value").names == ["a", "b", "c"]
    with pytest.raises(StreamdetError, match="no column 'd'; --column takes 'a', 'b', 'c'"):
        read_frame(frame, "d")


def test_key_option_names_a_numeric_key(read_frame, caplog):
    frame = make_long_frame("n").replace({"a": 7, "b": 8, "c": 9})
    assert len(read_frame(frame.sort_values(["time", "n"]))) == 1200 and "--key" in caplog.text
    recording = read_frame(frame, key="n")
    assert (recording.names, recording.samples.tolist()) == (["7", "8", "9"], VALUES.tolist())


def test_several_keys_and_value_columns_name_the_series(read_frame):
    frame = pd.concat([make_long_frame().assign(host=host) for host in "xy"])
    frame = frame.assign(peak=2 * frame["value"]).sort_values("time")
    recording = read_frame(frame, "b.*.peak")
    assert recording.names == ["b.x.peak", "b.y.peak"]
    np.testing.assert_allclose(recording.samples, 2 * VALUES[:, [1, 1]])


@pytest.mark.parametrize("states", [np.repeat(["idle", "busy"], 200), np.tile(["N", "S"], 200)])
def test_status_column_is_not_a_key(read_frame, states):
    recording = read_frame({"time": DATES, "mode": states, "value": VALUES[:, 0]})
    assert recording.names == ["value"] and len(recording) == 400


def test_slower_series_is_held_until_its_next_reading(read_frame):
    frame = make_long_frame().query("tag == 'a' or (tag == 'b' and index % 4 == 0)")
    assert read_frame(frame).samples[:, 1].tolist() == np.repeat(VALUES[::4, 1], 4).tolist()


def test_columns_with_their_own_timestamps_are_aligned(read_frame):
    frame = make_long_frame(offsets=(0, 2, 5)).pivot(index="time", columns="tag", values="value")
    assert read_frame(frame.reset_index()).samples.tolist() == VALUES.tolist()


LEVELS = np.append(np.cumsum(GENERATOR.choice([-1, 0, 0, 1], 399)), 99) / 2


def test_values_reported_on_change_are_held(read_frame):
    is_change = np.diff(LEVELS, prepend=np.nan) != 0
    columns = {"time": DATES[is_change], "x": LEVELS[is_change]}
    recording = read_frame(columns)
    assert recording.is_held and recording.samples[:, 0].tolist() == LEVELS.tolist()
    assert np.isnan(read_frame(columns, gaps="missing").samples).sum() == (~is_change).sum()


def test_lost_rows_of_a_quantised_signal_are_not_held(read_frame):
    is_kept = np.arange(400) % 9 != 4
    columns = {"time": DATES[is_kept], "x": LEVELS[is_kept]}
    assert np.isnan(read_frame(columns).samples[:, 0]).tolist() == (~is_kept).tolist()
    assert np.isfinite(read_frame(columns, gaps="hold").samples).all()


def test_home_assistant_history_holds_states_but_not_unavailable(read_frame):
    rows = [0, 1, 2, 3, 4, 5, 9, 12]
    states = ["on", "off", "on", "off", "on", "unavailable", "off", "on"]
    recording = read_frame({"entity_id": "switch.a", "state": states, "last_changed": DATES[rows]})
    assert recording.names == ["switch.a"]
    np.testing.assert_array_equal(
        recording.samples[:, 0], [1, 0, 1, 0, 1, *[np.nan] * 4, 0, 0, 0, 1]
    )


def test_slow_signals_are_resampled_to_interval_means(read_frame):
    recording = read_frame({"time": DATES, "x": VALUES[:, 0]}, rate=1 / 4080, resample=True)
    expected = pd.Series(VALUES[:, 0], DATES).resample("68min", origin="start").mean()
    np.testing.assert_allclose(recording.samples[:, 0], expected)
    assert recording.times.tolist() == to_unix(expected.index)


def test_waveforms_are_resampled_without_aliasing(read_frame):
    times = np.arange(2000) / 1000
    signal = 5 + np.sin(2 * np.pi * 20 * times) + np.sin(2 * np.pi * 330 * times)
    recording = read_frame({"time (s)": times, "x": signal}, rate=400, resample=True)
    expected = 5 + np.sin(2 * np.pi * 20 * np.arange(800) / 400)
    np.testing.assert_allclose(recording.samples[20:-20, 0], expected[20:-20], atol=0.01)
