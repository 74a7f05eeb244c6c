"""Mix a clean signal into noise at a given signal-to-noise ratio.

The signal's offset is an artefact of its recorder, so it is removed; the mixture keeps the noise's.
"""

from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from streamdet.arrays import Floats
from streamdet.errors import StreamdetError
from streamdet.io.samples import as_samples

MAX_SNR_DB = 200


def check_snr(snr_db: object) -> None:
    if not isinstance(snr_db, Real) or not abs(float(snr_db)) <= MAX_SNR_DB:
        raise StreamdetError(f"the SNR must be a number within ±{MAX_SNR_DB} dB, not {snr_db!r}")


def compute_gains(
    snr_db: float, equal_power: bool, signal_variance: ArrayLike = 1, noise_variance: ArrayLike = 1
) -> tuple[float, float]:
    """Return the factors by which `mix` multiplies the signal and the noise."""
    check_snr(snr_db)
    snr, input_snr = 10 ** (snr_db / 10), np.mean(np.divide(signal_variance, noise_variance))
    noise_gain = (1 + snr) ** -0.5 if equal_power else 1.0
    return noise_gain * float(snr / input_snr) ** 0.5, noise_gain


def mix(clean: ArrayLike, noise: ArrayLike, snr_db: float, *, equal_power: bool = False) -> Floats:
    """Add a clean signal to noise.

    Parameters
    ----------
    clean, noise : (T,) or (T, channels) arrays of the same shape
    snr_db : float
        The ratio of their variances in the mixture, over the whole length, averaged over channels.
    equal_power : bool
        Scale both so that the mixture has the power of `noise` alone (Fraser, section 4).

    Returns
    -------
    array with the shape of `noise`
        NaN where either input is missing.
    """
    x, n = (np.ma.masked_invalid(as_samples(source)) for source in (clean, noise))
    if x.shape != n.shape:
        raise StreamdetError(f"clean and noise must have one shape, not {x.shape} and {n.shape}")
    signal_variances, noise_variances = (np.ma.filled(source.var(0), 0.0) for source in (x, n))
    if not (signal_variances.any() and noise_variances.all()):
        raise StreamdetError("the signal or the noise is constant, so no SNR can be set")
    signal_gain, noise_gain = compute_gains(snr_db, equal_power, signal_variances, noise_variances)
    mean = n.mean(0)
    mixed = np.ma.filled(mean + noise_gain * (n - mean) + signal_gain * (x - x.mean(0)), np.nan)
    return np.asarray(mixed[:, 0] if mixed.shape[1] == 1 and np.ndim(noise) == 1 else mixed)
