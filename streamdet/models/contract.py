"""The interface that every model implements, and the methods that derive from it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from numbers import Integral
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamdet.arrays import Floats, Ints
from streamdet.errors import StreamdetError
from streamdet.io import container
from streamdet.io.chunks import ChunkReplayer
from streamdet.io.parts import Part
from streamdet.io.samples import (
    PLAIN_TYPES,
    SINGLE_ROW,
    as_samples,
    is_labelled,
    make_single_offsets,
)
from streamdet.kernels.jit.call_graph import call, traceable
from streamdet.models.mixture import Mixture
from streamdet.registry import Registry

type Seed = int | np.random.Generator | None

NO_EXCESS = np.empty(0)


class Whitener(Protocol):
    """Maps samples to standardised residuals, each channel without the others' current values."""

    channels: int
    memory: int
    marginalises: bool
    state_size: int

    def whiten(
        self, table: Floats, column: int, rows: Ints, offsets: Ints, samples: Floats
    ) -> tuple[Floats, Floats]:
        """Like `Model.advance`, with the state starting at `column`.

        Returns the residuals, (T, channels), and a log-density term per sample, (T,).
        """


class Model(ABC):
    """A causal, normalised density: log p(x_t | x_<t) in nats, in the data's own units."""

    kind: ClassVar[str]
    learns: ClassVar[bool] = False
    """Whether each stream fits its own parameters, which persist through any gap."""
    learning_samples: int = 0
    """The number of samples to which each stream fits itself."""
    channels: int
    memory: int
    """The number of later predictions that depend directly on one sample."""
    settling: int
    """The number of a stream's first scores that depend on padded lags."""
    marginalises: bool = False
    """Whether scores allow for missing lags. If not, the `memory` after a gap are not evidence."""
    has_exact_marginals: ClassVar[bool] = False
    """Whether they do so with no approximation."""
    state_size: int
    """The number of float64 values in a stream's state. All zero is a new stream."""

    given: tuple[int, ...] = ()
    """The channels that are side information: conditioned on, and not scored."""

    @property
    def scored(self) -> list[int]:
        """The channels that are not `given`."""
        return [channel for channel in range(self.channels) if channel not in self.given]

    def __init__(self) -> None:
        self.record: dict[str, Any] = {}
        """How the model was trained. It is saved with the model."""

    @abstractmethod
    def advance(
        self, table: Floats, rows: Ints, offsets: Ints, samples: Floats, scores: Floats
    ) -> None:
        """Score a ragged batch of streams in place. The arguments are not validated.

        Parameters
        ----------
        table : float64 array, (streams, >= state_size), with contiguous rows
            One state row per stream. Columns from `state_size` on must not be modified.
        rows : int64 array, (segments,)
        offsets : int64 array, (segments + 1,)
            samples[offsets[i]:offsets[i + 1]] are the next samples of stream table[rows[i]].
        samples : float64 array, (T, channels)
        scores : float64 array, (T,)
            Receives log p(x_t | x_<t).
        """

    @traceable
    def advance_with_excess(
        self,
        table: Floats,
        rows: Ints,
        offsets: Ints,
        samples: Floats,
        scores: Floats,
        excess: Floats,
    ) -> None:
        """`advance`, for a model that `marginalises`.

        It adds to `excess`, (T,), the entropy of each prediction minus what that would be with no
        value missing, or NaN where the score is not valid. So a score plus its excess has the
        usual mean. It may be empty.
        """
        call(self.advance, table, rows, offsets, samples, scores)

    @abstractmethod
    def draw(self, state: Floats, samples: Floats, generator: np.random.Generator) -> None:
        """Fill the scored channels of `samples`, (n, channels), with a draw after `state`."""

    @abstractmethod
    def forecast(self, state: Floats, sample: Floats) -> Mixture:
        """The distribution of the sample after `state`. `sample` holds its given channels."""

    @abstractmethod
    def arrays(self) -> dict[str, NDArray[Any]]:
        """Everything that `from_arrays` needs to rebuild the model exactly."""

    @classmethod
    @abstractmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        """Rebuild a model from a file's arrays, which may be damaged."""

    def score(self, samples: ArrayLike) -> Floats:
        """Score a recording as a new stream.

        Parameters
        ----------
        samples : array_like, (T,) or (T, channels)
            A value that is not finite is missing.

        Returns
        -------
        ndarray, (T,), or a Series if `samples` is a DataFrame or a Series
            log p(x_t | x_<t) in nats.
        """
        if not is_labelled(samples):
            return self.stream().update(samples)
        from streamdet.timeseries.conversion import as_recording, wrap_values

        recording = as_recording(samples, self.record, self.channels, self.record.get("rate"))
        scores = self.stream().update(recording.samples)
        return wrap_values(scores, samples, recording, "score")  # type: ignore[no-any-return]

    def compute_standardised_scores(self, samples: Floats) -> Floats:
        """(T,): each score plus its entropy excess, for a (T, channels) recording."""
        table, (scores, excess) = np.zeros((1, self.state_size)), np.zeros((2, len(samples)))
        batch = SINGLE_ROW, make_single_offsets(samples), as_samples(samples)
        self.advance_with_excess(table, *batch, scores, excess)
        return np.asarray(scores + excess)

    def stream(self) -> ModelStream:
        """Create a stream, to be scored one chunk at a time."""
        return ModelStream(self)

    def sample(
        self, n: int, seed: Seed = None, *, past: ArrayLike = (), given: ArrayLike | None = None
    ) -> Floats:
        """Draw `n` consecutive samples.

        Parameters
        ----------
        n : int
        seed : int or numpy.random.Generator, optional
        past : array_like, (T,) or (T, channels), optional
            The samples that precede the draw.
        given : array_like, (n, given channels), optional
            Side information. Values missing from it are NaN in the result.

        Returns
        -------
        ndarray, (n,) for one channel, otherwise (n, channels)
        """
        return self._replay_past(past).sample(n, seed, given=given)

    def predict(self, past: ArrayLike, *, given: ArrayLike | None = None) -> Mixture:
        """Compute the distribution of the sample after `past`.

        Parameters
        ----------
        past : array_like, (T,) or (T, channels)
        given : array_like, (1, given channels), optional
            The side information of the predicted sample.

        Returns
        -------
        Mixture
        """
        return self._replay_past(past).predict(given=given)

    def entropy_rate(
        self, n: int = 100_000, seed: Seed = 0, *, given: ArrayLike | None = None
    ) -> float:
        """Estimate the entropy rate from the model's own draws.

        Parameters
        ----------
        n, seed, given
            As in `sample`.

        Returns
        -------
        float
            Nats per sample.
        """
        if n < 1:
            raise StreamdetError(f"estimating the entropy rate needs n >= 1; got {n=}")
        scores = self.score(self.sample(n, seed, given=given))
        return -float(scores[min(self.memory, n // 2) :].mean())

    def _replay_past(self, past: ArrayLike) -> ModelStream:
        stream = self.stream()
        if np.size(past):
            stream.update(past)
        return stream

    def get_channel_whitener(self) -> Whitener | None:
        """The model's own per-channel whitener, or None if one must be fitted separately."""
        return None

    def limit_learning(self, max_samples: int) -> Self:
        """The same model, with `learning_samples` of at most `max_samples`."""
        return self

    def without_moments(self) -> Self:
        """The same density without the moments that only `compose` needs, for a smaller file."""
        return self

    def stored(self) -> Part:
        """The model as one part of a file."""
        return Part(self.kind, self.record, self.arrays())

    def save(self, path: container.FilePath) -> None:
        """Write a model file, which `streamdet.load` opens."""
        container.write_parts(path, [self.stored()])


KINDS: Registry[Model] = Registry("streamdet.models", Model, named_by="kind")
"""The models that a file may hold."""


def get_model_class(name: str) -> type[Model]:
    if name not in KINDS:
        raise StreamdetError(f"unknown model kind {name!r}; is its plugin installed?")
    return KINDS[name]


class ModelStream:
    """One stream's state. Its scores do not depend on the chunk boundaries."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._table = np.zeros((1, model.state_size))
        self._replay = ChunkReplayer(model.channels)

    def update(self, chunk: ArrayLike) -> Floats:
        """Score the next samples.

        Parameters
        ----------
        chunk : array_like, (T,) or (T, channels), or one sample
            The columns of a DataFrame are matched by name.

        Returns
        -------
        ndarray, (T,)
            log p(x_t | x_<t) in nats.
        """
        if type(chunk) not in PLAIN_TYPES and is_labelled(chunk):
            from streamdet.timeseries.chunks import ChunkConverter

            converter = ChunkConverter(self._model.record, self._model.channels, rate=None)
            chunk = converter.convert_chunk(chunk).samples
        replay = self._replay
        if (samples := replay.load_chunk(chunk)) is not None:
            scores, offsets = np.empty(len(samples)), make_single_offsets(samples)
            self._model.advance(self._table, SINGLE_ROW, offsets, samples, scores)
            return scores
        for step in replay.calls:
            step()
        if not replay.calls:
            batch = SINGLE_ROW, make_single_offsets(replay.samples), replay.samples
            self._scores = np.empty(len(replay.samples))
            replay.record_step(self._model.advance, self._table, *batch, self._scores)
        return self._scores.copy()

    def predict(self, *, given: ArrayLike | None = None) -> Mixture:
        """The distribution of the next sample, as in `Model.predict`."""
        return self._model.forecast(self._table[0], self._allocate_samples(1, given)[0])

    def sample(self, n: int, seed: Seed = None, *, given: ArrayLike | None = None) -> Floats:
        """Draw a continuation as in `Model.sample`, without advancing the stream."""
        path = self._allocate_samples(n, given)
        self._model.draw(self._table[0], path, np.random.default_rng(seed))
        return path[:, 0] if self._model.channels == 1 else path

    def most_likely(self, n: int, *, given: ArrayLike | None = None) -> Floats:
        """The greedy continuation of `n` samples: the mode at each step. It is rarely typical."""
        path, clone = self._allocate_samples(n, given), ModelStream(self._model)
        clone._table[:] = self._table
        for sample in path:
            sample[self._model.scored] = self._model.forecast(clone._table[0], sample).most_likely()
            clone.update(sample)
        return path[:, 0] if self._model.channels == 1 else path

    def _allocate_samples(self, count: int, given: ArrayLike | None) -> Floats:
        if not isinstance(count, Integral) or count < 0:
            raise StreamdetError(f"cannot draw {count} samples; n must be an integer >= 0")
        samples = np.full((count, self._model.channels), np.nan)
        if given is not None:
            if not self._model.given:
                raise StreamdetError("this model has no given channels")
            given = as_samples(given, len(self._model.given))
            if len(given) != count:
                raise StreamdetError(f"given needs {count} sample(s); got {len(given)}")
            samples[:, self._model.given] = given
        return samples
