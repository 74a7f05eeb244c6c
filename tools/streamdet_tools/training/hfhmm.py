"""Train an HFHMM by EM, with successive halving of initialisations and early stopping."""

import math
from collections.abc import Iterable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from streamdet.arrays import Bools, Ints
from streamdet.models import HFHMM
from streamdet.models.moments import Moments
from streamdet_tools.parallel import map_parallel
from streamdet_tools.training import baum_welch, initialisation
from streamdet_tools.training.baum_welch import SPLIT_OFFSET, Parameters, split_runs
from streamdet_tools.training.corpus import Corpus
from streamdet_tools.training.levinson import compute_held_out_scores

MAX_STATES = 4096
_SAVED_LAGS, _MAX_MOMENTS_SIZE = 32, 2**23  # The moments that a model file keeps for `compose`.
_MAX_STEPS, _MAX_STALLED_STEPS, _TOLERANCE = 300, 5, 3e-4
_ROUNDS = (4, 4), (8, 2), (_MAX_STEPS, 1)  # (EM steps, candidates kept)
_FINAL_STEPS = 2  # On all samples, including the held-out ones.
_REFIT_STEPS = 3
_SEARCH_SAMPLES, _SEARCH_SAMPLES_PER_STATE = 40_000, 500
_SEARCH_BUDGET = 2e9  # Approximate multiplications per EM step.
_REFINEMENT_BUDGET = 10**7  # Samples × regressors.
_BLOCK_LENGTH = 512  # Subsampling keeps contiguous blocks, since EM needs transitions.


class Candidate(NamedTuple):
    parameters: Parameters
    score: float = -np.inf
    """The mean log-likelihood of the standardised held-out samples."""
    steps: int = 0
    converged: bool = False


class HFHMMTrainer:
    """Fits models to the same `usable` samples, so that their held-out scores are comparable."""

    def __init__(self, corpus: Corpus, usable: Bools, seed: int, bar: tqdm[Any]) -> None:
        self._corpus, self._seed, self._bar = corpus, seed, bar
        masks = usable & ~corpus.held_out, usable & corpus.held_out
        self._train, self._held_out = (mask if mask.any() else usable for mask in masks)
        self._search_held_out = _subsample_blocks(self._held_out, _SEARCH_SAMPLES // 2)

    def score_best_ar(self, max_order: int) -> float:
        masks = self._train, self._search_held_out
        return float(compute_held_out_scores(self._corpus, max_order, *masks).max())

    def is_within_budget(self, states: int, order: int) -> bool:
        """Return whether a search of this size takes at most a few seconds."""
        size = (order + 1) * self._corpus.channels
        samples = min(self._corpus.count, max(_SEARCH_SAMPLES, _SEARCH_SAMPLES_PER_STATE * states))
        cost: float = samples * (size + 16 * self._corpus.channels) / 4 + size**2
        return bool(states * size * cost < _SEARCH_BUDGET)

    def search(self, states: int, order: int) -> Candidate:
        """Find the best model of this size, on a bounded subset of the samples."""
        self._bar.set_description(f"HFHMM, {states} states, order {order}", refresh=False)
        sample_count = max(_SEARCH_SAMPLES, _SEARCH_SAMPLES_PER_STATE * states)
        subset = _subsample_blocks(self._train, sample_count)
        train, held_out = split_runs(subset, order), split_runs(self._search_held_out, order)
        ends, generator = np.flatnonzero(subset), np.random.default_rng(self._seed)
        initial_models = initialisation.generate_models(
            self._corpus, ends, states, order, generator
        )
        candidates: Iterable[Candidate] = map(Candidate, initial_models)
        for steps, kept_count in _ROUNDS:
            results = map_parallel(partial(self._run_em, train, held_out, steps), candidates)
            candidates = sorted(results, key=attrgetter("score"), reverse=True)[:kept_count]
        return next(iter(candidates))

    def refine(self, candidate: Candidate) -> HFHMM:
        """Continue EM on all of the samples."""
        corpus, order = self._corpus, candidate.parameters.regressions.order
        self._bar.set_description("HFHMM, on all samples", refresh=False)
        regressors = (order + 1) * corpus.channels**2 + len(candidate.parameters.occupancy)
        sample_count = max(_REFINEMENT_BUDGET // regressors, _SEARCH_SAMPLES)
        masks = (_subsample_blocks(mask, sample_count) for mask in (self._train, self._held_out))
        train, held_out = (split_runs(mask, order) for mask in masks)
        candidate = self._run_em(train, held_out, _MAX_STEPS, candidate._replace(score=-np.inf))
        model, all_runs = candidate.parameters, split_runs(corpus.find_usable(order), order)
        for _ in range(_FINAL_STEPS):
            model = self._run_em_step(model, all_runs, split_offset=0.0)
        return self.build_model(candidate._replace(parameters=model))

    def refit(self, model: HFHMM) -> HFHMM:
        """Take a few EM steps from `model`, on all of the samples."""
        candidate, order = self.to_candidate(model), model.order
        parameters, runs = candidate.parameters, split_runs(self._corpus.find_usable(order), order)
        for _ in range(_REFIT_STEPS):
            parameters = self._run_em_step(parameters, runs, split_offset=0.0)
        return self.build_model(candidate._replace(parameters=parameters), keeps_moments=False)

    def build_model(self, candidate: Candidate, keeps_moments: bool = True) -> HFHMM:
        corpus, parameters = self._corpus, candidate.parameters
        intercepts, coefficients, variances = corpus.unstandardise(parameters.regressions)
        model = HFHMM(
            initial=parameters.occupancy / parameters.occupancy.sum(),
            transitions=parameters.transitions,
            intercepts=intercepts,
            coefficients=coefficients,
            variances=variances,
            leak=parameters.leak,
            moments=self._compute_saved_moments(parameters) if keeps_moments else None,
        )
        model.record = {
            "samples": corpus.count,
            "seed": self._seed,
            "steps": candidate.steps,
            "converged": candidate.converged,
            "held_out_nats": corpus.to_entropy(candidate.score),
        }
        return model

    def to_candidate(self, model: HFHMM) -> Candidate:
        regressions = self._corpus.standardise(model.regressions)
        occupancy = model.initial * self._corpus.count
        return Candidate(Parameters(regressions, model.transitions, model.leak, occupancy))

    def _compute_saved_moments(self, model: Parameters) -> Moments:
        """Use as many lags as the recordings' gaps and the file's size limit allow."""
        corpus, order = self._corpus, model.regressions.order
        max_lags = math.isqrt(_MAX_MOMENTS_SIZE // len(model.occupancy)) // corpus.channels - 1
        lags, min_samples = min(_SAVED_LAGS, max_lags), corpus.find_usable(order).sum() / 2
        while lags > order and corpus.find_usable(lags).sum() < min_samples:
            lags -= 1
        moments = baum_welch.compute_state_moments(corpus, max(lags, order), model)
        # A state with no window of this length gets the pooled moments.
        (_, mean, covariance), empty = moments.pool_sets(), moments.counts < 1
        moments.means[empty], moments.covariances[empty] = mean, covariance
        # With too few windows, a high-order regression would fit them exactly.
        sparse = moments.counts < 2 * mean.size
        floors = np.diag(np.resize(corpus.variance_floors, mean.size)) * sparse[:, None, None]
        regularised = moments._replace(covariances=moments.covariances + floors)
        return corpus.unstandardise_moments(regularised)

    def _run_em_step(self, model: Parameters, runs: Ints, split_offset: float) -> Parameters:
        self._bar.update()
        expectations = baum_welch.run_e_step(self._corpus, runs, model)
        model = baum_welch.run_m_step(self._corpus, expectations, model)
        return baum_welch.replace_rare_states(self._corpus, model, split_offset)

    def _run_em(self, train: Ints, held_out: Ints, max_steps: int, best: Candidate) -> Candidate:
        corpus, model = self._corpus, best.parameters
        reference_score, stalled_steps = best.score, 0
        for step in range(best.steps + 1, best.steps + max_steps + 1):
            model = self._run_em_step(model, train, SPLIT_OFFSET)
            score = baum_welch.run_e_step(corpus, held_out, model, smooth=False).score
            if score > best.score:
                best = Candidate(model, score, step)
                self._bar.set_postfix_str(f"{corpus.to_entropy(score):.3f} nats", refresh=False)
            if score > reference_score + _TOLERANCE:
                reference_score, stalled_steps = score, 0
            elif (stalled_steps := stalled_steps + 1) == _MAX_STALLED_STEPS:
                return best._replace(converged=True)
        return best._replace(converged=False)


def _subsample_blocks(mask: Bools, count: int) -> Bools:
    """Keep about `count` of the samples in `mask`, in evenly spaced blocks."""
    blocks, fraction = np.cumsum(mask) // _BLOCK_LENGTH, min(count / mask.sum(), 1)
    return np.asarray(mask & (np.ceil((blocks + 1) * fraction) > np.ceil(blocks * fraction)))
