"""Features, which the typicality rule watches with control charts."""

from streamdet.detection.features.contract import Feature
from streamdet.detection.features.log_likelihood import LogLikelihood
from streamdet.detection.features.repeated_value import RepeatedValue
from streamdet.detection.features.residuals import ResidualMean, ResidualVariance
from streamdet.detection.features.shape_distance import ShapeDistance
from streamdet.detection.features.slow_change import Gain, SlowLevel
from streamdet.registry import Registry

__all__ = ["FEATURES", "Feature", "Gain", "ShapeDistance", "SlowLevel"]

_BUILT_IN = (
    LogLikelihood,
    ResidualVariance,
    ResidualMean,
    RepeatedValue,
    Gain,
    SlowLevel,
    ShapeDistance,
)
FEATURES: Registry[Feature] = Registry(
    "streamdet.features", Feature, {cls.name: cls for cls in _BUILT_IN}, "name"
)
