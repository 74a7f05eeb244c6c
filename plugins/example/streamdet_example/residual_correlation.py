"""The lag-1 product of each channel's residuals. Its mean is their autocorrelation.

A change of spectrum at equal variance moves it, and may move no built-in feature.
"""

import numpy as np

from streamdet.plugin import Feature, FeatureInputs, Floats, Model

_MAX_RESIDUAL = 4.0  # standard deviations, so that an outlier gives bounded evidence


class ResidualCorrelation(Feature):
    name = "residual-correlation"
    shifts = (1 / 2, 1 / 4)  # a correlation is at most 1, so the default of 2 is out of range

    def __init__(self, background: Model) -> None:
        super().__init__(background)
        self.state_size = len(self.channels)  # each channel's previous residual

    def advance(self, table: Floats, inputs: FeatureInputs, values: Floats) -> None:
        residuals = inputs.residuals.T[self.channels].clip(-_MAX_RESIDUAL, _MAX_RESIDUAL)
        residuals[~inputs.is_valid[self.channels]] = np.nan
        offsets = inputs.batch.offsets
        for row, first, end in zip(inputs.batch.rows, offsets, offsets[1:], strict=False):
            series = np.column_stack([table[row], residuals[:, first:end]])
            values[:, first:end] = series[:, :-1] * series[:, 1:]
            table[row] = series[:, -1]
