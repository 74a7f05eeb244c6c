"""Transforms in sequence, and the map from their output's indices back to the input's."""

from collections.abc import Sequence

import numpy as np

from streamdet.arrays import Bools, Floats
from streamdet.errors import StreamdetError
from streamdet.io.batch import Batch
from streamdet.kernels.jit.call_graph import call
from streamdet.preprocessing.contract import MAX_DECIMATION, Transform

MAX_TRANSFORMS = 16


class Pipeline:
    """`transforms` in order, the last of which gives `output_channels`. `rate` is the input's."""

    def __init__(
        self, transforms: Sequence[Transform], output_channels: int, rate: float | None = None
    ) -> None:
        check_transforms(transforms)
        self.transforms, self.output_channels, self.rate = list(transforms), output_channels, rate
        self.channels, *input_counts = [*(t.channels for t in transforms), output_channels]
        self.decimation, self.memory = 1, 0
        for transform, expected in zip(transforms, input_counts, strict=True):
            if transform.output_channels != expected:
                raise StreamdetError(
                    f"the transform {transform.name!r} gives {transform.output_channels} "
                    f"channel(s), and the next stage takes {expected}"
                )
            self.memory += transform.memory * self.decimation
            self.decimation *= transform.decimation
        if not 1 <= self.decimation <= MAX_DECIMATION:
            raise StreamdetError(
                f"the total decimation must be from 1 to {MAX_DECIMATION}; got {self.decimation}"
            )
        self.state_sizes = [transform.state_size for transform in transforms]

    def advance(self, tables: Sequence[Floats], batch: Batch) -> Batch:
        """The transformed batch, with the same segments. There is a table for each transform."""
        period = 1 / self.rate if self.rate else np.nan
        for transform, table in zip(self.transforms, tables, strict=False):
            rows, offsets, indices, times, samples = batch
            count = len(samples)
            if (factor := transform.decimation) > 1:
                counts = (indices + np.diff(offsets)) // factor - indices // factor
                offsets = np.concatenate([[0], np.cumsum(counts)])
                times = times + (factor - 1 - indices % factor) * period
                indices, period, count = indices // factor, period * factor, offsets[-1]
            output = np.empty((count, transform.output_channels))
            call(transform.advance, table, batch, output)
            batch = Batch(rows, offsets, indices, times, output)
        return batch

    def apply(self, recording: Floats) -> Floats:
        """The output for a whole recording, (T, channels), as a new stream."""
        tables = [np.zeros((1, size)) for size in self.state_sizes]
        return self.advance(tables, Batch.from_samples(np.ascontiguousarray(recording))).samples

    def get_front_end(self) -> Pipeline:
        """Without the last transforms that preserve the signal: what the models are trained on."""
        transforms = list(self.transforms)
        while transforms and transforms[-1].preserves_signal:
            transforms.pop()
        return Pipeline(transforms, self.output_channels, self.rate)

    def describe(self) -> list[str]:
        """Each transform, in words."""
        phrases, rate = [], self.rate
        for transform in self.transforms:
            phrases.append(transform.describe(rate))
            rate = rate and rate / transform.decimation
        return phrases

    def map_index(self, output_index: int) -> int:
        """The index of the input sample at which an output sample is known."""
        return (output_index + 1) * self.decimation - 1

    def map_onset(self, output_index: int) -> int:
        """The index of the first input sample that an output sample stands for."""
        return max(output_index * self.decimation - self.memory // 2, 0)

    def compute_valid_mask(self, samples: Floats) -> Bools:
        """(T, output_channels): which output channels each input sample provides."""
        find_valid = self.transforms[0].find_valid_inputs if self.transforms else np.isfinite
        is_valid = find_valid(samples)
        for transform in self.transforms:
            is_valid = transform.compute_valid_mask(is_valid)
        return is_valid


def check_transforms(transforms: Sequence[Transform]) -> None:
    is_list = isinstance(transforms, Sequence) and len(transforms) <= MAX_TRANSFORMS
    if not (is_list and all(isinstance(transform, Transform) for transform in transforms)):
        raise StreamdetError(f"transforms must be a list of at most {MAX_TRANSFORMS} transforms")
    for x in transforms:
        if x.preserves_signal and (x.decimation, x.output_channels) != (1, x.channels):
            raise StreamdetError(
                f"the transform {x.name!r} changes the sample rate or the channel count, "
                "so preserves_signal must be False"
            )
