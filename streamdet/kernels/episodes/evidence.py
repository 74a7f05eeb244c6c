"""Which increments count as evidence: not those of missing samples, outliers or a warm-up."""

import numpy as np

from streamdet.kernels.episodes.state import EpisodeParameters, Signals, StreamState
from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.preprocessing.validity import (
    MAX_OUTLIER_LENGTH,
    extend_run,
    is_incomplete,
    is_missing,
)
from streamdet.kernels.sequential.outliers import open_window, update_outlier_gate
from streamdet.kernels.sequential.warm_up import normalise_evidence

_DIGEST_DECAY = 0.999  # an event's id depends on about the last 1,000 samples


@inline
def update_digest(digest: float, signals: Signals, t: np.uint64) -> float:
    return float(_DIGEST_DECAY * digest + signals.fits[0, t])


@inline
def track_gaps(parameters: EpisodeParameters, state: StreamState, signals: Signals, t: int) -> bool:
    """Count the runs of valid and of missing samples. True while the gap is a long one."""
    runs = state.input
    runs.is_partial = is_skipped = is_incomplete(signals.samples, t)
    if is_skipped and parameters.handles_missing_channels:
        is_skipped = is_missing(signals.samples[t])
    is_skipped |= np.isnan(signals.background_scores[np.uint64(t)])
    runs.sample_count += 1
    run = runs.resumed_run if runs.gap_length else runs.valid_run
    runs.valid_run = extend_run(run, not is_skipped, parameters.memory + 1)
    runs.gap_length = extend_run(runs.gap_length, is_skipped, parameters.long_gap)
    if not is_skipped:
        runs.digest = update_digest(runs.digest, signals, np.uint64(t))
        return False
    runs.resumed_run = min(run, parameters.memory - parameters.gap_memory)
    if runs.gap_length < parameters.long_gap:
        return False
    runs.sample_count = runs.digest = 0.0
    runs.resumed_run = parameters.memory - max(parameters.gap_memory, parameters.settling)
    return True


@inline
def track_outliers(
    parameters: EpisodeParameters, state: StreamState, signals: Signals, t: np.uint64
) -> bool:
    """Update the outlier gate or the outlier windows. True if the gate rejects this sample."""
    thresholds, outliers = parameters.outlier_thresholds, state.outliers
    is_outlier = state.input.valid_run > 0 and signals.background_scores[t] < thresholds[0]
    active_number = int(state.episode.active_test_number)
    if active_number or state.warm_up.sample_count < parameters.warm_up.length:
        if is_outlier and active_number:
            is_outlier = signals.fits[active_number - 1, t] < thresholds[active_number]
        window = max(parameters.outlier_window, parameters.memory + MAX_OUTLIER_LENGTH)
        outliers.gate = update_outlier_gate(outliers.gate, is_outlier, window)
        return bool(outliers.gate > 0)
    if parameters.outlier_window and (is_outlier or outliers.age):
        is_common = is_outlier
        for k in range(len(signals.fits) if is_outlier else 0):
            is_common &= signals.fits[k, t] < thresholds[k + 1]
        sums, ring = state.outlier_sums, state.outlier_ring
        open_window(outliers, sums, ring, state.tests, is_outlier, is_common)
    return False


@inline
def compute_evidence(
    parameters: EpisodeParameters, state: StreamState, signals: Signals, t: int, is_counted: bool
) -> None:
    evidence, column = signals.evidence, np.uint64(t)
    for k in range(len(evidence)):
        evidence[k, column] = signals.increments[k, column] if is_counted else 0.0
    is_partial, warm_up = is_counted and state.input.is_partial > 0, parameters.warm_up
    if is_partial and not warm_up.is_two_sided and state.warm_up.sample_count < warm_up.length:
        # Fewer channels give less evidence against a target, which is no reason for a correction.
        for k in range(len(evidence)):
            evidence[k, column] += warm_up.means[k]
    if is_counted and warm_up.length:
        normalise_evidence(warm_up, state.warm_up, state.warm_up_sums, evidence, t)
    for k in range(len(evidence) if is_partial else 0):
        evidence[k, column] -= parameters.partial_margins[k] * (evidence[k, column] != 0)
