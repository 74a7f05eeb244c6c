"""All that a plugin may import, beside `streamdet` and `streamdet.testing`. See docs/plugins.md."""

from streamdet.arrays import Floats, Ints
from streamdet.detection.features.contract import Feature, FeatureInputs
from streamdet.detection.rules.contract import Options
from streamdet.detection.rules.statistic import StatisticRule
from streamdet.detection.settings import Settings as DetectorSettings
from streamdet.engine.processing.watcher import Watcher
from streamdet.errors import BadMessage, StreamdetError
from streamdet.io.batch import Batch
from streamdet.models.contract import Model
from streamdet.models.mixture import Mixture
from streamdet.models.trainer import Trainer
from streamdet.preprocessing.contract import Transform
from streamdet.transports.contract import ALONE, Delivery, Host, Sink, Source
from streamdet.transports.contract import Settings as TransportSettings
from streamdet.transports.payloads import Decoded, Format, Message, Reading
from streamdet.transports.secrets import read_secret

__all__ = [
    "ALONE",
    "BadMessage",
    "Batch",
    "Decoded",
    "Delivery",
    "DetectorSettings",
    "Feature",
    "FeatureInputs",
    "Floats",
    "Format",
    "Host",
    "Ints",
    "Message",
    "Mixture",
    "Model",
    "Options",
    "Reading",
    "Sink",
    "Source",
    "StatisticRule",
    "StreamdetError",
    "Trainer",
    "Transform",
    "TransportSettings",
    "Watcher",
    "read_secret",
]
