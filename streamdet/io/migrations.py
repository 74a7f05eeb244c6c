"""Detector files of format version 1. Model files are the same in versions 1 and 2."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from streamdet.io.parts import Part, nest, unnest

# In a record. They decide nothing, but saved state names its detector by a digest that has them.
_RETIRED_WEIGHTS = "version_1_missing_channel_weights"
_CALIBRATION_FIELDS = {
    "surprises": "outlier_thresholds",
    "weights": "test_weights",
    "baselines": "baselines",
    "spares": _RETIRED_WEIGHTS,
    "gauges": "charts",
}
_FEATURES = (
    "log-likelihood",
    "residual-variance",
    "residual-mean",
    "repeated-value",
    "shape-distance",
)
_IGNORED_CHANNEL = 0.0, -1.0, 0.0, 0.0, 0.0

type _FeatureNumber = Annotated[int, msgspec.Meta(ge=0, lt=len(_FEATURES))]
type _Charts = list[tuple[_FeatureNumber, int, float, float, float, float]]


class _Intake(msgspec.Struct, array_like=True):
    """Each channel's drift references and rates, and the length of their warm-up."""

    channels: list[tuple[float, float, float, float, float]]
    warm_up: int = 0


def upgrade_from_version_1(parts: Sequence[Part]) -> list[Part]:
    """Raises ValueError or KeyError if the parts are damaged."""
    head, *others = parts
    if head.kind != "detector":
        return list(parts)
    fields, stages = dict(head.fields), []
    calibration = {new: fields.pop(old, None) for old, new in _CALIBRATION_FIELDS.items()}
    if (weights := calibration.pop(_RETIRED_WEIGHTS)) is not None:
        record = msgspec.convert(fields.get("record"), dict[str, Any] | None) or {}
        fields["record"] = record | {_RETIRED_WEIGHTS: weights}
    if charts := msgspec.convert(calibration["charts"], _Charts | None):
        calibration["charts"] = [[_FEATURES[number], *values] for number, *values in charts]
    if intake := msgspec.convert(fields.pop("intake", None), _Intake | None):
        channels = np.array(intake.channels).reshape(-1, 5)
        if (is_ignored := channels[:, 1] < 0).any():
            channels[is_ignored] = 0
            stages.append(Part("transform", {"name": "channel-mask"}, {"is_ignored": is_ignored}))
        arrays = {"references": channels[:, :3], "rates": channels[:, 3:]}
        arrays["warm_up"] = np.array(intake.warm_up, np.int64)
        arrays["preserves_repeats"] = np.array(False)  # its charts were designed without repeats
        stages.append(Part("transform", {"name": "drift"}, arrays))
    if others and others[-1].kind == "witness":
        arrays = others.pop().arrays
        if arrays["softness"].size:
            shapes = {"references": arrays["examples"], "floors": arrays["softness"]}
            stages.append(Part("feature", {"name": "shape-distance"}, shapes))
        stages.append(Part("whitener", {}, unnest("ar", arrays)))
    return [Part(head.kind, fields | {"calibration": calibration}, {}), *others, *stages]


def downgrade_to_version_1(parts: Sequence[Part], record: Mapping[str, Any]) -> list[Part] | None:
    """A detector's parts exactly as version 1 had them, or None if it had no such stages.

    Saved state names its detector by a digest of these.
    """
    fields = dict(parts[0].fields)
    calibration, targets = dict(fields.pop("calibration")), fields.pop("targets")
    models = parts[1 : len(targets) + 2]
    stages = {x.fields.get("name", x.kind): x.arrays for x in parts[len(targets) + 2 :]}
    drift, mask = stages.pop("drift", None), stages.pop("channel-mask", None)
    whitener, shapes = stages.pop("whitener", None), stages.pop("shape-distance", None)
    if stages or (mask and not drift) or (shapes and not whitener):
        return None
    if calibration["signatures"] or calibration["burst_limit"]:
        return None
    if drift and drift["preserves_repeats"]:
        return None
    del fields["min_duration"]  # only a detector with a scale monitor has one
    if fields["options"] is None:
        del fields["options"]
    if charts := calibration["charts"]:
        calibration["charts"] = [[_FEATURES.index(name), *values] for name, *values in charts]
    calibration[_RETIRED_WEIGHTS] = record.get(_RETIRED_WEIGHTS)
    fields |= {old: calibration[new] for old, new in _CALIBRATION_FIELDS.items()}
    fields |= {"intake": None, "targets": targets}
    if drift:
        channels = np.hstack([drift["references"], drift["rates"]])
        if mask:
            channels[mask["is_ignored"]] = _IGNORED_CHANNEL
        fields["intake"] = [channels.tolist(), drift["warm_up"].item()]
    downgraded = [Part(parts[0].kind, fields, {}), *models]
    if whitener:
        arrays: dict[str, Any] = {"examples": np.zeros(0, np.float32), "softness": np.zeros(0)}
        if shapes:
            arrays = {"examples": shapes["references"], "softness": shapes["floors"]}
        downgraded.append(Part("witness", {}, arrays | nest("ar", whitener)))
    return downgraded
