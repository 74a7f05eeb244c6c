"""The tables and figures of Ihler's thesis, at the quick setting."""

import io
import logging

import numpy as np
import pytest

from streamdet import StreamdetError
from streamdet_tools.reproduction import (
    ihler,
    kde_inspection,
    laser,
    signatures,
    telegraph,
    telegraph_density,
)
from streamdet_tools.reproduction.exhibits import ExhibitOptions
from streamdet_tools.reproduction.telegraph_density import WARM_UP, compute_true_scores
from streamdet_tools.simulation.simulators import simulate

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def exhibits(data):
    return {
        exhibit.name: exhibit
        for exhibit in ihler.build_exhibits(ExhibitOptions(quick=True, data_directory=data))
    }


def get_column(exhibit, name):
    return [row[name] for row in exhibit.rows]


def test_rows_have_the_same_keys_and_figures_render(exhibits):
    assert len(exhibits) == 10
    for name, exhibit in exhibits.items():
        assert len({tuple(row) for row in exhibit.rows}) == 1
        assert (exhibit.figure is None) == ("table" in name)
        if exhibit.figure:
            exhibit.figure.savefig(io.BytesIO(), format="raw", dpi=30)


def test_entropy_and_divergence_tables():
    exact, first_order = telegraph_density.build_exhibits(quick=True)
    assert get_column(exact, "entropy, published") == [-0.589, -0.644]
    assert get_column(exact, "entropy, ours") == pytest.approx([-0.522, -0.616], abs=0.012)
    assert get_column(exact, "divergence, ours") == pytest.approx([0.581, 0.480], abs=0.02)
    assert get_column(first_order, "entropy, ours") == pytest.approx([-0.375, -0.538], abs=0.012)
    assert get_column(first_order, "divergence, ours") == pytest.approx([0.047, 0.042], abs=0.004)


def test_true_density_matches_hand_calculation():
    wave = np.r_[np.full(WARM_UP, 0.8), -0.8, -0.8]  # P(switch) = 0.6, then P(stay) = 0.7.
    peak = 1 / (0.1 * np.sqrt(2 * np.pi))
    assert np.exp(compute_true_scores(wave, 4)) == pytest.approx([0.6 * peak, 0.7 * peak])


def test_kdes_classify_waves_and_sample_their_levels(exhibits):
    likelihoods = exhibits["ihler-telegraph-likelihoods"]
    assert np.mean(get_column(likelihoods, "% of windows classed right")) > 75
    assert all(-0.63 < entropy < 0 for entropy in get_column(likelihoods, "entropy, model"))
    for row in exhibits["ihler-telegraph-paths"].rows:
        percent_near_level = row["% within 0.3 of a level"]
        assert percent_near_level < 45 if "AR" in row["path"] else percent_near_level > 95


def test_kde_inspection_matches_the_model():
    wave = simulate("telegraph", 200)
    model = kde_inspection.fit_kde(wave, history=3, statistics=1)
    assert kde_inspection.compute_statistics(model, wave) == pytest.approx(
        model.examples.centres[: len(wave) - 3], abs=1e-5
    )
    densities = kde_inspection.compute_densities(model, wave[:9], wave[3:9])
    assert np.log(densities.diagonal()) == pytest.approx(model.score(wave)[3:9], abs=1e-3)


def test_laser_exhibits(exhibits):
    nats = {row["model"]: row["median"] for row in exhibits["ihler-laser-statistics"].rows}
    assert nats["3 statistics, variable bandwidth"] < nats["AR(25)"] - 1
    _, middle, high = get_column(exhibits["ihler-laser-densities"], "nats")
    assert high > middle


def test_count_collapses(data):
    samples = laser.read_laser(data)
    assert laser.count_collapses(samples[:1000]) == 2
    assert laser.count_collapses(samples[:170]) == laser.count_collapses(np.zeros(100)) == 0


def test_enrolled_and_test_signatures_are_disjoint(data):
    [writer] = signatures.read_writers(data, quick=True)
    assert (len(writer.genuine), len(writer.forged)) == (12, 20)
    assert not any(np.array_equal(a, b) for a in writer.enrolled for b in writer.genuine)


def test_signature_exhibits(exhibits):
    assert exhibits["ihler-signature-scores"].rows[-1] == {"method": "enroll", "user 11": 0}
    assert exhibits["ihler-signature-paths"].rows[0]["genuine"] < 0.4


@pytest.mark.parametrize(("forged", "rate"), [([0, 1], 0), ([0, 3.5], 0.5), ([6, 7], 1)])
def test_equal_error_rate(forged, rate):
    assert signatures.compute_equal_error_rate(np.arange(2.0, 6), np.array(forged)) == rate


def test_exhibits_that_need_recordings_are_skipped_without_them(monkeypatch, caplog):
    monkeypatch.setattr(telegraph, "build_exhibits", lambda quick: iter(()))
    with caplog.at_level(logging.INFO):
        names = [
            exhibit.name
            for exhibit in ihler.build_exhibits(ExhibitOptions(quick=True, data_directory=None))
        ]
    assert names == ["ihler-table-3-1", "ihler-table-3-2"]
    assert "skipped" in caplog.text


@pytest.mark.parametrize(
    ("count", "message"),
    [(0, r"cannot read .*laser\.txt"), (1000, r"laser\.txt has 1000"), (2000, r"U11S1\.TXT")],
)
def test_missing_or_short_file_is_reported_before_training(tmp_path, count, message):
    if count:
        (tmp_path / "laser").mkdir()
        np.savetxt(tmp_path / "laser/laser.txt", np.arange(count) % 7, "%d")
    with pytest.raises(StreamdetError, match=message):
        next(ihler.build_exhibits(ExhibitOptions(quick=True, data_directory=tmp_path)))
