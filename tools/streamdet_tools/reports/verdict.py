"""The opening of a training report: what passed, what failed, and what to do next."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec

from streamdet.detection.rules.multiscale import Multiscale
from streamdet_tools.durations import describe_duration
from streamdet_tools.learning.lasting.recall import describe_recall
from streamdet_tools.reports.descriptions import Row, describe_change, format_count
from streamdet_tools.reports.summaries import DetectorSummary, get_record_entry

_MIN_RECALL = 0.5
_MORE_NORMAL = "check the normal recordings for faults, label any, and record more normal running"


class _Check(NamedTuple):
    outcome: Literal["Failed", "Unverified", "Passed"]
    text: str
    remedy: str = ""


class _Recall(msgspec.Struct):
    label: str
    trials: int
    length: int
    found: int
    named: int


def build_verdict(
    summary: DetectorSummary, false_alarm_count: int | None, warnings: Sequence[str]
) -> list[Row]:
    """`false_alarm_count` is of the episodes in unlabelled normal data, if any were given."""
    checks = [
        *_check_self_test(summary),
        *_check_recall(summary),
        *_check_false_alarms(summary, false_alarm_count),
    ]
    failed_count = sum(check.outcome == "Failed" for check in checks)
    if failed_count:
        verdict = f"NOT READY: {format_count(failed_count, 'check')} failed"
    elif not any(check.outcome == "Passed" for check in checks):
        verdict = "UNTESTED: no check could be made"
    elif warnings:
        verdict = f"READ THE WARNINGS: no check failed, but there {'are' if warnings[1:] else 'is'}"
        verdict += f" {format_count(len(warnings), 'warning')}"
    else:
        verdict = "READY TO TRY: no check failed"
    rows = [("Verdict", verdict)]
    rows += [(x.outcome, x.text) for x in checks if x.outcome == "Failed"]
    rows += [("Warnings", warning) for warning in warnings]
    for outcome in "Passed", "Unverified":
        rows += [(outcome, x.text) for x in checks if x.outcome == outcome]
    checks.sort(key=lambda check: check.outcome != "Failed")
    remedies = [check.remedy for check in checks if check.remedy]
    if not failed_count:
        remedies.append("run `streamdet detect --plot` on a recording that learn has not seen")
    return rows + [("Next", remedy) for remedy in dict.fromkeys(remedies)]


def _check_self_test(summary: DetectorSummary) -> Iterator[_Check]:
    """A target's first entry is for its loudest version."""
    if not summary.delays:
        cause = "each stream sets its own thresholds" if summary.rule == Multiscale.name else ""
        yield _Check("Unverified", f"sensitivity: {cause or 'the record has no self-test'}")
        return
    essential = get_record_entry(summary.record, "too_blunt_for", list[str]) or []
    found, missed, seen = [], [], set[str]()
    for delay in summary.delays:
        name, is_target = describe_change(delay), delay.label in summary.targets.keys() - seen
        seen.add(delay.label)
        outcome, is_missed = delay.describe_outcome(summary.rate), delay.delay is None
        is_mostly_found = 2 * (delay.missed or 0) < (delay.trials or 0)
        if not is_missed:
            found.append(name)
        elif name in essential or delay.trials == 0 or (is_target and not is_mostly_found):
            remedy = f"record more of {delay.label}, or a clearer example" * is_target
            yield _Check("Failed", f"self-test, {name}: {outcome}", remedy or _MORE_NORMAL)
        else:
            missed.append(f"{name} ({outcome})")
    if missed and not found:
        yield _Check("Failed", f"the self-test found none of {', '.join(missed)}", _MORE_NORMAL)
    elif missed:
        yield _Check("Unverified", f"the self-test did not always find {', '.join(missed)}")
    if found:
        yield _Check("Passed", f"the self-test found {', '.join(found)}")


def _check_recall(summary: DetectorSummary) -> Iterator[_Check]:
    rows, passed = get_record_entry(summary.record, "recall", list[_Recall]) or [], []
    for row in rows:
        if row.named >= _MIN_RECALL * row.trials:
            passed.append(f"{row.label} {row.named} of {row.trials}")
        else:
            text = f"{row.label}: {describe_recall(msgspec.structs.asdict(row), summary.rate)}"
            is_confused = row.found >= _MIN_RECALL * row.trials
            remedy = f"record more of {row.label}"
            remedy += ", or merge it with the target that it resembles" * is_confused
            yield _Check("Failed", text, remedy)
    if passed:
        yield _Check("Passed", f"held-out parts of targets named right: {', '.join(passed)}")


def _check_false_alarms(summary: DetectorSummary, count: int | None) -> Iterator[_Check]:
    if count and summary.rule == "brief":  # its threshold trades false alarms against misses
        yield _Check(
            "Unverified", f"no false alarms: {format_count(count, 'episode')} had no label"
        )
    elif count:
        remedy = "label those episodes if they are faults, or accept them with `streamdet update`"
        yield _Check("Failed", f"{format_count(count, 'episode')} in the normal data", remedy)
    elif count == 0:
        yield _Check("Passed", "no false alarm in the normal data")
    goal, verified = summary.false_alarm_every, summary.verified_samples or 0
    if goal and verified < goal:
        text = f"one false alarm in {describe_duration(goal, summary.rate)}: "
        text += f"the data cover {describe_duration(verified, summary.rate)}" * bool(verified)
        yield _Check("Unverified", text + "no recording verifies it" * (not verified))
