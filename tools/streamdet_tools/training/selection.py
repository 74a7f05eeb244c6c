"""Select a model's kind and size by held-out likelihood. The cost depends on the data alone."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from streamdet.arrays import Floats
from streamdet.errors import StreamdetError
from streamdet.models import Model
from streamdet_tools.parallel import map_parallel
from streamdet_tools.training import levinson, stages
from streamdet_tools.training.corpus import Corpus
from streamdet_tools.training.hfhmm import Candidate, HFHMMTrainer
from streamdet_tools.training.kde.fitting import fit_kde
from streamdet_tools.training.kde.options import KDEOptions

SHORT_ORDER = 5  # Hidden states often replace the long history that a linear model needs.
_STATE_COUNTS = (2, 4, 8, 16, 32)
_MIN_GAIN = 0.01  # Nats per sample that a larger model must gain.
_MAX_STALLS = 2  # Consecutive state counts without that gain, after which the search stops.
_RESIDUAL_SAMPLES = 200_000  # Bounds the cost of selecting a residual model.
# A KDE is slow, and is best only where the dynamics are strongly nonlinear and samples are few.
_KDE_SAMPLE_COUNTS, _KDE_MIN_HFHMM_GAIN = range(500, 2001), 0.5


def select_model(
    recordings: list[Floats], scaled: bool, seed: int, bar: tqdm[Any], states: int | None = None
) -> Model:
    """With `scaled=False`, no candidate has a shared filter or a running scale.

    `states` is the only size of HFHMM to try.
    """
    drifting = stages.find_drifting_channels(recordings)
    corpus = Corpus(stages.difference_channels(recordings, drifting))
    linear = levinson.fit_ar(corpus, levinson.select_order(corpus))
    model: Model = linear
    margin, gains, best_gain = _compute_margin(corpus), {}, 0.0
    orders = list_orders(corpus, linear.order)
    tasks: list[Callable[[], Any]] = [
        partial(select_hfhmm, corpus, states, orders, False, seed, bar)
    ]
    if scaled and corpus.count > 100:
        length = max(_RESIDUAL_SAMPLES // len(recordings), 1000)
        subset = [recording[:length] for recording in corpus.get_recordings()]
        tasks.append(partial(stages.select_residual_model, linear, subset, margin, seed, bar))
    (trainer, candidate, hfhmm_gain), *residual_results = map_parallel(operator.call, tasks)
    if residual_results:
        best_gain, model = residual_results[0]
        gains["heavy tails or a running scale"] = best_gain
    gains["HFHMM"] = hfhmm_gain
    if candidate and hfhmm_gain > best_gain + margin:
        best_gain, model = hfhmm_gain, trainer.refine(candidate)
    model = stages.integrate_model(model, drifting)
    suits_kde = corpus.channels == 1 and corpus.count in _KDE_SAMPLE_COUNTS and not drifting.any()
    if suits_kde and hfhmm_gain > _KDE_MIN_HFHMM_GAIN:
        gains["KDE"] = _measure_kde_gain(corpus, linear, seed, bar)
        if gains["KDE"] > best_gain + margin:
            model = fit_kde(recordings, KDEOptions(), seed, bar)
    summary = ", ".join(f"{name} {gain:.2f}" for name, gain in gains.items())
    summary = f"held-out gain on AR({linear.order}) in nats a sample: {summary}"
    if channels := ", ".join(map(str, np.flatnonzero(drifting))):
        summary += f"; channel(s) {channels} drift, and are differenced"
    model.record |= {"samples": corpus.count, "choice": summary}
    return model


def list_orders(corpus: Corpus, linear_order: int) -> list[int]:
    few_gaps = corpus.find_usable(SHORT_ORDER).sum() > corpus.count / 2
    return sorted({linear_order, SHORT_ORDER} if few_gaps else {linear_order})


def select_hfhmm(
    corpus: Corpus, states: int | None, orders: list[int], required: bool, seed: int, bar: tqdm[Any]
) -> tuple[HFHMMTrainer, Candidate | None, float]:
    """Increase the state count while the held-out score improves.

    Unless `required`, a candidate must exceed the best AR model, and its gain is returned too.
    """
    usable = corpus.find_usable(orders[-1])
    state_counts = [states] if states else _STATE_COUNTS
    if required and corpus.get_min_samples(state_counts[0], orders[0]) > usable.sum():
        orders, usable = [0], corpus.find_usable(0)
    trainer, margin = HFHMMTrainer(corpus, usable, seed, bar), _compute_margin(corpus)
    best: Candidate | None = None
    best_score = baseline = -np.inf if required else trainer.score_best_ar(orders[-1])
    for order in orders:
        order_score, stalls = -np.inf, 0
        for count in state_counts:
            if corpus.get_min_samples(count, order) > usable.sum() or stalls == _MAX_STALLS:
                break
            if not states and best and not trainer.is_within_budget(count, order):
                break
            candidate = trainer.search(count, order)
            stalls = 0 if candidate.score > order_score + margin else stalls + 1
            order_score = max(order_score, candidate.score)
            if candidate.score > best_score + margin:
                best, best_score = candidate, candidate.score
    return trainer, best, 0.0 if required else best_score - baseline


def _compute_margin(corpus: Corpus) -> float:
    """Add 5 nats over the whole held-out set, since a smaller gain may be sampling error."""
    return _MIN_GAIN + 5 / max(int((corpus.complete & corpus.held_out).sum()), 1)


def _measure_kde_gain(corpus: Corpus, linear: Model, seed: int, bar: tqdm[Any]) -> float:
    """A KDE needs long contiguous windows, so the last sixth is held out instead of blocks."""
    samples = corpus.get_samples()
    split = int(np.flatnonzero(corpus.complete)[corpus.count * 5 // 6])
    try:
        kde = fit_kde([samples[:split]], KDEOptions(), seed, bar)
    except StreamdetError:
        return 0.0
    gains = kde.score(samples) - linear.score(samples)
    return float(gains[split:][corpus.complete[split:]].mean())
