"""The contract checks that every model must pass."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal, assert_raises

from streamdet.arrays import Floats
from streamdet.errors import StreamdetError
from streamdet.kernels.preprocessing.validity import LONG_GAP
from streamdet.models import Ladder, Model
from streamdet.testing.scenarios import (
    draw_extremes,
    interleave_recordings,
    save_and_load,
    split_chunks,
)

_LEARNING_SAMPLES = 1000  # by which a model that learns must have finished


def _draw(model: Model, n: int, seed: int = 0) -> Floats:
    """Draw `n` samples, with random side information if the model has given channels."""
    return model.sample(n, seed, given=_draw_given(model, n))


def _draw_given(model: Model, n: int) -> Floats | None:
    return np.random.default_rng(0).normal(size=(n, len(model.given))) if model.given else None


def draw_with_gaps(model: Model) -> Floats:
    """A draw with missing values, missing samples and one long gap."""
    x = _draw(model, 3000)
    x[[0, 300, 700, 701]] = np.nan
    x[900:2100] = np.inf
    x.flat[[40, 41, 500]] = np.nan
    return x


def check_chunk_invariance(model: Model) -> None:
    x = draw_with_gaps(model)
    for size in 1, 7, 300:
        stream = model.stream()
        scores = np.concatenate([stream.update(chunk) for chunk in split_chunks(x, size)])
        assert_array_equal(scores, model.score(x))


def check_single_samples_and_empty_chunks(model: Model) -> None:
    x, stream = _draw(model, 20), model.stream()
    scores = [stream.update(chunk) for sample in x.tolist() for chunk in (sample, ())]
    assert_array_equal(np.concatenate(scores), model.score(x))


def check_stream_isolation(model: Model) -> None:
    recordings = [draw_with_gaps(model), 1e200 * _draw(model, 900, 1), _draw(model, 900, 2)]
    rows, offsets, _, _, samples = interleave_recordings(recordings)
    padding = not isinstance(model, Ladder)  # any other model may be a rung, in a wider row
    table, scores = np.zeros((3, model.state_size + padding)), np.empty(len(samples))
    model.advance(table, rows, offsets, samples, scores)
    assert not table[:, model.state_size :].any(), "advance writes past state_size"
    for row, recording in enumerate(recordings):
        assert_array_equal(scores[np.repeat(rows, np.diff(offsets)) == row], model.score(recording))


def check_missing_samples(model: Model) -> None:
    clean = _draw(model, 700 + _LEARNING_SAMPLES * model.learns)
    expected = model.score(clean)[-200:]
    for missing in np.nan, np.inf, -np.inf, None:
        for end in -599, -540:
            x = clean.astype(object)
            x[-600:end] = missing
            scores = model.score(x.tolist())
            assert (scores[-600:end] == 0).all() and np.isfinite(scores).all()
            assert_allclose(scores[-200:], expected, atol=1e-3)


def check_reset_after_long_gap(model: Model) -> None:
    """A model that `learns` is not reset, but a longer gap must not change its scores."""
    x = _draw(model, 400)
    gap = np.full((LONG_GAP, *x.shape[1:]), np.nan)
    before = [x[:100], gap, gap] if model.learns else []
    assert_array_equal(
        model.score(np.concatenate([x[:100], gap, x[100:]]))[-300:],
        model.score(np.concatenate([*before, x[100:]]))[-300:],
    )


def check_recovery_from_outlier(model: Model) -> None:
    clean = _draw(model, 1000 + _LEARNING_SAMPLES * model.learns)
    expected = model.score(clean)[-200:]
    for size in 1e6, 1e30, 1.7e308:
        x = clean.copy()
        x[-900] = size
        scores = model.score(x)
        assert np.isfinite(scores).all()
        assert_allclose(scores[-200:], expected, atol=1e-3)


def check_finite_scores(model: Model) -> None:
    for seed in range(40):
        x = draw_extremes(30, model.channels, seed)
        assert np.isfinite(model.score(x)).all(), f"a score is not finite for {x.tolist()}"


def check_normalisation(model: Model) -> None:
    for length in 5, 6, 11, 23, 41, 60:
        past = _draw(model, length + 1, length).reshape(length + 1, -1)
        past, given = past[:-1], past[-1:, model.given]
        low, high = model.predict(past, given=given if model.given else None).extent()[:, -1]
        grid = np.linspace(2 * low - high, 2 * high - low, 2001)
        # The other channels are missing, so this checks their marginalisation too.
        samples = np.full((len(grid), model.channels), np.nan)
        samples[:, model.scored[-1]], samples[:, model.given] = grid, given
        table, rows = np.zeros((1, model.state_size)), np.arange(len(grid) + 1)
        model.advance(table, rows[:1], np.array([0, length]), past, np.empty(length))
        scores = np.empty(len(grid))
        model.advance(np.repeat(table, len(grid), axis=0), rows[:-1], rows, samples, scores)
        assert_allclose(np.trapezoid(np.exp(scores), grid), 1, atol=2e-3)


def check_prediction_matches_score(model: Model) -> None:
    x = _draw(model, 60).reshape(60, -1)
    for t in 1, 2, 59:
        mixture = model.predict(x[:t], given=x[t : t + 1, model.given] if model.given else None)
        density = mixture.density(x[t : t + 1, model.scored])
        assert_allclose(np.log(density), model.score(x)[t], atol=1e-3)


def check_draws_match_prediction(model: Model) -> None:
    stream, generator, count = model.stream(), np.random.default_rng(0), 1000
    stream.update(_draw(model, 30))
    given, last = _draw_given(model, 1), model.scored[-1]
    weights, means, covariances = mixture = stream.predict(given=given)
    drawn = np.sort([stream.sample(1, generator, given=given).flat[last] for _ in range(count)])
    z = (drawn[:, None] - means[:, -1]) / np.sqrt(2 * covariances[:, -1, -1])
    quantiles = np.vectorize(math.erfc)(-z) @ weights / 2
    # The Kolmogorov-Smirnov test, at the 0.1% level.
    assert_allclose(quantiles, (np.arange(count) + 0.5) / count, atol=1.95 / count**0.5)
    assert_allclose(np.ravel(mixture.mean())[-1], drawn.mean(), atol=4 * drawn.std() / count**0.5)


def check_most_likely_is_mode(model: Model) -> None:
    stream = model.stream()
    stream.update(_draw(model, 30))
    mixture = stream.predict(given=_draw_given(model, 1))
    best = stream.most_likely(3, given=_draw_given(model, 3)).reshape(3, -1)[:1, model.scored]
    low, high = mixture.extent()
    candidates = np.random.default_rng(0).uniform(low, high, (5000, len(model.scored)))
    assert mixture.density(best) >= mixture.density(candidates).max() * (1 - 1e-6)


def check_seeded_draws(model: Model) -> None:
    assert_array_equal(_draw(model, 50, 3), _draw(model, 50, 3))
    assert not np.array_equal(_draw(model, 50, 3), _draw(model, 50, 4))
    assert len(model.sample(0)) == 0


def check_array_layouts(model: Model) -> None:
    x = _draw(model, 50)
    x = np.round(x * 100 / np.abs(x).max())
    read_only = x.copy()
    read_only.flags.writeable = False
    strided = np.repeat(x, 2, axis=0)[::2]
    for variant in x.astype("f4"), x.astype(">i2"), np.asfortranarray(x), read_only, strided:
        assert_array_equal(model.score(variant), model.score(x))
    assert (model.score(np.ma.MaskedArray(x, mask=True)) == 0).all()


def check_invalid_samples_rejected(model: Model) -> None:
    wide = np.zeros((9, model.channels + 1))
    invalid: list[Any] = [wide, np.zeros((2, 2, 2)), "12", [[1, 2], [3]], [{}]]
    for samples in invalid:
        assert_raises(StreamdetError, model.score, samples)


def check_file_round_trip(model: Model) -> None:
    x = draw_with_gaps(model)
    assert_array_equal(save_and_load(model).score(x), model.score(x))


CHECKS: list[Callable[[Model], None]] = [
    check_chunk_invariance,
    check_single_samples_and_empty_chunks,
    check_stream_isolation,
    check_missing_samples,
    check_reset_after_long_gap,
    check_recovery_from_outlier,
    check_finite_scores,
    check_normalisation,
    check_prediction_matches_score,
    check_draws_match_prediction,
    check_most_likely_is_mode,
    check_seeded_draws,
    check_array_layouts,
    check_invalid_samples_rejected,
    check_file_round_trip,
]
