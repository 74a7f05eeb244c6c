"""Transforms and features written against `streamdet.plugin` alone."""

import numpy as np
import pytest

import streamdet
from streamdet import StreamdetError, plugin
from streamdet.detection.features import FEATURES
from streamdet.preprocessing import TRANSFORMS, Decimator
from streamdet.testing import check_rule
from streamdet_tools import calibrate, learn
from support.examples import NORMAL_AR
from support.factories import find_starts

NORMAL = NORMAL_AR.sample(12_000, seed=0)
EPISODE = np.append(NORMAL_AR.sample(1200, seed=1), 4 * NORMAL_AR.sample(401, seed=2))


class StatelessTransform(plugin.Transform):
    channels = 1

    def arrays(self):
        return {}


class ChannelDifference(StatelessTransform):
    name, channels, output_channels = "channel-difference", 2, 1

    def advance(self, table, batch, output):
        with np.errstate(all="ignore"):
            output[:, 0] = batch.samples[:, 0] - batch.samples[:, 1]


class Subsampler(StatelessTransform):
    name, decimation = "subsampler", 3

    def advance(self, table, batch, output):
        shifts = np.repeat(batch.start_indices - batch.offsets[:-1], np.diff(batch.offsets))
        output[:] = batch.samples[(shifts + np.arange(len(shifts))) % 3 == 2]


class GainCorrection(StatelessTransform):
    name, preserves_signal = "gain-correction", True

    def advance(self, table, batch, output):
        output[:] = 0.9 * batch.samples


class BatchRecorder(plugin.Feature):
    name, uses_time = "batch-recorder", True

    def __init__(self, background):
        super().__init__(background)
        self.segments = []

    def advance(self, table, inputs, values):
        batch = inputs.batch
        self.segments.append((batch.start_indices.tolist(), batch.start_times.tolist()))
        values[:] = inputs.residuals.T


@pytest.fixture(autouse=True)
def register_stages(monkeypatch):
    for cls in ChannelDifference, Subsampler, GainCorrection:
        monkeypatch.setitem(TRANSFORMS, cls.name, cls)
    monkeypatch.setitem(FEATURES, BatchRecorder.name, BatchRecorder)


def add_common_mode(x):
    common = 100 * np.random.default_rng(len(x)).standard_normal(len(x))
    return np.column_stack([x + common, common])


@pytest.mark.parametrize("has_recording", [True, False])
def test_a_transform_may_change_the_channel_count(has_recording):
    options = (
        {"normal": add_common_mode(NORMAL)} if has_recording else {"warm_up": 800, "channels": 2}
    )
    detector = learn(transforms=[ChannelDifference()], kind="ar", **options)
    assert (detector.channels, detector.background.channels) == (2, 1)
    assert [index // 100 for index in find_starts(detector, add_common_mode(EPISODE))] == [12]
    if has_recording:
        check_rule(detector, add_common_mode(EPISODE[1000:1300]))
    assert calibrate(detector, add_common_mode(NORMAL)).channels == 2


def test_a_transform_may_lower_the_rate():
    detector = learn(NORMAL, transforms=[Subsampler()], kind="ar")
    (start,), (expected,) = (
        detector.detect(EPISODE),
        learn(NORMAL[2::3], kind="ar", false_alarm_every=10**9 // 3).detect(EPISODE[2::3]),
    )
    assert (start.index, start.onset) == (3 * expected.index + 2, 3 * expected.onset)
    check_rule(detector, EPISODE[1000:1400])


def test_calibration_applies_a_signal_preserving_transform_once():
    detector = learn(NORMAL, transforms=[GainCorrection()], kind="ar", follow_drift=False)
    (chart, *_), held_out = detector.calibration.charts, NORMAL[8999:]
    (expected, *_) = calibrate(detector, held_out).calibration.charts
    assert chart.slope == pytest.approx(expected.slope, rel=0.1)
    assert find_starts(detector, NORMAL_AR.sample(50_000, seed=3)) == []


def test_a_transform_that_lowers_the_rate_cannot_preserve_the_signal(monkeypatch):
    monkeypatch.setattr(Subsampler, "preserves_signal", True)
    with pytest.raises(StreamdetError, match="preserves_signal must be False"):
        learn(NORMAL, transforms=[Subsampler()])


def test_a_transform_must_take_the_recordings_channels():
    with pytest.raises(StreamdetError, match="takes 2 channel"):
        learn(NORMAL, transforms=[ChannelDifference()])


def test_a_file_names_the_stage_whose_plugin_is_missing(tmp_path, monkeypatch):
    detector = streamdet.Detector(background=NORMAL_AR, transforms=[Subsampler()], threshold=20)
    detector.save(tmp_path / "detector")
    monkeypatch.delitem(TRANSFORMS, "subsampler")
    with pytest.raises(StreamdetError, match="no transform named 'subsampler'; is its plugin"):
        streamdet.load(tmp_path / "detector")


@pytest.mark.parametrize(
    ("transforms", "indices", "times"),
    [
        ([], [0, 13], [100, 200]),
        ([Subsampler()], [0, 4], [100.2, 200.1]),  # at the input indices 2 and 14
        ([Subsampler(), Decimator(2)], [0, 2], [100.5, 200.4]),  # at 5 and 17
    ],
)
def test_a_feature_gets_each_segments_first_index_and_time(transforms, indices, times):
    recorder = BatchRecorder(NORMAL_AR)
    detector = streamdet.Detector(
        background=NORMAL_AR, transforms=transforms, features=[recorder], threshold=20, rate=10
    )
    segments = np.array([1, 0]), np.array([0, 20, 40]), np.array([0, 13]), np.array([100.0, 200])
    detector.step(detector.create_tables(2), plugin.Batch(*segments, NORMAL[:40, None]))
    assert detector.uses_time and recorder.segments[-1] == (indices, pytest.approx(times))


def test_start_indices_advance_in_replayed_steps_and_times_are_unknown():
    detector = learn(NORMAL, features=["batch-recorder"], kind="ar")
    stream, (recorder, *_) = detector.stream(), detector.features
    recorder.segments.clear()
    for chunk in NORMAL[:40].reshape(10, 4):
        stream.update(chunk)
    indices, times = np.array(recorder.segments)[..., 0].T
    assert indices.tolist() == list(range(0, 40, 4)) and np.isnan(times).all()


def test_features_need_the_typicality_rule():
    with pytest.raises(StreamdetError, match="typicality rule, not 'cusum'"):
        learn(NORMAL, {"a": 2 * NORMAL}, features=["batch-recorder"])
