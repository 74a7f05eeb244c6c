"""The transform that ignores channels."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamdet.arrays import Bools, Floats
from streamdet.errors import StreamdetError
from streamdet.io.batch import Batch
from streamdet.kernels.jit.call_graph import call, traceable
from streamdet.kernels.preprocessing.channel_mask import mask_channels
from streamdet.preprocessing.contract import Transform


class ChannelMask(Transform):
    """Sets the channels where `is_ignored` (channels,) is true to zero, as in training."""

    name = "channel-mask"
    preserves_signal = True

    def __init__(self, is_ignored: ArrayLike) -> None:
        self.is_ignored = np.array(is_ignored, bool)
        if self.is_ignored.ndim != 1:
            raise StreamdetError(f"is_ignored must be (channels,); got {self.is_ignored.shape}")
        self.channels = len(self.is_ignored)

    @traceable
    def advance(self, table: Floats, batch: Batch, output: Floats) -> None:
        call(mask_channels, self.is_ignored, batch.samples, output)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {"is_ignored": self.is_ignored}

    def compute_valid_mask(self, is_valid: Bools) -> Bools:
        return np.where(self.is_ignored, is_valid[:, ~self.is_ignored].any(1)[:, None], is_valid)
