"""Transforms, which change samples before any model sees them, and their pipeline."""

from streamdet.preprocessing.channel_mask import ChannelMask
from streamdet.preprocessing.contract import Transform
from streamdet.preprocessing.decimation import Decimator, EnvelopeDemodulator
from streamdet.preprocessing.drift import DriftCompensator
from streamdet.preprocessing.invalid_values import StuckValueMask, ValidRange
from streamdet.registry import Registry

__all__ = [
    "TRANSFORMS",
    "ChannelMask",
    "Decimator",
    "DriftCompensator",
    "EnvelopeDemodulator",
    "StuckValueMask",
    "Transform",
    "ValidRange",
]

_BUILT_IN = (
    ChannelMask,
    Decimator,
    DriftCompensator,
    EnvelopeDemodulator,
    StuckValueMask,
    ValidRange,
)
TRANSFORMS: Registry[Transform] = Registry(
    "streamdet.transforms",
    Transform,
    {cls.name: cls for cls in _BUILT_IN},
    "name",
)
