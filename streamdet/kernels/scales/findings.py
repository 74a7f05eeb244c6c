"""What a test's alarm says about the change: its kind, its direction and its severity."""

from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.jit.records import Record
from streamdet.kernels.scales.limits import (
    BAND,
    LEVEL,
    SHAPE,
    VARIANCE,
    is_roughness,
    is_seasonal,
    is_shape,
)
from streamdet.kernels.scales.state import (
    LEVEL_DOWN,
    OTHER_CHANGE,
    SPECTRUM,
    VARIANCE_DOWN,
    MonitorParameters,
)

_MAX_SEVERITY = 1000.0
_MAX_OSCILLATION_WINDOW = 16  # in a waveform, the level of so few samples shows its amplitude
# By feature: how well it describes a change that several show. Any change alters the shape.
_INDIRECT_PRIORITY = 0.01
_PRIORITIES = 1.0, 2.0, 4.0, 2.0, 1e-3, 1e-3, 1.0, 1.0


@inline
def describe_finding(
    parameters: MonitorParameters,
    test: Record,
    normal: Record,
    samples: Record,
    value: float,
    difference: float,
    finding: Record,
) -> None:
    """`normal` and `samples` are the LIMITS of `test` and of the channel's single samples."""
    is_up = difference > 0
    finding.feature, finding.window, finding.hop = test.feature, test.window, test.hop
    finding.direction, finding.change = 1.0 if is_up else -1.0, OTHER_CHANGE
    if test.feature <= VARIANCE:
        finding.change = (VARIANCE_DOWN if test.feature == VARIANCE else LEVEL_DOWN) + is_up
    elif not is_seasonal(test):
        finding.direction, finding.change = 0.0, SPECTRUM if test.feature == BAND else OTHER_CHANGE
    # Severity is the ratio of an amplitude to the nearest normal one, or its inverse.
    if is_roughness(test) or (is_seasonal(test) and parameters.is_waveform):
        severity = (max(value, value - difference) / min(value, value - difference)) ** 2
    elif is_shape(test):
        gain = (value / normal.high) ** (2 if test.feature == SHAPE else 1)
        severity = max(1 + difference / normal.high, gain)
    else:
        severity = 1 + 2 * abs(difference) / (samples.high - samples.low)
    finding.severity = severity if severity < _MAX_SEVERITY else _MAX_SEVERITY
    finding.priority = finding.severity * _PRIORITIES[int(test.feature)]
    is_brief_level = test.feature <= LEVEL and test.window <= _MAX_OSCILLATION_WINDOW
    if parameters.is_waveform and (is_brief_level or (is_shape(test) and value > normal.high)):
        finding.feature, finding.direction = VARIANCE, 1.0
        finding.priority = finding.severity * _INDIRECT_PRIORITY
