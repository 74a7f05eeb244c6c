"""What the parts of the episode tracker share: its parameters, its signals and a stream's state."""

from typing import NamedTuple

import numpy as np

from streamdet.arrays import Bools, Floats, Ints
from streamdet.kernels.episodes.open_set import ClassifierParameters
from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.jit.records import Record, Records, define_record, get_width
from streamdet.kernels.sequential.outliers import OUTLIER_STATE, OUTLIER_SUMS
from streamdet.kernels.sequential.warm_up import WARM_UP_STATE, WARM_UP_SUMS, WarmUpParameters

_INPUT_STATE = define_record(
    *("sample_count", "valid_run", "gap_length", "digest"),
    "resumed_run",  # the value from which `valid_run` continues after the present gap
    "is_partial",  # whether the latest sample lacks some channels
)
_EPISODE_STATE = define_record(
    "active_test_number",  # from 1: the test that carries the open episode, or 0 if there is none
    *("start_index", "onset_index", "recovery_cusum", "recovery_onset_index"),
    "best_test",  # the test that has fitted the episode best
    "best_margin",  # its lead over the tests of every other group
    *("label_status", "labelled_group"),
)
HEADER = define_record(
    ("input", _INPUT_STATE),
    ("episode", _EPISODE_STATE),
    ("outliers", OUTLIER_STATE),
    ("warm_up", WARM_UP_STATE),
)
TEST_STATE = define_record(
    *("onset_cusum", "onset_index"),
    "relative_fit",  # against the best test at each sample: recently, or since the episode began
    "takeover_cusum",  # of its fit against the active test's
    "relapse_cusum",  # of its own evidence, while the recovery CUSUM is positive
)


class StateColumns(NamedTuple):
    """Where each variable-length part of a stream's row begins, after the HEADER."""

    tests: int
    outlier_sums: int
    outlier_ring: int
    warm_up_sums: int
    classifier: int


def define_state(
    test_count: int, outlier_window: int, has_warm_up: bool, classifier_size: int
) -> tuple[np.dtype[np.void], StateColumns]:
    """The record of a stream's whole row, and its columns."""
    record = define_record(
        ("header", HEADER),
        ("tests", TEST_STATE, (test_count,)),
        ("outlier_sums", OUTLIER_SUMS, (test_count,)),
        ("outlier_ring", float, (outlier_window * (1 + test_count),)),
        ("warm_up_sums", WARM_UP_SUMS, (test_count * has_warm_up,)),
        ("classifier", float, (classifier_size,)),
    )
    widths = [get_width(record[name]) for name in ("header", *StateColumns._fields[:-1])]
    return record, StateColumns(*np.cumsum(widths).tolist())


class StreamState(NamedTuple):
    """Views of one row."""

    input: Record
    episode: Record
    outliers: Record
    warm_up: Record
    tests: Records
    outlier_sums: Records
    outlier_ring: Floats
    warm_up_sums: Floats
    classifier: Floats


class EpisodeParameters(NamedTuple):
    threshold: float
    end_threshold: float
    shares_end_threshold: bool  # if not, an end takes at least twice the active test's threshold
    clip: float  # the most that one sample adds to the difference between two tests' fits
    memory: int  # predictions that one sample enters
    gap_memory: int  # samples after a missing one that are no evidence
    settling: int  # the same after a long gap
    outlier_window: int  # samples that a burst of outliers spoils; zero if outliers are evidence
    min_samples: int  # that a stream needs before a start
    long_gap: int
    hold_off: int
    outlier_thresholds: Floats  # for the background's score, and then for each test's fit
    test_weights: Floats  # the threshold over each test's own threshold; zero disables a test
    is_cumulative: Bools  # for each test; if not, it is a Shewhart test
    test_groups: Ints  # each test's target or channel, or -1
    onset_lags: Ints  # for each test, the samples by which its onset is moved back
    handles_missing_channels: bool  # whether the increments allow for them already
    partial_margins: Floats  # taken off each test's evidence while some channels are missing
    warm_up: WarmUpParameters
    classifier: ClassifierParameters
    columns: StateColumns


class Signals(NamedTuple):
    """The tracker's inputs and outputs. Those of the tests are (tests, samples)."""

    samples: Floats
    background_scores: Floats  # show outliers, and are NaN where the rule has no result
    increments: Floats
    fits: Floats  # higher for the test that explains a sample better
    statistics: Floats  # if not empty, these decide starts in place of the CUSUMs
    evidence: Floats  # output: the increments that counted. It may be `increments` itself
    trace: Floats  # output


@inline
def clip_fit(parameters: EpisodeParameters, difference: float) -> float:
    return min(max(difference, -parameters.clip), parameters.clip)
