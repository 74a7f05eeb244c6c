"""The parameters of the classifier that labels an episode, among several targets."""

from collections.abc import Sequence

import numpy as np

from streamdet.detection.settings import Signature
from streamdet.errors import StreamdetError
from streamdet.kernels.episodes.open_set import ClassifierParameters
from streamdet.kernels.episodes.signatures import Signatures
from streamdet.models import Model

_MAX_LAGS = 32  # over all channels
# Enough for the fitted predictor to come within the open-set margin of the true one.
_SAMPLES_PER_LAG, _MIN_LENGTH = 16, 256
MAX_SIGNATURE_CHANNELS = 8  # with more, the classifier has too few lags to describe a spectrum
_PROVISIONAL_INTERVAL = 32  # samples; that many channels are usually sampled slowly
_NO_SIGNATURES = Signatures(np.zeros((0, 0, 0)), *np.zeros((2, 0, 0)), *np.zeros((3, 0)))
NO_CLASSIFIER = ClassifierParameters(0, 0, np.zeros(0, np.int64), 0, _NO_SIGNATURES)


def build_classifier(
    models: Sequence[Model], signatures: Sequence[Signature] | None = None
) -> ClassifierParameters:
    """`models` are the background and each test's model."""
    channels = np.array(models[0].scored)
    count, arrays = len(channels), _NO_SIGNATURES
    order = min(max(model.memory for model in models), _MAX_LAGS // count)
    if signatures:
        arrays = _pack_signatures(signatures, len(models) - 1, count)
        order = (arrays.filters.shape[2] - 1) // count - 1
    length = max(_SAMPLES_PER_LAG * max(order, 1) * count, _MIN_LENGTH)
    interval = _PROVISIONAL_INTERVAL * (count > MAX_SIGNATURE_CHANNELS)
    return ClassifierParameters(length, order, channels, interval, arrays)


def _pack_signatures(signatures: Sequence[Signature], test_count: int, channels: int) -> Signatures:
    sizes = {len(row) for signature in signatures for row in signature.filters}
    counts = {len(part) for x in signatures for part in (x.filters, x.offsets, x.offset_slacks)}
    valid_sizes = range(1 + channels, 2 + channels + _MAX_LAGS, channels)
    if (len(signatures), counts, len(sizes)) != (test_count, {channels}, 1) or (
        min(sizes) not in valid_sizes
    ):
        raise StreamdetError(
            f"signatures need an entry for each of {test_count} test(s), with offsets, slacks "
            f"and filters for {channels} channel(s), all of one order that is at most "
            f"{_MAX_LAGS // channels}"
        )
    fields = Signature.__struct_fields__
    return Signatures(*(np.array([getattr(x, name) for x in signatures], float) for name in fields))
