"""The recall to expect: the detector is run on parts of the targets that training has not seen."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from streamdet.arrays import Floats
from streamdet.detection.descriptions import UNKNOWN
from streamdet.detection.detector import Detector
from streamdet.detection.rules.likelihood_ratio import get_rungs
from streamdet_tools.durations import describe_duration

log = logging.getLogger(__name__)

type Examples = Mapping[str, list[Floats]]

_HOLD_OUT_PERIOD = 8  # one part in this many; targets' recordings are scarce
_MIN_HELD_OUT = 50  # samples, below which a recording is kept whole for training
_MIN_TRIAL, _MAX_TRIAL, _MAX_TRIAL_COUNT = 2048, 2**14, 16
_MIN_EVIDENCE = 32  # samples that a trial needs beyond its lags and an outlier's window


def split_examples(examples: Examples) -> tuple[dict[str, list[Floats]], dict[str, list[Floats]]]:
    """Each target's training parts and held-out parts.

    Of many recordings, whole ones are held out. Of few, the middle of each is, since a fault's
    beginning and end are often unlike the rest.
    """
    training: dict[str, list[Floats]] = {name: [] for name in examples}
    held_out: dict[str, list[Floats]] = {name: [] for name in examples}
    for name, recordings in examples.items():
        for number, x in enumerate(recordings):
            if len(recordings) >= _HOLD_OUT_PERIOD:
                is_held_out = number % _HOLD_OUT_PERIOD == _HOLD_OUT_PERIOD // 2
                (held_out if is_held_out else training)[name].append(x)
            elif (length := len(x) // _HOLD_OUT_PERIOD) >= _MIN_HELD_OUT:
                before, middle, after = np.split(
                    x, [(len(x) - length) // 2, (len(x) + length) // 2]
                )
                held_out[name].append(middle)
                training[name].append(np.concatenate([before, np.full_like(x[:1], np.nan), after]))
            else:
                training[name].append(x)
    return training, held_out


def record_recall(detector: Detector, held_out: Examples) -> None:
    """Log how each target's held-out parts are found and named, and put that in the record.

    The recordings have been through the detector's front end.
    """
    _, back_end = detector.split_front_end()
    rule, detector.record["recall"] = back_end.decision_rule, []
    weights = rule.tracker.parameters.test_weights
    enabled = {test.label for test, weight in zip(rule.tests, weights, strict=True) if weight}
    for name in filter(enabled.__contains__, held_out):
        trials = _cut_trials(held_out[name], 3 * back_end.memory + rule.settling + _MIN_EVIDENCE)
        labels = Counter(label for x in trials for label in _run_trial(back_end, x))
        if trials:
            length = int(np.median(list(map(len, trials)))) * detector.decimation
            row = {"label": name, "trials": len(trials), "length": length}
            row |= {"found": labels.total(), "named": labels[name]}
            detector.record["recall"].append(row)
            log.info("%s: %s", name, describe_recall(row, detector.rate))
        if 2 * labels[name] < labels.total():
            _warn_of_confusion(back_end, name, labels, trials)


def describe_recall(row: Mapping[str, Any], rate: float | None) -> str:
    return (
        f"found in {row['found']} and named in {row['named']} of {row['trials']} held-out "
        f"part(s) of {describe_duration(row['length'], rate)}"
    )


def _cut_trials(parts: list[Floats], min_length: int) -> list[Floats]:
    """Pieces of the parts, each with at least `min_length` valid samples."""
    piece_length = max(_MIN_TRIAL, 2 * min_length)
    pieces = [
        piece[: max(_MAX_TRIAL, piece_length)]
        for x in parts
        for piece in np.array_split(x, np.clip(len(x) // piece_length, 1, _MAX_TRIAL_COUNT))
    ]
    pieces = [x for x in pieces if np.isfinite(x).any(1).sum() >= min_length]
    return pieces[:: len(pieces) // (_MAX_TRIAL_COUNT + 1) + 1]


def _run_trial(detector: Detector, samples: Floats) -> list[str | None]:
    """Empty if nothing starts. Otherwise the last label, or None if no target took a clear lead."""
    if not (events := detector.stream().update(samples)):
        return []
    classifier = detector.decision_rule.tracker.parameters.classifier
    label_delay = (classifier.provisional_interval or classifier.length) + detector.memory
    is_due = classifier.length > 0 and events[0].index + 2 * label_delay < len(samples)
    has_label = any(event.event == "label" for event in events)
    return [events[-1].label if has_label or not is_due else None]


def _warn_of_confusion(
    detector: Detector, name: str, labels: Counter[str | None], trials: list[Floats]
) -> None:
    def score_target(other: str) -> float:
        rungs = get_rungs(detector.targets[other]).values()
        return max(sum(np.nansum(model.score(x)) for x in trials) for model in rungs)

    rival = next(label for label, _ in labels.most_common() if label != name)
    if rival == UNKNOWN:
        log.warning("target %r varies so much that its held-out parts are labelled unknown", name)
    else:
        rival = rival or max(
            (other for other in detector.targets if other != name), key=score_target
        )
        log.warning("target %r cannot be told from %r in its held-out parts", name, rival)
