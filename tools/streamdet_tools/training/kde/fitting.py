"""Fit a conditional KDE."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from streamdet.arrays import Floats, Ints
from streamdet.models import KDE
from streamdet.models.regressions import MAX_LAGS
from streamdet_tools.parallel import map_parallel
from streamdet_tools.training.corpus import Corpus
from streamdet_tools.training.kde import likelihood
from streamdet_tools.training.kde.bandwidths import PointSet, fit_bandwidths
from streamdet_tools.training.kde.condensing import Condenser
from streamdet_tools.training.kde.dataset import Dataset, count_lags_and_padding, sample_strata
from streamdet_tools.training.kde.likelihood import LogExamples
from streamdet_tools.training.kde.options import KDEOptions
from streamdet_tools.training.kde.statistics import NetworkFit, NetworkTrainer

_DEFAULT_HISTORY = 25
_MAX_DRIFT = 0.55  # The deviation of the means of the data's fifths, relative to the data's.
_QUERIES = 4000  # Samples whose likelihood sets the bandwidths.
_MIN_EXAMPLES, _EXAMPLE_DIVISORS = 16, (5, 25)
_ROBUSTNESS_MARGIN = 0.5  # Nats per sample that statistics trained with input noise may lose.


class _ExampleFit(NamedTuple):
    score: float
    indices: Ints
    logs: LogExamples
    background: float


def fit_kde(recordings: list[Floats], options: KDEOptions, seed: int, bar: tqdm[Any]) -> KDE:
    dataset, max_examples = _build_dataset(recordings, options), options.examples
    condense = len(dataset.train_indices) > max_examples and options.bandwidth == "variable"

    def fit_examples(fit: NetworkFit, count: int) -> _ExampleFit:
        population = dataset.train_indices if condense else dataset.indices
        subsets = sample_strata(population, count), sample_strata(population, _QUERIES)
        examples, queries = (
            PointSet(subset, fit.network.compute_points(subset)) for subset in subsets
        )
        result = fit_bandwidths(dataset, examples, queries, fit.shared, options.bandwidth)
        return _ExampleFit(result[0], examples.indices, *result[1:])

    def fit_variant(jitter: bool) -> tuple[_ExampleFit, NetworkFit, list[float]]:
        generator = np.random.default_rng([seed, jitter])
        trainer = NetworkTrainer(dataset, options.objective, jitter, generator, bar)
        fit, entropies = trainer.learn_statistics(options.statistics, options.layers)
        return fit_examples(fit, max_examples), fit, entropies

    plain, robust = map_parallel(fit_variant, (False, True))
    use_plain = plain[0].score > robust[0].score + _ROBUSTNESS_MARGIN
    example_fit, network_fit, entropies = plain if use_plain else robust
    logs, background, network = example_fit.logs, example_fit.background, network_fit.network
    if condense:
        # Simple dynamics are modelled better by fewer examples, each fitted to more samples.
        bar.set_description("KDE, condensing")
        reduced = {max(max_examples // divisor, _MIN_EXAMPLES) for divisor in _EXAMPLE_DIVISORS}
        counts = [count for count in sorted(reduced) if count < max_examples]
        fits = [example_fit, *map_parallel(partial(fit_examples, network_fit), counts)]
        condensers = [
            Condenser(dataset, network, *fit[1:], np.random.default_rng([seed, index]), bar)
            for index, fit in enumerate(fits)
        ]
        best = np.argmax(map_parallel(Condenser.train, condensers))
        (logs, network), background = condensers[best].fine_tune(), fits[best].background
    examples = likelihood.build_examples(dataset, logs, background)
    background_count = len(examples.centres) - len(logs.centres)
    model = dataset.build_model(network.merge_layers(), examples, background_count)
    model.record = {
        "samples": dataset.corpus.count,
        "seed": seed,
        "entropy_by_statistics": entropies,
    }
    return model


def _build_dataset(recordings: list[Floats], options: KDEOptions) -> Dataset:
    options.check_given(recordings[0].shape[1])
    appended = options.given if options.given_as == "appended" else ()
    scored = [channel for channel in range(recordings[0].shape[1]) if channel not in options.given]
    corpus = Corpus(recordings, scored)
    history = options.history or _select_history(corpus)
    coordinates = options.coordinates or _select_coordinates(corpus, options.given)
    _, padding = count_lags_and_padding(history, coordinates)
    if padding:
        padded = [np.concatenate([np.repeat(x[:1], padding, axis=0), x]) for x in recordings]
        corpus = Corpus(padded, scored)
    return Dataset(corpus, history, coordinates, options.given, appended)


def _select_coordinates(corpus: Corpus, given: Sequence[int]) -> list[str]:
    """A drifting stream soon leaves the range of the examples, so it is differenced."""
    samples = np.delete(corpus.samples[corpus.complete], list(given), axis=1)
    means = [block.mean(0) for block in np.array_split(samples, min(5, len(samples)))]
    return ["difference" if np.std(means, axis=0).max() > _MAX_DRIFT else "level"]


def _select_history(corpus: Corpus) -> int:
    history = min(_DEFAULT_HISTORY, MAX_LAGS // corpus.channels - 1)
    while history > 1 and corpus.find_usable(history + 1).sum() < max(
        corpus.count / 2, 10 * history
    ):
        history = history * 3 // 4
    return history
