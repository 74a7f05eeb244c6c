"""DataFrames and Series give the events of the same data in a file, an array or an engine."""

import json
import logging
import subprocess
import sys

import msgspec
import numpy as np
import pandas as pd
import pytest

import streamdet
import streamdet_tools as tools
from streamdet import StreamdetError
from streamdet.io.batch import Batch
from streamdet_tools.conversion import RecordingConverter
from support.commands import run_command
from support.ingestion import Pipeline

OPTIONS = {"kind": "ar", "order": 1}


def make_frame(seed, length, start):
    noise = np.random.default_rng(seed).normal(size=(length, 2))
    index = pd.date_range(start, periods=length, freq="min", tz="UTC", name="time")
    return pd.DataFrame((noise * [1, 5] + [20, 300]).round(3), index, ["flow", "head"])


NORMAL = make_frame(0, 3000, "2026-05-01")
LIVE = make_frame(1, 1500, "2026-05-04")
LIVE.iloc[900:1000, 1] += 40
LIVE = LIVE.drop(LIVE.index[300:340])


@pytest.fixture(scope="module")
def named_detector():
    return tools.learn(NORMAL, **OPTIONS)


@pytest.fixture(scope="module")
def events(named_detector):
    return named_detector.detect(LIVE, "live")


def select_detections(events):
    return [event for event in events if event.event in ("start", "update", "end")]


def test_names_rate_and_times_are_kept(named_detector, events):
    assert named_detector.channel_names == ["flow", "head"]
    assert named_detector.rate == pytest.approx(1 / 60)
    start = select_detections(events)[0]
    assert 900 <= start.index < 910 and start.row == start.index - 40
    assert start.time == LIVE.index[start.row].timestamp()
    assert start.channel_name == "head" and "head" in start.summary


@pytest.mark.parametrize(
    "transform",
    [
        lambda frame: frame[["head", "flow"]],
        lambda frame: frame.assign(note="x", other=1.5),
        lambda frame: frame.reset_index(),
        lambda frame: frame.reset_index().astype({"time": str}),
        lambda frame: frame.tz_convert("Asia/Tokyo"),
        lambda frame: frame.tz_localize(None).to_period("min"),
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.astype(object),
    ],
)
def test_equivalent_frames_give_equal_events(named_detector, events, transform):
    assert named_detector.detect(transform(LIVE), "live") == events


@pytest.mark.parametrize(
    "frame", [LIVE[::-1], LIVE.melt(ignore_index=False), LIVE.rename_axis(columns="tag").stack()]
)
def test_reordered_and_long_frames_give_equal_times(named_detector, events, frame):
    actual = named_detector.detect(frame, "live")
    assert [(e.id, e.time) for e in actual] == [(e.id, e.time) for e in events]


@pytest.mark.parametrize("size", [7, 300])
def test_chunks_give_the_events_of_the_whole(named_detector, events, size):
    stream = named_detector.stream("live")
    chunks = (LIVE[start : start + size] for start in range(0, len(LIVE), size))
    assert [event for chunk in chunks for event in stream.update(chunk)] == events


def test_rows_are_matched_by_name(named_detector):
    stream, frame = named_detector.stream(), LIVE[800:880]
    events = [e for _, row in frame[["head", "flow"]].iterrows() for e in stream.update(row)]
    assert events == named_detector.detect(frame) != []


def test_file_frame_and_engine_agree(named_detector, events, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    NORMAL.to_csv("normal.csv")
    LIVE.to_csv("live.csv", date_format="%d.%m.%Y %H:%M")
    assert run_command("learn --normal normal.csv --kind ar --order 1 -o detector").exit_code == 0
    loaded = streamdet.load("detector")
    assert (loaded.threshold, loaded.fingerprint) == (
        named_detector.threshold,
        named_detector.fingerprint,
    )
    for command in "detect detector live.csv", "detect detector live.csv --plot a.svg":
        lines = run_command(command).stdout.splitlines()
        assert [json.loads(line) for line in lines] == msgspec.to_builtins(events)
    pipeline = Pipeline(
        loaded, format="json-paths", paths=["head", "flow"], time_path="time", interval=60
    )
    for time, head, flow in LIVE[["head", "flow"]].itertuples():
        pipeline.send({"time": time.isoformat(), "head": head, "flow": flow}, 60, "live")

    def drop_origin(events):  # An engine's id covers its stream's first time, and it has no rows.
        return [msgspec.structs.replace(x, id="", row=None) for x in select_detections(events)]

    assert drop_origin(pipeline.flush()) == drop_origin(events) != []


@pytest.mark.slow
def test_times_reach_the_seasonal_statistics_as_in_the_engine():
    index = pd.date_range("2026-05-01 05:00", periods=24 * 6 * 16, freq="10min", tz="UTC")
    noise = np.random.default_rng(0).normal(size=len(index))
    series = pd.Series(noise + 20 * index.hour.isin(range(8, 17)), index).round(3)
    series["2026-05-15 01:00":"2026-05-15 06:00"] += 20
    series = series.drop(series["2026-05-08":"2026-05-10 07:00"].index)
    detector = tools.learn(rate=1 / 600)
    assert detector.uses_time
    pipeline = Pipeline(detector, format="json-paths", paths=["x"], time_path="t", interval=600)
    for time, value in series.items():
        pipeline.send({"t": time.timestamp(), "x": value}, 600)
    actual, expected = (
        [(x.event, x.time, x.feature, x.severity) for x in select_detections(events)]
        for events in (pipeline.flush(), detector.detect(series))
    )
    assert actual == expected
    assert any(feature == "time_of_day" for _, _, feature, _ in expected)


@pytest.mark.slow
def test_feed_command_sends_the_times_of_the_file(named_detector, events, engines, tmp_path):
    named_detector.save(tmp_path / "pump.detector")
    LIVE.to_csv(tmp_path / "live.csv")
    engine, address = engines.start_with_zmq_source()
    assert run_command(f"feed {tmp_path / 'live.csv'} {address} --flat-out").exit_code == 0
    origin = dict.fromkeys(["id", "row", "detector"])
    assert [x | origin for x in engine.stop()] == [x | origin for x in msgspec.to_builtins(events)]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (LIVE.rename(columns={"head": "level"}), r"needs the columns \['flow', 'head'\]"),
        (LIVE[::5], "rates differ"),
        (LIVE.set_axis(LIVE.index.strftime("%d/%m/%Y %H:%M")), "to_datetime"),
    ],
)
def test_unsuitable_frame_names_the_cause(named_detector, frame, message):
    with pytest.raises(StreamdetError, match=message):
        named_detector.detect(frame)


def test_trace_and_score_are_series_on_the_same_index(named_detector):
    frame = LIVE.convert_dtypes()
    frame.iloc[5, 0] = pd.NA
    samples = frame.asfreq("min").to_numpy(float, na_value=np.nan)
    model = tools.fit(NORMAL, **OPTIONS)
    for compute in named_detector.trace, model.score:
        actual = compute(frame[["head", "flow"]])
        assert actual.index.equals(frame.index)
        np.testing.assert_array_equal(actual, np.delete(compute(samples), np.s_[300:340]))


def test_every_form_of_training_labels_gives_the_same_intervals():
    start, end = LIVE.index[[860, 960]]
    mask = pd.Series((LIVE.index >= start) & (LIVE.index < end), LIVE.index, name="high").astype(
        int
    )
    for normal, labels in [
        (LIVE, [(start, end, "high")]),
        (LIVE, pd.DataFrame({"start": [str(start)], "end": [str(end)], "name": "high"})),
        (LIVE, mask),
        (LIVE.assign(high=mask), "high"),
        (LIVE.assign(high=mask), mask),
        (LIVE.assign(state=np.where(mask, "high", "normal")), "state"),
    ]:
        converter = RecordingConverter()
        (samples,), intervals = converter.convert_normal(normal, labels)
        assert (samples.shape, intervals) == ((1500, 2), [[(900, 1000, "high")]])
        assert converter.start_times == [LIVE.index[0].timestamp()]
    _, intervals = RecordingConverter().convert_normal([NORMAL, LIVE], [(start, end, "high")])
    assert intervals == [[], [(900, 1000, "high")]]


def test_timedelta_is_a_duration():
    hold_off, interval = pd.Timedelta("2h"), np.timedelta64(7, "D")
    detector = tools.learn(NORMAL["flow"], hold_off=hold_off, false_alarm_every=interval, **OPTIONS)
    assert (detector.hold_off, detector.channel_names) == (120, ["flow"])
    assert detector.record["false_alarm_every"] == pytest.approx(7 * 1440)


def test_evaluate_command_scores_dated_labels_and_a_label_column(
    named_detector, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    named_detector.save("d")
    LIVE.assign(fault=LIVE.index.isin(LIVE.index[860:960]).astype(int)).to_csv("a.csv")
    (tmp_path / "labels.csv").write_text("from,to,type\n04/05/2026 15:00,04/05/2026 16:40,fault\n")
    by_file, by_column = (
        json.loads(run_command(f"evaluate d a.csv {option}").stdout)
        for option in ("--labels labels.csv", "--label-column fault")
    )
    assert by_file == by_column and by_file["recall"] == 1
    assert [(x["start"], x["end"]) for x in by_file["intervals"]] == [(900, 1000)]
    assert "does not apply" in run_command("evaluate d a.csv --labels labels.csv --length 5").stderr


def test_directory_interval_pattern_and_resampling_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "normal").mkdir()
    for k in range(2):
        NORMAL[1500 * k :][:1500].add_prefix(f"run{k}_").to_csv(f"normal/{k}.csv")
    LIVE.add_prefix("today_").to_csv("live.csv")
    command = "learn --normal normal --column *_head --interval 2min --kind ar --order 1 -o d"
    assert "--resample" in run_command(command).stderr
    assert run_command(f"{command} --resample").exit_code == 0
    assert streamdet.load("d").rate == 1 / 120
    events = map(json.loads, run_command("detect d live.csv --resample").stdout.splitlines())
    start = next(event for event in events if event["event"] == "start")
    assert 450 <= start["index"] < 455 and start["time"] == LIVE.index[start["row"]].timestamp()


def test_learn_logs_models_only_with_verbose(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.DEBUG, "streamdet_tools")  # It is restored afterwards.
    NORMAL.to_csv("a.csv")
    run_command("learn --normal a.csv --kind ar --order 1 -o d")
    assert "normal: 3,000 samples (2.08 d) of 'flow', 'head', from 2026-05-01 00:00" in caplog.text
    assert "nats" not in caplog.text and "AR(" not in caplog.text
    run_command("learn --normal a.csv --kind ar --order 1 --verbose -o d")
    assert "nats" in caplog.text and "AR(" in caplog.text


def test_plot_has_dates_and_names_and_shows_in_a_notebook(named_detector):
    report = tools.plot(named_detector, LIVE.tz_convert("Asia/Tokyo"))
    assert report.table[1][2].startswith("2026-05-05 00:0")
    labels = [axes.get_ylabel() for axes in report.figure().axes]
    assert {"flow", "head"} <= set(labels) and report._repr_png_().startswith(b"\x89PNG")


def test_batch_has_a_segment_for_each_break_in_the_times():
    times = 1.8e9 + np.array([0, 0.1, 0.2, 0.33, 0.43, 9, 9.1])
    batch = Batch.from_timed_samples(np.zeros((7, 1)), 50, times, 10)
    assert (batch.offsets.tolist(), batch.start_indices.tolist()) == ([0, 3, 5, 7], [50, 53, 55])
    assert batch.start_times.tolist() == times[[0, 3, 5]].tolist()


def test_runtime_does_not_import_pandas():
    code = "import sys, streamdet.timeseries.chunks; sys.exit('pandas' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_detect_sorts_rows_beyond_the_lookahead(named_detector, tmp_path, monkeypatch):
    monkeypatch.setattr("streamdet_tools.recordings.formats.delimited._CHUNK_BYTES", 2000)
    monkeypatch.setattr("streamdet.timeseries.assembly._LOOKAHEAD_VALUES", 900)
    named_detector.save(detector_path := tmp_path / "detector.detector")
    frame = pd.concat([LIVE[:500], LIVE[800:], LIVE[500:800]])
    frame.to_csv(path := tmp_path / "live.csv")
    lines = run_command(f"detect {detector_path} {path}").stdout.splitlines()
    expected = named_detector.detect(frame, "live")
    assert "start" in [event.event for event in expected]
    assert [json.loads(line)["id"] for line in lines] == [event.id for event in expected]


def test_a_model_stream_matches_columns_by_name():
    model, swapped = tools.fit(NORMAL, **OPTIONS), NORMAL[["head", "flow"]][:50]
    expected = model.score(NORMAL[:50].to_numpy())
    assert model.stream().update(swapped).tolist() == expected.tolist()
    assert model.stream().update(swapped.iloc[0]).tolist() == expected[:1].tolist()
    assert model.predict(swapped).means.tolist() == model.predict(NORMAL[:50]).means.tolist()


def test_a_brief_target_matches_columns_by_name():
    frame, starts = NORMAL.copy(), range(100, 2900, 250)
    for start in starts:
        frame.iloc[start : start + 4, 0] += [9, -9, 5, -2]
    detector = tools.learn(frame, labels=[(start, start + 4, "click") for start in starts])
    assert (detector.rule, detector.channel_names) == ("brief", ["flow", "head"])
    assert detector.detect(frame[["head", "flow"]]) == detector.detect(frame)


def test_an_enrolment_matches_columns_by_name_and_skips_pauses():
    frames = [make_frame(seed, 200, "2026-05-01") for seed in range(4)]
    *enrolled, other = [frame.drop(frame.index[50:80]) for frame in frames]
    expected = tools.enroll([x.to_numpy() for x in enrolled]).similarity(other.to_numpy())
    assert tools.enroll(enrolled).similarity(other[["head", "flow"]]) == expected


def test_events_are_scored_against_a_named_column(events):
    frame = LIVE.assign(fault=(LIVE.index >= LIVE.index[860]) & (LIVE.index < LIVE.index[960]))
    assert tools.evaluate_events(events, "fault", frame).recall == 1
    with pytest.raises(StreamdetError, match="must name a column"):
        tools.evaluate_events(events, "label", frame)
