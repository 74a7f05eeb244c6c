"""Choose the transforms that come before training: the user's, and the channel mask."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from streamdet.arrays import Floats
from streamdet.errors import StreamdetError
from streamdet.preprocessing import (
    ChannelMask,
    Decimator,
    EnvelopeDemodulator,
    Transform,
    ValidRange,
)
from streamdet.preprocessing.pipeline import Pipeline, check_transforms

log = logging.getLogger(__name__)


def build_pipeline(
    transforms: Sequence[Transform],
    envelope: Sequence[float] | None,
    decimate: int | None,
    channels: int,
    rate: float | None,
    valid_range: ArrayLike | None = None,
) -> Pipeline:
    """The valid range, `transforms`, the envelope of a band in Hz, and then decimation."""
    check_transforms(transforms)
    pipeline = Pipeline(transforms, transforms[-1].output_channels if transforms else channels)
    if pipeline.channels != channels:
        raise StreamdetError(
            f"the first transform takes {pipeline.channels} channel(s), and there are {channels}"
        )
    stages: list[Transform] = [] if valid_range is None else [_parse_range(valid_range, channels)]
    stages, channels = [*stages, *transforms], pipeline.output_channels
    if envelope is not None:
        if rate is None:
            raise StreamdetError("envelope is a band in Hz, so it needs the sample rate")
        try:
            low, high = np.array(envelope, float).reshape(2) * pipeline.decimation / rate
        except TypeError, ValueError:
            raise StreamdetError(f"envelope must be (low, high) in Hz; got {envelope!r}") from None
        stages.append(EnvelopeDemodulator(low, high, channels))
    if decimate not in (None, 1):
        stages.append(Decimator(decimate, channels))
    return Pipeline(stages, channels, rate)


def _parse_range(valid_range: ArrayLike, channels: int) -> ValidRange:
    """None, as one limit, means that there is none."""
    try:
        limits = np.array(valid_range, object, ndmin=2)
        if limits.shape not in ((1, 2), (channels, 2)):
            raise ValueError
        limits = np.where(limits == np.array(None), [-np.inf, np.inf], limits).astype(float)
    except TypeError, ValueError:
        raise StreamdetError(
            f"valid_range must be (low, high), or one such pair for each of {channels} "
            f"channel(s); got {valid_range!r}"
        ) from None
    return ValidRange(np.broadcast_to(limits, (channels, 2)))


def fit_channel_mask(
    normal: list[Floats], targets: Mapping[str, list[Floats]]
) -> ChannelMask | None:
    """For the channels that some class lacks altogether or, with targets, that never change."""
    classes = [np.concatenate(parts) for parts in (normal, *targets.values())]
    is_dead = np.any([~np.isfinite(samples).any(0) for samples in classes], axis=0)
    samples = np.ma.masked_invalid(np.concatenate(classes), copy=False)
    is_constant = np.ma.filled(samples.max(0) == samples.min(0), False)
    is_ignored = is_dead | (is_constant & bool(targets))
    if is_ignored.all() or not is_ignored.any():  # for all, training will say what is wrong
        return None
    ignored = np.flatnonzero(is_ignored).tolist()
    log.warning("ignoring channel(s) %s: no samples, or no change", ignored)
    return ChannelMask(is_ignored)
