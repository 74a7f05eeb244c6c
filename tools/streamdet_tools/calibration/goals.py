"""What a threshold is to achieve: a false-alarm interval, the least expected cost, or as given."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from streamdet.detection.self_starting import get_default_interval
from streamdet.errors import StreamdetError
from streamdet.models.regressions import validate_array
from streamdet_tools.durations import Duration, parse_duration


def compute_bayes_threshold(costs: ArrayLike, prior: float) -> float:
    """log η of Fraser's equation 1, for a target that is present with probability `prior`.

    `costs` is (false alarm, miss), or a matrix of the cost of choosing [i] when [j] is true.
    """
    matrix = validate_array("costs", costs, 1e300)
    if matrix.shape not in ((2,), (2, 2)):
        raise StreamdetError("costs are (false alarm, miss), or a 2 × 2 matrix")
    excess_costs = (
        matrix
        if matrix.ndim == 1
        else np.array([matrix[1, 0] - matrix[0, 0], matrix[0, 1] - matrix[1, 1]])
    )
    if excess_costs.min() <= 0:
        raise StreamdetError("each wrong decision must cost more than the right one")
    if not 0 < prior < 1:
        raise StreamdetError(f"the prior must lie between 0 and 1, not {prior}")
    return (
        math.log(excess_costs[0]) - math.log(excess_costs[1]) + math.log1p(-prior) - math.log(prior)
    )


class ThresholdGoal(NamedTuple):
    """Exactly one of `interval`, in samples, and `threshold` is None."""

    interval: float | None
    threshold: float | None
    record: dict[str, Any]
    is_default: bool = False

    @classmethod
    def from_options(
        cls,
        false_alarm_every: Duration | None,
        costs: ArrayLike | None,
        prior: float | None,
        threshold: float | None,
        rate: float | None,
    ) -> Self:
        if sum(option is not None for option in (false_alarm_every, costs, threshold)) > 1:
            raise StreamdetError("give one of a false-alarm interval, costs, or a threshold")
        if costs is not None and prior is not None:
            record = {"costs": np.asarray(costs).tolist(), "prior": prior}
            return cls(None, compute_bayes_threshold(costs, prior), record)
        if costs is not None or prior is not None:
            raise StreamdetError("costs and a prior go together")
        if threshold is not None:
            return cls(None, threshold, {"threshold": threshold})
        requested = get_default_interval(rate) if false_alarm_every is None else false_alarm_every
        if (interval := parse_duration(requested, rate, "false-alarm interval")) < 2:
            raise StreamdetError(
                f"the false-alarm interval must be 2 samples or more, not {requested}"
            )
        return cls(interval, None, {"false_alarm_every": interval}, false_alarm_every is None)
