"""A Markov-switching mixture of models.

A state row holds each model's probability minus 1 / count, and then the trailer.
"""

import math

from streamdet.arrays import Floats, Ints
from streamdet.kernels.jit.decorators import kernel
from streamdet.kernels.jit.records import define_record, view_records
from streamdet.kernels.preprocessing.validity import LONG_GAP, extend_run, is_missing

SWITCH_PROBABILITY = 1e-4  # per sample, that the model is redrawn uniformly
_TRAILER = define_record("gap_length")


@kernel
def mix_scores(
    table: Floats, rows: Ints, offsets: Ints, samples: Floats, logs: Floats, scores: Floats
) -> None:
    """Fill `scores` from the models' log densities, `logs`, of shape (models, samples)."""
    count = len(logs)
    for segment in range(len(rows)):
        state = table[rows[segment]]
        trailer = view_records(state[count:], _TRAILER)[0]
        for t in range(offsets[segment], offsets[segment + 1]):
            max_log, evidence = logs[0, t], 0.0
            for model in range(count):
                max_log = max(max_log, logs[model, t])
            for model in range(count):
                state[model] = (state[model] + 1 / count) * math.exp(logs[model, t] - max_log)
                evidence += state[model]
            missing = is_missing(samples[t])
            trailer.gap_length = extend_run(trailer.gap_length, missing, LONG_GAP)
            decay = (1 - SWITCH_PROBABILITY) * (trailer.gap_length < LONG_GAP)
            for model in range(count):
                state[model] = decay * (state[model] / evidence - 1 / count)
            scores[t] = 0.0 if missing else max_log + math.log(evidence)
