"""Open-set classification: which targets an episode may be, and whether it is typical of none.

The mean score cannot tell, since some wrong target at some SNR always has the right level. So the
targets are compared with a predictor that is fitted to the episode itself. Only the right target
scores about as well. Tests that have signatures are scored by those, whatever the episode's gain.
"""

from typing import NamedTuple

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.kernels.episodes.signatures import Signatures, score_signature
from streamdet.kernels.jit.decorators import inline, kernel
from streamdet.kernels.linear import online_regression
from streamdet.kernels.preprocessing.validity import is_incomplete

UNDECIDED, KNOWN, UNKNOWN, PROVISIONAL = range(4)
_MARGIN = 0.1  # nats per sample and channel by which every target must lose
_MAX_LOSS = 3.0  # nats per sample and channel that one comparison counts against a signature
_EXCLUSION_THRESHOLD = 5.0  # nats of shape evidence, beyond its tolerance, that rule out a test


class ClassifierParameters(NamedTuple):
    """The state is each test's summed score, and then the sums of the online regression.

    With signatures, each test's exclusion CUSUM and the episode's novelty follow.
    """

    length: int  # samples in each comparison; zero if episodes are not classified
    order: int
    channels: Ints
    provisional_interval: int  # samples between checks of the label within a comparison, or zero
    signatures: Signatures


def get_state_size(parameters: ClassifierParameters, test_count: int) -> int:
    size = test_count + online_regression.get_state_size(parameters.order, len(parameters.channels))
    signature_count = len(parameters.signatures.margins)
    return (size + signature_count + (signature_count > 0)) * (parameters.length > 0)


@inline
def has_signatures(parameters: ClassifierParameters) -> bool:
    return len(parameters.signatures.margins) > 0


@inline
def _locate_exclusions(parameters: ClassifierParameters, state: Floats) -> int:
    return len(state) - len(parameters.signatures.margins) - has_signatures(parameters)


@inline
def is_excluded(parameters: ClassifierParameters, state: Floats, k: int) -> bool:
    """Whether other tests' signatures have fitted the episode clearly better than that of `k`."""
    column = _locate_exclusions(parameters, state) + k
    return has_signatures(parameters) and state[column] > _EXCLUSION_THRESHOLD


@inline
def is_mostly_known(state: Floats) -> bool:
    """Whether the signatures have been within their margins, on average over the episode."""
    return bool(state[len(state) - 1] < 0)


@inline
def update_open_set_test(
    parameters: ClassifierParameters,
    state: Floats,
    is_counted: bool,
    is_recovering: bool,
    sample: Floats,
    fits: Floats,
    t: int,
) -> int:
    """Take one sample of an episode. At the end of each comparison, decide and begin again."""
    length, order, channels, provisional_interval, _ = parameters
    sums = state[len(fits) :]
    if not is_counted:
        online_regression.clear_window(sums)
    if not (is_counted and online_regression.add_sample(sums, order, sample, channels)):
        return UNDECIDED
    best, count = -np.inf, int(online_regression.get_window_count(sums))
    for k in range(len(fits)):
        state[k] += fits[k, t]
        best = max(best, state[k])
    if count < length:
        is_due = provisional_interval > 0 and count % provisional_interval == 0
        return PROVISIONAL if is_due and not is_recovering else UNDECIDED
    status = UNDECIDED  # a comparison that the end of the episode has cut into says nothing
    if not is_recovering:
        reference = online_regression.factorise_sums(sums, order, len(channels))
        if has_signatures(parameters):
            is_unknown = _compare_signatures(parameters, state, sums, reference)
        else:
            is_unknown = reference - best / length > _MARGIN * len(channels)
        status = UNKNOWN if is_unknown else KNOWN
    reset_open_set_test(state[: _locate_exclusions(parameters, state)])
    return status


@inline
def _compare_signatures(
    parameters: ClassifierParameters, state: Floats, factorised_sums: Floats, reference: float
) -> bool:
    """Update the exclusions and the novelty. True if every signature is outside its margin."""
    signatures, max_loss = parameters.signatures, _MAX_LOSS * len(parameters.channels)
    exclusions = state[_locate_exclusions(parameters, state) : len(state) - 1]
    best, excess, lowest = -np.inf, max_loss, np.inf
    for k in range(len(exclusions)):
        state[k] = score_signature(signatures, k, factorised_sums)
        best, excess = (
            max(best, state[k]),
            min(excess, reference - state[k] - signatures.margins[k]),
        )
    for k in range(len(exclusions)):
        loss = best - state[k] if best - state[k] < max_loss else max_loss
        exclusions[k] += parameters.length * (loss - signatures.tolerances[k])
        lowest = min(lowest, exclusions[k])
    for k in range(len(exclusions)):  # relative to the lowest, so that some test is always left
        exclusions[k] = max(exclusions[k] - max(lowest, 0.0), 0.0)
    state[len(state) - 1] += max(excess, -max_loss)
    return excess > 0


@inline
def reset_open_set_test(state: Floats) -> None:
    for k in range(len(state)):
        state[k] = 0.0


@kernel
def measure_losses(
    parameters: ClassifierParameters, sums: Floats, samples: Floats, losses: Floats
) -> int:
    """Fill a row of `losses` for each comparison in `samples`, and return their number.

    A loss is the nats per sample by which a signature scores below the interval's own predictor.
    """
    order, channels, count = parameters.order, parameters.channels, 0
    for t in range(len(samples)):
        if is_incomplete(samples, t):
            online_regression.clear_window(sums)
            continue
        online_regression.add_sample(sums, order, samples[t], channels)
        if online_regression.get_window_count(sums) == parameters.length:
            reference = online_regression.factorise_sums(sums, order, len(channels))
            for k in range(losses.shape[1]):
                losses[count, k] = reference - score_signature(parameters.signatures, k, sums)
            reset_open_set_test(sums)
            count += 1
    return count
