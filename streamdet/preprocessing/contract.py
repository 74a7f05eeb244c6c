"""What every transform provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from streamdet.arrays import Bools, Floats
from streamdet.io.batch import Batch

MAX_DECIMATION = 1024


class Transform(ABC):
    """A causal map from samples to samples, perhaps at a lower rate."""

    name: ClassVar[str]
    preserves_signal: ClassVar[bool] = False
    """Whether it only corrects the signal, so that its input and output fit the same models."""
    uses_time: ClassVar[bool] = False
    """Whether the engine must fill the batch's `start_times`."""
    channels: int
    """Of its input."""
    state_size: int = 0
    """The float64 numbers that one stream needs. All zero is a new stream."""
    decimation: int = 1
    """Output sample j belongs to the input sample with index (j + 1) × decimation − 1."""
    memory: int = 0
    """How many earlier input samples an output needs. Its delay is taken to be half as many."""

    @property
    def output_channels(self) -> int:
        return self.channels

    @abstractmethod
    def advance(self, table: Floats, batch: Batch, output: Floats) -> None:
        """Transform a batch, and update its streams' rows of `table` in place.

        Parameters
        ----------
        table : (streams, state_size)
        batch : its samples are (T, channels), and must not be changed.
        output : (outputs, output_channels), to fill with each segment's output samples in turn.
            NaN is a missing sample.
        """

    @abstractmethod
    def arrays(self) -> dict[str, NDArray[Any]]:
        """Everything that `from_arrays` needs to rebuild the transform exactly."""

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        """Rebuild it from a file's arrays, which may be damaged. By default they are keywords."""
        return cls(**arrays)

    def describe(self, rate: float | None) -> str:
        """A phrase for `inspect`, given the sample rate of its input."""
        return self.name

    def find_valid_inputs(self, samples: Floats) -> Bools:
        """Which of `samples`, (T, channels), count as present if it is the first transform."""
        return np.asarray(np.isfinite(samples))

    def compute_valid_mask(self, is_valid: Bools) -> Bools:
        """Which output channels are present, (T, output_channels), given which inputs are."""
        if self.output_channels == self.channels:
            return is_valid
        return np.repeat(is_valid.all(1, keepdims=True), self.output_channels, 1)

    def refit(self, recordings: Sequence[Floats]) -> Self:
        """A copy for a new site, if it preserves the signal. `calibrate` gives it normal data."""
        return self

    def simulate_errors(self, outputs: Sequence[Floats]) -> list[list[Floats]]:
        """Versions of its outputs on normal data, each with an error that thresholds must allow."""
        return []
