"""Within an episode: the CUSUM for its end, and which test carries it."""

from streamdet.kernels.episodes.crossings import NO_TEST
from streamdet.kernels.episodes.state import (
    EpisodeParameters,
    Signals,
    StreamState,
    clip_fit,
)
from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.sequential.cusum import update_cusum

_LONG_RECOVERY = 2000  # samples, after which an end takes only twice the evidence of a start
_MIN_THRESHOLD = 10.0  # nats that stand in for a lower start threshold there
_TAKEOVER_FRACTION = 10  # a takeover needs the threshold, and end_threshold over this
_PENDING_FRACTION = 4  # an end waits for a test that has a takeover's evidence over this
_MAX_PENDING = 800  # samples of recovery, over which that rises to all of a takeover's evidence


@inline
def get_takeover_threshold(parameters: EpisodeParameters) -> float:
    return max(parameters.threshold, parameters.end_threshold / _TAKEOVER_FRACTION)


@inline
def update_recovery(
    parameters: EpisodeParameters,
    state: StreamState,
    signals: Signals,
    t: int,
    index: int,
    is_counted: bool,
) -> bool:
    """Take one sample of an episode. True if the episode ends here."""
    episode, takeover_threshold = state.episode, get_takeover_threshold(parameters)
    evidence = signals.evidence[int(episode.active_test_number) - 1, t]
    episode.recovery_cusum, takeover_evidence = update_cusum(episode.recovery_cusum, -evidence), 0.0
    if is_counted and len(state.tests) > 1:
        candidate, takeover_evidence = _update_takeover_tests(parameters, state, signals, t)
        if takeover_evidence > takeover_threshold:
            set_active_test(state, candidate)
    if episode.recovery_cusum == 0 and is_counted:
        episode.recovery_onset_index = index + 1.0
    if parameters.hold_off:
        return bool(index - episode.start_index >= parameters.hold_off)
    has_recovered = get_recovery_statistic(parameters, state, index) > parameters.end_threshold
    # A faint test keeps the evidence of one transient for thousands of samples.
    fraction = max(1 / _PENDING_FRACTION, (index - episode.recovery_onset_index) / _MAX_PENDING)
    has_recovered &= takeover_evidence <= takeover_threshold * fraction
    is_below = len(signals.statistics) == 0 or signals.trace[t] <= parameters.threshold
    return has_recovered and is_below


@inline
def _update_takeover_tests(
    parameters: EpisodeParameters, state: StreamState, signals: Signals, t: int
) -> tuple[int, float]:
    """The best candidate to carry the episode on, and its weighted evidence."""
    candidate, highest, is_recovering = NO_TEST, 0.0, state.episode.recovery_cusum > 0
    active_fit = signals.fits[int(state.episode.active_test_number) - 1, t]
    for k in range(len(state.tests)):
        test, advantage = state.tests[k], clip_fit(parameters, signals.fits[k, t] - active_fit)
        test.takeover_cusum = evidence = update_cusum(test.takeover_cusum, advantage)
        relapse = update_cusum(test.relapse_cusum, signals.evidence[k, t]) if is_recovering else 0.0
        test.relapse_cusum = relapse
        # On normal data a low-SNR test outscores a high-SNR one, so it must beat the background.
        evidence = min(evidence, relapse) if is_recovering else evidence
        if evidence * parameters.test_weights[k] > highest:
            candidate, highest = k, evidence * parameters.test_weights[k]
    return candidate, highest


@inline
def get_recovery_statistic(parameters: EpisodeParameters, state: StreamState, index: int) -> float:
    """The recovery CUSUM, scaled so that an end takes at least twice the active test's threshold,
    and after a long recovery no more: a faint test would take too long to reach end_threshold."""
    episode = state.episode
    weight = parameters.test_weights[int(episode.active_test_number) - 1]
    scale = weight * parameters.end_threshold / (2 * max(parameters.threshold, _MIN_THRESHOLD))
    progress = min((index - episode.recovery_onset_index) / _LONG_RECOVERY, 1.0)
    min_scale = 1.0 if weight == 1 or parameters.shares_end_threshold else min(scale, 1.0)
    return float(episode.recovery_cusum * max(min_scale, scale * progress))


@inline
def set_active_test(state: StreamState, test_index: int) -> None:
    state.episode.active_test_number, state.episode.recovery_cusum = test_index + 1, 0.0
    for test in state.tests:
        test.takeover_cusum = test.relapse_cusum = 0.0
