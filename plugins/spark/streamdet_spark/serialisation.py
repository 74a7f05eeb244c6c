"""Send a detector to the executors as the bytes of its file, which they may not have."""

import os
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import streamdet
from streamdet import Detector, StreamdetError


class SerialisedDetector(NamedTuple):
    name: str
    content: bytes

    @classmethod
    def create(cls, detector: Detector | str | os.PathLike[str]) -> SerialisedDetector:
        loaded = streamdet.load(detector) if isinstance(detector, str | os.PathLike) else detector
        if not isinstance(loaded, Detector):
            raise StreamdetError(
                f"`detector` must be a Detector or a path, not {type(loaded).__name__}"
            )
        with TemporaryDirectory() as directory:
            loaded.save(path := Path(directory, "detector"))
            return cls(loaded.name, path.read_bytes())


@lru_cache(maxsize=8)
def load_detector(serialised: SerialisedDetector) -> Detector:
    """Deserialise the detector, once per Python worker."""
    with TemporaryDirectory() as directory:
        (path := Path(directory, "detector")).write_bytes(serialised.content)
        detector: Detector = streamdet.load(path)
    detector.name = serialised.name
    return detector
