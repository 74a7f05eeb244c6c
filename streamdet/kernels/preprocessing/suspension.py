"""The marker of a sample that an accepted operating mode hides. It is a NaN with a payload.

Models and filters take it for a missing sample. Unlike one, it ends an episode, and does not
degrade the stream.
"""

import numpy as np

from streamdet.arrays import Floats
from streamdet.kernels.jit.decorators import inline

_MARKER_BITS = 0x7FF8_0000_4D4F_4445


@inline
def create_marker() -> float:
    return float(np.int64(_MARKER_BITS).view(np.float64))


@inline
def is_suspended(samples: Floats, t: int) -> bool:
    return bool(np.float64(samples[t, 0]).view(np.int64) == _MARKER_BITS)
