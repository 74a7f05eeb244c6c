"""Keep a burst of arbitrary values, such as error codes, out of what a warm-up learns.

The gate rejects a sample that is far from the last accepted one, in units of the RMS step. It has
no scale at first, so it accepts a stream's first samples and then checks them against two probes,
which are too far apart for one burst to reach both. Rejections and restarts are limited, so a
signal whose bursts recur is learned with them.
"""

from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.jit.records import Record, define_record
from streamdet.kernels.preprocessing.validity import MAX_BURST_LENGTH

BURST_GATE = define_record(
    *("sample_count", "previous", "rejected_count", "restart_count"),
    *("squares", "first_probe_squares", "last_probe_squares"),  # sums of squared steps
)
ACCEPT, REJECT, RESTART = range(3)

_PROBE_LENGTH = 32
CHECK_LENGTH = 2 * _PROBE_LENGTH + MAX_BURST_LENGTH + 2  # a burst has a step on either side
_MAX_PROBE_RATIO = 4.0  # of the first samples' RMS step to that of the quieter probe
_MAX_RESTARTS = 2  # a burst that spans the end of one check also fails the next
_OUTLIER_STEP, _GROSS_STEP = 8.0, 1000.0  # in RMS steps
_MAX_REJECTIONS = MAX_BURST_LENGTH + 28  # the rest are for a signal's own heavy tails
_MAX_GROSS_FRACTION = 1 / 4  # further rejections of gross steps, per accepted sample


@inline
def screen_sample(gate: Record, value: float) -> int:
    """ACCEPT or REJECT a finite `value`, or RESTART: discard it and all that was accepted."""
    count = gate.sample_count
    square = (value - gate.previous) ** 2 if count else 0.0
    if count >= CHECK_LENGTH and gate.squares > 0:
        ratio = square / (gate.squares / count)
        limit = _MAX_REJECTIONS + _MAX_GROSS_FRACTION * count * (ratio > _GROSS_STEP**2)
        if ratio > _OUTLIER_STEP**2 and gate.rejected_count < limit:
            gate.rejected_count += 1
            return REJECT
    gate.sample_count, gate.previous = count + 1, value
    gate.squares = min(gate.squares + square, 1e305)
    if count < _PROBE_LENGTH:
        gate.first_probe_squares += square
    elif CHECK_LENGTH - _PROBE_LENGTH <= count < CHECK_LENGTH:
        gate.last_probe_squares += square
    if count + 1 == CHECK_LENGTH and gate.restart_count < _MAX_RESTARTS and _has_burst(gate):
        gate.restart_count += 1
        gate.sample_count = gate.squares = gate.first_probe_squares = gate.last_probe_squares = 0.0
        return RESTART
    return ACCEPT


@inline
def _has_burst(gate: Record) -> bool:
    """A constant probe says nothing of the scale."""
    first, last = gate.first_probe_squares, gate.last_probe_squares
    quieter = min(first, last) or max(first, last)
    return bool(gate.squares / CHECK_LENGTH > _MAX_PROBE_RATIO**2 * quieter / _PROBE_LENGTH)
