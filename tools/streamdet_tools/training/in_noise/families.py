"""The candidate model families for a whitened signal in white noise.

Each family yields groups of model factories in order of increasing cost. A factory takes an SNR
and returns the model of the mixture.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from tqdm import tqdm

from streamdet.arrays import Floats
from streamdet.models import AR, HFHMM
from streamdet.models.regressions import get_max_order
from streamdet_tools.training import levinson
from streamdet_tools.training.corpus import Corpus
from streamdet_tools.training.hfhmm import HFHMMTrainer
from streamdet_tools.training.in_noise.mixer import WhitenedMixer, fit_high_order_ar
from streamdet_tools.training.in_noise.trellis import SMALL_STATE_COUNT, Trellis

type ModelFactory = Callable[[float], AR | HFHMM]

_REGIME_COUNTS, _REGIME_ORDER = (4, 16), 16
_REFINEMENT_SAMPLES = 100_000
_TRELLIS_ORDER = 3


class TrainingJob(NamedTuple):
    mixer: WhitenedMixer
    signal: Floats
    max_states: int
    seed: int
    bar: tqdm[Any]


def generate_ar_models(job: TrainingJob) -> Iterator[list[ModelFactory]]:
    """AR models, for a signal that differs from the noise only in its spectrum."""
    clean = fit_high_order_ar(Corpus(job.signal))
    limit = get_max_order(clean.channels)
    orders = sorted({min(order, limit) for order in (clean.order, 2 * clean.order + 8, limit)})
    yield [partial(job.mixer.mix_model, clean, order=order) for order in orders]


def generate_regime_models(job: TrainingJob) -> Iterator[list[ModelFactory]]:
    """Few states with long filters, for bursts and modulation: `compose`, then EM in noise."""
    corpus = Corpus(job.signal)
    usable = corpus.find_usable(order := levinson.find_max_order(corpus, _REGIME_ORDER))
    trainer = HFHMMTrainer(corpus, usable, job.seed, job.bar)
    for states in _REGIME_COUNTS:
        if states <= job.max_states and corpus.get_min_samples(states, order) < usable.sum():
            clean = trainer.build_model(trainer.search(states, order))
            yield [partial(_refine_in_noise, job, clean)]


def _refine_in_noise(job: TrainingJob, clean: HFHMM, snr_db: float) -> HFHMM:
    signal = job.signal[:_REFINEMENT_SAMPLES]
    noisy = Corpus(job.mixer.add_noise(signal, snr_db, _REFINEMENT_SAMPLES, noise_seed=1))
    initial = job.mixer.mix_model(clean, snr_db, clean.order)
    assert isinstance(initial, HFHMM)
    trainer = HFHMMTrainer(noisy, noisy.find_usable(clean.order), job.seed, job.bar)
    return trainer.refine(trainer.to_candidate(initial))


def generate_trellis_models(job: TrainingJob) -> Iterator[list[ModelFactory]]:
    """Many states with short filters or none, for a nearly deterministic signal."""
    trellis = Trellis(corpus := Corpus(job.signal))
    orders = sorted({0, levinson.find_max_order(corpus, _TRELLIS_ORDER)})
    for states in trellis.grow(job.max_states):
        job.bar.set_description(f"trellis, {states} states", refresh=False)
        job.bar.update()
        if states > SMALL_STATE_COUNT:
            yield [partial(job.mixer.mix_model, trellis.build_model(k), order=k) for k in orders]


FAMILIES = generate_ar_models, generate_regime_models, generate_trellis_models
