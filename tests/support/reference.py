"""Slow, simple float64 reference implementations of the kernels, independent of streamdet."""

import itertools

import numpy as np
from scipy.linalg import solve_discrete_lyapunov, solve_triangular
from scipy.special import softmax
from scipy.stats import multivariate_normal

LONG_GAP = 1024
logsumexp = np.logaddexp.reduce  # SciPy's has far more overhead per call


def score_standard_normal(z):
    return -0.5 * (z**2 + np.log(2 * np.pi))


def score_normals(sample, means, covariances):
    """Each normal's log density of the present channels, with residuals clamped at 1e9 σ."""
    present = np.isfinite(sample)
    factors = np.linalg.cholesky(covariances[:, present][:, :, present])
    z = np.linalg.solve(factors, (sample - means)[:, present, None])[..., 0]
    deviations = np.diagonal(factors, axis1=1, axis2=2)
    return (score_standard_normal(np.clip(z, -1e9, 1e9)) - np.log(deviations)).sum(1)


def get_regression_arrays(model):
    states, channels = model.states, model.channels
    return (
        model.intercepts.reshape(states, channels),
        model.coefficients.reshape(states, channels, model.order * channels),
        model.variances.reshape(states, channels, channels),
    )


def update_shared_gaussian(model, lags, covariance, sample, predicted):
    """Each state's score by a dense Kalman filter on (sample, lags), and the merged posterior."""
    intercepts, coefficients, noises = get_regression_arrays(model)
    channels, size = model.channels, len(lags)
    maps = np.concatenate([coefficients, np.tile(np.eye(size), (model.states, 1, 1))], axis=1)
    means, covariances = maps @ lags, maps @ covariance @ maps.mT
    means[:, :channels] += intercepts
    covariances[:, :channels, :channels] += noises
    logs = score_normals(sample, means[:, :channels], covariances[:, :channels, :channels])
    present = np.flatnonzero(np.isfinite(sample))
    gains = np.linalg.solve(covariances[:, present][:, :, present], covariances[:, present]).mT
    means += (gains @ (sample[present] - means[:, present])[..., None])[..., 0]
    covariances -= gains @ covariances[:, present]
    means[:, present], covariances[:, present], covariances[..., present] = sample[present], 0, 0
    weights = softmax(predicted + logs)
    deviations = (means - means[0]) - weights @ (means - means[0])
    merged = np.tensordot(weights, covariances + deviations[..., None] * deviations[:, None], 1)
    return logs, (means[0] - deviations[0])[:size], merged[:size, :size]


def score_hfhmm(model, x):
    x = np.asarray(x, float).reshape(len(x), -1)
    log_transitions = np.log((1 - model.leak) * model.transitions + model.leak / model.states)
    scores, lags, gap = np.zeros(len(x)), None, 0
    for t, sample in enumerate(x):
        gap = 0 if np.isfinite(sample).any() else gap + 1
        if gap >= LONG_GAP or (gap and lags is None):
            lags = None
            continue
        if lags is None:
            lags = np.tile(sample, model.order)
            covariance = np.zeros((len(lags), len(lags)))
            with np.errstate(divide="ignore"):
                predicted = np.log(model.initial)
        logs, lags, covariance = update_shared_gaussian(model, lags, covariance, sample, predicted)
        joint = predicted + (logs - logs.max())
        scores[t] = logsumexp(joint) + logs.max()
        predicted = logsumexp((joint - logsumexp(joint))[:, None] + log_transitions, axis=0)
    return scores


def enumerate_paths(initial, transitions, log_emissions):
    """p(path, samples) for every path of states."""
    length, states = log_emissions.shape
    return {
        path: initial[path[0]]
        * np.prod([transitions[a, b] for a, b in itertools.pairwise(path)])
        * np.exp(log_emissions[np.arange(length), path].sum())
        for path in itertools.product(range(states), repeat=length)
    }


def score_ar_jointly(model, x):
    """The log density of the present values under the joint Gaussian of the stationary process."""
    x = np.asarray(x, float).reshape(len(x), -1)
    length, channels = x.shape
    size = max(model.order, length) * channels
    companion = np.eye(size, k=-channels)
    companion[:channels, : model.order * channels] = model.coefficients
    noise, intercept = np.zeros((size, size)), np.zeros(size)
    noise[:channels, :channels], intercept[:channels] = model.variance, model.intercept
    covariance = solve_discrete_lyapunov(companion, noise)[: x.size, : x.size]
    mean = np.linalg.solve(np.eye(size) - companion, intercept)[: x.size]
    present = np.isfinite(values := x[::-1].ravel())
    return multivariate_normal(mean[present], covariance[present][:, present]).logpdf(
        values[present]
    )


def compute_window_sums(ratios, window):
    return np.array([ratios[max(0, t + 1 - window) : t + 1].sum() for t in range(len(ratios))])


def compute_cusum(increments):
    return np.array(
        list(itertools.accumulate(increments, lambda s, x: max(s + x, 0), initial=0))[1:]
    )


def compute_kde_logs(examples, coordinates, outputs):
    """Each example's log gate and log joint density. NaN is marginalised."""
    weights, centres, widths, means, slopes, deviations = examples
    present = np.isfinite(coordinates)
    kernels = score_standard_normal((coordinates - centres) / widths) - np.log(widths)
    gates = weights + kernels[:, present].sum(1)
    means = means + np.einsum(
        "ncd,nd->nc", slopes[..., present], (coordinates - centres)[:, present]
    )
    deviations = np.sqrt(deviations**2 + ((slopes * widths[:, None])[..., ~present] ** 2).sum(2))
    z = np.clip((outputs - means) / deviations, -1e9, 1e9)
    logs = score_standard_normal(z) - np.log(deviations)
    return gates, gates + logs[:, np.isfinite(outputs)].sum(1), means


def score_kde(model, x):
    """Only the last sample may lack a scored channel."""
    x = (np.asarray(x, float).reshape(len(x), -1) - model.mean) / model.scale
    scored, scores, past = model.scored, np.zeros(len(x)), None
    for t, sample in enumerate(x):
        imputed = np.nan_to_num(sample)
        past = np.tile(imputed, (model.history, 1)) if past is None else past
        values = np.append(past, imputed)
        for layer in model.layers:
            values = np.tanh(layer @ np.append(values, 1))
        if np.isnan(sample[[c for c in model.given if c not in model.appended]]).any():
            values = values * np.nan
        values = np.append(values, np.clip(sample[list(model.appended)], -50, 50))
        if model.duration:
            values = np.append(values, min(t / model.duration, 50))
        base = past[-1, scored] * model.difference
        gates, joints, _ = compute_kde_logs(model.examples, values, sample[scored] - base)
        present = np.isfinite(sample[scored])
        scores[t] = (
            logsumexp(joints) - logsumexp(gates) - np.log(model.scale[scored][present]).sum()
        )
        past = np.vstack([past[1:], imputed])
    return scores


def score_kde_leave_out(examples, points, excluded):
    size, scores = examples[1].shape[1], []
    for point, (start, end) in zip(points, excluded, strict=True):
        logs = compute_kde_logs(examples, point[:size], point[size:])[:2]
        gates, joints = (np.delete(part, slice(start, end)) for part in logs)
        scores.append(logsumexp(joints) - logsumexp(gates))
    return np.array(scores)


def estimate_derivative(function, values, direction, step=1e-5):
    """Central differences, for a function of a list of arrays."""
    high, low = (
        function([value + sign * step * d for value, d in zip(values, direction, strict=True)])
        for sign in (1, -1)
    )
    return (high - low) / (2 * step)


def score_whitened(model, x):
    """Each sample is standardised by its conditional under the whitener's joint Gaussian."""
    whitener = model.whitener
    size = max(whitener.order, len(x))
    companion, noise = np.eye(size, k=-1), np.zeros((size, size))
    companion[0, : whitener.order], noise[0, 0] = whitener.coefficients, whitener.variance
    factor = np.linalg.cholesky(solve_discrete_lyapunov(companion, noise)[: len(x), : len(x)])
    mean = whitener.intercept / (1 - whitener.coefficients.sum())
    innovations = solve_triangular(factor, x - mean, lower=True)
    return score_hfhmm(model.inner, innovations) - np.log(np.diag(factor))


def score_switching(model_scores, switch):
    """`model_scores` is (models, samples)."""
    weights, scores = np.full(len(model_scores), 1 / len(model_scores)), []
    for logs in model_scores.T:
        scores.append(logsumexp(logs + np.log(weights)))
        weights = (1 - switch) * softmax(np.log(weights) + logs) + switch / len(model_scores)
    return np.array(scores)


def compute_robust_cusum(increments, outlier_indices, window):
    """The minimum of Page's CUSUM when at most one window that starts at an outlier is omitted."""
    sums = [compute_cusum(increments)]
    for start in outlier_indices:
        masked = increments.copy()
        masked[start : start + window] = 0
        sums.append(compute_cusum(masked))
    return np.min(sums, axis=0)


def compute_min_path_cost(samples, means, costs, initial_state):
    """Viterbi's algorithm over every state. `costs` is (from, to), and infinite where forbidden."""
    totals = np.where(np.arange(len(means)) == initial_state, 0.0, np.inf)
    for sample in samples:
        totals = (totals[:, None] + costs).min(0) + (sample - means) ** 2
    return totals.min()
