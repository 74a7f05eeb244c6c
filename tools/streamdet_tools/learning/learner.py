"""`learn`: from recordings to a detector with a threshold."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from streamdet.arrays import Floats
from streamdet.detection.detector import Detector
from streamdet.detection.rules.brief import Brief
from streamdet.detection.rules.likelihood_ratio import get_rungs, simulate_outlier_threshold
from streamdet.detection.settings import Calibration
from streamdet.errors import StreamdetError
from streamdet.preprocessing import Transform
from streamdet.preprocessing.pipeline import Pipeline
from streamdet_tools.calibration.delays import record_delays
from streamdet_tools.calibration.goals import ThresholdGoal
from streamdet_tools.calibration.rungs import BURST_LIMIT
from streamdet_tools.calibration.scales import add_lasting_change_monitor, add_scale_monitor
from streamdet_tools.calibration.thresholds import measure_outlier_threshold, set_thresholds
from streamdet_tools.conversion import RecordingConverter
from streamdet_tools.durations import Duration, parse_sample_count
from streamdet_tools.inputs import Inputs, insert_stuck_value_mask, prepare_inputs
from streamdet_tools.labelling import Labels, split_labelled
from streamdet_tools.learning import features as feature_fitting
from streamdet_tools.learning.brief.targets import (
    add_brief_targets,
    build_brief_detector,
    collect_brief_examples,
)
from streamdet_tools.learning.cross_validation import (
    LAST_FOLD,
    cross_validate,
    find_fold_bounds,
    split_fold,
)
from streamdet_tools.learning.drift import fit_drift_compensator, fit_slow_change_features
from streamdet_tools.learning.lasting.recall import record_recall, split_examples
from streamdet_tools.learning.lasting.signatures import fit_signatures
from streamdet_tools.learning.models import fit_buried_models, fit_recorded_models
from streamdet_tools.learning.provenance import describe_recordings
from streamdet_tools.learning.self_starting import (
    build_self_starting_detector,
    build_warm_up_detector,
)
from streamdet_tools.learning.transforms import build_pipeline, fit_channel_mask
from streamdet_tools.modes.stops import GateOptions, add_states, attach_modes, fit_stops, hide_stops
from streamdet_tools.training.corpus import Recordings, as_recordings
from streamdet_tools.training.imputation import fill_short_gaps
from streamdet_tools.training.in_noise.fitting import SnrRange

_MAX_BRIEF_HOLD_OFF = 1024  # samples; with a longer hold-off, a target is not a brief event


def learn(
    normal: Recordings | None = None,
    targets: Mapping[str, Recordings] | None = None,
    *,
    labels: Labels | None = None,
    false_alarm_every: Duration | None = None,
    costs: ArrayLike | None = None,
    prior: float | None = None,
    threshold: float | None = None,
    rate: float | None = None,
    rule: str | None = None,
    window: Duration | None = None,
    hold_off: Duration | None = None,
    min_duration: Duration | None = None,
    warm_up: Duration | None = None,
    state_bytes: int | None = None,
    snr_db: SnrRange | None = None,
    equal_power: bool = False,
    faint: bool = True,
    follow_drift: bool = True,
    multiscale: bool = True,
    valid_range: ArrayLike | None = None,
    run_signal: str | int | None = None,
    min_level: float | None = None,
    transition_time: Duration | None = None,
    envelope: Sequence[float] | None = None,
    decimate: int | None = None,
    transforms: Sequence[Transform] = (),
    features: Sequence[str] = (),
    seed: int = 0,
    progress: bool | None = None,
    **model_options: Any,
) -> Detector:
    """Train a background and a model of each target, and set the threshold.

    The thresholds come from cross-validation on the normal data or, with targets, from a held-out
    quarter. A duration is a count of input samples, or such as "8h" if `rate` is given.
    docs/detectors.md has the details.

    Parameters
    ----------
    normal : a recording, (T,) or (T, channels), or a list of them. A DataFrame, a Series or the
        result of `read` also gives its names, rate and times. With none, each stream learns from
        its own past.
    targets : recordings of each condition to find, by name.
    labels : (start, end, name) intervals of `normal` that are targets; a list for each recording.
        The bounds are sample indices or timestamps. Or a 0/1 Series, or the name of such a column.
    false_alarm_every, costs, prior, threshold : the threshold, in one of three ways.
    rate : samples per second.
    rule, window : the decision rule, and the length that the window rule sums.
    hold_off : the fixed length of each episode. For brief targets, the labels set its default.
    min_duration : the least time that an episode stays open, and takes in further changes.
    warm_up : how long each stream learns its own baseline.
    state_bytes : with no recording and no warm-up, the most state for each stream.
    snr_db, equal_power : the targets were recorded clean, and are sought at this SNR or range.
    faint : whether to look for fainter versions of the targets too.
    follow_drift : whether to compensate for slow changes of gain and level.
    multiscale : whether to watch for anything atypical at every time scale, and merge episodes.
    valid_range : (low, high), or one such pair for each channel. Other values are missing.
    run_signal, min_level : a gate. Nothing is detected while the channel `run_signal` is below
        `min_level`, or by default not positive. Alone, `min_level` is the least RMS of a waveform.
    transition_time : how long a machine takes to run up. By default it is measured, or else 1 s.
    envelope : watch the amplitude in this band, (low, high) in Hz.
    decimate : low-pass filter the samples, and keep one in this many.
    transforms : a plugin's transforms, which come before those two.
    features : names of a plugin's features, for the typicality rule.
    **model_options : those of `fit`, such as `states=30`, for every model; but against HFHMM
        targets the background is chosen freely. With no recording, `channels` and `order`.
    """
    converter = RecordingConverter(Detector.parse_settings((), threshold=1, rate=rate).rate)
    normal, labels = converter.convert_normal(normal, labels)
    targets, rate = converter.convert_targets(targets), converter.rate
    goal = ThresholdGoal.from_options(false_alarm_every, costs, prior, threshold, rate)
    lengths = {
        "window": window,
        "hold_off": hold_off,
        "min_duration": min_duration,
        "warm_up": warm_up,
    }
    settings: dict[str, Any] = {"rule": rule, "rate": rate}
    settings |= {
        key: parse_sample_count(x, rate, key.replace("_", "-")) for key, x in lengths.items()
    }
    gate = GateOptions(
        run_signal, min_level, parse_sample_count(transition_time, rate, "transition time")
    )
    feature_fitting.check_feature_names(features)
    is_self_starting = normal is None and warm_up is None
    if state_bytes is not None and not is_self_starting:
        raise StreamdetError("state_bytes is for a detector with no recording and no warm_up")
    min_duration = settings.pop("min_duration")
    watches_changes = multiscale
    # Those other options ask for one particular test.
    multiscale &= rule in (None, "cusum", "typicality") and not (hold_off or snr_db is not None)
    if min_duration and not multiscale:
        raise StreamdetError("min_duration needs multiscale, and no hold_off, SNR or other rule")
    if normal is None:
        if targets or labels or snr_db is not None:
            raise StreamdetError("targets need a normal recording to be compared with")
        channels = model_options.pop("channels", 1)
        pipeline = build_pipeline(transforms, envelope, decimate, channels, rate, valid_range)
        modes = fit_stops([], None, gate, pipeline)
        if is_self_starting:
            if unused := [*model_options, *["features"] * bool(features), *["rule"] * bool(rule)]:
                raise StreamdetError(f"{min(unused)} needs a normal recording, or a warm_up")
            if not watches_changes:
                raise StreamdetError("multiscale=False needs a normal recording, or a warm_up")
            settings["min_duration"] = min_duration
            detector = build_self_starting_detector(goal, settings, pipeline, state_bytes)
            return attach_modes(detector, modes)
        model_options |= {"seed": seed, "follow_drift": follow_drift}
        detector = build_warm_up_detector(goal, settings, pipeline, features, **model_options)
        detector = add_scale_monitor(detector, [], min_duration) if multiscale else detector
        return attach_modes(detector, modes)
    if "channels" in model_options:
        raise StreamdetError("the recordings show how many channels there are; leave channels out")
    originals = as_recordings(normal)
    channels = originals[0].shape[1]
    pipeline = build_pipeline(transforms, envelope, decimate, channels, rate, valid_range)
    front_end = pipeline.get_front_end()  # calibration applies the other transforms itself
    modes = fit_stops(originals, labels, gate, pipeline, converter.record.get("columns"))
    if multiscale and not (targets or labels or warm_up):  # a mode would hide a faint target
        modes = add_states(modes, originals, pipeline)
    inputs = prepare_inputs(*hide_stops(modes, originals, targets, pipeline), labels, pipeline)
    recordings, examples = _collect_classes(inputs, labels, front_end)
    if costs is not None and window is None and (goal.threshold or 0) <= 0:
        raise StreamdetError(
            f"these costs and this prior give a threshold of {goal.threshold:.2g}; it must be "
            "positive unless the rule is window, since the prior is then that of an onset"
        )
    trial_threshold = 1 if goal.threshold is None else goal.threshold
    parsed = Detector.parse_settings(examples, threshold=trial_threshold, **settings)
    parsed = parsed.decimate(front_end.decimation)
    if (snr_db is None and equal_power) or (snr_db is not None and not examples):
        raise StreamdetError("an SNR is for targets recorded clean, and equal power needs an SNR")
    if snr_db is not None and len(front_end.transforms) > (valid_range is not None):
        raise StreamdetError("an SNR is that of the input, so it takes no envelope or decimation")
    if features and parsed.rule != "typicality":
        raise StreamdetError(f"features are for the typicality rule, not {parsed.rule!r}")
    has_models = snr_db is not None or any(x is not None for x in model_options.values())
    if has_models and parsed.rule == Brief.name:
        raise StreamdetError("the brief rule chooses its own models: give no SNR or model options")
    brief, all_examples = None, examples
    if examples and rule in (None, Brief.name) and not has_models and not warm_up:
        brief = collect_brief_examples(inputs.normal, labels, examples, front_end, parsed)
    if brief and min_duration:
        raise StreamdetError(f"min_duration does not apply to the brief targets {brief.names}")
    stages = insert_stuck_value_mask(pipeline.transforms, inputs, snr_db is not None)
    if mask := fit_channel_mask(recordings, examples):
        stages.append(mask)
        apply_mask = Pipeline([mask], mask.channels).apply
        recordings = list(map(apply_mask, recordings))
        examples = {name: list(map(apply_mask, parts)) for name, parts in examples.items()}
    if brief:
        examples = {name: parts for name, parts in examples.items() if name not in brief.names}
        if not examples:
            ends = list(map(len, recordings))
            uses = describe_recordings(originals, ends, all_examples, front_end.decimation)
            uses |= {"seed": seed, "exclusions": inputs.exclusions} | converter.record
            detector = build_brief_detector(brief, goal, stages, rate=rate, record=uses)
            if watches_changes:
                detector = add_lasting_change_monitor(detector, inputs.normal, labels)
            return attach_modes(detector, modes)
        settings["hold_off"], parsed = None, replace(parsed, hold_off=None)
    training, held_out = split_fold(recordings, LAST_FOLD)
    training = fill_short_gaps(training, seed)
    examples = {name: fill_short_gaps(parts, seed) for name, parts in examples.items()}

    options = model_options | {"seed": seed, "progress": progress}
    is_brief = bool(examples) and 0 < (parsed.hold_off or 0) <= _MAX_BRIEF_HOLD_OFF
    is_lasting = bool(examples) and snr_db is None and not is_brief
    is_tested = is_lasting and not parsed.warm_up
    fitted, unseen = split_examples(examples) if is_tested else (examples, {})
    if snr_db is None:
        # Brief events, and Fraser's test of one hypothesis, have no faint beginnings to look for.
        faint = faint and not is_brief and window is None
        background, models = fit_recorded_models(
            training, fitted, options, faint=faint, is_brief=is_brief
        )
    else:
        background, models = fit_buried_models(training, examples, snr_db, equal_power, options)
    follow_drift = follow_drift and snr_db is None and window is None
    if follow_drift and (
        drift := fit_drift_compensator(background, training, models, examples, parsed)
    ):
        stages.append(drift)
    fitted_features = feature_fitting.fit_named_features(features, background, training)
    if examples:
        outlier_thresholds = [
            measure_outlier_threshold(model, examples[name])
            if level is None
            else simulate_outlier_threshold(model)
            for name, target in models.items()
            for level, model in get_rungs(target).items()
        ]
        has_rungs = len(outlier_thresholds) > len(models)
        settings["calibration"] = Calibration(
            outlier_thresholds=[0.0, *outlier_thresholds],
            signatures=fit_signatures(background, training, models, fitted) if is_lasting else None,
            burst_limit=BURST_LIMIT if is_lasting and has_rungs else None,
        )
    elif parsed.rule == "typicality":
        settings["whitener"] = feature_fitting.fit_channel_whitener(training)
        fitted_features += fit_slow_change_features(background, settings["whitener"], training)

    record = {"seed": seed, "clean_targets": snr_db is not None, "exclusions": inputs.exclusions}
    record |= converter.record
    draft = Detector(
        background=background,
        targets=models,
        transforms=stages,
        features=fitted_features,
        threshold=1,
        record=record,
        **settings,
    )
    draft, folds = cross_validate(draft, recordings, features)
    splits = [first for first, _ in find_fold_bounds(recordings, LAST_FOLD)]
    if folds:
        training, splits = recordings, list(map(len, recordings))
    draft.record |= describe_recordings(originals, splits, all_examples, front_end.decimation)
    detector = set_thresholds(goal, draft, held_out, training, folds)
    if multiscale and not brief:
        detector = add_scale_monitor(detector, recordings, min_duration, converter.start_times)
    record_delays(detector, held_out, examples)
    if is_tested:
        record_recall(detector, unseen)
    if brief:
        detector = add_brief_targets(brief, goal, detector)
        if watches_changes:
            detector = add_lasting_change_monitor(detector, inputs.normal, labels)
    return attach_modes(detector, modes)


def _collect_classes(
    inputs: Inputs, labels: Labels | None, front_end: Pipeline
) -> tuple[list[Floats], dict[str, list[Floats]]]:
    """The normal recordings and each target's, after the front end."""
    normal, examples = split_labelled(inputs.normal, labels, front_end)
    for name, recordings in inputs.targets.items():
        examples.setdefault(name, []).extend(map(front_end.apply, recordings))
    for name, parts in {"normal": normal, **examples}.items() if front_end.memory else ():
        if not any(np.isfinite(part).any() for part in parts):
            raise StreamdetError(
                f"{name}: no sample is left after {', '.join(front_end.describe())}, which needs "
                f"{front_end.memory + 1:,} consecutive samples for each output"
            )
    return normal, examples
