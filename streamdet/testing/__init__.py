"""The contracts of models, rules and payload formats, as checks that raise AssertionError.

They need no test framework. With one, parametrise over the lists to see each check by name.
"""

from collections.abc import Sequence

from numpy.typing import ArrayLike

from streamdet.detection.detector import Detector
from streamdet.io.samples import as_samples
from streamdet.models import Model
from streamdet.testing import formats, models, rules
from streamdet.transports.payloads import Format

__all__ = [
    "FORMAT_CHECKS",
    "MODEL_CHECKS",
    "RULE_CHECKS",
    "check_format",
    "check_model",
    "check_rule",
]

MODEL_CHECKS, RULE_CHECKS, FORMAT_CHECKS = models.CHECKS, rules.CHECKS, formats.CHECKS


def check_model(model: Model) -> None:
    """Run MODEL_CHECKS.

    Parameters
    ----------
    model : must draw bounded paths, and forget a sample within 300 more. If it `learns`, it must
        have finished within 1,000.
    """
    for check in MODEL_CHECKS:
        check(model)


def check_rule(detector: Detector, recording: ArrayLike) -> None:
    """Run RULE_CHECKS.

    Parameters
    ----------
    detector : has the rule, and any transforms and features, to check.
    recording : (T,) or (T, channels), in which the detector must start an episode.
    """
    for check in RULE_CHECKS:
        check(detector, as_samples(recording, detector.channels))


def check_format(format: Format, payloads: Sequence[bytes]) -> None:
    """Run FORMAT_CHECKS.

    Parameters
    ----------
    format : the payload format to check.
    payloads : each must be valid, and hold a sample.
    """
    for check in FORMAT_CHECKS:
        check(format, payloads)
