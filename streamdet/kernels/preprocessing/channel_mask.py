"""Replace ignored channels by zero, so that they are missing only if all others are."""

import numpy as np

from streamdet.arrays import Bools, Floats
from streamdet.kernels.jit.decorators import kernel


@kernel
def mask_channels(is_ignored: Bools, samples: Floats, output: Floats) -> None:
    for t in range(len(samples)):
        constant = np.nan
        for channel in range(samples.shape[1]):
            if np.isfinite(samples[t, channel]) and not is_ignored[channel]:
                constant = 0.0
        for channel in range(samples.shape[1]):
            output[t, channel] = constant if is_ignored[channel] else samples[t, channel]
