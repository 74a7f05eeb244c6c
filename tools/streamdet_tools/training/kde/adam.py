"""Stochastic gradient ascent by Adam, with iterate averaging and early stopping."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from streamdet.arrays import Floats

_VALIDATION_PERIOD, _MAX_STALLS, _TOLERANCE = 25, 2, 1e-3
_AVERAGING_STEPS = 15  # The time constant of the average, which has less minibatch noise.
_MAX_DECAYS, _DECAY_FACTOR = 2, 0.3


def run_adam(
    initial: Sequence[Floats],
    learning_rates: Sequence[float | Floats],
    compute_gradient: Callable[[list[Floats]], Sequence[Floats]],
    validate: Callable[[list[Floats]], float] | None,
    max_steps: int,
    bar: tqdm[Any],
) -> tuple[float, list[Floats]]:
    """Return the best validation score and its parameters. The learning rates decay on a plateau.

    Without `validate`, return NaN and the parameters after `max_steps` steps.
    """
    offsets = np.cumsum([array.size for array in initial])[:-1]

    def unflatten(flat: Floats) -> list[Floats]:
        return [x.reshape(a.shape) for x, a in zip(np.split(flat, offsets), initial, strict=True)]

    values = np.concatenate(initial, axis=None)
    rates = [np.broadcast_to(r, a.shape) for r, a in zip(learning_rates, initial, strict=True)]
    rate, average = np.concatenate(rates, axis=None), values.copy()
    value_views, average_views = unflatten(values), unflatten(average)
    m, v = np.zeros_like(values), np.zeros_like(values)  # Kingma and Ba, with β = (0.9, 0.99).
    best_score, best = (validate(value_views), values.copy()) if validate else (np.nan, average)
    stalls = decays = 0
    for step in range(1, max_steps + 1):
        gradient = np.concatenate(compute_gradient(value_views), axis=None)
        m += 0.1 * (gradient - m)
        v += 0.01 * (gradient * gradient - v)
        values += rate * m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.99**step)) + 1e-8)
        average += (values - average) / _AVERAGING_STEPS
        if validate and step % _VALIDATION_PERIOD == 0:
            bar.update(_VALIDATION_PERIOD)
            score = validate(average_views)
            stalls = 0 if score > best_score + _TOLERANCE else stalls + 1
            if score > best_score:
                best_score, best = score, average.copy()
            if stalls > _MAX_STALLS:
                if decays == _MAX_DECAYS:
                    break
                rate, stalls, decays = rate * _DECAY_FACTOR, 0, decays + 1
    return best_score, unflatten(best)
