"""What a detector's record says of the recordings that it was made from."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from streamdet.arrays import Floats


class RecordingUse(msgspec.Struct, frozen=True):
    """One normal recording. Samples before `held_out_from` trained the background, and the rest
    set the thresholds, unless the detector was calibrated again. If the record has `folds`, all
    samples trained it, and cross-validation set the thresholds."""

    digest: str
    samples: int
    held_out_from: int


def compute_digest(recording: Floats) -> str:
    """Identifies a recording."""
    return hashlib.blake2b(np.ascontiguousarray(recording).data, digest_size=8).hexdigest()


def describe_recordings(
    normal: Sequence[Floats],
    splits: Sequence[int],
    examples: Mapping[str, Sequence[Floats]],
    decimation: int,
) -> dict[str, Any]:
    """`splits` and `examples` are after decimation, and the record counts input samples."""
    uses = [
        RecordingUse(
            compute_digest(x),
            len(x),
            split * decimation if split < len(x) // decimation else len(x),
        )
        for x, split in zip(normal, splits, strict=True)
    ]
    lengths = {name: [len(x) * decimation for x in parts] for name, parts in examples.items()}
    return {"normal": msgspec.to_builtins(uses), "targets": lengths}
