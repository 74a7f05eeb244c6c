"""An evaluation as a figure. Without pyplot, it needs no display and no global state."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from streamdet_tools.evaluation import Evaluation
from streamdet_tools.evaluation.delays import Delay
from streamdet_tools.evaluation.roc import Point


def create_panels(row_count: int, column_count: int) -> tuple[Figure, list[Axes]]:
    size = max(4.0 * column_count, 6), 0.5 + 3.0 * row_count
    figure = Figure(figsize=size, layout="constrained")
    return figure, list(figure.subplots(row_count, column_count, squeeze=False).flat)


def get_palette(count: int) -> list[Any]:
    """A sequential palette, for ordered curves."""
    return list(colormaps["viridis"](np.linspace(0, 0.85, count)))


def plot(evaluation: Evaluation, title: str = "") -> Figure:
    """Plot the ROC and, if they were measured, detection against SNR and the delays.

    Parameters
    ----------
    evaluation : the result of `evaluate`.
    title : the figure's title, as plain text.
    """
    results = evaluation.results
    snrs = [result.snr_db for result in results if result.snr_db is not None]
    figure, axes = create_panels(1, 1 + bool(snrs) + bool(results[0].delays))
    figure.suptitle(title, parse_math=False, usetex=False)
    for result, colour in zip(results, get_palette(len(results)), strict=True):
        name = "measured" if result.snr_db is None else f"{result.snr_db:g} dB"
        draw_roc(axes[0], result.roc, colour, name)
        if result.delays:
            _draw_delays(axes[-1], result.delays, colour)
    axes[0].set_title(f"{evaluation.length} samples; dashed: Gaussian", fontsize="medium")
    axes[0].legend(fontsize="small")
    if snrs:
        draw_against_snr(axes[1], snrs, [result.point for result in results], "detector")
        draw_against_snr(axes[1], snrs, [result.energy for result in results], "energy")
        if evaluation.snr_90 is not None:
            axes[1].set_title(f"90% at {evaluation.snr_90:.1f} dB", fontsize="medium")
    if results[0].delays and not any(len(line.get_xydata()) for line in axes[-1].lines):  # type: ignore[arg-type]
        axes[-1].set(xlim=(1, 10), title="Most onsets were missed")
    return figure


def draw_roc(axes: Axes, points: Sequence[Point], colour: Any, name: str) -> None:
    """The measured curve in its confidence band, with the Gaussian approximation dashed."""
    false_alarms = get_column(points, "false_alarms")
    band = get_column(points, "low"), get_column(points, "high")
    axes.fill_between(false_alarms, *band, color=colour, alpha=0.15, linewidth=0)
    axes.plot(false_alarms, get_column(points, "detection"), color=colour, label=name)
    axes.plot(false_alarms, get_column(points, "gaussian"), "--", color=colour, linewidth=1)
    format_roc_axes(axes, false_alarms[0])


def format_roc_axes(axes: Axes, min_probability: float) -> None:
    """Set the scales, and draw chance as a dotted line."""
    chance = np.geomspace(min_probability, 1)
    axes.plot(chance, chance, ":", color="grey", linewidth=1)
    axes.set(xscale="log", xlim=(min_probability, 1), ylim=(-0.02, 1.02))
    axes.set(xlabel="false-alarm probability", ylabel="detection probability")


def draw_against_snr(axes: Axes, snrs: Sequence[float], points: Sequence[Point], name: str) -> None:
    (line,) = axes.plot(snrs, get_column(points, "detection"), ".-", label=name)
    axes.vlines(snrs, get_column(points, "low"), get_column(points, "high"), color=line.get_color())
    axes.axhline(0.9, linestyle=":", color="grey", linewidth=1)
    axes.set(xlabel="SNR, dB", ylim=(-0.02, 1.02))
    axes.set_ylabel(f"detection at {100 * points[0].false_alarms:g}% false alarms")
    axes.legend(fontsize="small")


def get_column(points: Sequence[object], field: str) -> list[float]:
    return [getattr(point, field) for point in points]


def _draw_delays(axes: Axes, rows: Sequence[Delay], colour: Any) -> None:
    detected = [row for row in rows if row.median is not None]
    verified = [row for row in detected if row.interval is not None]
    unverified = [row for row in detected if row.interval is None]
    medians = get_column(verified, "median")
    axes.plot(get_column(verified, "interval"), medians, ".-", color=colour)
    limits = get_column(verified, "interval_low"), get_column(verified, "interval_high")
    axes.hlines(medians, *limits, color=colour, alpha=0.4)
    axes.plot(
        get_column(unverified, "interval_low"), get_column(unverified, "median"), ">", color=colour
    )
    axes.set(xscale="log", xlabel="samples between false alarms", ylabel="median delay, samples")
    axes.set_title("Arrows: lower bounds on the interval", fontsize="medium")
