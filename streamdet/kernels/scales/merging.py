"""One episode for one condition, from the rule's crossings and the scale monitor's findings.

An episode stays open while either is in alarm, and for a hold time afterwards. `clock` counts the
samples that arrived, so a gap ends nothing.
"""

from typing import NamedTuple

from streamdet.arrays import Floats, Ints
from streamdet.kernels.episodes.crossings import (
    ADAPTED,
    END,
    LABEL,
    NO_CHANNEL,
    NO_FEATURE,
    NO_SCORE,
    NO_TEST,
    RECOVERED,
    START,
    UPDATE,
    append_crossing,
)
from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.jit.records import Record, define_record
from streamdet.kernels.scales.limits import VARIANCE
from streamdet.kernels.scales.state import (
    CHANGE_KINDS,
    LEVEL_DOWN,
    LEVEL_UP,
    OTHER_CHANGE,
    VARIANCE_DOWN,
    VARIANCE_UP,
)

CLOSED, PENDING, OPEN = range(3)
_CAUSE = define_record("priority", "feature", "channel", "direction", "time_scale")
EPISODE_STATE = define_record(
    *("clock", "time_offset", "has_time", "digest", "status"),
    *("start_clock", "report_clock", "active_clock", "deadline"),
    *("rule_clock", "recovery_clock"),  # of the rule's first start, and of its recovery
    "brief_pause",  # since the last episode, if that was brief
    "pause_hold",  # the hold time that the pauses of this condition have shown it to need
    *("is_rule_open", "rule_time_scale", "test", "is_labelled", "score"),
    *("onset", "recovery_onset", "severity", "max_window", "is_adapted"),
    ("cause", _CAUSE),  # the finding that describes the episode best
)

_PAUSE_HOLD = 2  # after a pause, in its lengths
_AGE_HOLD, _MAX_RULE_HOLDS = 1 / 4, 2  # a long fault may pause for this much of its age
_MAX_RECURRENCE = 4  # hold times within which a new episode is the same condition
_BRIEF_LENGTH = 4  # of an episode, in its time scales
_MAX_MARGINAL = 3  # severity; a larger change is worth an episode each time
_QUIET_FRACTION = 1 / 3
_STOP_SEVERITY, _MAX_QUIET_TARGET_DELAY = 3.0, 1024
_UPDATE_FACTOR = 2.0  # of severity
_STABLE_UPDATE_FACTOR, _STABLE_WINDOW = 1.5, 1024  # so long an amplitude varies little by chance
_SETTLING_DELAYS = 4  # start delays in which an episode has no update
_MIN_SETTLING = 32  # samples after an event in which findings only complete its measurement
_MIN_REPORTED = 1.5  # stands for the severity of a kind of change that has not been reported
_UPDATE_AGE_FRACTION, _MIN_UPDATE_WINDOW, _MAX_UPDATE_WINDOW = 1 / 16, 64, 256


class MergeParameters(NamedTuple):
    threshold: float
    start_delay: int  # samples by which a finding's start waits for the rule, or a better cause
    min_hold: int  # samples for which a finding keeps an episode open
    rule_hold: int  # the same after the rule's own end
    min_duration: int
    max_pause: float  # between two brief episodes that are one intermittent condition
    test_groups: Ints  # each test's target; empty if there are no targets
    learns: bool
    can_start: bool  # whether a finding can, or can only describe an episode of the rule


@inline
def apply_rule_crossing(
    parameters: MergeParameters, episode: Record, crossing: Record, output: Floats
) -> None:
    segment, index = int(crossing.segment), int(crossing.sample_index)
    is_new_label = _get_group(parameters, crossing.test) != _get_group(parameters, episode.test)
    if _is_spurious(episode, crossing):
        return
    if crossing.kind == START:
        episode.is_rule_open, episode.rule_time_scale = True, crossing.time_scale
        _resume_episode(parameters, episode, crossing.onset)
        episode.rule_clock = episode.rule_clock or episode.clock
        if episode.status == PENDING:
            episode.test, episode.score = crossing.test, crossing.score
            episode.onset = crossing.onset
            report_start(episode, segment, index, output)
        elif is_new_label and not episode.is_labelled:
            episode.test = crossing.test
            _append_event(episode, LABEL, segment, index, output)
    elif crossing.kind == LABEL:
        episode.test = crossing.test
        if is_new_label or not episode.is_labelled:
            episode.is_labelled = True
            _append_event(episode, LABEL, segment, index, output)
    elif crossing.kind == END:
        episode.is_rule_open, episode.active_clock = False, episode.clock
        episode.test = episode.test if episode.is_labelled and is_new_label else crossing.test
        episode.recovery_onset = max(episode.recovery_onset, crossing.onset)
        age_hold = _AGE_HOLD * (episode.clock - episode.start_clock)
        hold = min(max(age_hold, parameters.rule_hold), _MAX_RULE_HOLDS * parameters.rule_hold)
        hold = max(hold, episode.pause_hold - (index - crossing.onset))
        # A rule that has carried most of the episode knows its end sooner than a long window.
        if episode.rule_clock - episode.start_clock < episode.clock - episode.rule_clock:
            episode.deadline = episode.start_clock + parameters.min_duration
            episode.recovery_clock = episode.clock - (index - crossing.onset)
            episode.recovery_onset = crossing.onset
        episode.deadline = max(episode.deadline, episode.clock + hold)
        episode.score = crossing.score


@inline
def _is_spurious(episode: Record, crossing: Record) -> bool:
    """A stopped machine's noise floor can fit a faint target slightly better than running does.

    A target that is itself that quiet is detected quickly.
    """
    is_stop = episode.cause.feature == VARIANCE and episode.cause.direction < 0
    is_stop &= episode.status == OPEN and episode.severity >= _STOP_SEVERITY
    if crossing.kind == START:
        return bool(is_stop and crossing.time_scale > _MAX_QUIET_TARGET_DELAY)
    return bool(not episode.is_rule_open and (is_stop or episode.status != OPEN))


@inline
def _get_group(parameters: MergeParameters, test: float) -> int:
    is_named = len(parameters.test_groups) > 0 and test != NO_TEST
    return int(parameters.test_groups[int(test)]) if is_named else -1


@inline
def _resume_episode(parameters: MergeParameters, episode: Record, onset: float) -> None:
    """Something is in alarm. A condition that comes and goes is held over twice its pauses."""
    pause = episode.clock - episode.active_clock
    if episode.status == CLOSED:
        hold = episode.deadline - episode.active_clock
        is_same = episode.active_clock > 0 and pause <= _MAX_RECURRENCE * hold
        episode.pause_hold = _PAUSE_HOLD * pause * is_same
        is_intermittent = _is_brief(parameters, episode) and pause <= parameters.max_pause
        episode.brief_pause = pause * (is_intermittent and episode.active_clock > 0)
        episode.status, episode.start_clock, episode.test = PENDING, episode.clock, NO_TEST
        episode.onset = max(onset, episode.recovery_onset)
        episode.severity, episode.cause.priority, episode.max_window = 1.0, 0.0, _MIN_UPDATE_WINDOW
        episode.is_labelled = episode.is_adapted = False
        episode.rule_clock = episode.recovery_clock = 0.0
        episode.deadline = episode.clock + parameters.min_duration
    elif not episode.is_rule_open:
        episode.pause_hold = max(episode.pause_hold, _PAUSE_HOLD * pause)
    episode.pause_hold = min(episode.pause_hold, _PAUSE_HOLD * parameters.max_pause)
    episode.active_clock = episode.clock


@inline
def apply_finding(
    parameters: MergeParameters, episode: Record, levels: Floats, finding: Record, index: int
) -> bool:
    """`levels` has the severity that has been reported for each kind of change.

    True if the finding calls for an update.
    """
    window_start = episode.clock - finding.window - finding.hop  # a difference reaches further
    finding.is_holding *= parameters.can_start
    has_last_episode = episode.active_clock > max(window_start, 0)
    if episode.status == CLOSED and (has_last_episode or not finding.is_holding):
        return False
    if finding.is_holding and max(window_start, 0) >= episode.recovery_clock:
        if episode.status == CLOSED:
            episode.score = 0.0
        _resume_episode(parameters, episode, index - finding.window + 1)
        hold = max(
            parameters.min_hold,
            finding.window / 2,
            2 * finding.hop + 1,
            episode.pause_hold,
        )
        if episode.status == PENDING:
            episode.score = max(episode.score, finding.ratio * parameters.threshold)
        elif episode.clock + hold > episode.deadline:
            episode.score = NO_SCORE
        episode.deadline = max(episode.deadline, episode.clock + hold)
        episode.recovery_onset = max(episode.recovery_onset, index + 1 - finding.window // 2)
        episode.is_adapted = max(episode.is_adapted, finding.is_adapted)
    if finding.change == OTHER_CHANGE and _get_step_severity(levels, finding):
        return False  # a step's edges are unusual shapes at every scale
    episode.severity = max(episode.severity, finding.severity)
    episode.max_window = max(episode.max_window, finding.window)
    kind = int(finding.channel * CHANGE_KINDS + finding.change)
    # A fault's first impulses pass for outliers, so its size is known only later.
    if episode.clock - episode.start_clock < _SETTLING_DELAYS * parameters.start_delay:
        episode.report_clock = episode.clock
    is_settled = window_start > episode.report_clock + max(finding.window, _MIN_SETTLING)
    if episode.status == PENDING or not is_settled:
        levels[kind] = max(levels[kind], finding.severity)
        if finding.priority > episode.cause.priority:
            _set_cause(episode.cause, finding)
        return False
    if not _needs_update(episode, levels, finding):
        return False
    levels[kind], episode.report_clock = finding.severity, episode.clock
    _set_cause(episode.cause, finding)
    return True


@inline
def _get_step_severity(levels: Floats, finding: Record) -> float:
    first = int(finding.channel) * CHANGE_KINDS
    return float(max(levels[first + LEVEL_DOWN], levels[first + LEVEL_UP]))


@inline
def _needs_update(episode: Record, levels: Floats, finding: Record) -> bool:
    # Extremes grow with an episode's length, so an older one is judged by longer windows.
    age = episode.clock - episode.start_clock
    min_window = min(age * _UPDATE_AGE_FRACTION, episode.max_window, _MAX_UPDATE_WINDOW)
    first = int(finding.channel) * CHANGE_KINDS
    reported = max(levels[first + int(finding.change)], _MIN_REPORTED)
    if finding.change != VARIANCE_DOWN:  # a larger amplitude moves the other features too
        reported = max(reported, levels[first + VARIANCE_UP])
    if finding.change >= VARIANCE_UP and finding.window < _MAX_UPDATE_WINDOW:
        reported = max(reported, _get_step_severity(levels, finding))  # its edges are rough
    is_stable = finding.change == VARIANCE_UP and finding.window >= _STABLE_WINDOW
    factor = _STABLE_UPDATE_FACTOR if is_stable else _UPDATE_FACTOR
    return bool(finding.window >= min_window and finding.severity >= factor * reported)


@inline
def _set_cause(cause: Record, finding: Record) -> None:
    cause.priority, cause.feature, cause.channel = (
        finding.priority,
        finding.feature,
        finding.channel,
    )
    cause.direction, cause.time_scale = finding.direction, finding.window


@inline
def _is_brief(parameters: MergeParameters, episode: Record) -> bool:
    """Whether a small, unnamed change has lasted little longer than it takes to detect."""
    time_scale = episode.cause.time_scale if episode.cause.priority else episode.rule_time_scale
    longest = _BRIEF_LENGTH * max(time_scale, parameters.min_hold, parameters.rule_hold)
    is_named = _get_group(parameters, episode.test) >= 0
    is_marginal = episode.severity < _MAX_MARGINAL and not is_named
    return bool(episode.active_clock - episode.start_clock <= longest and is_marginal)


@inline
def check_end(parameters: MergeParameters, episode: Record, statistic: float) -> bool:
    """True if it ends here. It waits if the rule's `statistic` nears a start."""
    if episode.status != OPEN or episode.clock < episode.deadline or episode.is_rule_open:
        return False
    if episode.brief_pause and _is_brief(parameters, episode):
        episode.pause_hold, episode.brief_pause = _PAUSE_HOLD * episode.brief_pause, 0.0
        episode.deadline = max(episode.deadline, episode.active_clock + episode.pause_hold)
        return False
    # The tests of a faint target are often that high on normal data.
    is_watched = not (parameters.learns or (episode.rule_clock and len(parameters.test_groups)))
    return bool(not is_watched or statistic <= _QUIET_FRACTION * parameters.threshold)


@inline
def report_start(episode: Record, segment: int, index: int, output: Floats) -> None:
    episode.status, episode.report_clock = OPEN, episode.clock
    episode.deadline += episode.clock - episode.start_clock
    _append_event(episode, START, segment, index, output).score = episode.score
    episode.score = NO_SCORE


@inline
def report_update(
    episode: Record, finding: Record, segment: int, index: int, output: Floats
) -> None:
    update = _append_event(episode, UPDATE, segment, index, output)
    update.onset, update.severity = max(index - finding.window + 1, episode.onset), finding.severity


@inline
def report_end(episode: Record, levels: Floats, segment: int, index: int, output: Floats) -> None:
    end = _append_event(episode, END, segment, index, output)
    end.onset, end.score = min(max(episode.recovery_onset, episode.onset), index), episode.score
    end.reason, episode.status = ADAPTED if episode.is_adapted else RECOVERED, CLOSED
    for k in range(len(levels)):
        levels[k] = 0.0


@inline
def abort_episode(
    episode: Record, levels: Floats, segment: int, index: int, output: Floats
) -> None:
    """An accepted mode has begun. Windows that include its beginning will start no episode."""
    if episode.status == PENDING:
        report_start(episode, segment, index, output)  # the mode filter drops both
    episode.active_clock = episode.deadline = episode.clock
    episode.recovery_onset = index
    report_end(episode, levels, segment, index, output)


@inline
def _append_event(episode: Record, kind: int, segment: int, index: int, output: Floats) -> Record:
    event, cause = append_crossing(output, segment, kind, index), episode.cause
    event.test, event.onset, event.digest = episode.test, min(episode.onset, index), episode.digest
    event.severity, event.time_scale = episode.severity, episode.rule_time_scale
    event.feature, event.channel = NO_FEATURE, NO_CHANNEL
    if cause.priority:
        event.feature, event.channel = cause.feature, cause.channel
        event.direction, event.time_scale = cause.direction, cause.time_scale
    return event
