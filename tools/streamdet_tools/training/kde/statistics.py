"""Learn statistics of the past that maximise the mutual information with the next sample.

They are added greedily, each conditional on the earlier ones (Ihler, 4.2 and A.1). The entropy of
the next sample is fixed, so this minimises its conditional entropy.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from streamdet.arrays import Floats, Ints
from streamdet.kernels.kde import information
from streamdet_tools.training.kde import likelihood
from streamdet_tools.training.kde.adam import run_adam
from streamdet_tools.training.kde.dataset import Dataset, sample_strata
from streamdet_tools.training.kde.likelihood import SharedParameters
from streamdet_tools.training.kde.networks import Network

_MAX_SELECTED_STATISTICS = 6
_MIN_GAIN = 0.002  # Nats per sample that another statistic must gain, beyond sampling error.
_BATCH_SIZE, _VALIDATION_SIZE, _INITIALISATION_SIZE = 400, 2000, 5000
_SCREENING_STEPS, _MAX_STEPS = 75, 1000
_SHARED_RATES, _NETWORK_RATE = (0.05, 0.05, 0.05, 0.1), 0.03  # Adam's learning rates.
_INITIAL_SCALE = 0.5  # The standard deviation of a new statistic's pre-activation.
_JITTER = 0.3  # Relative to each input's standard deviation.
_ISE_WIDTH = 0.15
_FIELD_COUNT = len(SharedParameters._fields)


class NetworkFit(NamedTuple):
    network: Network
    shared: SharedParameters
    score: float = -np.inf
    """The mean over held-out samples."""


class NetworkTrainer:
    """With `jitter`, noise is added to the inputs of half of the samples.

    Statistics that are optimised for one-step prediction can depend on fine detail, so that a
    sampled path leaves the attractor permanently. Statistics trained with noise return it there.
    """

    def __init__(
        self,
        dataset: Dataset,
        objective: str,
        jitter: bool,
        rng: np.random.Generator,
        bar: tqdm[Any],
    ) -> None:
        self._dataset, self._rng, self._bar = dataset, rng, bar
        self._use_ise, self._jitter = objective == "ise", jitter
        self._examples = sample_strata(dataset.train_indices, 2 * _BATCH_SIZE)
        self._held_out = sample_strata(dataset.held_out_indices, _VALIDATION_SIZE)
        self._example_noise = self._draw_noise(len(self._examples))
        self._held_out_noise = self._draw_noise(len(self._held_out))

    def _draw_noise(self, count: int) -> Floats | float:
        if not self._jitter:
            return 0.0
        noise = _JITTER * self._rng.standard_normal((count, len(self._dataset.covariance)))
        return np.asarray(noise * (self._rng.random((count, 1)) < 0.5))

    def learn_statistics(self, count: int | None, depth: int) -> tuple[NetworkFit, list[float]]:
        """Learn `count` statistics, or by default as many as improve the held-out entropy.

        Also return that entropy after each statistic that was tried.
        """
        dataset, outputs = self._dataset, len(self._dataset.scored)
        size = dataset.extra_coordinate_count
        log_widths, log_deviations = np.full(size, -2.0), np.full(outputs, -1.5)
        shared = SharedParameters(
            log_widths, log_deviations, np.zeros((outputs, size)), np.array(-5.0)
        )
        best, entropies = NetworkFit(Network(dataset, depth), shared), []
        for index in range(count or min(_MAX_SELECTED_STATISTICS, len(dataset.covariance))):
            self._bar.set_description(f"KDE, statistic {index + 1}", refresh=False)
            screened = [self._train(fit, _SCREENING_STEPS, index) for fit in self._initialise(best)]
            fit = self._train(max(screened, key=lambda fit: fit.score), _MAX_STEPS, frozen_count=0)
            entropies.append(dataset.to_entropy(fit.score))
            if count is None and fit.score < best.score + _MIN_GAIN + 3 / len(self._held_out):
                break
            best = fit
        if self._jitter:  # Bandwidths that were fitted with noise are too wide without it.
            trainer = NetworkTrainer(dataset, "leave-one-out", False, self._rng, self._bar)
            best = trainer._train(best, _MAX_STEPS, frozen_count=len(best.network))
        return best, entropies

    def _initialise(self, previous: NetworkFit) -> Iterator[NetworkFit]:
        """Add one statistic, in each of several directions that the others do not explain."""
        dataset, network, shared = self._dataset, previous.network, previous.shared
        indices = sample_strata(dataset.train_indices, _INITIALISATION_SIZE)
        inputs = dataset.get_inputs(indices) - dataset.input_mean
        coordinates, outputs = np.hsplit(network.compute_points(indices), [-len(dataset.scored)])
        design = np.column_stack([coordinates, np.ones(len(indices))])
        # The residuals of the outputs and of the inputs, given the existing coordinates.
        y, x = (a - design @ np.linalg.lstsq(design, a)[0] for a in (outputs, inputs))
        error = y @ np.linalg.svd(y, full_matrices=False)[2][0]  # The principal component.
        gram = x.T @ x + inputs.shape[1] * np.var(error) * np.eye(inputs.shape[1])
        index = len(network)
        log_width = np.log(_INITIAL_SCALE / 2) if index else -2
        shared = shared._replace(
            log_widths=np.insert(shared.log_widths, index, log_width),
            slopes=np.insert(shared.slopes, index, 0, axis=1),
        )
        for direction in (
            np.linalg.lstsq(gram, x.T @ error)[0],  # The ridge regression of the error.
            np.eye(inputs.shape[1])[np.argmax(x.var(0) > 0.1)],  # The latest unexplained lag.
            np.linalg.svd(x, full_matrices=False)[2][0],  # The most unexplained variance.
            np.linalg.lstsq(gram, x.T @ np.abs(error))[0],  # The regression of its magnitude.
        ):
            scaled = direction * _INITIAL_SCALE / max(np.std(inputs @ direction), 1e-6)
            yield NetworkFit(network.add_statistic(scaled, self._rng), shared)

    def _train(self, initial: NetworkFit, max_steps: int, frozen_count: int) -> NetworkFit:
        """Train all but the first `frozen_count` statistics."""
        dataset, size = self._dataset, min(_BATCH_SIZE, len(self._dataset.train_indices))

        def unpack(values: list[Floats]) -> tuple[Network, SharedParameters]:
            network = initial.network.with_values(values[_FIELD_COUNT:])
            return network, SharedParameters(*values[:_FIELD_COUNT])

        def validate(values: list[Floats]) -> float:
            network, shared = unpack(values)
            logs = shared.to_examples(network.run_forward(self._examples, self._example_noise)[0])
            examples = likelihood.build_examples(dataset, logs, float(shared.background))
            left_out = dataset.find_overlaps(self._held_out, self._examples)
            points, _ = network.run_forward(self._held_out, self._held_out_noise)
            return float(likelihood.score_points(examples, points, left_out).mean())

        def sample_gradient(values: list[Floats]) -> list[Floats]:
            batch = np.sort(self._rng.choice(dataset.train_indices, size, replace=False))
            return compute_batch_gradient(
                dataset, *unpack(values), batch, self._draw_noise(size), self._use_ise
            )[1]

        values = [*initial.shared, *initial.network.values]
        network_rates = initial.network.get_learning_rates(_NETWORK_RATE, frozen_count)
        rates: list[Any] = [*_SHARED_RATES, *network_rates]
        score, values = run_adam(values, rates, sample_gradient, validate, max_steps, self._bar)
        return NetworkFit(*unpack(values), score)


def compute_batch_gradient(
    dataset: Dataset,
    network: Network,
    shared: SharedParameters,
    batch: Ints,
    input_noise: Floats | float = 0.0,
    use_ise: bool = False,
) -> tuple[float, list[Floats]]:
    """Return a sorted batch's leave-one-out score, and its gradients for `shared` and `network`."""
    points, backward = network.run_forward(batch, input_noise)
    score, by_examples, by_background, by_coordinates = likelihood.compute_objective(
        dataset,
        shared.to_examples(points),
        float(shared.background),
        points,
        dataset.find_overlaps(batch, batch),
    )
    by_coordinates = by_coordinates + by_examples.centres  # Each point is also an example.
    if use_ise:
        by_coordinates = _compute_ise_gradient(points, by_coordinates.shape[1], len(network))
    tied = by_examples.log_widths, by_examples.log_deviations, by_examples.slopes
    return score, [*(x.sum(0) for x in tied), np.array(by_background), *backward(by_coordinates)]


def _compute_ise_gradient(points: Floats, coordinate_count: int, statistic_count: int) -> Floats:
    """Differentiate H(coordinates) − H(coordinates, outputs), each by the ISE approximation."""
    cube, x = points.copy(), points[:, statistic_count:]  # tanh already maps the others to ±1.
    cube[:, statistic_count:] = (2 * x - x.min(0) - x.max(0)) / np.maximum(np.ptp(x, axis=0), 1e-9)
    _, joint = information.compute_ise(cube, _ISE_WIDTH)
    _, marginal = information.compute_ise(cube[:, :coordinate_count].copy(), _ISE_WIDTH)
    return joint[:, :coordinate_count] - marginal
