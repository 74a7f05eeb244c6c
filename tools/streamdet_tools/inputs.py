"""Prepare the recordings that a user gives, before any filter spreads their invalid values."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamdet.arrays import Floats
from streamdet.errors import StreamdetError
from streamdet.kernels.preprocessing.invalid_values import MIN_RUN_LIMIT
from streamdet.preprocessing import StuckValueMask, Transform, ValidRange
from streamdet.preprocessing.pipeline import Pipeline
from streamdet_tools.labelling import NORMAL, Labels, parse_labels
from streamdet_tools.training.cleaning import clean_recordings
from streamdet_tools.training.corpus import Recordings, as_recordings, find_runs

log = logging.getLogger(__name__)

_MIN_PADDING = 64  # equal samples at the end of a recording that show a recorder not running
_MAX_PADDING_FRACTION = 0.9  # beyond it, the recording is of a constant signal
_RUN_QUANTILE = 0.999  # of the lengths of a channel's runs; a longer one is stuck
_REST_LENGTH, _REST_FRACTION = 16, 0.25  # a channel rests if such runs hold so many of its samples


class Inputs(NamedTuple):
    """Recordings at the input's rate, with NaN for every invalid value."""

    normal: list[Floats]
    targets: dict[str, list[Floats]]
    labelled: dict[str, list[Floats]]
    """The intervals of `normal` that are targets."""
    exclusions: list[dict[str, Any]]
    """The error codes and bursts that were left out, for the detector's record."""


def prepare_inputs(
    normal: list[Floats],
    targets: Mapping[str, Recordings] | None,
    labels: Labels | None,
    pipeline: Pipeline,
) -> Inputs:
    """Remove values outside the pipeline's valid range, padding, error codes and bursts."""
    if targets is not None and not isinstance(targets, Mapping):
        raise StreamdetError("targets must map each name to its recordings")
    intervals = [
        [label for label in own if label[2].casefold() != NORMAL]
        for own in (() if labels is None else parse_labels(normal, labels))
    ]
    normal = list(map(_remove_padding, _apply_valid_range("normal", normal, pipeline)))
    normal, exclusions = clean_recordings(normal, labels=intervals)
    inputs = Inputs(normal, {}, {}, exclusions)
    for recording, own in zip(normal, intervals, strict=False):
        for start, end, name in own:
            inputs.labelled.setdefault(name, []).append(recording[start:end])
    for name, target in (targets or {}).items():
        recordings = as_recordings(target)
        if recordings[0].shape[1] != pipeline.channels:
            raise StreamdetError(
                f"target {name!r} has {recordings[0].shape[1]} channel(s), "
                f"and the normal recording has {pipeline.channels}"
            )
        recordings = _apply_valid_range(name, recordings, pipeline)
        inputs.targets[name], target_exclusions = clean_recordings(recordings, name)
        exclusions += target_exclusions
    return inputs


def insert_stuck_value_mask(
    transforms: Sequence[Transform], inputs: Inputs, has_clean_targets: bool
) -> list[Transform]:
    """With targets, add a mask for the input's stuck values, after any valid range.

    A target that was recorded clean never reaches the detector as it is, so its runs do not count.
    """
    classes = [inputs.normal, *inputs.labelled.values(), *inputs.targets.values()]
    if len(classes) == 1:
        return list(transforms)
    limits = np.array([_measure_limits(x) for x in (classes[:1] if has_clean_targets else classes)])
    low, (high, run_limit) = limits[..., 0].min(0), limits[..., 1:].max(0).T
    mask = StuckValueMask(np.column_stack([np.minimum(low, high), high, run_limit]))
    index = sum(isinstance(x, ValidRange) for x in transforms[:1])
    return [*transforms[:index], mask, *transforms[index:]]


def _measure_limits(recordings: list[Floats]) -> Floats:
    """(channels, 3): the lowest value, the highest, and the longest usual run of one value."""
    limits = np.tile([np.inf, -np.inf, MIN_RUN_LIMIT], (recordings[0].shape[1], 1))
    for limit, column in zip(limits, np.concatenate(recordings).T, strict=True):
        if len(values := column[np.isfinite(column)]):
            lengths = np.diff(np.flatnonzero(np.r_[True, values[1:] != values[:-1], True]))
            rests = lengths[lengths >= _REST_LENGTH].sum() > _REST_FRACTION * len(values)
            longest = np.inf if rests else np.quantile(lengths, _RUN_QUANTILE, method="lower")
            limit[:] = values.min(), values.max(), max(longest, MIN_RUN_LIMIT)
    return limits


def _apply_valid_range(name: str, recordings: list[Floats], pipeline: Pipeline) -> list[Floats]:
    if not (pipeline.transforms and isinstance(first := pipeline.transforms[0], ValidRange)):
        return recordings
    masked = list(map(Pipeline([first], first.channels).apply, recordings))
    before, after = (sum(np.isfinite(x).sum() for x in xs) for xs in (recordings, masked))
    if before and not after:
        raise StreamdetError(f"{name}: no value is within {first.describe(None)}")
    if after < before:
        log.warning("%s: leaving out %d value(s) outside the valid range", name, before - after)
    return masked


def _remove_padding(recording: Floats) -> Floats:
    """A constant start or end is a recorder that was not running, unless there are others."""
    runs = find_runs((recording[1:] == recording[:-1]).all(1))
    runs = runs[np.diff(runs)[:, 0] >= _MIN_PADDING]
    count, are_at_ends = np.diff(runs).sum(), np.isin(runs, (0, len(recording) - 1)).any(1).all()
    if not (are_at_ends and 0 < count <= _MAX_PADDING_FRACTION * len(recording)):
        return recording
    trimmed = recording.copy()
    for first, end in runs:
        trimmed[first : end + 1] = np.nan
    log.warning("leaving out %d flat samples at the ends of a normal recording", count)
    return trimmed
