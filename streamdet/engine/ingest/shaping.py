"""Turns a message's numbers into rows of one detector's channels, in the detector's order."""

from functools import lru_cache, partial

import numpy as np

from streamdet.detection.detector import Detector
from streamdet.engine.alignment.buffer import NAN
from streamdet.engine.ingest.channels import match_channels
from streamdet.errors import StreamdetError
from streamdet.transports.payloads import FLAT, INTERLEAVED, MISSING, Message


class SampleShaper:
    def __init__(self, detector: Detector) -> None:
        self._detector = detector
        self._find_indexes = lru_cache(64)(partial(_find_indexes, detector))

    def shape_values(self, message: Message) -> bytes:
        """The detector's samples as float64 rows. Raises StreamdetError if they do not fit."""
        channel_count, names = self._detector.channels, message.channels
        if message.width == MISSING:
            return NAN * channel_count
        if not message.values:
            return b""
        if names and _get_width(message, len(names)) == len(names):
            if (indexes := self._find_indexes(names)) is None:
                return message.values
            return np.frombuffer(message.values).reshape(-1, len(names)).take(indexes, 1).tobytes()
        if (width := _get_width(message, channel_count)) != channel_count:
            raise StreamdetError(
                f"{self._detector.name} takes samples of {channel_count} channel(s), "
                f"and {width} numbers do not fit"
            )
        return message.values


def _find_indexes(detector: Detector, names: tuple[str, ...]) -> list[int] | None:
    """None if the channels need no reordering."""
    indexes = match_channels(names, detector)
    return None if indexes == list(range(len(names))) else indexes


def _get_width(message: Message, expected_width: int) -> int:
    number_count = len(message.values) // 8
    if message.width == FLAT:
        return number_count if expected_width > 1 else 1
    if message.width == INTERLEAVED:
        return number_count if number_count % expected_width else expected_width
    return message.width
