"""Statistics as parallel tanh networks, one per statistic (Ihler, 2.6, 3.3 and 4.2)."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from scipy.linalg import block_diag

from streamdet.arrays import Floats, Ints
from streamdet_tools.training.kde.dataset import Dataset

_HIDDEN_UNITS = 6
_L1_PENALTY = 30.0  # Nats per unit of the L1 norm, over the whole training set.
_WHITENING_RIDGE = 0.1  # Input directions with less variance than this are not amplified.
_CHUNK_SIZE = 2**14


class Network:
    """`values` has a (statistics, units, inputs + 1) array per layer, with the bias last.

    The last layer has one unit. The first acts on whitened inputs, because lags are so correlated
    that gradient ascent on their own weights would converge slowly.
    """

    def __init__(self, dataset: Dataset, depth: int) -> None:
        """Create a network with no statistics."""
        self._dataset = dataset
        variances, axes = np.linalg.eigh(dataset.covariance)
        deviations = np.sqrt(np.maximum(variances, 0) + _WHITENING_RIDGE)
        self._whitener = np.eye(len(axes) + 1)
        self._whitener[:-1, :-1] = axes / deviations @ axes.T
        self.penalty = _L1_PENALTY / max(len(dataset.train_indices), 500)
        sizes = itertools.pairwise([len(axes), *[_HIDDEN_UNITS] * (depth - 1), 1])
        self.values = [np.empty((0, units, inputs + 1)) for inputs, units in sizes]

    def __len__(self) -> int:
        return len(self.values[0])

    def with_values(self, values: Sequence[Floats]) -> Self:
        network = copy.copy(self)
        network.values = list(values)
        return network

    def add_statistic(self, direction: Floats, generator: np.random.Generator) -> Self:
        """Return a copy with one more statistic, initially close to tanh(direction · inputs)."""
        normal = generator.standard_normal
        first = np.tile(np.append(direction, 0.0), (self.values[0].shape[1], 1))
        first = first @ np.linalg.inv(self._whitener)
        # Random perturbations break the symmetry between hidden units.
        first[1:] += 0.5 * normal(first[1:].shape) / np.sqrt(len(direction))
        first[1:, -1] = 0.5 * normal(len(first) - 1)
        shapes = [layer.shape[1:] for layer in self.values[1:]]
        added = [first, *(np.eye(*shape) + 0.05 * normal(shape) for shape in shapes)]
        layers = zip(self.values, added, strict=True)
        return self.with_values([np.concatenate([old, [new]]) for old, new in layers])

    def get_learning_rates(self, rate: float, frozen_count: int = 0) -> list[Floats]:
        """Move each pre-activation by about `rate`. The first `frozen_count` statistics get 0."""
        trainable = np.arange(len(self))[:, None, None] >= frozen_count
        return [trainable * rate / np.sqrt(layer.shape[2]) for layer in self.values]

    def compute_points(self, indices: Ints) -> Floats:
        """Return the coordinates and outputs of the samples at `indices`."""
        chunks = np.array_split(indices, 1 + len(indices) // _CHUNK_SIZE)
        return np.concatenate([self.run_forward(chunk)[0] for chunk in chunks])

    def run_forward(
        self, indices: Ints, input_noise: Floats | float = 0.0
    ) -> tuple[Floats, Callable[[Floats], list[Floats]]]:
        """Return the points and the backward pass, which includes the L1 penalty.

        It maps a gradient with respect to the coordinates to one with respect to `values`.
        """
        layers = self._get_layers()
        inputs = self._dataset.get_inputs(indices) - self._dataset.input_mean + input_noise
        activations = [inputs.T[None]]
        for layer in layers:
            activations.append(np.tanh(layer[..., :-1] @ activations[-1] + layer[..., -1:]))

        def run_backward(by_coordinates: Floats) -> list[Floats]:
            gradients: list[Floats] = []
            delta = by_coordinates.T[: len(self), None]
            for index in reversed(range(len(layers))):
                delta = delta * (1 - activations[index + 1] ** 2)
                by_weights, by_biases = delta @ activations[index].mT, delta.sum(2, keepdims=True)
                gradients.insert(0, np.concatenate([by_weights, by_biases], axis=2))
                if index:
                    delta = layers[index][..., :-1].mT @ delta
            gradients[0][..., :-1] -= self.penalty * self.compute_l1_norm()[1]
            return [gradients[0] @ self._whitener, *gradients[1:]]

        return self._dataset.assemble_points(indices, activations[-1][:, 0].T), run_backward

    def compute_l1_norm(self) -> tuple[float, Floats]:
        """Return the first layer's L1 norm over its pre-activations' deviation, and the gradient.

        A plain L1 norm would only shrink the statistics, and their bandwidths with them.
        """
        weights = self._get_layers()[0][..., :-1]
        projected = weights @ self._dataset.covariance
        scales = np.sqrt(np.abs((projected * weights).sum(2, keepdims=True)) + 1e-12)
        norms = np.abs(weights).sum(2, keepdims=True) / scales
        return float(norms.sum()), (np.sign(weights) - norms * projected / scales) / scales

    def merge_layers(self) -> list[Floats]:
        """Return an equivalent single network of (units, inputs + 1) layers, on centred inputs."""
        first, *deeper = self._get_layers()
        merged = [np.column_stack([block_diag(*w[..., :-1]), w[..., -1].ravel()]) for w in deeper]
        return [first.reshape(-1, first.shape[2]), *merged]

    def _get_layers(self) -> list[Floats]:
        return [self.values[0] @ self._whitener, *self.values[1:]]
