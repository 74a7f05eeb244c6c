"""Table 1 and Figures 2 to 4: the signal, and its predictability."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from scipy import signal

from streamdet_tools import bounds
from streamdet_tools.evaluation import trials
from streamdet_tools.evaluation.plots import create_panels
from streamdet_tools.reproduction.exhibits import Exhibit, Row
from streamdet_tools.reproduction.fraser.experiment import FLOW_NAME, Experiment
from streamdet_tools.simulation.flows import FLOWS, integrate_flow
from streamdet_tools.training.mixing import mix

# Nats, bits, perplexity and σ.
_TABLE_1 = {
    "uniform": (11.09, 16, 65536, 15858),
    "best linear": (7.74, 11.16, 2294, 555.0),
    "HFHMM": (3.46, 5.00, 31.94, 7.73),
    "best nonlinear": (0.0951, 0.137, 1.100, 0.266),
}


def build_exhibits(experiment: Experiment) -> Iterator[Exhibit]:
    for build in (_build_table_1, _build_figure_2, _build_figure_3, _build_figure_4):
        yield build(experiment)


def _build_table_1(experiment: Experiment) -> Exhibit:
    cross_entropy = bounds.cross_entropy(experiment.hfhmm, experiment.test_signal)
    measured = 16 * float(np.log(2)), experiment.linear_bound, cross_entropy, experiment.ks_bound
    rows: list[Row] = []
    for (name, published), nats in zip(_TABLE_1.items(), measured, strict=True):
        rows.append({"model": name})
        by_unit = bounds.convert_entropy(nats)
        for (unit, value), published_value in zip(by_unit.items(), published, strict=True):
            rows[-1] |= {unit: value, f"{unit}, published": published_value}
    return Exhibit("fraser-table-1", "Fraser, Table 1: entropy a sample", rows)


def _build_figure_2(experiment: Experiment) -> Exhibit:
    figure, (portrait, series, spectrum, correlation) = create_panels(2, 2)
    oversampled_flow = FLOWS[FLOW_NAME]._replace(interval=0.03)
    points = integrate_flow(oversampled_flow, np.array(oversampled_flow.start), 8000)[2000:]
    portrait.plot(points[:, 0], points[:, 2], linewidth=0.4)
    portrait.set(title="(a) Phase portrait", xlabel="x₁", ylabel="x₃")
    series.plot(experiment.signal[:400], linewidth=0.8)
    series.set(title="(b) The observable", xlabel="sample", ylabel="counts")
    cases = ("signal", experiment.signal, "-"), ("noise", experiment.noise, "--")
    for name, samples, style in cases:
        power = bounds.estimate_spectrum(samples).matrices[:, 0, 0].real
        frequencies = np.linspace(0, 0.5, len(power))
        spectrum.plot(frequencies, 10 * np.log10(power), style, linewidth=0.8, label=name)
        centred = samples - samples.mean()
        autocovariance = signal.correlate(centred, centred)[len(centred) - 1 :][:150]
        correlation.plot(autocovariance / autocovariance[0], style, linewidth=1)
    spectrum.set(title="(c) Power spectrum", xlabel="cycles a sample", ylabel="dB")
    spectrum.legend()
    correlation.set(title="(d) Autocorrelation", xlabel="lag, samples")
    divergence = bounds.relative_entropy(experiment.test_signal, experiment.null_noise)
    row: Row = {"relative entropy of the spectra, nats": divergence, "published": "insignificant"}
    title = "Fraser, Figure 2: the double scroll, and noise of its spectrum"
    return Exhibit("fraser-figure-2", title, [row], figure)


def _build_figure_3(experiment: Experiment) -> Exhibit:
    figure, (axes,) = create_panels(1, 1)
    model, times = experiment.hfhmm, np.arange(1, 301)
    segments = [*np.array_split(experiment.test_signal, 4), experiment.training]
    for index, segment in enumerate(segments):
        sums = model.score(segment[: model.settling + len(times)])[model.settling :].cumsum()
        style = {"color": "black", "linewidth": 2} if index == 4 else {"linewidth": 1}
        name = {0: "four fresh realisations", 4: "training data"}.get(index)
        axes.plot(times, sums / times, label=name, **style)
    _draw_bounds(axes, experiment, with_ks_bound=True)
    axes.set(xlabel="samples", ylabel="average log-likelihood, nats", ylim=(-9, 0.7))
    axes.legend(fontsize="small", loc=(0.3, 0.2), ncols=2)
    row: Row = {
        "training data, nats": -bounds.cross_entropy(model, experiment.training),
        "fresh data, nats": -bounds.cross_entropy(model, experiment.test_signal),
        "published": "no dramatic separation",
    }
    return Exhibit("fraser-figure-3", "Fraser, Figure 3: average log-likelihood", [row], figure)


def _build_figure_4(experiment: Experiment) -> Exhibit:
    figure, axes = create_panels(2, 2)
    noisy = mix(experiment.test_signal, experiment.test_noise, 10, equal_power=True)
    cases = [
        ("noise free", experiment.hfhmm, experiment.test_signal, "ab"),
        ("10 dB", experiment.compose_model(10), noisy, "cd"),
    ]
    rows: list[Row] = []
    for case, left, right in zip(cases, axes[::2], axes[1::2], strict=True):
        name, model, samples, letters = case
        scores = trials.score_trials(model, trials.cut(samples, 30)[:5000])
        quantiles = {f"{q:.0%}": np.quantile(scores, q, axis=0) for q in (0.84, 0.5, 0.16)}
        limits = -12, 0.7
        left.hist(scores[:, -1], 100, range=limits, orientation="horizontal")
        left.set(title=f"({letters[0]}) {name}: the 30th sample", ylim=limits)
        left.set(xlabel="realisations", ylabel="log-likelihood, nats")
        right.axvspan(1, model.settling + 0.5, color="0.92", label="lags made up")
        for level, curve in quantiles.items():
            right.plot(np.arange(1, 31), curve, label=level)
        _draw_bounds(right, experiment, with_ks_bound=model is experiment.hfhmm)
        right.set(title=f"({letters[1]}) {name}", xlabel="sample", xlim=(1, 30), ylim=limits)
        rows.append({"signal": name} | {level: curve[-1] for level, curve in quantiles.items()})
    axes[-1].legend(*axes[1].get_legend_handles_labels(), fontsize="small", ncols=2)
    title = "Fraser, Figure 4: each sample's log-likelihood, in nats"
    return Exhibit("fraser-figure-4", title, rows, figure)


def _draw_bounds(axes: Axes, experiment: Experiment, *, with_ks_bound: bool) -> None:
    if with_ks_bound:
        axes.axhline(-experiment.ks_bound, color="grey", linestyle="--", label="KS bound")
    axes.axhline(-experiment.linear_bound, color="grey", linestyle=":", label="linear bound")
