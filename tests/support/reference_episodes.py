"""Slow implementations of docs/detectors.md: episodes, labels and drift compensation.

They share no code with the product. Outliers and takeovers are not modelled.
"""

import numpy as np

CLIP = 3


def mask_missing(ratios, samples, order):
    """A missing sample and the first `order` of a stream give no evidence."""
    is_counted = np.isfinite(samples) & (np.cumsum(np.isfinite(samples)) > order)
    return np.where(is_counted, ratios, np.nan)


def get_end_threshold(threshold):
    return max(min(max(10 * threshold, 30), 250), 2 * threshold)


def iterate_cusum(increments, first):
    """(index, sum, onset) for a new Page's sum from `first` on. NaN is no evidence."""
    total, onset = 0.0, first
    for t in range(first, len(increments)):
        total = max(total + np.nan_to_num(np.clip(increments[t], -CLIP, CLIP)), 0)
        onset = t + 1 if total == 0 else onset
        yield t, total, onset


def find_end(ratios, start, required_evidence, is_allowed=lambda t: True):
    """The first (index, onset) at which the sum of negated evidence exceeds what is required
    after a recovery of that length."""
    for t, total, onset in iterate_cusum(-ratios, start + 1):
        if total > required_evidence(t - onset) and is_allowed(t):
            return t, onset
    return None


def find_episodes(ratios, order, threshold, window=None, hold_off=None):
    """(event, index, onset) for one target, whose recoveries last at most a few hundred samples."""
    events, first = [], 0

    def is_window_below(t):
        return window is None or np.nansum(ratios[max(t + 1 - window, 0) : t + 1]) <= threshold

    while True:
        for start, total, onset in iterate_cusum(ratios, first):
            has_span = start + 1 - onset > order + 3
            if not is_window_below(start) if window else (total > threshold and has_span):
                events.append(("start", start, onset))
                break
        else:
            return events
        if hold_off:
            end = (start + hold_off,) * 2 if start + hold_off < len(ratios) else None
        else:
            end = find_end(ratios, start, lambda _: get_end_threshold(threshold), is_window_below)
        if end is None:
            return events
        events.append(("end", *end))
        first = end[0] + 1


def classify_interval(samples, scores, first, end, order):
    """The best of the targets' `scores` over an interval, its lead in nats, and by how many nats
    per sample an AR model fitted to the interval beats it."""
    totals = sorted((values[first:end].sum(), name) for name, values in scores.items())
    lags = np.array([[1, *samples[t - order : t]] for t in range(first, end)])
    errors = samples[first:end] - lags @ np.linalg.lstsq(lags, samples[first:end])[0]
    fitted_score = -0.5 * np.log(2 * np.pi * np.e * np.mean(errors**2))
    (runner_up, _), (best, name) = totals[-2:]
    return name, best - runner_up, fitted_score - best / (end - first)


def compensate_drift(samples, normal, time_constant):
    """One channel, brought back to the gain and level of `normal`.

    The gain is measured by the mean absolute first difference.
    """
    mean, step, deviation = normal.mean(), np.abs(np.diff(normal)).mean(), normal.std()
    fast_gain, gain, fast_level, level, output = 1.0, 1.0, 0.0, 0.0, []
    for t, value in enumerate(samples):
        output.append(mean + (value - mean - level) / gain)
        if np.isnan(value):
            continue
        if t and not np.isnan(samples[t - 1]):
            fast_gain += (abs(value - samples[t - 1]) / step - fast_gain) / time_constant
        if 1 / 1.25 < fast_gain / gain < 1.25:
            gain += (fast_gain - gain) / (4 * time_constant)
        fast_level += (value - mean - fast_level) / time_constant
        if abs(fast_level - level) < 0.6 * deviation * gain:
            level += (fast_level - level) / (4 * time_constant)
    return np.array(output)
