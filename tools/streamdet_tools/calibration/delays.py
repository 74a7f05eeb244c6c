"""The self-test: known changes are injected into normal data, and the detector is run on them."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np

from streamdet.arrays import Floats
from streamdet.detection.detector import Detector
from streamdet.detection.events import Event
from streamdet.detection.rules.likelihood_ratio import get_rungs
from streamdet.detection.stream import DetectorStream
from streamdet.models import Model
from streamdet.preprocessing import StuckValueMask, ValidRange
from streamdet.preprocessing.pipeline import Pipeline
from streamdet_tools.durations import describe_duration

log = logging.getLogger(__name__)

MAX_DELAY = 2**14  # samples, at the models' rate, after which a trial is a miss
_MAX_TRIAL_SIZE = 8 * MAX_DELAY  # samples × channels, since many channels are slow to score
_TRIAL_COUNT = 5
_LEAD_IN = 256  # normal samples before a change; more than any model's order
_WARM_UP_MARGIN = 1024  # samples by which bursts may lengthen a warm-up
_FIRST_CHUNK = 256  # chunks double from this size, so that a quick detection costs little
_GAINS = {"twice the gain": 2.0, "half the gain": 0.5, "ten times the gain": 10.0}
_LEVEL_STEP = 5  # standard deviations


class Delay(msgspec.Struct, frozen=True):
    """The result for one change. A trial that a false alarm disturbed is not counted."""

    label: str
    snr_db: float | None
    delay: float | None
    """The median input samples to the event, or None unless every trial found the change."""
    trials: int | None = None
    missed: int | None = None

    def describe_change(self) -> str:
        return self.label + ("" if self.snr_db is None else f" at {self.snr_db:g} dB")

    def describe_outcome(self, rate: float | None) -> str:
        if self.delay is not None:
            return f"about {describe_duration(max(self.delay, 1), rate)}"
        if self.trials == 0:
            return "not measured, because of false alarms"
        return f"missed in {self.missed} of {self.trials} trials" if self.trials else "missed"


class _Change(NamedTuple):
    label: str
    snr_db: float | None
    apply: Callable[[_Trial], Floats]
    is_target: bool
    is_essential: bool
    """Whether a detector that misses it is too blunt to deploy."""


class _Trial:
    """A stream that has seen a lead-in, and the normal samples that would follow."""

    def __init__(self, detector: Detector, normal: Floats, lead_length: int, number: int) -> None:
        spare_count = len(normal) - lead_length if len(normal) > lead_length else len(normal)
        length = lead_length + min(MAX_DELAY, _MAX_TRIAL_SIZE // normal.shape[1])
        indices = number * spare_count // _TRIAL_COUNT + np.arange(length)
        self.lead_in, self.rest = np.split(normal.take(indices, 0, mode="wrap"), [lead_length])
        self.number, self._detector, self._stream = number, detector, detector.stream()
        kinds = [event.event for event in self._stream.update(self.lead_in)]
        self._is_in_episode = kinds.count("start") > kinds.count("end")
        self._control, self._control_length = self._copy_stream(), 0
        self._false_alarm_delay = np.inf

    def measure_delay(self, change: _Change) -> float:
        """Samples to the change's event; inf for a miss, or NaN if a false alarm came first."""
        if self._is_in_episode:
            return np.nan
        delay = np.inf
        for event in _iterate_events(self._copy_stream(), change.apply(self)[: len(self.rest)]):
            if event.label == change.label if change.is_target else event.event == "start":
                delay = event.index - len(self.lead_in)
                break
        return np.nan if delay < np.inf and self._has_false_alarm(int(delay)) else delay

    def _has_false_alarm(self, delay: int) -> bool:
        """Whether the unchanged stream starts an episode within `delay` samples."""
        if delay >= self._control_length:
            for event in self._control.update(self.rest[self._control_length : delay + 1]):
                if event.event == "start":
                    false_delay = event.index - len(self.lead_in)
                    self._false_alarm_delay = min(self._false_alarm_delay, false_delay)
            self._control_length = delay + 1
        return self._false_alarm_delay <= delay

    def _copy_stream(self) -> DetectorStream:
        return copy.deepcopy(self._stream, {id(self._detector): self._detector})


def record_delays(
    detector: Detector,
    normal: list[Floats],
    examples: Mapping[str, Sequence[Floats]] | None = None,
    *,
    is_real: bool = True,
) -> Detector:
    """Log, and put in the detector's record, what the data verify and the self-test's results.

    `normal` and `examples`, the targets' recordings, have been through the detector's front end.
    """
    record, rate = detector.record, detector.rate
    record["held_out_samples"] *= is_real
    interval = record.get("false_alarm_every")
    verified = describe_duration(record["held_out_samples"], rate)
    log.debug("threshold %.1f %s", detector.threshold, detector.decision_rule.unit)
    log.info(
        "the threshold is set %s; %s",
        f"for one false alarm in {describe_duration(interval, rate)}" if interval else "as given",
        f"the recordings can verify an interval of {verified}"
        if is_real
        else "no recording has verified it",
    )
    record["delays"], record["too_blunt_for"] = [], []
    for change, result in _run_self_test(detector, max(normal, key=len), examples or {}, is_real):
        record["delays"].append(msgspec.to_builtins(result))
        name, outcome = result.describe_change(), result.describe_outcome(rate)
        if result.delay is None:
            log.info("%s: %s", name, outcome)
        else:
            log.info("expect a delay of %s for %s", outcome, name)
        if change.is_essential and 2 * (result.missed or 0) > (result.trials or 0):
            record["too_blunt_for"].append(name)
    if len(record["too_blunt_for"]) < len(detector.targets):  # the other targets are still found
        for name in record["too_blunt_for"]:
            log.warning("target %r cannot be told from normal: the self-test missed it", name)
        record["too_blunt_for"] = []
    if record["too_blunt_for"]:
        log.warning("%s", describe_bluntness(record["too_blunt_for"]))
    return detector


def describe_bluntness(missed_changes: Sequence[str]) -> str:
    return (
        f"this detector is too blunt to deploy: its self-test missed {', '.join(missed_changes)}. "
        "Check the normal data for faults, and record more of it and of any target that is "
        "too faint or too brief"
    )


def _run_self_test(
    detector: Detector, normal: Floats, examples: Mapping[str, Sequence[Floats]], is_real: bool
) -> Iterator[tuple[_Change, Delay]]:
    front_end, back_end = detector.split_front_end()
    # A narrow valid range may hide a change, and unlike a filter it can be applied twice.
    if is_real and [type(x) for x in front_end.transforms] == [ValidRange]:
        back_end = detector
    normal = normal[back_end.compute_valid_mask(normal)]
    back_end, lead_in = prepare_lead_in(back_end, normal)
    trials = [_Trial(back_end, normal, len(lead_in), n) for n in range(_TRIAL_COUNT)]
    for change in _list_changes(front_end, back_end, normal, examples):
        delays = np.zeros(0)
        for trial in trials:
            delays = np.append(delays, trial.measure_delay(change))
            if (missed := int(np.isinf(delays).sum())) > _TRIAL_COUNT // 2:  # misses are slow
                break
        delays, delay = delays[~np.isnan(delays)], None
        if len(delays) and not missed:  # the trials leave out the filters' delay
            delay = front_end.map_index(int(np.median(delays))) + front_end.memory // 2
        yield change, Delay(change.label, change.snr_db, delay, len(delays), missed)


def _list_changes(
    front_end: Pipeline,
    detector: Detector,
    normal: Floats,
    examples: Mapping[str, Sequence[Floats]],
) -> Iterator[_Change]:
    """Each target at its loudest and faintest rung, and then changes of gain and level."""
    rule = detector.decision_rule
    tests = zip(rule.tests, rule.tracker.parameters.test_weights, strict=True)
    enabled = {(test.label, test.snr_db) for test, weight in tests if weight}
    for name, target in detector.targets.items():
        rungs = list(get_rungs(target).items())
        rungs = [rung for rung in rungs if (name, rung[0]) in enabled] or rungs
        rungs.sort(key=lambda rung: np.inf if rung[0] is None else rung[0], reverse=True)
        for number, (snr_db, model) in enumerate(rungs[:1] + rungs[1:][-1:]):
            apply = partial(_draw_target, model)
            if snr_db is None and name in examples:
                apply = partial(_insert_example, examples[name])
            yield _Change(name, snr_db, apply, True, number == 0)
    valid = np.ma.masked_invalid(normal)
    centre, step = find_gain_centre(front_end, normal), _LEVEL_STEP * valid.std(0).filled(0)
    for label, gain in _GAINS.items():
        apply = partial(_scale_and_shift, gain, (1 - gain) * centre)
        is_essential = gain == max(_GAINS.values()) and not detector.targets
        yield _Change(label, None, apply, False, is_essential)
    label = f"a level step of {_LEVEL_STEP} deviations"
    yield _Change(label, None, partial(_scale_and_shift, 1.0, step), False, False)


def _scale_and_shift(gain: float, shift: Floats, trial: _Trial) -> Floats:
    return gain * trial.rest + shift


def _draw_target(model: Model, trial: _Trial) -> Floats:
    return draw_change(model, trial.lead_in, trial.number)


def _insert_example(recordings: Sequence[Floats], trial: _Trial) -> Floats:
    """Normal samples follow it, since the event for a brief target may come after its end."""
    example = recordings[trial.number * len(recordings) // _TRIAL_COUNT]
    return np.vstack([example[:MAX_DELAY], trial.rest[:_LEAD_IN]])[:MAX_DELAY]


def _iterate_events(stream: DetectorStream, samples: Floats) -> Iterator[Event]:
    first = 0
    while first < len(samples):
        yield from stream.update(samples[first : (first := 2 * first + _FIRST_CHUNK)])


def prepare_lead_in(detector: Detector, normal: Floats) -> tuple[Detector, Floats]:
    """The detector with a shortened warm-up, and enough normal samples to make it ready."""
    if warm_up := min(detector.warm_up or 0, MAX_DELAY):
        detector = detector.replace(warm_up=warm_up)
        warm_up += _WARM_UP_MARGIN
    if learning_samples := detector.background.learning_samples:
        warm_up += learning_samples + _LEAD_IN
    length = warm_up + _LEAD_IN + detector.decision_rule.settling
    return detector, np.resize(normal, (length, normal.shape[1]))


def find_gain_centre(front_end: Pipeline, normal: Floats) -> Floats:
    """The level that a change of gain leaves in place: the input's offset, or 0 for an envelope."""
    filters = [x for x in front_end.transforms if not isinstance(x, ValidRange | StuckValueMask)]
    constant = np.ones((front_end.memory + front_end.decimation, front_end.channels))
    output = Pipeline(filters, front_end.output_channels).apply(constant)[-1]
    return np.asarray((np.abs(output) > 0.5) * np.ma.masked_invalid(normal).mean(0).filled(0))


def double_gain(front_end: Pipeline, normal: Floats) -> Floats:
    doubled = 2 * normal - find_gain_centre(front_end, normal)
    return np.resize(doubled, (MAX_DELAY, normal.shape[1]))


def draw_change(model: Model, lead_in: Floats, trial: int) -> Floats:
    shape = MAX_DELAY, len(model.given)
    given = np.resize(lead_in[:, model.given], shape) if model.given else None
    return model.sample(MAX_DELAY, trial, past=lead_in[-_LEAD_IN:], given=given)
