"""Page's cumulative sum."""

from streamdet.kernels.jit.decorators import inline


@inline
def update_cusum(cusum: float, increment: float) -> float:
    return max(cusum + increment, 0.0)
