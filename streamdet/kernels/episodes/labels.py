"""Which test fits an episode best, and when its label is announced."""

import numpy as np

from streamdet.kernels.episodes import open_set
from streamdet.kernels.episodes.open_set import KNOWN, PROVISIONAL, UNDECIDED, UNKNOWN
from streamdet.kernels.episodes.recovery import get_takeover_threshold
from streamdet.kernels.episodes.state import EpisodeParameters, Signals, StreamState, clip_fit
from streamdet.kernels.jit.decorators import inline

FIT_DECAY = 15 / 16  # per sample before a start, so that only the recent fit breaks ties
_LABEL_MARGIN = 20.0  # nats by which a target must lead the others


@inline
def update_relative_fits(
    parameters: EpisodeParameters, state: StreamState, signals: Signals, t: np.uint64
) -> None:
    fits, best = signals.fits, signals.fits[0, t]
    decay = 1.0 if state.episode.active_test_number else FIT_DECAY
    for k in range(1, len(fits)):
        best = max(best, fits[np.uint64(k), t])
    for k in range(len(fits)):
        test = state.tests[k]
        test.relative_fit = decay * test.relative_fit + clip_fit(parameters, fits[k, t] - best)


@inline
def update_best_test(parameters: EpisodeParameters, state: StreamState) -> None:
    best_test, best, runner_up = 0, -np.inf, -np.inf
    for k, group in enumerate(parameters.test_groups):
        is_excluded = group < 0 or open_set.is_excluded(parameters.classifier, state.classifier, k)
        fit = -np.inf if is_excluded else state.tests[k].relative_fit
        if group != parameters.test_groups[best_test]:
            runner_up = max(runner_up, min(fit, best))
        if fit > best:
            best_test, best = k, fit
    state.episode.best_test, state.episode.best_margin = best_test, best - runner_up


@inline
def needs_label(parameters: EpisodeParameters, state: StreamState) -> bool:
    """A label stands until another target has fitted the whole episode better."""
    status, best_test = state.episode.label_status, int(state.episode.best_test)
    is_current = parameters.test_groups[best_test] == state.episode.labelled_group
    is_labelled = status == UNKNOWN or (status != UNDECIDED and is_current)
    return parameters.classifier.length > 0 and not is_labelled


@inline
def has_clear_best_test(state: StreamState) -> bool:
    return bool(state.episode.best_margin > _LABEL_MARGIN)


@inline
def update_label(
    parameters: EpisodeParameters, state: StreamState, signals: Signals, t: int, is_counted: bool
) -> bool:
    """Take one sample of an episode. True if it gets a new label here."""
    episode, classifier, previous = state.episode, parameters.classifier, state.episode.label_status
    has_signatures = open_set.has_signatures(classifier)
    if not (has_signatures or previous == PROVISIONAL or needs_label(parameters, state)):
        return False
    is_recovering = episode.recovery_cusum >= get_takeover_threshold(parameters)
    is_counted &= not state.input.is_partial  # the episode's own model needs every channel
    status = open_set.update_open_set_test(
        classifier, state.classifier, is_counted, is_recovering, signals.samples[t], signals.fits, t
    )
    if status == UNDECIDED:
        return False
    if has_signatures:
        update_best_test(parameters, state)
    if previous == UNKNOWN:  # its first comparisons may have seen only a transient
        is_new = status == KNOWN and open_set.is_mostly_known(state.classifier)
    else:
        is_new = needs_label(parameters, state) or (previous == PROVISIONAL and status == UNKNOWN)
    if not is_new or (status != UNKNOWN and not has_clear_best_test(state)):
        episode.label_status = KNOWN if previous == PROVISIONAL and status == KNOWN else previous
        return False
    episode.label_status = status
    episode.labelled_group = parameters.test_groups[int(episode.best_test)]
    return True
