"""The chaotic systems that streamdet simulates, and their integration."""

from typing import NamedTuple

import numpy as np

from streamdet.arrays import Floats
from streamdet.kernels.jit.decorators import inline, kernel

_CHUA, _LORENZ = range(2)
_STEPS_PER_SAMPLE = 15
TRANSIENT_SAMPLES = 500  # Discarded while an orbit converges to the attractor.


class Flow(NamedTuple):
    system: int
    interval: float
    """The time between samples."""
    gain: float
    """ADC counts per unit of the first coordinate."""
    start: tuple[float, float, float]
    """A point in the attractor's basin."""


FLOWS = {
    "double-scroll": Flow(_CHUA, 0.3, 5000.0, (0.1, 0.0, 0.0)),  # Fraser, section 2
    "lorenz": Flow(_LORENZ, 0.1, 1000.0, (1.0, 1.0, 20.0)),  # σ = 10, r = 28, b = 8/3
}


@inline
def _compute_derivative(system: int, x: float, y: float, z: float) -> tuple[float, float, float]:
    if system == _LORENZ:
        return 10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z
    diode = 2 / 7 * x - 3 / 14 * (abs(x + 1) - abs(x - 1))
    return 9 * (y - diode), x - y + z, -100 / 7 * y


@kernel
def integrate_flow(flow: Flow, start: Floats, count: int) -> Floats:
    """Return the (count, 3) points after `start`, by classical Runge-Kutta."""
    step = flow.interval / _STEPS_PER_SAMPLE
    x, y, z = start[0], start[1], start[2]
    points = np.empty((count, 3))
    for t in range(count):
        for _ in range(_STEPS_PER_SAMPLE):
            dx = dy = dz = sum_x = sum_y = sum_z = 0.0
            for node, weight in ((0.0, 1 / 6), (0.5, 1 / 3), (0.5, 1 / 3), (1.0, 1 / 6)):
                a, b, c = x + node * step * dx, y + node * step * dy, z + node * step * dz
                dx, dy, dz = _compute_derivative(flow.system, a, b, c)
                sum_x, sum_y, sum_z = sum_x + weight * dx, sum_y + weight * dy, sum_z + weight * dz
            x, y, z = x + step * sum_x, y + step * sum_y, z + step * sum_z
        points[t] = x, y, z
    return points
