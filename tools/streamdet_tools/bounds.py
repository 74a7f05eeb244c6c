"""Bounds on any model's cross-entropy, in nats per sample (Fraser, section 3 and appendix A)."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import signal, special

from streamdet import Model
from streamdet.arrays import Floats, Ints
from streamdet.errors import StreamdetError
from streamdet.io.samples import find_complete, find_contiguous
from streamdet_tools.conversion import RecordingConverter
from streamdet_tools.simulation.flows import FLOWS, TRANSIENT_SAMPLES, integrate_flow
from streamdet_tools.training.corpus import (
    Corpus,
    Recordings,
    as_recordings,
    check_integer,
    find_runs,
)

_UNIT_GAUSSIAN_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)
_MIN_SEGMENT_SIZE = 16
_EPSILON = 1e-7  # Finite-difference step: the flow is linear at this scale, far above rounding.
_MIN_EIGENVALUE_RATIO = 1e-14  # Below it, a spectral matrix is singular in float64.


class Spectrum(NamedTuple):
    matrices: NDArray[np.complex128]
    """(frequencies, channels, channels), up to Nyquist. White noise gives its covariance."""
    segment_count: int


def estimate_spectrum(recordings: Recordings) -> Spectrum:
    """Return Welch's estimate, from the segments that have no missing sample."""
    corpus = Corpus(recordings)
    return _run_welch(corpus, _select_segment_size(corpus))


def linear_bound(recordings: Recordings) -> float:
    """Estimate the entropy rate of Gaussian noise with the recordings' spectrum (eq. 6).

    Parameters
    ----------
    recordings : (T,) or (T, channels) array, or a list of them

    Returns
    -------
    float
        Nats per sample, over all channels. No linear model has a lower cross-entropy.
    """
    estimate = estimate_spectrum(recordings)
    return len(estimate.matrices[0]) * _UNIT_GAUSSIAN_ENTROPY + _average_log_det(estimate) / 2


def relative_entropy(recordings: Recordings, against: Recordings) -> float:
    """Estimate the KL divergence rate between two spectra, ignoring the means (appendix A).

    Parameters
    ----------
    recordings, against : (T,) or (T, channels) array, or a list of them

    Returns
    -------
    float
        A linear detector's mean log-likelihood ratio on `recordings`, in nats per sample.
    """
    corpora = Corpus(recordings), Corpus(against)
    channels, other_channels = (corpus.channels for corpus in corpora)
    if channels != other_channels:
        raise StreamdetError(f"recordings has {channels} channel(s), against has {other_channels}")
    segment_size = min(map(_select_segment_size, corpora))
    p, q = (_run_welch(corpus, segment_size) for corpus in corpora)
    traces = np.linalg.solve(q.matrices, p.matrices).trace(axis1=1, axis2=2).real
    # The inverse of a mean of K periodograms is too large by K / (K − channels).
    trace = _average_over_frequency(traces) * (1 - channels / q.segment_count)
    log_det_ratio = _average_log_det(q) - _average_log_det(p)
    return max((trace - channels + log_det_ratio) / 2, 0.0)


def lyapunov_exponents(flow: str, count: int = 100_000) -> Floats:
    """Estimate a flow's Lyapunov exponents by the QR method.

    Parameters
    ----------
    flow : {"double-scroll", "lorenz"}
    count : int
        The orbit's length, in samples.

    Returns
    -------
    (3,) array
        Nats per sample, in descending order.
    """
    if flow not in FLOWS:
        raise StreamdetError(f"unknown flow {flow!r}; the flows are {', '.join(FLOWS)}")
    check_integer("count", count, 1)
    system = FLOWS[flow]
    points = integrate_flow(system, np.array(system.start), TRANSIENT_SAMPLES + count + 1)
    q, growth = np.eye(3), np.empty((len(points) - 1, 3))
    for t in range(len(growth)):
        perturbed = np.concatenate(
            [integrate_flow(system, points[t] + _EPSILON * v, 1) for v in q.T]
        )
        q, r = np.linalg.qr((perturbed - points[t + 1]).T / _EPSILON)
        growth[t] = r.diagonal()
    return np.sort(np.log(np.abs(growth[TRANSIENT_SAMPLES:])).mean(0))[::-1]


def ks_entropy(exponents: Floats) -> float:
    """Compute the Kolmogorov-Sinai entropy: the sum of the positive Lyapunov exponents (eq. 7).

    Parameters
    ----------
    exponents : (dimensions,) array
        The one nearest to zero is excluded: it is the exponent along the orbit, which is zero.

    Returns
    -------
    float
        In the units of `exponents`. No model has a lower cross-entropy.
    """
    return float(np.maximum(np.delete(exponents, np.abs(exponents).argmin()), 0).sum())


def cross_entropy(model: Model, recordings: Recordings) -> float:
    """Compute a model's negative mean score, over the samples that have all of their lags.

    Parameters
    ----------
    model : Model
    recordings : (T,) or (T, channels) array, or a list of them

    Returns
    -------
    float
        Nats per sample.
    """
    arrays, memory = (
        as_recordings(
            RecordingConverter(None, model.record, model.channels).convert_samples(recordings)
        ),
        model.memory,
    )
    scores = np.hstack([model.score(x)[find_contiguous(find_complete(x), memory)] for x in arrays])
    if not len(scores):
        raise StreamdetError(f"no sample follows the {memory} complete ones that the model needs")
    return -float(scores.mean())


def convert_entropy(nats: float, channels: int = 1) -> dict[str, float]:
    """Return the columns of Fraser's table 1. `sigma` is that of white noise of equal entropy."""
    with np.errstate(over="ignore"):
        perplexity, sigma = np.exp([nats, nats / channels - _UNIT_GAUSSIAN_ENTROPY]).tolist()
    return {"nats": nats, "bits": nats / math.log(2), "perplexity": perplexity, "sigma": sigma}


def _select_segment_size(corpus: Corpus) -> int:
    """Use about 4 √samples, so that more data both raise the resolution and lower the variance."""
    size, min_count = 2 ** round(math.log2(4 * corpus.count**0.5)), 8 + 4 * corpus.channels
    while size >= _MIN_SEGMENT_SIZE:
        count = len(_find_segment_starts(corpus, size))
        if count >= min_count and (count * size >= corpus.count or size == _MIN_SEGMENT_SIZE):
            return int(size)
        size //= 2
    raise StreamdetError(
        f"the recording is too short: a spectrum needs {min_count} segments of "
        f"{_MIN_SEGMENT_SIZE} consecutive complete samples, which may overlap by half"
    )


def _find_segment_starts(corpus: Corpus, size: int) -> Ints:
    runs = find_runs(corpus.complete)
    return np.concatenate([np.arange(start, end - size + 1, size // 2) for start, end in runs])


def _run_welch(corpus: Corpus, size: int) -> Spectrum:
    # The logarithm weights troughs as much as peaks, so leakage must not fill them. This window's
    # sidelobes are at −92 dB, and segments that overlap by half are almost independent.
    window = signal.get_window("blackmanharris", size)
    starts = _find_segment_starts(corpus, size)
    segments = np.lib.stride_tricks.sliding_window_view(corpus.samples, size, axis=0)[starts]
    transforms = np.fft.rfft(segments * window).T
    matrices = transforms @ transforms.conj().mT / (len(starts) * (window @ window))
    eigenvalues = np.linalg.eigvalsh(matrices)
    if (eigenvalues[:, 0] <= _MIN_EIGENVALUE_RATIO * eigenvalues[:, -1]).any():
        raise StreamdetError("the spectrum is singular: the channels are linearly dependent")
    return Spectrum(matrices * np.outer(corpus.scale, corpus.scale), len(starts))


def _average_log_det(estimate: Spectrum) -> float:
    """The bias is known, and removed, since a mean of periodograms is a complex Wishart matrix."""
    degrees_of_freedom = estimate.segment_count - np.arange(estimate.matrices.shape[1])
    bias = (special.digamma(degrees_of_freedom) - math.log(estimate.segment_count)).sum()
    return _average_over_frequency(np.linalg.slogdet(estimate.matrices).logabsdet) - float(bias)


def _average_over_frequency(values: Floats) -> float:
    return float(np.trapezoid(values) / (len(values) - 1))
