"""Ihler's chapter 4: set A of the Santa Fe competition (Weigend and Gershenfeld, 1994)."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal import find_peaks

from streamdet.arrays import Floats
from streamdet.errors import StreamdetError
from streamdet.models import KDE, Model
from streamdet_tools import recordings
from streamdet_tools.reproduction import kde_inspection
from streamdet_tools.reproduction.exhibits import Exhibit
from streamdet_tools.training.fitting import fit

TRAINING_LENGTH = 1000
"""The length of the competition's training set. The remaining samples are the continuation."""
_HISTORY = 25
_WINDOW = 16  # Samples in about two oscillations.
_SAMPLED_MODELS = (3, "variable"), (3, "global"), (2, "variable"), (5, "variable")
_COLLAPSE_CLAIMS = {(3, "variable"): "yes", (2, "variable"): "no"}  # From the thesis.

type Models = dict[tuple[int, str], list[KDE]]  # By statistic count and bandwidth, then by seed.


def read_laser(data_directory: Path) -> Floats:
    path = data_directory / "laser" / "laser.txt"
    samples = recordings.read(path).samples[:, 0]
    if len(samples) < (min_length := 2 * TRAINING_LENGTH):
        raise StreamdetError(f"{path} has {len(samples)} samples; expected at least {min_length}")
    return samples


def build_exhibits(samples: Floats, quick: bool) -> Iterator[Exhibit]:
    training = samples[: 250 if quick else TRAINING_LENGTH]
    configurations = [(count, "variable") for count in ((1, 3) if quick else range(1, 6))]
    fit_kde = partial(kde_inspection.fit_kde, training, history=_HISTORY)
    seeds = range(1 if quick else 3)
    models = {
        (count, bandwidth): [fit_kde(statistics=count, bandwidth=bandwidth, seed=s) for s in seeds]
        for count, bandwidth in [*configurations, (3, "global")]
    }
    ar_model = fit(training, "ar", order=_HISTORY)
    yield _build_statistics_exhibit(models, ar_model, samples)
    yield _build_paths_exhibit(models, ar_model, samples, quick)
    yield _build_densities_exhibit(models[3, "variable"][0], samples)


def count_collapses(path: Floats) -> int:
    """Count the drops in peak-to-peak amplitude to below a third of the previous window's."""
    amplitudes = np.ptp(sliding_window_view(path, _WINDOW), axis=1) + 1  # Avoid division by zero.
    return len(find_peaks(amplitudes[:-_WINDOW] / amplitudes[_WINDOW:], 3, distance=3 * _WINDOW)[0])


def _build_statistics_exhibit(models: Models, ar_model: Model, samples: Floats) -> Exhibit:
    figure, axes = kde_inspection.create_panels((2, 3), 5.4)
    title = "Figures 4.2, 4.3 and 4.6: laser statistics, and the continuation's nats a sample"
    exhibit = Exhibit("ihler-laser-statistics", title, [], figure)
    weights = kde_inspection.get_normalized_weights(models[3, "variable"][0])
    for index, row in enumerate(weights):
        axes[0, index].bar(np.arange(1, _HISTORY + 1), row)
        axes[0, index].set(title=f"4.2: weights of statistic {index + 1}", xlabel="delay")
    entropy_panel, *cumulative_panels = axes[1]
    models_by_name: dict[str, list[Model]] = {f"AR({_HISTORY})": [ar_model]}
    for (count, bandwidth), seed_models in models.items():
        models_by_name[_format_name(count, bandwidth)] = [*seed_models]
    scores = {
        name: np.array([model.score(samples)[TRAINING_LENGTH:] for model in seed_models])
        for name, seed_models in models_by_name.items()
    }
    for name, seed_scores in scores.items():
        best, median, worst = np.percentile(-seed_scores.mean(1), [0, 50, 100]).round(2).tolist()
        exhibit.rows.append({"model": name, "best": best, "median": median, "worst": worst})
    counts = [count for count, bandwidth in models if bandwidth == "variable"]
    entropies = np.array([-scores[_format_name(count, "variable")].mean(1) for count in counts])
    entropy_panel.plot(counts, entropies, "k.", counts, np.median(entropies, 1), "C0-")
    entropy_panel.set(title="4.3: entropy, by seed", xlabel="statistics", ylabel="nats")
    entropy_panel.set_xticks(counts)
    for panel, length in zip(cumulative_panels, (200, len(samples) - TRAINING_LENGTH), strict=True):
        for bandwidth, style in {"variable": "-", "global": "--"}.items():
            cumulative = scores[_format_name(3, bandwidth)][0, :length].cumsum()
            panel.plot(cumulative, style, label=bandwidth)
        panel.set(title="4.6: log-likelihood, nats", xlabel="samples of the continuation")
        panel.legend(title="bandwidth")
    return exhibit


def _format_name(count: int, bandwidth: str) -> str:
    return f"{count} statistic{'s' * (count > 1)}, {bandwidth} bandwidth"


def _build_paths_exhibit(models: Models, ar_model: Model, samples: Floats, quick: bool) -> Exhibit:
    past, continuation = samples[:TRAINING_LENGTH], samples[TRAINING_LENGTH:]
    continuation = continuation[:TRAINING_LENGTH] if quick else continuation
    stream = models[3, "variable"][0].stream()
    stream.update(past)

    def sample_paths(*seed_models: Model) -> list[Floats]:
        return [model.sample(len(continuation), 0, past=past) for model in seed_models]

    most_likely = stream.most_likely(100 if quick else TRAINING_LENGTH)
    cases = [
        ("4.1: training samples", None, [past]),
        ("4.9: the continuation", None, [continuation]),
        *(
            (f"4.9: {_format_name(*key)}", _COLLAPSE_CLAIMS.get(key), sample_paths(*models[key]))
            for key in _SAMPLED_MODELS
            if key in models
        ),
        (f"4.9: AR({_HISTORY})", "no", sample_paths(ar_model)),
        ("4.10: likeliest at each step", "no", [most_likely]),
    ]
    figure, axes = kde_inspection.create_panels((len(cases) // 2, 2), 5.8, sharex=True, sharey=True)
    title = "Figures 4.1, 4.9 and 4.10: laser paths, and their collapses in 1,000 samples"
    exhibit = Exhibit("ihler-laser-paths", title, [], figure)
    for (name, published, paths), panel in zip(cases, axes.flat, strict=True):
        panel.plot(paths[0][:700], "k", linewidth=0.6, antialiased=False)  # Smaller PNG.
        panel.set_title(name, fontsize="medium")
        rates = [1000 * count_collapses(path) / len(path) for path in paths]
        minimum, median, maximum = np.percentile(rates, [0, 50, 100]).round(1).tolist()
        summary = {"fewest": minimum, "median": median, "most": maximum}
        exhibit.rows.append({"path": name, "collapses, published": published, **summary})
    for panel in axes[-1]:
        panel.set_xlabel("sample")
    return exhibit


def _build_densities_exhibit(model: KDE, samples: Floats) -> Exhibit:
    length, grid = 120, np.arange(256.0)
    segment = samples[TRAINING_LENGTH - _HISTORY : TRAINING_LENGTH + length]
    log_densities = np.log(kde_inspection.compute_densities(model, segment, grid)).T.round()
    figure, [[panel]] = kde_inspection.create_panels((1, 1), 3.6)
    image = panel.pcolormesh(np.arange(length), grid, log_densities, cmap="gray", vmin=-14)
    panel.plot(samples[TRAINING_LENGTH:][:length], ".", color="C1", markersize=4)
    panel.set(title="4.12: the predicted density, and the true sample", ylabel="intensity")
    panel.set_xlabel("samples of the continuation")
    figure.colorbar(image, label="log density")
    title = "Figure 4.12: the laser's uncertainty, by the peak of the last two oscillations"
    exhibit = Exhibit("ihler-laser-densities", title, [], figure)
    scores = model.score(samples)[TRAINING_LENGTH:]
    peaks = sliding_window_view(samples[TRAINING_LENGTH - _WINDOW : -1], _WINDOW).max(1)
    for low, high in (0, 99), (100, 199), (200, 255):
        bin_scores = scores[(low <= peaks) & (peaks <= high)]
        nats = round(-float(bin_scores.mean()), 2)
        exhibit.rows.append({"peak": f"{low} to {high}", "samples": len(bin_scores), "nats": nats})
    return exhibit
