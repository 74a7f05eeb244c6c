"""Ihler's Figures 3.1 to 3.8: KDEs with one statistic, learned from telegraph waves."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from streamdet.arrays import Floats
from streamdet.models import KDE
from streamdet_tools.reproduction import kde_inspection
from streamdet_tools.reproduction.exhibits import Exhibit, Row
from streamdet_tools.reproduction.telegraph_density import (
    OTHER_MEMORY,
    TABLE_3_1,
    WARM_UP,
    compute_mean_bits,
    compute_true_scores,
    simulate_test_waves,
)
from streamdet_tools.simulation.simulators import simulate
from streamdet_tools.training.fitting import fit

_HISTORIES = 4, 5, 10, 20, 25
_MIN_HISTORY, _MAX_HISTORY = _HISTORIES[0], _HISTORIES[-1]
_WINDOW = 100  # Samples per classification trial.
_COLOURS = {4: "C0", 20: "C1"}

type Waves = dict[int, Floats]  # By memory.
type Models = dict[int, dict[int, KDE]]  # By history, then by memory.


def build_exhibits(quick: bool) -> Iterator[Exhibit]:
    count, examples = (300, 300) if quick else (1000, 200)
    training_waves = {m: simulate("telegraph", count, memory=m, seed=m) for m in OTHER_MEMORY}
    fit_kde = partial(kde_inspection.fit_kde, statistics=1, examples=examples)
    models = {
        history: {memory: fit_kde(wave, history=history) for memory, wave in training_waves.items()}
        for history in ((_MIN_HISTORY, _MAX_HISTORY) if quick else _HISTORIES)
    }
    test_waves = simulate_test_waves(WARM_UP + (10_000 if quick else 100_000))
    yield _build_statistics_exhibit(models[_MAX_HISTORY], test_waves)
    yield _build_likelihoods_exhibit(models, test_waves)
    yield _build_paths_exhibit(models, training_waves, test_waves)


def _build_statistics_exhibit(models: dict[int, KDE], test_waves: Waves) -> Exhibit:
    figure, axes = kde_inspection.create_panels((2, 2), 5.2, sharey="row")
    title = "Figures 3.2 and 3.3: a learned statistic of each telegraph wave"
    exhibit = Exhibit("ihler-telegraph-statistics", title, [], figure)
    grid = np.linspace(-1.3, 1.3, 80)
    for (memory, model), (weight_panel, density_panel) in zip(models.items(), axes.T, strict=True):
        weights = kde_inspection.get_normalized_weights(model)[0]
        wave = test_waves[memory][: _MAX_HISTORY + 400]
        weight_panel.bar(np.arange(1, _MAX_HISTORY + 1), weights, color=_COLOURS[memory])
        weight_panel.axvline(memory + 0.5, color="grey", linestyle=":")
        weight_panel.set(title=f"3.2: weights, M = {memory}", xlabel="delay")
        statistic = kde_inspection.compute_statistics(model, wave)[:, 0]
        order = np.argsort(statistic)
        densities = kde_inspection.compute_densities(model, wave, grid)
        density_panel.contourf(statistic[order], grid, densities[order].T, 8, cmap="Blues")
        density_panel.plot(statistic, wave[_MAX_HISTORY:], "k.", markersize=2)
        density_panel.set(title="3.3: conditional density, and fresh samples", xlabel="statistic")
        magnitudes = np.abs(weights)
        percent_within_memory = float(100 * magnitudes[:memory].sum() / magnitudes.sum())
        row: Row = {"M": memory, "delay of the largest weight, published": 1}
        row["delay of the largest weight, ours"] = int(magnitudes.argmax()) + 1
        exhibit.rows.append(row | {"% of the weight within M": round(percent_within_memory)})
    axes[0, 0].set_ylabel("weight, over the largest")
    axes[1, 0].set_ylabel("next sample")
    return exhibit


def _build_likelihoods_exhibit(models: Models, test_waves: Waves) -> Exhibit:
    figure, axes = kde_inspection.create_panels((2, 2), 6)
    title = "Figures 3.4 to 3.6: likelihoods of fresh telegraph waves, in bits"
    exhibit = Exhibit("ihler-telegraph-likelihoods", title, [], figure)
    times, (time_panel, history_panel) = np.arange(1, _WINDOW + 1), axes[1]
    for (memory, wave), panel in zip(test_waves.items(), axes[0], strict=True):
        for source, source_wave in test_waves.items():
            scores = models[_MAX_HISTORY][memory].score(source_wave)[WARM_UP:][:500] / np.log(2)
            panel.plot(scores.cumsum(), color=_COLOURS[source], label=f"wave of M = {source}")
        true_rate = compute_mean_bits(compute_true_scores(wave, memory))
        panel.plot([0, 500], [0, 500 * true_rate], "k--", label="true rate")
        panel.set(title=f"3.4: the model of M = {memory}", xlabel="samples")
        panel.set_ylabel("log-likelihood, bits")
        panel.legend()

        ratios = {}  # Cumulative log-likelihood ratios of M = 4 to M = 20, per window.
        for history, pair in models.items():
            scores = pair[memory].score(wave)[WARM_UP:]
            log_ratios = scores - pair[OTHER_MEMORY[memory]].score(wave)[WARM_UP:]
            sums = log_ratios.reshape(-1, _WINDOW).cumsum(1) / np.log(2)
            ratios[history] = sums if memory == 4 else -sums
            exhibit.rows.append(
                {
                    "M": memory,
                    "history": history,
                    "entropy, Table 3.1": TABLE_3_1[memory][0],
                    "entropy, model": round(-compute_mean_bits(scores), 3),
                    "divergence, Table 3.1": TABLE_3_1[memory][1],
                    "divergence, models": round(compute_mean_bits(log_ratios), 3),
                    "% of windows classed right": round(float(100 * np.mean(sums[:, -1] > 0)), 1),
                }
            )
        mean, std = ratios[_MAX_HISTORY].mean(0), ratios[_MAX_HISTORY].std(0)
        colour = _COLOURS[memory]
        time_panel.plot(times, mean, color=colour)
        time_panel.fill_between(times, mean - std, mean + std, color=colour, alpha=0.2)
        totals = np.array([sums[:, -1] for sums in ratios.values()])
        mean, std = totals.mean(1), totals.std(1)
        history_panel.errorbar(list(ratios), mean, std, fmt="o-", c=colour, capsize=3)
    time_panel.set(title="3.5: mean ± deviation, history 25", xlabel="samples")
    history_panel.set(title=f"3.6: after {_WINDOW} samples", xlabel="history", xticks=list(models))
    for panel in axes[1]:
        panel.axhline(0, color="grey", linewidth=0.8)
        panel.set_ylabel("log ratio of M = 4 to M = 20, bits")
    return exhibit


def _build_paths_exhibit(models: Models, training_waves: Waves, test_waves: Waves) -> Exhibit:
    figure, axes = kde_inspection.create_panels((4, 2), 5.6, sharex=True, sharey=True)
    title = "Figures 3.1, 3.7 and 3.8: true and synthesised telegraph waves"
    exhibit = Exhibit("ihler-telegraph-paths", title, [], figure)
    for (memory, wave), column in zip(test_waves.items(), axes.T, strict=True):
        ar_model = fit(training_waves[memory], "ar", order=_MAX_HISTORY)
        paths = {"3.1: the wave": wave, f"3.7: AR({_MAX_HISTORY})": ar_model.sample(len(wave), 0)}
        for history in _MAX_HISTORY, _MIN_HISTORY:
            paths[f"3.8: KDE, history {history}"] = models[history][memory].sample(len(wave), 0)
        for (name, path), panel in zip(paths.items(), column, strict=True):
            panel.plot(path[WARM_UP:][:150], color=_COLOURS[memory], linewidth=0.8)
            panel.set_title(f"{name}, M = {memory}", fontsize="medium")
            run_lengths = np.diff(np.flatnonzero(np.diff(path > 0)))
            is_near_level = np.abs(np.abs(path) - 0.8) < 0.3
            row: Row = {"M": memory, "path": name}
            row["% within 0.3 of a level"] = round(float(100 * is_near_level.mean()), 1)
            row["mean run"] = round(float(run_lengths.mean()), 2)
            row["99th percentile of runs"] = round(float(np.percentile(run_lengths, 99)))
            exhibit.rows.append(row)
        column[-1].set_xlabel("sample")
    return exhibit
