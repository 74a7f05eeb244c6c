"""The contract of a plugin that fits models to recordings."""

from abc import ABC, abstractmethod

from streamdet.arrays import Floats
from streamdet.models.contract import Model
from streamdet.registry import Registry


class Trainer(ABC):
    """Fits a model for `fit(recordings, kind=NAME, **options)`, and so for `learn` and `train`.

    NAME is the entry point's name in the group `streamdet.trainers`. Each call of `fit` creates a
    new instance, with `options` as the constructor's keyword arguments; options that are None are
    omitted. Raise `StreamdetError` for an invalid option or unusable recordings. `learn` may run
    several instances in parallel threads.
    """

    @abstractmethod
    def fit(self, recordings: list[Floats], seed: int) -> Model:
        """Fit one model to all of the recordings.

        Parameters
        ----------
        recordings : list of (T, channels) arrays
            Independent recordings with the same channels, which must not be modified. A value
            that is not finite is missing.
        seed : int
            The same recordings, options and seed must give the same model.

        Returns
        -------
        Model
            A model with the recordings' channel count. Its saved file opens only if its `kind`
            is built in or registered in `streamdet.models`.
        """


TRAINERS: Registry[Trainer] = Registry("streamdet.trainers", Trainer)
