"""Approximate all of the samples by a fixed number of examples, which bounds the scoring cost.

The examples are initialised to training samples. Gradient ascent then optimises their centres,
weights and bandwidths jointly with the network, until the held-out score stops improving.
"""

from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from streamdet.arrays import Floats, Ints
from streamdet_tools.training.kde import likelihood
from streamdet_tools.training.kde.adam import run_adam
from streamdet_tools.training.kde.dataset import Dataset, sample_strata
from streamdet_tools.training.kde.likelihood import LogExamples
from streamdet_tools.training.kde.networks import Network

_BATCH_SIZE, _VALIDATION_SIZE = 1000, 8000
_MAX_STEPS, _LEARNING_RATE = 1000, 0.1
_FINAL_STEPS, _FINAL_RATE_FACTOR = 75, 0.3
_FIELD_COUNT = len(LogExamples._fields)


class Condenser:
    """`indices` are the samples to which the examples were initialised."""

    def __init__(
        self,
        dataset: Dataset,
        network: Network,
        indices: Ints,
        initial: LogExamples,
        background: float,
        generator: np.random.Generator,
        bar: tqdm[Any],
    ) -> None:
        self._dataset, self._network, self._indices = dataset, network, indices
        self._background, self._generator, self._bar = background, generator, bar
        self._held_out = sample_strata(dataset.held_out_indices, _VALIDATION_SIZE)
        self._values = [*initial, *network.values]
        # Rates are in each parameter's units. More examples have noisier gradients, so lower rates.
        widths = np.minimum(np.exp(initial.log_widths), initial.centres.std(0) + 1e-3)
        deviations = np.hypot(np.exp(initial.log_deviations), dataset.min_deviations)
        one, slope_units = np.ones(()), deviations[..., None] / widths[:, None]
        units = LogExamples(one, widths, one, deviations, slope_units, one)
        self._rates = [_LEARNING_RATE / np.sqrt(len(indices)) * unit for unit in units]
        self._rates += network.get_learning_rates(_LEARNING_RATE * widths.mean())

    def train(self) -> float:
        """Return the best held-out score, minus a penalty on the number of examples."""
        compute_gradient = partial(self._compute_gradient, self._dataset.train_indices)
        score, self._values = run_adam(
            self._values, self._rates, compute_gradient, self._validate, _MAX_STEPS, self._bar
        )
        return float(score - 2 * np.log(len(self._indices)) / len(self._held_out))

    def fine_tune(self) -> tuple[LogExamples, Network]:
        """Take a few small steps on all samples, including the held-out ones."""
        compute_gradient = partial(self._compute_gradient, self._dataset.indices)
        rates = [_FINAL_RATE_FACTOR * rate for rate in self._rates]
        _, values = run_adam(self._values, rates, compute_gradient, None, _FINAL_STEPS, self._bar)
        return self._unpack(values)

    def _unpack(self, values: list[Floats]) -> tuple[LogExamples, Network]:
        return LogExamples(*values[:_FIELD_COUNT]), self._network.with_values(values[_FIELD_COUNT:])

    def _compute_gradient(self, population: Ints, values: list[Floats]) -> list[Floats]:
        logs, network = self._unpack(values)
        batch = self._generator.choice(population, _BATCH_SIZE)
        points, backward = network.run_forward(batch)
        left_out = self._dataset.find_overlaps(batch, self._indices)
        result = likelihood.compute_objective(
            self._dataset, logs, self._background, points, left_out
        )
        return [*result.by_examples, *backward(result.by_coordinates)]

    def _validate(self, values: list[Floats]) -> float:
        logs, network = self._unpack(values)
        examples = likelihood.build_examples(self._dataset, logs, self._background)
        return float(
            likelihood.score_points(examples, network.compute_points(self._held_out)).mean()
        )
