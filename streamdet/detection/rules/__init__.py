"""Rules. Each is a list of features with their sequential tests."""

from streamdet.detection.rules.brief import Brief
from streamdet.detection.rules.contract import Rule
from streamdet.detection.rules.likelihood_ratio import Cusum, Window
from streamdet.detection.rules.multiscale import Multiscale
from streamdet.detection.rules.typicality import Typicality
from streamdet.registry import Registry

RULES: Registry[Rule] = Registry(
    "streamdet.rules",
    Rule,
    {rule.name: rule for rule in (Cusum, Window, Typicality, Brief, Multiscale)},
    "name",
)
