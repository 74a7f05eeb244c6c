"""Error codes, bursts, valid ranges and stuck values, in training, warm-up and live data."""

import numpy as np
import pytest

import streamdet
from streamdet import AR, StreamdetError
from streamdet_tools import calibrate, fit, learn
from streamdet_tools.training.cleaning import clean_recordings
from support.examples import NORMAL_AR
from support.factories import find_starts

SENSOR = AR(intercept=4.0, coefficients=[0.8], variance=0.09)  # 20 ± 0.5
NORMAL, LIVE = SENSOR.sample(4000, seed=0), SENSOR.sample(6000, seed=1)
STEP = LIVE[:1500] + 6.5 * (np.arange(1500) >= 1000)
RISE_INDEX = 4500
RISE = 20 + (LIVE - 20) * np.where(np.arange(len(LIVE)) >= RISE_INDEX, 10, 1)


def insert_values(x, index, values):
    changed = x.copy()
    changed[index : index + len(values)] = values
    return changed


def draw_burst(generator):
    """Up to 100 values, from a fraction of a deviation away from SENSOR's level to 1e300."""
    length = generator.choice([1, 4, 50, 100, generator.integers(1, 101)])
    size = 10 ** generator.uniform(-1, generator.choice([1, 2, 6, 300]))
    noise = generator.standard_normal(length)
    shapes = [
        np.ones(length),
        noise,
        1 + 1e-6 * noise,
        np.linspace(0, 1, length),
        np.sin(np.linspace(0, np.pi, length)),
        np.cumsum(noise) / 10,
        noise * size ** -generator.random(length),
        noise * (generator.random(length) < 0.3),
    ]
    return 20 + generator.choice([-1, 1]) * size * shapes[generator.integers(len(shapes))]


def draw_index(generator, length):
    """Half of the bursts are near the start, where nothing is known yet."""
    return generator.choice([0, generator.integers(200), *generator.integers(length, size=2)])


def is_rise_reported(detector, x):
    return any(RISE_INDEX <= index < RISE_INDEX + 1000 for index in find_starts(detector, x))


@pytest.mark.parametrize("seed", range(12))
def test_no_burst_in_training_hides_a_tenfold_rise(seed):
    generator = np.random.default_rng(seed)
    normal = insert_values(NORMAL, draw_index(generator, 3900), draw_burst(generator))
    assert is_rise_reported(learn(normal, kind="ar"), RISE)


@pytest.fixture(scope="module", params=["recording", "fleet", "target", "short", "no recording"])
def detector(request):
    warm_up = {"fleet": 1000, "target": 1000, "short": 256, "no recording": 2000}.get(request.param)
    if request.param in ("short", "no recording"):
        return learn(warm_up=warm_up)
    targets = {"loud": 20 + 10 * (NORMAL - 20)} if request.param == "target" else None
    return learn(NORMAL, targets, warm_up=warm_up, kind="ar")


def test_no_burst_in_a_warm_up_or_later_hides_a_tenfold_rise(detector):
    hidden = []
    for seed in range(150):
        generator = np.random.default_rng(seed)
        index = draw_index(generator, (detector.warm_up or 1000) + 500)
        if not is_rise_reported(detector, insert_values(RISE, index, draw_burst(generator))):
            hidden.append(seed)
    assert hidden == []


@pytest.mark.parametrize(("code", "length"), [(-9999, 50), (65535, 50), (85, 50), (3.4e38, 1)])
@pytest.mark.parametrize("index", [0, 150, 700])
def test_an_error_code_in_a_warm_up_costs_no_sensitivity(code, length, index, detector):
    x = 20 + (LIVE - 20) * np.where(np.arange(len(LIVE)) >= RISE_INDEX, 4, 1)
    starts = find_starts(detector, insert_values(x, index, [code] * length))
    (expected,), (start,) = find_starts(detector, x), [s for s in starts if s > 2500]
    assert RISE_INDEX <= start <= RISE_INDEX + 2 * (expected - RISE_INDEX) + 20


@pytest.mark.parametrize("code", [327.67, -9999, 85, 0, 3.4e38])
def test_learn_leaves_out_an_error_code_and_says_so(code, caplog):
    normal = NORMAL.copy()
    normal[np.add.outer([700, 1900, 3400], range(30))] = code
    detector = learn(normal, kind="ar")
    assert 1000 <= find_starts(detector, STEP)[0] < 1020
    assert f"90 sample(s) of the error code {code:g}, from index 700" in caplog.text
    (exclusion,) = detector.record["exclusions"]
    assert (exclusion["code"], exclusion["count"]) == (code, 90)
    assert 1000 <= find_starts(calibrate(detector, normal), STEP)[0] < 1020
    assert fit(normal, "ar").variance == pytest.approx(0.09, rel=0.1)


def test_an_error_code_is_removed_before_a_filter_spreads_it():
    normal = SENSOR.sample(8000, seed=0)
    normal[np.add.outer([700, 1900, 7000], range(30))] = -9999
    assert 1000 <= find_starts(learn(normal, decimate=2, kind="ar"), STEP)[0] < 1050


def test_a_labelled_burst_is_a_target_and_not_an_error():
    normal = insert_values(NORMAL, 1000, 20 + 30 * (LIVE[:100] - 20))
    detector = learn(normal, labels=[(1000, 1100, "knock")], kind="ar")
    assert detector.record["exclusions"] == []
    assert detector.detect(normal)[0].label == "knock"


def draw_legitimate_signals():
    generator, time = np.random.default_rng(0), np.arange(6000)
    noise = generator.standard_normal(len(time))
    return {
        "spikes": noise + 300 * np.exp(-((time % 700 - 50) ** 2) / 8),
        "bursts": noise * np.where(time % 1500 < 80, 50, 1),
        "duty cycle": np.where(time % 90 < 30, np.round(100 + 2 * noise), 0),
        "rare duty": np.where(time % 1400 < 20, np.round(2000 + 5 * noise), 0),
        "idle state": np.where(time % 500 < 400, 2000 + noise, 0),
        "rare flag": 1.0 * (time % 2500 == 100),
        "counts": generator.poisson(0.1, len(time)).astype(float),
        "clipped": np.clip(noise, -2, 2),
        "level step": 0.01 * noise + (time > 3000),
    }


@pytest.mark.parametrize("name", draw_legitimate_signals())
def test_a_signals_own_spikes_and_states_are_kept(name):
    assert clean_recordings([draw_legitimate_signals()[name][:, None]])[1] == []


def test_values_outside_the_valid_range_are_missing(tmp_path):
    normal = np.column_stack([NORMAL, NORMAL_AR.sample(4000, seed=5)])
    garbage = np.random.default_rng(0).uniform(200, 900, 400)
    normal[1000:1400, 0] = garbage
    learn(normal, valid_range=[(-40, 125), (None, 1e3)], kind="ar").save(tmp_path / "detector")
    detector = streamdet.load(tmp_path / "detector")
    x = np.column_stack([STEP, NORMAL_AR.sample(1500, seed=6)])
    missing = x.copy()
    x[300:700, 0], missing[300:700, 0] = garbage, np.nan
    np.testing.assert_array_equal(detector.trace(x), detector.trace(missing))
    assert [index // 20 for index in find_starts(detector, x)] == [50]
    assert not detector.pipeline.compute_valid_mask(x)[300:700, 0].any()


@pytest.mark.parametrize(
    ("valid_range", "message"),
    [
        ((5, 1), "low <= high"),
        ((0, np.nan), "low <= high"),
        ([(0, 1), (0, 1)], "each of 1 channel"),
        ("wide", "must be .low, high."),
        ((100, 200), "no value is within a valid range of 100 to 200"),
    ],
)
def test_a_bad_valid_range_is_refused(valid_range, message):
    with pytest.raises(StreamdetError, match=message):
        learn(NORMAL, valid_range=valid_range)


@pytest.mark.parametrize("options", [{}, {"decimate": 2}], ids=["plain", "decimated"])
@pytest.mark.parametrize("resolution", [1e-6, 1.0])
def test_a_stuck_stretch_does_not_get_a_targets_name(resolution, options):
    def draw(gain, count, seed):
        return np.round((500 + gain * NORMAL_AR.sample(count, seed=seed)) / resolution) * resolution

    detector = learn(draw(1, 6000, 0), {"quake": draw(6, 3000, 1)}, kind="ar", **options)
    live = np.append(draw(1, 3000, 2), draw(6, 500, 3))
    for value in 0, 500, 515, 65535, live[999]:
        x = insert_values(live, 1000, [value] * 600)
        events, stream = detector.detect(x), detector.stream()
        assert 3000 <= min(event.index for event in events if event.label == "quake") < 3100
        chunks = np.split(x, [1001, 1003, 1300])
        assert [event for chunk in chunks for event in stream.update(chunk)] == events


def test_a_target_that_is_a_stuck_channel_keeps_its_name():
    def draw(seed, is_stuck):
        x = np.column_stack([NORMAL_AR.sample(2000, seed=seed + k) for k in (0, 100)])
        return x * [1, not is_stuck]

    detector = learn(draw(0, False), {"valve": draw(1, True)}, kind="ar")
    start = detector.detect(np.vstack([draw(2, False), draw(3, True)]))[0]
    assert start.label == "valve" and 2000 <= start.index < 2100


@pytest.mark.parametrize("probability", [0.02, 0.2])
def test_fit_keeps_the_variance_floor_on_binary_samples(probability):
    x = 1.0 * (np.random.default_rng(0).random(3000) < probability)
    assert fit(x).score(x).max() <= -0.5 * np.log(2 * np.pi / 12) + 1e-3
