"""Verify whole recordings against a few enrolled ones (Ihler, section 5.2)."""

import numpy as np
from numpy.typing import ArrayLike

from streamdet.arrays import Floats
from streamdet.errors import StreamdetError
from streamdet.timeseries.conversion import as_recording
from streamdet_tools.conversion import list_recordings
from streamdet_tools.training.corpus import Recordings, as_recordings, mask_outliers
from streamdet_tools.verification.shapes import ShapeVerifier
from streamdet_tools.verification.typicality import TypicalityVerifier

_MIN_SAMPLES = 8


def enroll(recordings: Recordings) -> Enrolment:
    """Fit a verifier to genuine recordings. No forgeries are needed.

    Parameters
    ----------
    recordings : sequence of array_like, each of shape (T,) or (T, channels)
        Two or more genuine recordings. Their lengths may differ.

    Returns
    -------
    Enrolment
    """
    return Enrolment(recordings)


class Enrolment:
    """Verifies time-aligned recordings, such as signatures, by shape, and others by dynamics."""

    left_out: Floats
    """The leave-one-out similarities of the enrolled recordings."""
    threshold: float
    """The minimum similarity for which `accepts` returns True."""

    def __init__(self, recordings: Recordings) -> None:
        self._record: dict[str, list[str] | None] = {}
        converted = [self._convert_recording(each) for each in list_recordings(recordings)]
        arrays = [_interpolate_invalid(array) for array in as_recordings(converted)]
        if len(arrays) < 2:
            raise StreamdetError(f"enrolment needs at least two recordings; got {len(arrays)}")
        self.channels = arrays[0].shape[1]
        self._channel_mask = np.any([np.ptp(array, axis=0) > 0 for array in arrays], axis=0)
        if not self._channel_mask.any():
            raise StreamdetError("every channel of the enrolled recordings is constant")
        shape = ShapeVerifier(arrays := [array[:, self._channel_mask] for array in arrays])
        self._verifier = shape if shape.is_time_aligned else TypicalityVerifier(arrays)
        self.left_out, self.threshold = self._verifier.left_out, self._verifier.threshold

    def similarity(self, recording: ArrayLike) -> float:
        """Compare a recording with the enrolled ones.

        Parameters
        ----------
        recording : array_like of shape (T,) or (T, channels)

        Returns
        -------
        float
            Non-negative, and about 1 if it is as similar to them as they are to each other.
        """
        samples = _interpolate_invalid(self._convert_recording(recording, self.channels))
        return self._verifier.compute_similarity(samples[:, self._channel_mask])

    def accepts(self, recording: ArrayLike) -> bool:
        """Return whether `similarity(recording)` is at least `threshold`."""
        return self.similarity(recording) >= self.threshold

    def _convert_recording(self, data: ArrayLike, channels: int | None = None) -> Floats:
        """Match columns by the first recording's names. A pause, as at a pen lift, is no gap."""
        recording = as_recording(data, self._record, channels, gap_mode="skip")
        self._record.setdefault("columns", recording.names)
        return recording.samples


def _interpolate_invalid(samples: Floats) -> Floats:
    """Replace missing samples and outliers by linear interpolation."""
    samples = mask_outliers(samples)
    is_valid, t = np.isfinite(samples), np.arange(len(samples))
    if (count := is_valid.sum(0).min()) < _MIN_SAMPLES:
        raise StreamdetError(
            f"the recording is too short: a channel has {count} samples and needs {_MIN_SAMPLES}"
        )
    channels = zip(samples.T, is_valid.T, strict=True)
    return np.column_stack([np.interp(t, t[valid], x[valid]) for x, valid in channels])
