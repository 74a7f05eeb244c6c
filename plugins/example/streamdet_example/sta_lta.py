"""The seismologist's trigger: a short-term average of the energy over a long-term one."""

from typing import Annotated

import msgspec
import numba
import numpy as np

from streamdet.plugin import Floats, Options, StatisticRule

_COUNT, _SHORT, _LONG, _MEANS = range(4)  # a stream's state; there is a mean for each channel
_MAX_SAMPLE = 1e150  # so that squares stay finite

_SampleCount = Annotated[int, msgspec.Meta(ge=1, le=2**52)]


class StaLtaOptions(Options, frozen=True):
    short: _SampleCount = 50
    long: _SampleCount = 1000
    off: Annotated[float, msgspec.Meta(gt=0)] = 1.5
    """The ratio below which an episode gathers evidence for its end."""
    centre: bool = True
    """Whether to subtract a running mean, so that an offset changes nothing."""

    def __post_init__(self) -> None:
        if self.short >= self.long:
            raise ValueError("short must be less than long")


class StaLta(StatisticRule):
    name = "sta-lta"
    options_type = StaLtaOptions

    def prepare(self) -> None:
        self.state_size = _MEANS + self.background.channels
        self.quiet_level = self.options.off

    def measure(self, state: Floats, samples: Floats, scores: Floats) -> Floats:
        lengths = self.options.short, self.options.long
        return np.asarray(_compute_ratios(state, samples, *lengths, self.options.centre))


@numba.njit(nogil=True)  # type: ignore[untyped-decorator]
def _compute_ratios(state: Floats, samples: Floats, short: int, long: int, centre: bool) -> Floats:
    ratios = np.empty(len(samples))
    for t in range(len(samples)):
        ratios[t], is_missing = np.nan, False
        for value in samples[t]:
            is_missing |= not np.isfinite(value)
        if is_missing:
            continue
        state[_COUNT] += 1
        energy = 0.0
        for channel in range(samples.shape[1]):
            value, mean = min(max(samples[t, channel], -_MAX_SAMPLE), _MAX_SAMPLE), _MEANS + channel
            if centre:
                state[mean] += (value - state[mean]) / min(state[_COUNT], long)
            energy += (value - state[mean]) ** 2
        # Plain means at first: averages that rose from zero would inflate the early ratios.
        state[_SHORT] += (energy - state[_SHORT]) / min(state[_COUNT], short)
        state[_LONG] += (energy - state[_LONG]) / min(state[_COUNT], long)
        if state[_COUNT] > long:
            ratios[t] = state[_SHORT] / state[_LONG] if state[_LONG] > 0 else 0.0
    return ratios
