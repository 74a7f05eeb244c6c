"""Stops: those that normal recordings show, and gates on a run signal or a minimum level."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from streamdet.arrays import Floats
from streamdet.detection.detector import Detector
from streamdet.detection.modes import Mode, ModeDesign, ModeFilter, ModeSet
from streamdet.detection.self_starting import WAVEFORM_RATE
from streamdet.errors import StreamdetError
from streamdet.io.batch import Batch
from streamdet.kernels.modes.windows import BLOCK_COUNT, DEVIATION, LEVEL
from streamdet.preprocessing.pipeline import Pipeline
from streamdet.timeseries.columns import resolve_columns
from streamdet_tools.labelling import NORMAL, Labels, parse_labels, split_labelled
from streamdet_tools.modes.descriptions import describe_mode
from streamdet_tools.modes.features import (
    compute_quantile,
    create_open_box,
    create_open_envelope,
    extract_features,
    find_origins,
    fit_envelope,
)
from streamdet_tools.modes.fitting import TRANSITION_FACTOR, match_box
from streamdet_tools.modes.states import fit_states, keep_long_runs
from streamdet_tools.training.corpus import Recordings, as_recordings, find_runs

log = logging.getLogger(__name__)

_WINDOW, _MAX_GATE_SECONDS = 256, 0.5  # a gate's window is shorter if that lasts longer
_MIN_RUN = 2048  # samples of a stop, and of the running between stops; less is a waveform's rhythm
_MIN_AMPLITUDE_RATIO = 5.0  # of running to stopped
_RUNNING_QUANTILE = 0.9  # so a machine must run for a tenth of the recordings
_SETTLED_QUANTILE = 0.25  # of a run's amplitudes: its transitions end where they reach this
_MAX_UNSTEADINESS = 1.5  # the ratio of the quartiles of a run's amplitude
_MAX_HIDDEN_FRACTION = 0.1  # of the labels: a few may be of faults that begin at a start-up
_DEFAULT_TRANSITION_SECONDS, _MAX_MEASURED_SAMPLES = 1.0, 2**24


class GateOptions(NamedTuple):
    """As `learn` takes them, but with `transition_time` in samples."""

    run_signal: str | int | None = None
    min_level: float | None = None
    transition_time: int | None = None


def is_waveform(rate: float | None) -> bool:
    """With no rate, a signal is taken for a waveform."""
    return rate is None or rate >= WAVEFORM_RATE


def fit_stops(
    recordings: list[Floats],
    labels: Labels | None,
    options: GateOptions,
    pipeline: Pipeline,
    channel_names: Sequence[str] | None = None,
) -> list[Mode]:
    """The gate that `options` ask for, or else the stop that the normal `recordings` show."""
    channels, rate = pipeline.channels, pipeline.rate
    normal, _ = split_labelled(recordings, labels, Pipeline([], channels))
    if options.run_signal is not None or options.min_level is not None:
        name, window, box = _design_gate(options, channels, rate, channel_names)
    elif (
        is_waveform(rate)
        and normal
        and (found := _find_stop_box(normal)) is not None
        and not _hides_labels(found, recordings, labels)
    ):
        name, window, box = "stop", _WINDOW, found
    elif options.transition_time is not None:
        raise StreamdetError("transition_time needs a run_signal, a min_level or a recorded stop")
    else:
        return []
    lead, settling = _measure_transitions(normal, box, window, rate)
    if options.transition_time is not None:
        settling = options.transition_time
        lead = lead if options.run_signal is not None else settling
    elif options.run_signal is not None and not normal:
        lead = 0  # a machine slows down after its run signal has gone
    # The signal of a stopping machine is no louder than before, so a louder fault need not wait.
    envelope = create_open_envelope(channels)
    if normal and window > 1:
        parts = [x[:_MAX_MEASURED_SAMPLES] for x in normal]
        envelope[:, -1] = fit_envelope(parts, window)[:, -1]
    margin = math.ceil(TRANSITION_FACTOR * window) * (window > 1)
    design = ModeDesign(
        role="stopped", name=name, window=window, lead_time=lead + margin, settling_time=settling
    )
    return [Mode(design, find_origins(normal[0]) if normal else np.zeros(channels), box, envelope)]


def _design_gate(
    options: GateOptions, channels: int, rate: float | None, names: Sequence[str] | None
) -> tuple[str, int, Floats]:
    run_signal, min_level, _ = options
    if min_level is not None and not (
        isinstance(min_level, float | int | np.number) and math.isfinite(min_level)
    ):
        raise StreamdetError(f"min_level must be a finite number; got {min_level!r}")
    box = create_open_box(channels)
    limit = 0.0 if min_level is None else np.nextafter(min_level, -np.inf)
    if run_signal is not None:
        selected = resolve_columns([str(run_signal)], names, channels, "run_signal")
        if len(selected) != 1 or channels == 1:
            raise StreamdetError(
                f"run_signal must be one channel beside those to watch; {run_signal!r} selects "
                f"{len(selected)} of {channels}"
            )
        box[selected[0], LEVEL, 1] = limit
        return "run signal", 1, box
    if rate is None:
        raise StreamdetError("min_level needs the sample rate, to tell a waveform from readings")
    if not is_waveform(rate):
        box[:, LEVEL, 1] = limit
        return "minimum level", 1, box
    if limit <= 0:
        raise StreamdetError(
            f"a waveform's min_level is an RMS, so it must be positive; got {min_level}"
        )
    box[:, DEVIATION, 1] = math.sqrt(limit)
    return "minimum level", min(_WINDOW, 2 ** int(math.log2(_MAX_GATE_SECONDS * rate))), box


def _find_stop_box(recordings: list[Floats]) -> Floats | None:
    """A stop is a long stretch that is far quieter than steady running, in most channels."""
    parts = [extract_features(x, _WINDOW)[..., DEVIATION] ** 2 for x in recordings]
    separator = np.full((1, recordings[0].shape[1]), np.nan)
    deviations = np.concatenate([x for part in parts for x in (part, separator)])
    running = compute_quantile(deviations, _RUNNING_QUANTILE)
    if not (is_varying := running > 0).any():
        return None
    ratios = compute_quantile((deviations[:, is_varying] / running[is_varying]).T, 0.5)
    is_stopped = keep_long_runs(
        ratios < 1 / _MIN_AMPLITUDE_RATIO, _MIN_RUN * BLOCK_COUNT // _WINDOW
    )
    is_running = keep_long_runs(
        ratios >= 1 / _MIN_AMPLITUDE_RATIO, _MIN_RUN * BLOCK_COUNT // _WINDOW
    )
    if not (is_stopped.any() and is_running.any()):
        return None
    for run in find_runs(is_running):  # a transient that dies away is no running
        low, high = np.quantile(ratios[slice(*run)], [0.25, 0.75])
        is_running[slice(*run)] = high <= _MAX_UNSTEADINESS * low
    if is_running.sum() < (1 - _RUNNING_QUANTILE) * np.isfinite(ratios).sum():
        return None
    floor = compute_quantile(deviations[is_stopped], 0.5)
    running = compute_quantile(deviations[is_running], _SETTLED_QUANTILE)
    stops = is_varying & (floor * _MIN_AMPLITUDE_RATIO < running)
    box = create_open_box(len(floor))
    box[stops, DEVIATION, 1] = np.sqrt(np.fmax(np.sqrt(floor * running), running / 10))[stops]
    return box if stops.any() else None


def _hides_labels(box: Floats, recordings: list[Floats], labels: Labels | None) -> bool:
    """Whether targets often begin in the quiet state of `box`, which is then no stop."""
    is_hidden = [
        match_box(extract_features(samples[max(start - _WINDOW, 0) : start], _WINDOW), box).any()
        for samples, own in zip(recordings, parse_labels(recordings, labels or ()), strict=True)
        for start, _, name in own
        if name.casefold() != NORMAL
    ]
    return bool(sum(is_hidden) > max(_MAX_HIDDEN_FRACTION * len(is_hidden), 1))


def _measure_transitions(
    recordings: list[Floats], box: Floats, window: int, rate: float | None
) -> tuple[int, int]:
    """The samples that a waveform takes to run down to a stop, and to run up from one."""
    if not is_waveform(rate):
        return 0, 1
    downs, ups, window = [], [], window if window > 1 else _WINDOW // BLOCK_COUNT
    for samples in recordings:
        features = extract_features(samples, window)
        is_stopped, deviations = match_box(features, box), features[..., DEVIATION]
        for first, end in find_runs(~is_stopped):
            settled = compute_quantile(deviations[first:end], 0.5)
            spread = compute_quantile(np.maximum(deviations[first:end] - settled, 0), 0.84)
            is_low = (deviations[first:end] < settled - spread).any(1)
            ups += [int(is_low.argmin())] * bool(first > 0)
            downs += [int(is_low[::-1].argmin())] * bool(end < len(features))
    if not (downs or ups):
        default = round(_DEFAULT_TRANSITION_SECONDS * rate) if rate else _MIN_RUN
        return default, default
    down, up = (max(x or downs + ups) * window // BLOCK_COUNT + window for x in (downs, ups))
    return math.ceil(TRANSITION_FACTOR * down), math.ceil(TRANSITION_FACTOR * up)


def hide_modes(modes: Sequence[Mode], recordings: list[Floats], pipeline: Pipeline) -> list[Floats]:
    """The recordings with NaN wherever an accepted mode or a stop is, or is about to begin."""
    if not modes:
        return recordings
    mode_filter, hidden = ModeFilter(ModeSet(modes), pipeline, 1.0, 0), []
    for samples in recordings:
        if samples.shape[1] != pipeline.channels:  # the caller refuses it
            hidden.append(samples)
            continue
        tables = [np.zeros((1, size)) for size in mode_filter.state_sizes]
        batch, verdicts = mode_filter.hide_samples(
            tables, Batch.from_samples(np.ascontiguousarray(samples))
        )
        for number, (design, *_) in enumerate(modes, 1):
            for first, _ in find_runs((verdicts[:, 0] == number) & (design.role != "named")):
                batch.samples[max(first - design.lead_time, 0) : first] = np.nan
        hidden.append(batch.samples)
    return hidden


def add_states(modes: list[Mode], recordings: list[Floats], pipeline: Pipeline) -> list[Mode]:
    """`modes`, after those of the further operating states that normal `recordings` show."""
    return fit_states(hide_modes(modes, recordings, pipeline), is_waveform(pipeline.rate)) + modes


def hide_stops(
    modes: Sequence[Mode],
    normal: list[Floats],
    targets: Mapping[str, Recordings] | None,
    pipeline: Pipeline,
) -> tuple[list[Floats], Mapping[str, Recordings] | None]:
    """What `learn` trains on. A target that is all within a stop is refused."""
    if not modes or not isinstance(targets or {}, Mapping):
        return normal, targets
    normal = hide_modes(modes, normal, pipeline)
    hidden = {
        name: hide_modes(modes, as_recordings(x), pipeline) for name, x in (targets or {}).items()
    }
    for name, recordings in [("normal", normal), *hidden.items()]:
        if not any(np.isfinite(x).any() for x in recordings):
            raise StreamdetError(f"{name}: the {modes[-1].design.name} leaves no sample of running")
    return normal, hidden


def attach_modes(detector: Detector, modes: Sequence[Mode]) -> Detector:
    if not modes:
        return detector
    for mode in modes:
        log.info("%s", describe_mode(mode, detector))
    return detector.replace(modes=modes)
