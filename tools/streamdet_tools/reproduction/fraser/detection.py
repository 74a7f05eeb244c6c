"""Figures 5 to 7: detecting the signal in noise of the same spectrum and the same total power."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import streamdet_tools as tools
from streamdet import Model
from streamdet.arrays import Floats
from streamdet_tools.evaluation import plots, roc, trials
from streamdet_tools.reproduction.exhibits import Exhibit, Row
from streamdet_tools.reproduction.fraser.experiment import Experiment
from streamdet_tools.training.levinson import fit_spectrum_model

_SNRS = (-15, -10, -7.5, -6, -5, -4, -2.5, -1, 0, 1, 2.5, 5)
_QUICK_SNRS = _PLOTTED_SNRS = (-15, -5, -2.5, 0, 2.5)
_CLAIM: dict[float, str] = {-15: "reliably found"}  # From the abstract.
_TRAINING_SNR = -5


class TrialStatistics(NamedTuple):
    normal: Floats
    target: Floats


def build_exhibits(experiment: Experiment) -> Iterator[Exhibit]:
    snrs = _QUICK_SNRS if experiment.quick else _SNRS
    by_snr = {snr: _run_trials(experiment, snr, 500) for snr in snrs}
    yield _build_figure_5(by_snr)
    yield _build_figure_6(experiment)
    yield _build_figure_7(by_snr)
    yield _build_snr_comparison(experiment, by_snr)


def _make_mixture_trials(experiment: Experiment, snr: float, length: int) -> Floats:
    clean, noise = (trials.cut(x, length) for x in (experiment.test_signal, experiment.test_noise))
    return trials.mixed(clean, noise, snr, equal_power=True)


def _run_trials(experiment: Experiment, snr: float, length: int) -> TrialStatistics:
    """Compute the log-likelihood ratios of the Appendix B model, without and with the signal."""
    models: tuple[Model, Model] = experiment.background, experiment.compose_model(snr)
    trial_sets = (
        trials.cut(experiment.null_noise, length),
        _make_mixture_trials(experiment, snr, length),
    )
    return TrialStatistics(*(trials.ratio_statistics(*models, x) for x in trial_sets))


def _build_figure_5(by_snr: dict[float, TrialStatistics]) -> Exhibit:
    figure, (raw_panel, standardized_panel) = plots.create_panels(1, 2)
    snrs, statistics = list(by_snr), np.array(list(by_snr.values()))
    means, deviations = statistics.mean(2).T, statistics.std(2).T
    labels = "noise", "signal in noise"
    for axes, origin, scale in (raw_panel, 0, 1), (standardized_panel, means[0], deviations[0]):
        for name, mean, deviation in zip(labels, means, deviations, strict=True):
            centre, half_width = (mean - origin) / scale, deviation / scale
            axes.plot(snrs, centre, ".-", label=name)
            axes.fill_between(snrs, centre - half_width, centre + half_width, alpha=0.25)
        axes.set(xlabel="SNR, dB", xticks=range(-15, 6, 5))
    raw_panel.set(title="Mean ± one deviation", ylabel="log-likelihood ratio, nats")
    standardized_panel.set(
        title="The same, standardised", ylabel="deviations above the noise's mean"
    )
    raw_panel.legend()
    names = "SNR, dB", "noise: mean", "noise: deviation", "signal: mean", "signal: deviation"
    columns = snrs, means[0], deviations[0], means[1], deviations[1]
    rows = [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
    title = "Fraser, Figure 5: the log-likelihood ratio of 500 samples against SNR"
    return Exhibit("fraser-figure-5", title, rows, figure)


def _build_figure_6(experiment: Experiment) -> Exhibit:
    figure, (axes,) = plots.create_panels(1, 1)
    rows = []
    for snr, colour in (-15, "tab:red"), (0, "tab:blue"):
        statistics = _run_trials(experiment, snr, 250)
        plots.draw_roc(axes, roc.compute_curve(*statistics), colour, f"{snr} dB")
        rows.append(_build_roc_row(snr, statistics))
    axes.plot([0, 0, 1], [0, 1, 1], color="black", linewidth=1, label="perfect")
    axes.plot([], [], ":", color="grey", label="worthless")
    axes.set(xscale="linear", xlim=(-0.01, 1), title="250 samples; dashed: Gaussian approximation")
    axes.legend(loc="lower right")
    return Exhibit("fraser-figure-6", "Fraser, Figure 6: the ROC on 250 samples", rows, figure)


def _build_figure_7(by_snr: dict[float, TrialStatistics]) -> Exhibit:
    figure, axes = plots.create_panels(1, 2)
    for snr, colour in zip(_PLOTTED_SNRS, plots.get_palette(len(_PLOTTED_SNRS)), strict=True):
        points = roc.compute_curve(*by_snr[snr])
        false_alarms = plots.get_column(points, "false_alarms")
        for panel, field in zip(axes, ("detection", "gaussian"), strict=True):
            panel.plot(
                false_alarms, plots.get_column(points, field), color=colour, label=f"{snr} dB"
            )
    for panel, title in zip(axes, ("(a) Measured", "(b) Gaussian approximation"), strict=True):
        plots.format_roc_axes(panel, false_alarms[0])
        panel.set_title(title)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    rows = [_build_roc_row(snr, statistics) for snr, statistics in by_snr.items()]
    title = "Fraser, Figure 7: the ROC on 500 samples against SNR"
    return Exhibit("fraser-figure-7", title, rows, figure)


def _build_roc_row(snr: float, statistics: TrialStatistics) -> Row:
    point = roc.detection(*statistics)
    return {
        "SNR, dB": snr,
        "detection at 1%": point.detection,
        "low": point.low,
        "high": point.high,
        "Gaussian": point.gaussian,
        "area": roc.compute_area(*statistics),
        "published": _CLAIM.get(snr),
    }


def _build_snr_comparison(experiment: Experiment, by_snr: dict[float, TrialStatistics]) -> Exhibit:
    """Compare the paper's method with `fit_in_noise` and two baselines. Not in the paper."""
    count = 20_000 if experiment.quick else 500_000
    clean, noise = experiment.signal[:count], experiment.noise[:count]
    background, ar_model = tools.fit_noise(noise), fit_spectrum_model(clean)
    options: dict[str, Any] = {"states": 64} if experiment.quick else {}
    fitted = tools.fit_in_noise(clean, background, _TRAINING_SNR, equal_power=True, **options)
    normal, snrs = trials.cut(experiment.null_noise, 500), list(by_snr)
    methods: dict[str, Callable[[Floats], Floats]] = {
        "fit_in_noise": lambda x: trials.ratio_statistics(background, fitted, x),
        "AR ratio": lambda x: trials.ratio_statistics(background, ar_model, x),
        "energy": lambda x: trials.energy_statistics(x, normal),
    }
    curves = {"Appendix B": [roc.detection(*statistics) for statistics in by_snr.values()]}
    for name, compute_statistics in methods.items():
        null_statistics = compute_statistics(normal)
        mixtures = (_make_mixture_trials(experiment, snr, 500) for snr in snrs)
        curves[name] = [roc.detection(null_statistics, compute_statistics(x)) for x in mixtures]

    figure, (axes,) = plots.create_panels(1, 1)
    axes.axvline(-15, color="black", linestyle="--", label=f"the paper:\n“{_CLAIM[-15]}”")
    rows: list[Row] = [{"SNR, dB": snr} for snr in snrs]
    rows.append({"SNR, dB": "dB for 90%"})
    for name, points in curves.items():
        plots.draw_against_snr(axes, snrs, points, name)
        detection_rates = plots.get_column(points, "detection")
        values = [*detection_rates, roc.snr_reaching(snrs, detection_rates)]
        for row, value in zip(rows, values, strict=True):
            row[name] = value
    figure.set_figwidth(8)
    axes.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    title = "Detection against SNR: 500 samples, 1% false alarms"
    return Exhibit("fraser-against-snr", title, rows, figure)
