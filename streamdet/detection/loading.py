"""Open model and detector files."""

from pathlib import Path
from typing import Any

import numpy as np

from streamdet.detection.detector import Detector
from streamdet.detection.features import FEATURES
from streamdet.detection.modes import ModeSet
from streamdet.detection.rules import RULES
from streamdet.detection.rules.contract import Components
from streamdet.detection.scales import ScaleMonitor
from streamdet.detection.settings import Calibration, check_test_count
from streamdet.errors import StreamdetError
from streamdet.io import container
from streamdet.io.parts import Part
from streamdet.models import AR, Model
from streamdet.models.contract import get_model_class
from streamdet.preprocessing import TRANSFORMS
from streamdet.registry import Registry

STAGE_REGISTRIES: dict[str, Registry[Any]] = {"transform": TRANSFORMS, "feature": FEATURES}
"""By the kind of a detector's part, the classes that its `name` may stand for."""


def load(path: container.FilePath) -> Any:
    """The model or the detector that `path` holds.

    Parameters
    ----------
    path : a file that `save` wrote, in any version. Its stem becomes a detector's `name`.
    """
    parts = container.read_parts(path)
    try:
        # Extreme numbers overflow on their way to the check that refuses them.
        with np.errstate(all="ignore"):
            if parts[0].kind != Detector.kind:
                return _build_model(parts[0])
            detector = _build_detector(*parts)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        cause = (
            f"it lacks {error}"
            if isinstance(error, KeyError)
            else container.truncate_error_message(error)
        )
        raise StreamdetError(f"{path} does not hold a usable model or detector: {cause}") from None
    detector.name = Path(path).stem
    return detector


def load_detector(path: container.FilePath) -> Detector:
    if not isinstance(loaded := load(path), Detector):
        raise StreamdetError(f"{path} is a model, not a detector; `streamdet learn` makes those")
    return loaded


def load_model(path: container.FilePath) -> Model:
    if not isinstance(loaded := load(path), Model):
        raise StreamdetError(f"{path} is a detector, not a model; `streamdet train` makes those")
    return loaded


def _build_model(part: Part) -> Model:
    model = get_model_class(part.kind).from_arrays(part.arrays)
    model.record = part.fields
    return model


def _get_stage_class(part: Part) -> Any:
    registry, name = STAGE_REGISTRIES[part.kind], part.fields["name"]
    if not isinstance(name, str) or name not in registry:
        raise StreamdetError(
            f"this streamdet knows no {part.kind} named {name!r}; is its plugin installed?"
        )
    return registry[name]


def _build_detector(head: Part, *parts: Part) -> Detector:
    fields = dict(head.fields)
    names, record = fields.pop("targets"), fields.pop("record", {})
    if not isinstance(names, list) or not isinstance(record, dict):
        raise StreamdetError("targets must be a list, and record an object")
    calibration = Calibration.parse(**fields.pop("calibration"))
    settings = Detector.parse_settings(names, **fields)
    model_parts = [
        part
        for part in parts
        if part.kind not in (*STAGE_REGISTRIES, "whitener", ScaleMonitor.kind, ModeSet.kind)
    ]
    if not len(set(names)) == len(names) == len(model_parts) - 1:
        raise StreamdetError("it needs a background, and a model and its own name for each target")
    # The rule counts them too, but only once every model has been built.
    check_test_count(sum(np.size(part.arrays.get("kinds", 0)) for part in model_parts[1:]))
    background, whitener, transforms, features = _build_model(model_parts[0]), None, [], []
    for part in parts:
        if part.kind == "whitener":
            whitener = AR.from_arrays(part.arrays)
        elif part.kind == "transform":
            transforms.append(_get_stage_class(part).from_arrays(part.arrays))
        elif part.kind == "feature":
            features.append(_get_stage_class(part).from_arrays(background, part.arrays))
    # `save` writes all of these, and a file could make the draws that fit them take any time.
    components = Components(background, {}, settings, calibration, whitener)
    if unfitted := RULES[settings.rule].list_unfitted(components):
        raise StreamdetError(f"it lacks its {' and '.join(sorted(unfitted))}")
    return Detector(
        background=background,
        targets=dict(zip(names, map(_build_model, model_parts[1:]), strict=True)),
        transforms=transforms,
        features=features,
        whitener=whitener,
        scales=next(
            (ScaleMonitor.from_part(x) for x in parts if x.kind == ScaleMonitor.kind), None
        ),
        modes=next((ModeSet.from_part(x) for x in parts if x.kind == ModeSet.kind), ()),
        calibration=calibration,
        record=record,
        **fields,
    )
