"""A bank of models of one condition, at several signal-to-noise ratios.

>>> from streamdet import AR
>>> rungs = {snr: AR(intercept=0, coefficients=[], variance=1 + 10 ** (snr / 10)) for snr in (0, 9)}
>>> Ladder(rungs).likeliest(rungs[9].sample(200, seed=0))
9.0
"""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamdet.arrays import Floats, Ints
from streamdet.errors import StreamdetError
from streamdet.io.parts import nest, unnest
from streamdet.io.samples import SINGLE_ROW, make_single_offsets
from streamdet.kernels.hmm.switching import SWITCH_PROBABILITY, mix_scores
from streamdet.kernels.jit.call_graph import call, traceable
from streamdet.models.contract import Model, get_model_class
from streamdet.models.mixture import Mixture, build_mixture

MAX_RUNGS = 64


class Ladder(Model):
    """A switching mixture of models, whose active model is redrawn once per 10,000 samples.

    A detector tests each model separately, and its events report the SNR of the most likely one.

    Parameters
    ----------
    rungs : mapping of float or None to Model
        The model for each SNR in dB. The key None is the condition as it was recorded.
    """

    kind = "ladder"

    def __init__(self, rungs: Mapping[float | None, Model]) -> None:
        super().__init__()
        models = list(rungs.values())
        if not 1 <= len(models) <= MAX_RUNGS:
            raise StreamdetError(f"a ladder has 1 to {MAX_RUNGS} rungs, not {len(models)}")
        if not all(isinstance(model, Model) and model.kind != self.kind for model in models):
            raise StreamdetError("each rung must be a model, and not a ladder")
        if len({(model.channels, model.given) for model in models}) > 1:
            raise StreamdetError("the rungs differ in their channels")
        self.rungs = {None if snr is None else float(snr): model for snr, model in rungs.items()}
        if not np.isfinite([snr or 0 for snr in self.rungs]).all():
            raise StreamdetError("each rung's SNR must be finite, or None")
        self.channels, self.given = models[0].channels, models[0].given
        self.memory = max(model.memory for model in models)
        self.settling = max(model.settling for model in models)
        # A stream's row is split into equal slots: one per rung, and one for their weights.
        self._slot_count = len(models) + 1
        self._slot_size = max(self._slot_count, *(model.state_size for model in models))
        self.state_size = self._slot_count * self._slot_size

    def __repr__(self) -> str:
        return f"Ladder({self.rungs})"

    def likeliest(self, samples: ArrayLike) -> float | None:
        """Find the rung with the highest likelihood.

        Parameters
        ----------
        samples : array_like, (T,) or (T, channels)

        Returns
        -------
        float or None
            The rung's key in `rungs`.
        """
        return max(
            self.rungs, key=lambda snr: self.rungs[snr].score(samples)[self.settling :].sum()
        )

    @traceable
    def advance(
        self, table: Floats, rows: Ints, offsets: Ints, samples: Floats, scores: Floats
    ) -> None:
        slots, first_slots = table.reshape(-1, self._slot_size), rows * self._slot_count
        logs = np.empty((len(self.rungs), len(samples)))
        for index, model in enumerate(self.rungs.values()):
            call(model.advance, slots, first_slots + index, offsets, samples, logs[index])
        call(mix_scores, slots, first_slots + len(self.rungs), offsets, samples, logs, scores)

    def _read_state(self, state: Floats) -> tuple[Floats, list[tuple[Model, Floats]]]:
        """The rungs' probabilities, and each rung's model and state."""
        *slots, mixture_state = state.reshape(self._slot_count, self._slot_size)
        pairs = zip(self.rungs.values(), slots, strict=True)
        weights = mixture_state[: len(slots)] + 1 / len(slots)
        return weights, [(model, slot[: model.state_size]) for model, slot in pairs]

    def forecast(self, state: Floats, sample: Floats) -> Mixture:
        weights, rungs = self._read_state(state)
        parts = [model.forecast(slot, sample) for model, slot in rungs]
        counts = [len(part[0]) for part in parts]
        inner_weights, means, covariances = map(np.concatenate, zip(*parts, strict=True))
        return build_mixture(np.repeat(weights, counts) * inner_weights, means, covariances)

    def draw(self, state: Floats, samples: Floats, generator: np.random.Generator) -> None:
        table = state[None].copy()
        weights, rungs = self._read_state(table[0])
        model, slot = rungs[generator.choice(len(rungs), p=weights / weights.sum())]
        while len(samples):
            run, samples = np.split(samples, [generator.geometric(SWITCH_PROBABILITY)])
            model.draw(slot, run, generator)
            if len(samples):
                self.advance(table, SINGLE_ROW, make_single_offsets(run), run, np.empty(len(run)))
                model, slot = rungs[generator.integers(len(rungs))]

    def arrays(self) -> dict[str, NDArray[Any]]:
        models = self.rungs.values()
        arrays = {"snr_db": np.array(list(self.rungs), float)}
        arrays["kinds"] = np.array([model.kind for model in models])
        for index, model in enumerate(models):
            arrays |= nest(str(index), model.arrays())
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        if cls.kind in arrays["kinds"] or len(arrays["kinds"]) > MAX_RUNGS:
            raise StreamdetError(f"a ladder holds at most {MAX_RUNGS} rungs, and no other ladder")
        levels, kinds = arrays["snr_db"], arrays["kinds"]
        if not levels.shape == kinds.shape == np.unique(levels).shape:
            raise StreamdetError("each rung of a ladder needs a kind, and an SNR of its own")
        rungs = {}
        for index, (snr, kind) in enumerate(zip(levels, kinds, strict=True)):
            model = get_model_class(str(kind)).from_arrays(unnest(str(index), arrays))
            rungs[None if np.isnan(snr) else float(snr)] = model
        return cls(rungs)
