import numpy as np
import pytest

from streamdet import StreamdetError
from streamdet_tools import enroll
from support.examples import NORMAL_AR, TARGET_HMM

pytestmark = pytest.mark.slow


def make_signature(writer, seed):
    """Return the curve of `writer`, with a length and a perturbation that depend on `seed`."""
    generator = np.random.default_rng(seed)
    times = np.linspace(0, 1, generator.integers(90, 130))[:, None, None]
    perturbation = 0.05 * generator.normal(size=(2, 6, 2))
    amplitudes, phases = np.random.default_rng(writer).normal(size=(2, 6, 2)) + perturbation
    return (amplitudes * np.sin(np.arange(1, 7)[:, None] * 6 * times + phases)).sum(1)


@pytest.fixture(scope="module")
def enrolment():
    return enroll([make_signature(0, seed) for seed in range(5)])


def test_only_the_enrolled_writer_is_accepted(enrolment):
    assert all(enrolment.accepts(make_signature(0, seed)) for seed in range(10, 30))
    assert not any(enrolment.accepts(make_signature(writer, 1)) for writer in range(1, 20))
    assert not enrolment.accepts(np.ones((100, 2)))
    assert enrolment.left_out.mean() == pytest.approx(1) and len(enrolment.left_out) == 5


def test_similarity_is_invariant_to_scale_offset_and_invalid_samples(enrolment):
    x = make_signature(0, 9)
    transformed = 1e6 * x + 1e9
    transformed[[40, 70]] = [np.nan], [-1e12]
    assert enrolment.similarity(transformed) == pytest.approx(enrolment.similarity(x), abs=0.02)


def test_unaligned_recordings_are_verified_by_dynamics():
    enrolment = enroll([NORMAL_AR.sample(600, seed=seed) for seed in range(4)])
    same, other = (
        [enrolment.similarity(m.sample(600, seed=s)) for s in range(9, 14)]
        for m in (NORMAL_AR, TARGET_HMM)
    )
    assert min(same) > enrolment.threshold > max(other)
    impostors = np.ones(600), np.arange(600), np.random.default_rng(0).normal(size=600)
    assert not any(map(enrolment.accepts, impostors))


def test_equal_error_rate_on_skilled_forgeries(data):
    def read_signature(user, number):
        return np.loadtxt(data / f"signatures/U{user}S{number}.TXT", skiprows=1, usecols=(0, 1, 6))

    similarities = []
    for user in range(1, 21):
        enrolment = enroll([read_signature(user, number) for number in range(1, 6)])
        similarities.append(
            [enrolment.similarity(read_signature(user, number)) for number in range(11, 41)]
        )
    genuine, forged = np.hsplit(np.array(similarities), [10])
    errors = (
        max((genuine < threshold).mean(), (forged >= threshold).mean())
        for threshold in genuine.flat
    )
    assert min(errors) < 0.12


@pytest.mark.parametrize(
    ("recordings", "message"),
    [
        ([make_signature(0, 0)], "two recordings"),
        ([np.ones(50)] * 3, "constant"),
        ([[1, 2, 3]] * 3, "too short"),
    ],
)
def test_invalid_enrolment_error_names_the_cause(recordings, message):
    with pytest.raises(StreamdetError, match=message):
        enroll(recordings)
