"""What the parts of the scale monitor share: its parameters, and each channel's state."""

from typing import NamedTuple

import numpy as np

from streamdet.arrays import Floats, Ints, Singles
from streamdet.kernels.jit.records import Records, define_record, get_width
from streamdet.kernels.scales import blocks
from streamdet.kernels.scales.adaptation import LEARNING_STATE
from streamdet.kernels.scales.seasons import SEASON_STATE

HEADER = define_record(
    ("input", blocks.INPUT_STATE),
    "sample_count",
    "gate",  # as `update_outlier_gate` has it
    "gate_distance",  # of the outlier that closed it
    "alarm_end",  # the `sample_count` up to which the channel counts as in alarm
    "adapted_count",  # `sample_count` when a change last became normal
)
TEST_STATE = define_record(
    "masked_count",  # `sample_count` at the last alarm of a finer test that explains this one's
    "is_holding",  # whether its alarm began with no such explanation
)
LEVEL_DOWN, LEVEL_UP, VARIANCE_DOWN, VARIANCE_UP, SPECTRUM, OTHER_CHANGE, CHANGE_KINDS = range(7)
FINDING = define_record(
    *("feature", "channel", "direction", "window", "hop"),
    "change",  # its kind: each has its own reported severity
    "ratio",  # the distance over its threshold
    "severity",
    "priority",  # as a description of the change
    "is_holding",  # whether it can start an episode, or keep one open
    "is_adapted",  # whether it has just become normal
)
"""A test beyond its threshold."""


class StateColumns(NamedTuple):
    """Where each part of a channel's state begins, after the HEADER, and where the state ends."""

    levels: int
    frame: int
    spectra: int
    season: int
    tests: int
    learning: int
    profile: int
    references: int
    end: int


def define_columns(
    level_count: int,
    spectrum_count: int,
    test_count: int,
    profile_size: int,
    reference_size: int,
    is_learning: bool,
) -> StateColumns:
    """`reference_size` is in float32 numbers. Only a stream that learns has its own references."""
    widths = [
        get_width(HEADER),
        get_width(blocks.LEVEL_STATE) * level_count,
        get_width(blocks.FRAME_STATE) * (spectrum_count > 0),
        get_width(blocks.SPECTRUM_STATE) * spectrum_count,
        get_width(SEASON_STATE) * (profile_size > 0),
        get_width(TEST_STATE) * test_count,
        get_width(LEARNING_STATE) * test_count * is_learning,
        profile_size * is_learning,
        reference_size // 2 * is_learning,
    ]
    return StateColumns(*np.cumsum(widths).tolist())


class MonitorParameters(NamedTuple):
    channels: Ints  # those that are watched
    tests: Floats  # a TEST for each, ordered by level: of blocks, then of spectra, then seasonal
    block_ends: Ints  # by how many levels have a new block: where their tests end
    spectrum_ends: Ints  # the same for spectra
    learning_length: float  # samples from which a stream learns; zero if the next three are fitted
    limits: Floats  # (channels, tests, LIMITS)
    references: Singles  # (channels, sets × set_size)
    profiles: Floats  # (channels, slots)
    set_size: int
    shape_level_count: int
    slots_per_day: int
    samples_per_slot: float
    rate: float
    is_waveform: bool  # whether seasons are of the roughness, since the mean says nothing
    rejects_outliers: bool
    sensitivity: float  # multiplies every threshold
    columns: StateColumns


class Scratch(NamedTuple):
    """Memory for one channel and one sample."""

    values: Floats  # blocks.SCRATCH_SIZE of them
    shapes: Records  # a blocks.SHAPE_POINT for each set of references
    findings: Records


class ChannelState(NamedTuple):
    """Views of one channel's state, or of what is fitted in its place."""

    headers: Records  # just one, since numba cannot return a record in a tuple
    levels: Records
    frames: Records
    spectra: Records
    seasons: Records
    tests: Records
    learning: Records
    fitted_limits: Records
    profile: Floats
    references: Singles
