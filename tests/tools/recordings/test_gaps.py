"""Gaps in the timestamps become missing samples; other irregularities do not."""

import numpy as np
import pandas as pd
import pytest

import streamdet_tools as tools

ROWS = np.arange(600)
NOISE = np.random.default_rng(0).normal(size=len(ROWS))
IS_DROPPED = np.isin(ROWS, [7, 100, 102, *range(300, 350), 598])
DATES = pd.Timestamp("2026-01-01") + pd.to_timedelta(ROWS * 20, "ms")


@pytest.fixture
def read_samples(tmp_path, monkeypatch):
    monkeypatch.setattr("streamdet_tools.recordings.formats.delimited._CHUNK_BYTES", 6000)
    monkeypatch.setattr("streamdet.timeseries.tables._VALUES_PER_BLOCK", 2 * 297)

    def read_samples(times, row_mask=slice(None), suffix="csv", **options):
        frame, path = pd.DataFrame({"time": times, "x": NOISE})[row_mask], tmp_path / f"a.{suffix}"
        if suffix == "npy":
            np.save(path, frame.to_numpy())
        else:
            getattr(frame, f"to_{suffix}")(path, index=False)
        return tools.read(path, **options).samples[:, 0]

    return read_samples


@pytest.mark.parametrize(
    ("times", "suffix"),
    [
        (ROWS / 50, "csv"),
        (ROWS / 50, "npy"),
        (ROWS * 20, "csv"),
        ((ROWS + NOISE / 30) / 50, "csv"),
        (DATES, "csv"),
        (DATES.where(ROWS > 0), "parquet"),
        (DATES.tz_localize("Europe/Paris"), "csv"),
        (DATES.strftime("%d.%m.%Y %H:%M:%S,%f"), "csv"),
    ],
)
def test_dropped_rows_become_missing_samples(read_samples, times, suffix):
    np.testing.assert_allclose(
        read_samples(times, ~IS_DROPPED, suffix), np.where(IS_DROPPED, np.nan, NOISE)
    )


@pytest.mark.parametrize(
    "times",
    [
        (ROWS + NOISE / 3) / 50,
        np.floor(ROWS * 1.03),
        ROWS // 40,
        np.where(ROWS % 300 == 299, 1e6, np.where(ROWS % 400 == 0, 0, 9 + ROWS / 50)),
        np.where(ROWS // 5 == 50, 255, ROWS) / 50,
        np.where(ROWS < 400, ROWS, ROWS // 100 * 100) / 50,
        ROWS // 20 + (ROWS % 20 + NOISE / 10) / 1000,
        ROWS % 300 / 50,
    ],
    ids=["jitter", "rounded", "coarse", "wrong", "late", "precision loss", "bursts", "restart"],
)
def test_irregular_timestamps_are_not_gaps(read_samples, times):
    assert len(read_samples(times)) == len(ROWS)


def test_gaps_option_resolves_ambiguous_timestamps(read_samples, caplog):
    times = np.cumsum(1 + (NOISE > 1.5) + 50 * (ROWS == 9))
    assert len(read_samples(times)) == len(ROWS) and "--gaps missing" in caplog.text
    assert len(read_samples(times, gaps="missing")) == np.ptp(times) + 1
    assert len(read_samples(ROWS / 50, ~IS_DROPPED, gaps="skip")) == (~IS_DROPPED).sum()


def test_very_long_gap_is_truncated(read_samples, caplog):
    assert len(read_samples(ROWS / 50 + 1.7e9 * (ROWS > 99))) == len(ROWS) + 1000
    assert "truncated to 1000 samples" in caplog.text
