"""Summaries of models and detectors, as plain data. `inspect --json` prints them."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec
import numpy as np

from streamdet.detection.descriptions import FEATURE_NAMES
from streamdet.detection.detector import Detector
from streamdet.detection.features import ShapeDistance
from streamdet.detection.loading import STAGE_REGISTRIES, load
from streamdet.detection.modes import ModeSet
from streamdet.detection.rules import RULES
from streamdet.detection.scales import ScaleMonitor
from streamdet.errors import StreamdetError
from streamdet.io import container
from streamdet.io.parts import Part
from streamdet.kernels.scales.limits import LIMITS
from streamdet.models import AR, HFHMM, KDE, KINDS, AdaptiveAR, BriefTarget, Ladder, Model, Whitened
from streamdet.preprocessing import ChannelMask, DriftCompensator
from streamdet_tools.calibration.delays import Delay
from streamdet_tools.durations import describe_duration
from streamdet_tools.learning.provenance import RecordingUse
from streamdet_tools.modes.descriptions import describe_mode

_FLOAT_BYTES = 8
_SIZE_ATTRIBUTES = {
    AR: ("order",),
    HFHMM: ("states", "order"),
    KDE: ("history", "statistics"),
    AdaptiveAR: ("order", "samples"),
    Whitened: ("scale_memory",),
    BriefTarget: ("window",),
}
_LENGTH_SIZES = "history", "samples", "scale_memory", "window"  # those that count samples


class TestSummary(msgspec.Struct):
    label: str
    snr_db: float | None
    channel: int | None
    threshold: float | None
    """None if the test is disabled."""


class ModelSummary(msgspec.Struct, kw_only=True):
    kind: str
    structure: str
    sizes: dict[str, int]
    channels: int
    columns: list[str] | None
    given: list[int]
    rate: float | None
    state_bytes: int
    record: dict[str, Any]


class ScalesSummary(msgspec.Struct, kw_only=True):
    """Lengths are in input samples."""

    features: list[str]
    shortest_window: int
    longest_window: int
    test_count: int
    """For each channel."""
    learns: bool
    """Whether each stream learns its own normal ranges."""


class DetectorSummary(msgspec.Struct, kw_only=True):
    """Lengths are in input samples, also in the summaries of the models."""

    kind: str = Detector.kind
    rule: str
    options: dict[str, Any]
    channels: int
    columns: list[str] | None
    ignored: list[int]
    transforms: list[str]
    """A description of each transform of the front end."""
    decimation: int
    filter_length: int | None
    """The input samples that one output sample of the front end depends on."""
    features: list[str]
    """Those beside the default ones."""
    rate: float | None
    background: ModelSummary
    targets: dict[str, ModelSummary]
    threshold: float
    unit: str
    end_threshold: float
    tests: list[TestSummary]
    window: int | None
    hold_off: int | None
    warm_up: int | None
    """The total, including the samples to which an adaptive background is fitted."""
    min_duration: int | None
    scales: ScalesSummary | None
    modes: list[str]
    """A description of each operating mode."""
    follows_drift: bool
    keeps_shapes: bool
    false_alarm_every: float | None
    verified_samples: int | None
    delays: list[Delay]
    state_bytes: int
    record: dict[str, Any]


class HeaderSummary(msgspec.Struct, kw_only=True):
    """The header of a file that needs a plugin which is not installed."""

    kind: str
    needs: list[str]
    models: list[str]
    fields: dict[str, Any]


Summary = ModelSummary | DetectorSummary | HeaderSummary
Describable = Model | Detector | container.FilePath


def get_record_entry(record: Mapping[str, Any], key: str, expected_type: Any) -> Any:
    """A record's entry, or None unless it is an `expected_type`: records are not validated."""
    try:
        return msgspec.convert(msgspec.to_builtins(record.get(key)), expected_type)
    except msgspec.ValidationError, TypeError:
        return None


def get_recording_uses(record: Mapping[str, Any]) -> list[RecordingUse]:
    return get_record_entry(record, "normal", list[RecordingUse]) or []


def summarise_subject(subject: Describable) -> Summary:
    """Summarise a model, a detector, or the file of either."""
    if isinstance(subject, Detector):
        return summarise_detector(subject)
    if isinstance(subject, Model):
        return _summarise_model(subject)
    if not isinstance(subject, str | os.PathLike):
        raise StreamdetError(
            f"expected a model, a detector or a path, not {type(subject).__name__}"
        )
    try:
        return summarise_subject(load(subject))
    except StreamdetError:
        if not (header := _summarise_header(container.read_parts(subject))).needs:
            raise
        return header


def summarise_detector(detector: Detector) -> DetectorSummary:
    record, settings, tests = detector.record, detector.settings, detector.decision_rule.tests
    weights = detector.calibration.test_weights or [1.0] * len(tests)
    (front_end, _), decimation = detector.split_front_end(), detector.decimation
    learning_length = detector.background.learning_samples * decimation
    masks = (x.is_ignored for x in detector.transforms if isinstance(x, ChannelMask))
    is_ignored = next(masks, np.zeros(0, bool))
    return DetectorSummary(
        rule=detector.rule,
        options=settings.options or {},
        unit=detector.decision_rule.unit,
        channels=detector.channels,
        columns=_get_columns(record, detector.channels),
        ignored=np.flatnonzero(is_ignored).tolist(),
        transforms=front_end.describe(),
        decimation=decimation,
        filter_length=front_end.memory + 1 if front_end.memory else None,
        features=[feature.name for feature in detector.features],
        rate=detector.rate,
        background=_summarise_model(detector.background, decimation),
        targets={name: _summarise_model(x, decimation) for name, x in detector.targets.items()},
        threshold=detector.threshold,
        end_threshold=detector.end_threshold,
        tests=[
            TestSummary(
                x.label, x.snr_db, x.channel, detector.threshold / weight if weight else None
            )
            for x, weight in zip(tests, weights, strict=True)
        ],
        window=detector.window,
        hold_off=detector.hold_off,
        warm_up=detector.warm_up and detector.warm_up + learning_length,
        min_duration=detector.min_duration,
        scales=_summarise_scales(detector),
        modes=[describe_mode(mode, detector) for mode in detector.modes],
        follows_drift=any(
            x.name == DriftCompensator.name and x.arrays()["rates"].any()
            for x in detector.transforms
        ),
        keeps_shapes=any(feature.name == ShapeDistance.name for feature in detector.features),
        false_alarm_every=get_record_entry(record, "false_alarm_every", float),
        verified_samples=get_record_entry(record, "held_out_samples", int),
        delays=get_record_entry(record, "delays", list[Delay]) or [],
        state_bytes=_FLOAT_BYTES * sum(detector.state_sizes),
        record=record,
    )


def _summarise_scales(detector: Detector) -> ScalesSummary | None:
    if not (detector.merger and (monitor := detector.scales)):
        return None
    tests = monitor.tests
    if not monitor.design.learns:
        tests = tests[monitor.limits.view(LIMITS)["upper_threshold"].any((0, 2))]
    windows = tests["window"] * detector.decimation if len(tests) else np.zeros(1)
    return ScalesSummary(
        features=list(dict.fromkeys(FEATURE_NAMES[int(x)] for x in np.sort(tests["feature"]))),
        shortest_window=round(windows.min()),
        longest_window=round(windows.max()),
        test_count=len(tests),
        learns=monitor.design.learns,
    )


def _summarise_model(model: Model, decimation: int = 1) -> ModelSummary:
    rate = get_record_entry(model.record, "rate", float)
    sizes = {name: int(getattr(model, name)) for name in _SIZE_ATTRIBUTES.get(type(model), ())}
    return ModelSummary(
        kind=model.kind,
        structure=_describe_structure(model, decimation),
        sizes={k: size * decimation if k in _LENGTH_SIZES else size for k, size in sizes.items()},
        channels=model.channels,
        columns=_get_columns(model.record, model.channels),
        given=[int(channel) for channel in model.given],
        rate=rate if rate and rate > 0 else None,
        state_bytes=_FLOAT_BYTES * int(model.state_size),
        record=model.record,
    )


def _get_columns(record: Mapping[str, Any], channel_count: int) -> list[str] | None:
    names = get_record_entry(record, "columns", list[str])
    return names if names and len(names) == channel_count else None


def _describe_structure(model: Model, decimation: int) -> str:
    describe_part = partial(_describe_structure, decimation=decimation)
    match model:
        case AR():
            return f"a linear predictor (AR) of order {model.order}"
        case HFHMM():
            return f"a hidden filter HMM of order {model.order}, with {model.states} state(s)"
        case KDE():
            return (
                f"a kernel density estimate (KDE) given {model.statistics} statistic(s) "
                f"of the last {describe_duration(model.history * decimation, None)}"
            )
        case AdaptiveAR():
            return (
                f"a linear predictor (AR) of order {model.order}, which each stream fits to its "
                f"own first {describe_duration(model.samples * decimation, None)}"
            )
        case Whitened():
            text = (
                f"{describe_part(model.inner)}, on the residuals of {describe_part(model.whitener)}"
            )
            length = model.scale_memory * decimation
            return text + f", normalised by their scale over {length:,} samples" * bool(length)
        case BriefTarget():
            statistics = get_record_entry(model.record, "statistics", str) or "statistics"
            window = describe_duration(model.window * decimation, None)
            return f"a brief event, by a KDE ratio of its {statistics} over {window}"
        case Ladder():
            snrs = sorted(snr for snr in model.rungs if snr is not None)
            snr_text = ", ".join(f"{snr:g}" for snr in snrs)
            if None not in model.rungs:
                return f"{describe_part(model.rungs[snrs[-1]])}, for an SNR of {snr_text} dB"
            suffix = f"; with attenuated versions at {snr_text} dB" if snrs else ""
            return describe_part(model.rungs[None]) + suffix
    return f"a plugin's model of kind {model.kind!r}"


def _summarise_header(parts: list[Part]) -> HeaderSummary:
    root = parts[0]
    stages = Detector.kind, "whitener", ScaleMonitor.kind, ModeSet.kind, *STAGE_REGISTRIES
    models = [part for part in parts if part.kind not in stages]
    kinds = [part.kind for part in models]
    rungs = (part.arrays.get("kinds") for part in models if part.kind == Ladder.kind)
    nested = [str(kind) for array in rungs if array is not None for kind in array.flat]
    needs = [f"model {kind!r}" for kind in sorted({*kinds, *nested}) if kind not in KINDS]
    for part in parts:
        name = part.fields.get("name")
        if isinstance(name, str) and name not in STAGE_REGISTRIES.get(part.kind, [name]):
            needs.append(f"{part.kind} {name!r}")
    rule = root.fields.get("rule")
    if root.kind == Detector.kind and isinstance(rule, str) and rule not in RULES:
        needs.append(f"rule {rule!r}")
    return HeaderSummary(kind=root.kind, needs=needs, models=kinds, fields=root.fields)
