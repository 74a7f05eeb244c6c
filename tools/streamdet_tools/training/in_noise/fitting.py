"""Select the best model family at each SNR, on held-out signal in independent noise."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from streamdet.errors import StreamdetError
from streamdet.models import AR, HFHMM, Ladder, Model, Whitened
from streamdet.models.hfhmm import MAX_STATES
from streamdet.models.ladder import MAX_RUNGS
from streamdet_tools.parallel import map_parallel
from streamdet_tools.training.corpus import Recordings, as_recordings, check_integer
from streamdet_tools.training.fitting import create_progress_bar
from streamdet_tools.training.in_noise.families import FAMILIES, ModelFactory, TrainingJob
from streamdet_tools.training.in_noise.mixer import ValidationSet, WhitenedMixer, fit_noise
from streamdet_tools.training.mixing import check_snr

log = logging.getLogger(__name__)

type SnrRange = float | Sequence[float]
type Family = Callable[[TrainingJob], Iterator[list[ModelFactory]]]

_MAX_STEP_DB = 3
_MIN_GAIN_RATIO = 1.02  # A costlier model's gain, relative to a cheaper model's.
_REFIT_FRACTION = 1 / 8  # If more than this was held out, the selected models are refitted on all.


class _Candidate(NamedTuple):
    snr_db: float
    gain: float
    model: AR | HFHMM
    family: Family
    group_index: int
    factory_index: int


def fit_in_noise(
    clean: Recordings,
    noise: Recordings | AR,
    snr_db: SnrRange = (-10, 5),
    *,
    equal_power: bool = False,
    states: int = 8192,
    seed: int = 0,
    progress: bool | None = None,
) -> Model:
    """Fit the model of a signal mixed into noise, to be tested against `fit_noise(noise)`.

    Parameters
    ----------
    clean : (T,) or (T, channels) array, or a list of them
    noise : recordings as for `clean`, or AR
    snr_db : float, or (lowest, highest)
    equal_power : bool
        As for `mix`.
    states : int
        The maximum number of hidden states.
    seed, progress
        As for `fit`.

    Returns
    -------
    Model
        `Whitened` for one SNR, and a `Ladder` for a range. `record["gains"]` has the held-out
        log-likelihood ratio against the noise at each SNR, in nats per sample.
    """
    snrs = make_snr_grid(snr_db)
    check_integer("seed", seed)
    check_integer("states", states, 1, MAX_STATES)
    recordings = as_recordings(clean)
    try:
        whitener = noise if isinstance(noise, AR) else fit_noise(noise)
    except StreamdetError as error:
        raise StreamdetError(f"noise: {error}") from None
    if (channels := recordings[0].shape[1]) != whitener.channels:
        raise StreamdetError(f"the signal has {channels} channel(s), the noise {whitener.channels}")
    mixer = WhitenedMixer(recordings, whitener, equal_power, seed)
    validation = {snr: mixer.make_validation_set(snr) for snr in snrs}
    with create_progress_bar(progress) as bar:
        job = TrainingJob(mixer, mixer.training_signal, states, seed, bar)
        # The slowest family starts first.
        results = map_parallel(partial(_evaluate_family, job, validation), FAMILIES[::-1])
        candidates = [candidate for result in reversed(results) for candidate in result]
        selected = [_select_cheapest([c for c in candidates if c.snr_db == snr]) for snr in snrs]
        models = {candidate.snr_db: candidate.model for candidate in selected}
        if mixer.held_out_fraction > _REFIT_FRACTION:
            models |= _refit_models(job._replace(signal=mixer.signal), selected)
    bank: dict[float | None, Model] = {
        snr: Whitened(whitener, model.without_moments()) for snr, model in models.items()
    }
    model = Ladder(bank) if np.ndim(snr_db) else bank[snrs[0]]
    gains = [candidate.gain for candidate in selected]
    model.record = {"snr_db": snrs, "equal_power": equal_power, "seed": seed, "gains": gains}
    for snr, gain in zip(snrs, gains, strict=True):
        log.debug("at %g dB: %r gains %.2g nats per sample over the noise", snr, models[snr], gain)
    return model


def make_snr_grid(snr_db: SnrRange) -> list[float]:
    """Return one SNR, or a range in equal steps of at most 3 dB."""
    limits = list(snr_db) if isinstance(snr_db, Sequence | np.ndarray) else [snr_db, snr_db]
    for limit in limits:
        check_snr(limit)
    if len(limits) != 2 or not 0 <= limits[1] - limits[0] < _MAX_STEP_DB * (MAX_RUNGS - 1):
        raise StreamdetError(f"a range of SNRs is (lowest, highest), not {snr_db}")
    count = 1 + math.ceil((limits[1] - limits[0]) / _MAX_STEP_DB)
    return [float(snr) for snr in np.linspace(limits[0], limits[1], count).round(6)]


def _evaluate_family(
    job: TrainingJob, validation: dict[float, ValidationSet], family: Family
) -> list[_Candidate]:
    """There is no early stopping: a trellis may improve abruptly once it spans a whole period."""

    def score_model(group_index: int, task: tuple[tuple[int, ModelFactory], float]) -> _Candidate:
        (index, factory), snr = task
        model = factory(snr).without_moments()
        gain = validation[snr].measure_gain(model)
        return _Candidate(snr, gain, model, family, group_index, index)

    candidates = []
    for group_index, factories in enumerate(family(job)):
        tasks = product(enumerate(factories), validation)
        candidates += map_parallel(partial(score_model, group_index), tasks)
    return candidates


def _select_cheapest(candidates: list[_Candidate]) -> _Candidate:
    """Return the first, and so the cheapest, whose gain is within _MIN_GAIN_RATIO of the best."""
    best_gain = max(candidate.gain for candidate in candidates)
    return next(c for c in candidates if c.gain >= min(best_gain, best_gain / _MIN_GAIN_RATIO))


def _refit_models(job: TrainingJob, selected: list[_Candidate]) -> dict[float, AR | HFHMM]:
    models = {}
    for family in FAMILIES:
        members = [candidate for candidate in selected if candidate.family is family]
        group_count = 1 + max((member.group_index for member in members), default=-1)
        for group_index, factories in enumerate(islice(family(job), group_count)):
            for member in members:
                if member.group_index == group_index:
                    factory = factories[min(member.factory_index, len(factories) - 1)]
                    models[member.snr_db] = factory(member.snr_db)
    return models
