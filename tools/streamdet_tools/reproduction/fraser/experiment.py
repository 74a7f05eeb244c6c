"""The data and the models that Fraser's exhibits share (sections 2 and 3.4)."""

import streamdet_tools as tools
from streamdet import Model
from streamdet_tools import bounds
from streamdet_tools.simulation.simulators import simulate, simulate_matched_noise

FLOW_NAME = "double-scroll"


class Experiment:
    """`test_signal`, `test_noise` and `null_noise` are held out from training."""

    def __init__(self, quick: bool) -> None:
        count = 100_000 if quick else 1_000_000
        self.quick = quick
        self.signal = simulate(FLOW_NAME, count, seed=1)
        self.noise = simulate_matched_noise(self.signal, count, seed=2)
        self.test_signal = simulate(FLOW_NAME, count, seed=3)
        self.test_noise = simulate_matched_noise(self.signal, count, seed=4)
        self.null_noise = simulate_matched_noise(self.signal, count, seed=5)
        """Independent noise for the trials without a signal."""

        self.training = self.signal[: 5000 if quick else 25_000]
        self.hfhmm = tools.fit(self.training, "hfhmm", states=8 if quick else 30, order=5)
        self.background = tools.fit(self.noise, "ar", order=10)
        self.linear_bound = bounds.linear_bound(self.signal)
        self.ks_bound = bounds.ks_entropy(bounds.lyapunov_exponents(FLOW_NAME, count // 10))

    def compose_model(self, snr_db: float) -> Model:
        """Return the model of the signal in noise, composed as in Appendix B."""
        return tools.compose(self.hfhmm, self.background, snr_db=snr_db, equal_power=True, order=10)
