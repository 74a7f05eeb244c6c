"""The history, through the HTTP API."""

import numpy as np
import pytest

import streamdet_tools
from streamdet import Detector, StreamdetError
from streamdet.engine.monitoring import api
from support.console import run_console
from support.examples import NORMAL_AR, make_random_ar
from support.release_replay import wait_until
from support.transports import run_async

START = 1.8e9
NOISE = NORMAL_AR.sample(60_000, seed=5)


@run_async
async def test_episodes_events_and_waveforms_outlast_a_restart(detector, episode, tmp_path):
    detector = detector.replace(rate=100)
    async with run_console(detector, tmp_path) as console:
        [start] = await console.send("a", episode[:1500], index=0, time=START)
        [opened] = await console.get("episodes")
        assert opened["end_time"] is None
    async with run_console(detector, tmp_path) as console:
        [end] = await console.send("a", episode[1500:], index=1500, time=START + 15)
    async with run_console(detector, tmp_path) as console:
        [ended] = await console.get("episodes")
        assert [x["id"] for x in await console.get("events")] == [end.id, start.id]
        assert ended["id"] == opened["id"] == start.id
        times = [ended[f"{name}_time"] - START for name in ("onset", "start", "end")]
        assert times == pytest.approx(np.array([start.onset, start.index, end.onset]) / 100)
        exported = await console.export(episode=start.id[:8])
        assert exported["value"].tolist() == episode[start.onset : end.onset].tolist()

        chart = await console.get("chart", stream="a", start=START + 10, end=START + 12)
        assert chart["channels"] == [[episode[1000:1201].tolist()] * 2] and chart["is_exact"]
        assert chart["statistic"] == detector.trace(episode)[1000:1201].tolist()
        assert [x["id"] for x in chart["episodes"]] == [start.id]


@pytest.mark.parametrize("fields", [{}, {"time": START}])
@run_async
async def test_an_export_is_a_recording_with_its_rate_names_and_gaps(fields, tmp_path):
    model, names = make_random_ar(1, 2), ["=cmd|' /c calc'!A0", "flow, inlet"]
    detector = Detector(background=model, threshold=1e3, rate=10, record={"columns": names})
    samples, later = model.sample(600, seed=0), {key: x + 40 for key, x in fields.items()}
    async with run_console(detector, limits={"reorder_seconds": 0.01}) as console:
        await console.send("a", samples[:300], index=0, **fields)
        await console.send("a", samples[400:], index=400, **later)
        await wait_until(lambda: console.engine.counters.counts["samples"] == 500)
        (path := tmp_path / "a.csv").write_text(await console.get("export", stream="a"))
    assert path.read_text().startswith("time, =cmd")
    samples[300:400] = np.nan
    recording = streamdet_tools.read(path)
    np.testing.assert_allclose(recording.samples, samples, 1e-14)
    assert recording.rate == pytest.approx(10) and list(recording.names) == names


@pytest.mark.slow
@run_async
async def test_old_samples_become_coarse_values_but_an_episode_keeps_its_own(
    detector, episode, tmp_path
):
    detector, history = detector.replace(rate=100), {"disk_bytes": 2**22, "write_rate": 2**30}
    samples = np.concatenate([episode, *[NOISE] * 4])
    for first in range(0, len(samples), 61_000):
        async with run_console(detector, tmp_path, history=history) as console:
            await console.send("a", samples[first:][:61_000], index=first, time=START + first / 100)
    async with run_console(detector, tmp_path, history=history) as console:
        times = {"stream": "a", "start": START + 100, "end": START + 200}
        response = await console.request("GET", "export", params=times)
        assert response.status == 400 and "only coarse values are left" in response.body
        assert not (await console.get("chart", **times))["is_exact"]

        everything = await console.export(stream="a", coarse="true")
        assert everything["samples"].sum() == len(samples)
        assert everything["value min"].min() == samples.min()
        assert everything["value max"].max() == samples.max()
        headers = (await console.request("GET", "export", params={"stream": "a"})).headers
        counts = [int(headers[f"Streamdet-{x}-Samples"]) for x in ("Exact", "Coarse")]
        assert sum(counts) == len(samples) and min(counts) > 30_000

        first = (await console.get("episodes"))[-1]
        start, end = detector.detect(episode)
        exported = await console.export(episode=first["id"])
        assert exported["value"].tolist() == episode[start.onset : end.onset].tolist()
    assert sum(x.stat().st_size for x in tmp_path.glob("state.history*")) <= 2**22


@run_async
async def test_a_changed_or_renamed_detector_keeps_its_streams_history(detector, episode, tmp_path):
    async with run_console(detector, tmp_path) as console:
        await console.send("a", episode[:1500])
    (other := detector.replace(threshold=30)).name = "other"
    async with run_console(other, tmp_path) as console:
        await console.send("a", NOISE[:100])
        values = (await console.export(stream="a"))["value"].dropna()
        assert values.tolist() == [*episode[:1500], *NOISE[:100]]
        [dropped] = await console.get("episodes")
        assert dropped["reason"] == "dropped" and dropped["end_time"] > dropped["start_time"]
        assert len(await console.export(episode=dropped["id"])) > 400


@run_async
async def test_a_gap_breaks_the_chart_and_erases_nothing(detector):
    async with run_console(detector.replace(rate=1), limits={"reorder_seconds": 0.01}) as console:
        await console.send("a", NOISE[:100], index=0, time=START)
        await console.send("a", NOISE[:100], index=50_000, time=START + 50_000)
        await wait_until(lambda: console.engine.counters.counts["samples"] == 200)
        chart = await console.get("chart", stream="a")
    assert chart["times"][0] == START and chart["end"] == START + 50_099
    assert len(chart["breaks"]) == 1 and chart["channels"][0][0][0] is not None


@run_async
async def test_streams_beyond_the_memory_limit_are_still_scored(detector, episode):
    async with run_console(detector, history={"memory_bytes": 2**20}) as console:
        await console.send("first", NOISE[:5000])
        for number in range(150):
            await console.send(f"s{number}", NOISE[:10])
        assert [x.event for x in await console.send("last", episode)] == ["start", "end"]
        assert len(await console.get("episodes", stream="last")) == 1
        assert (await console.export(stream="first"))["value"].tolist() == NOISE[:5000].tolist()
        assert console.engine.counters.counts["streams without history"]


@run_async
async def test_a_file_that_is_not_a_history_is_refused_and_left_alone(detector, tmp_path):
    (path := tmp_path / "state.history.sqlite").write_text("notes" * 100)
    with pytest.raises(StreamdetError, match=r"history\.sqlite.*move it away"):
        async with run_console(detector, tmp_path):
            pass
    assert path.read_text() == "notes" * 100


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("chart?stream=none", 404, "no samples of the stream 'none'"),
        ("chart?stream=a&start=2&end=1", 400, "`start` must precede `end`"),
        ("chart?stream=a&start=nan", 400, "start"),
        ("export?stream=a&end=5", 404, "nothing of 'a' in that time"),
        ("export", 400, "`stream` is required"),
        ("episodes/abc", 404, "no episode with the id 'abc'"),
        ("events?limt=1", 400, "limt"),
    ],
)
@run_async
async def test_a_bad_query_gets_its_cause(detector, path, status, cause):
    async with run_console(detector) as console:
        await console.send("a", NOISE[:10])
        response = await console.request("GET", path)
    assert response.status == status and cause in response.body


@run_async
async def test_a_stretch_that_is_too_long_is_refused_and_not_cut(detector, monkeypatch):
    monkeypatch.setattr(api, "MAX_READ_VALUES", 100)
    async with run_console(detector) as console:
        await console.send("a", NOISE[:500])
        assert "shorter stretch" in (await console.request("GET", "export?stream=a")).body


@run_async
async def test_odd_names_times_and_values_leave_the_history_readable(detector, episode, tmp_path):
    name, samples = 'a\x00"\\é', np.append([np.inf, 1e308, -1e308], episode[:1500])
    async with run_console(detector, tmp_path) as console:
        await console.send(name, samples[:2], index=0, time=-1e12)
        await console.send(name, samples[2:], index=2, time=1e12)
        await wait_until(lambda: "start" in [event.event for event in console.sink.events])
    async with run_console(detector, tmp_path) as console:
        assert (await console.get("episodes", stream=name))[0]["stream"] == name
        assert len((await console.get("chart", stream=name))["times"]) > 1
        assert (await console.export(stream=name))["value"].tolist()[-1500:] == samples[3:].tolist()
