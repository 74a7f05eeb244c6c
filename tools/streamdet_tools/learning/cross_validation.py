"""Blocked cross-validation: every normal sample is scored by models that were fitted without it."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from streamdet.arrays import Floats
from streamdet.detection.detector import Detector
from streamdet.errors import StreamdetError
from streamdet.io.samples import find_complete
from streamdet.preprocessing import DriftCompensator
from streamdet_tools.calibration.thresholds import Fold
from streamdet_tools.learning.features import fit_channel_whitener, fit_named_features
from streamdet_tools.training.corpus import mask_outliers
from streamdet_tools.training.imputation import fill_short_gaps
from streamdet_tools.training.refitting import can_refit, refit_model

FOLD_COUNT = 4
LAST_FOLD = FOLD_COUNT - 1
_MANY_RECORDINGS = 8  # from which a fold consists of whole recordings
_MAX_SIZE = 10**6  # numbers in all recordings; beyond it, one fold is long enough


def split_fold(
    recordings: list[Floats], fold_index: int, filled: list[Floats] | None = None
) -> tuple[list[Floats], list[Floats]]:
    """The training and the held-out parts of one fold. The first are cut from `filled`, if any."""
    training, held_out = [], []
    bounds = find_fold_bounds(recordings, fold_index)
    for x, source, (first, end) in zip(recordings, filled or recordings, bounds, strict=True):
        training += [source[:first], source[end:]]
        held_out.append(x[first:end])
    return [x for x in training if len(x)] or [recordings[0][:0]], [x for x in held_out if len(x)]


def find_fold_bounds(recordings: list[Floats], fold_index: int) -> list[tuple[int, int]]:
    """The start and end of the part of each recording that a fold holds out.

    It is every fourth recording of many, which shows how they differ, or else a quarter of each.
    """
    if len(recordings) >= _MANY_RECORDINGS:
        return [
            (0 if index % FOLD_COUNT == fold_index else len(x), len(x))
            for index, x in enumerate(recordings)
        ]
    bounds = []
    for x in recordings:
        counts = np.cumsum(find_complete(x))
        fractions = np.arange(FOLD_COUNT) / FOLD_COUNT
        edges = [*np.searchsorted(counts, fractions * counts.max(initial=0)).tolist(), len(x)]
        bounds.append(list(pairwise(edges))[fold_index])
    return bounds


def cross_validate(
    draft: Detector, recordings: list[Floats], feature_names: Sequence[str]
) -> tuple[Detector, list[Fold]]:
    """The detector with its background fitted to all `recordings`, and the folds.

    `draft` was fitted without the last fold. It is returned with no folds if its background cannot
    be refitted cheaply, or if it has targets, whose rungs and signatures depend on the background.
    """
    is_large = sum(x.size for x in recordings) > _MAX_SIZE
    if draft.rule != "typicality" or is_large or not can_refit(draft.background):
        return draft, []
    filled = fill_short_gaps(recordings, draft.record["seed"])
    # The folds share the whitener, whose few parameters for each channel overfit very little.
    whitener = fit_channel_whitener(filled)
    samples = [mask_outliers(np.concatenate(filled))]
    transforms = [
        x.refit(samples) if isinstance(x, DriftCompensator) else x for x in draft.transforms
    ]

    def refit_detector(training: list[Floats]) -> Detector:
        background = refit_model(draft.background, training)
        return draft.replace(
            background=background,
            whitener=whitener,
            transforms=transforms,
            features=fit_named_features(feature_names, background, training)
            + draft.features[len(feature_names) :],
        )

    splits = [split_fold(recordings, index, filled) for index in range(FOLD_COUNT)]
    try:
        folds = [Fold(refit_detector(training), held_out) for training, held_out in splits]
    except StreamdetError:  # the rest of the data are constant, or too short for the model
        return draft, []
    detector = refit_detector(filled)
    detector.record["folds"] = FOLD_COUNT
    return detector, folds
