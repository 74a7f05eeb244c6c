"""The detector: transforms, a background, named targets, a rule, and the step that joins them.

>>> from streamdet import AR
>>> normal, fault = (AR(intercept=0, coefficients=[a], variance=1) for a in (0.8, -0.8))
>>> detector = Detector(background=normal, targets={"fault": fault}, threshold=20)
>>> recording = np.concatenate([normal.sample(500, seed=0), fault.sample(500, seed=1)])
>>> [(event.event, event.label) for event in detector.detect(recording)]
[('start', 'fault')]
"""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from streamdet.arrays import Bools, Floats
from streamdet.detection.descriptions import UNKNOWN, describe_crossing
from streamdet.detection.episodes import SequentialTest, StepResult
from streamdet.detection.events import Event, compute_event_id
from streamdet.detection.features.contract import Feature
from streamdet.detection.health import HealthMonitor
from streamdet.detection.modes import Mode, ModeFilter, ModeSet
from streamdet.detection.rules import RULES
from streamdet.detection.rules.contract import ATYPICAL, Components
from streamdet.detection.scales import ScaleMonitor, build_merger
from streamdet.detection.settings import Calibration, Settings
from streamdet.detection.stream import DetectorStream
from streamdet.errors import StreamdetError
from streamdet.io import container
from streamdet.io.batch import Batch
from streamdet.io.parts import Part
from streamdet.io.samples import as_samples, is_labelled
from streamdet.kernels.episodes.crossings import (
    END,
    NO_SCORE,
    NO_TEST,
    START,
    Crossing,
    list_crossings,
)
from streamdet.kernels.features.likelihoods import standardise_scores
from streamdet.kernels.jit.call_graph import call, traceable
from streamdet.kernels.preprocessing.decimation import upsample_trace
from streamdet.models import AR, Model
from streamdet.preprocessing.contract import Transform
from streamdet.preprocessing.pipeline import Pipeline

if TYPE_CHECKING:
    from streamdet.timeseries.recording import Recording

MAX_STATE = 2**25  # float64 numbers for one stream
_STEP_SIZE = 2**14  # samples of a long chunk in each step, so that its scores stay in cache
_MAX_SCORES = 2**22  # in each step, so that many tests make for shorter steps
_HOLD_WIDTH = 2  # the trace's value between decimated samples, and whether it has been set
_COMPONENTS = "background", "targets", "transforms", "features", "whitener", "calibration", "scales"


class Detector:
    """Watches for `targets` against `background` or, with none, for anything atypical of it.

    Parameters
    ----------
    background : the model of normal running.
    targets : a model of each condition to find, by name.
    transforms : applied in order to the samples, before any model sees them.
    features : for the typicality rule, beside the default ones.
    whitener : for the typicality rule, predicts each channel from its own past alone.
    calibration : by default, fitted to draws from the models.
    scales : the monitor of every time scale, which `learn` fits. It also merges episodes.
    modes : accepted states, stops and named states, which `learn` and `update_detector` fit.
    record : how the detector was trained and calibrated.
    input_memory : the memory of filters that the samples have been through. It is not saved.
    **settings : `threshold` in nats, and optionally `rule`, `end_threshold`, `window`, `hold_off`,
        `min_duration`, `warm_up`, `rate` and `options`. Lengths are in input samples. A rule's
        options may also follow its name, as in "sta-lta:short=50,long=1000".
    """

    kind = "detector"

    def __init__(
        self,
        *,
        background: Model,
        targets: Mapping[str, Model] | None = None,
        transforms: Sequence[Transform] = (),
        features: Sequence[Feature] = (),
        whitener: AR | None = None,
        calibration: Calibration | None = None,
        scales: ScaleMonitor | None = None,
        modes: Sequence[Mode] = (),
        record: Mapping[str, Any] | None = None,
        input_memory: int = 0,
        **settings: Any,
    ) -> None:
        self.background, self.targets = background, dict(targets or {})
        self.models = [background, *self.targets.values()]
        parsed = self.parse_settings(self.targets, **settings)
        calibration = Calibration.parse(**msgspec.structs.asdict(calibration or Calibration()))
        _check_components(self.models, calibration, parsed)
        self.pipeline = Pipeline(transforms, background.channels, parsed.rate)
        self.transforms, self.features = self.pipeline.transforms, list(features)
        self.channels, self.decimation = self.pipeline.channels, self.pipeline.decimation
        if not all(isinstance(feature, Feature) for feature in features):
            raise StreamdetError(f"features must be instances of Feature; got {features!r}")
        components = Components(
            background,
            self.targets,
            parsed.decimate(self.decimation),
            calibration,
            whitener and whitener.drop_correlations(),
            features,
            transform_memory=-(-(input_memory + self.pipeline.memory) // self.decimation),
        )
        self.decision_rule = rule = RULES[parsed.rule](components)
        if features and not rule.extractor:
            raise StreamdetError(f"features are for the typicality rule, not {parsed.rule!r}")
        self.calibration, self.whitener = rule.components.calibration, rule.components.whitener
        end_threshold = rule.components.settings.end_threshold
        self.settings = msgspec.structs.replace(parsed, end_threshold=end_threshold)
        self.memory = rule.tracker.parameters.memory * self.decimation + self.pipeline.memory
        """How many later samples' evidence depends directly on one sample."""
        filter_length = -(-self.pipeline.memory // self.decimation)
        self.long_gap = (rule.tracker.parameters.long_gap + filter_length) * self.decimation
        """Missing samples after which more of them change nothing."""
        self.step_size = min(_STEP_SIZE, _MAX_SCORES // len(rule.tests))
        self.uses_time = any(x.uses_time for x in transforms) or any(x.uses_time for x in features)
        self.state_sizes = [model.state_size for model in rule.models] + rule.state_sizes
        """The width of each of a step's tables."""
        self.scales, self.merger = scales, build_merger(scales, rule)
        if self.merger:
            self.uses_time |= self.merger.uses_time
            self.state_sizes.append(self.merger.state_size)
        self._first_transform_table = len(self.state_sizes)
        self.state_sizes += self.pipeline.state_sizes
        self.modes = ModeSet(modes)
        self.mode_filter = (
            ModeFilter(self.modes, self.pipeline, parsed.threshold, len(self.state_sizes))
            if modes
            else None
        )
        self.state_sizes += self.mode_filter.state_sizes if self.mode_filter else []
        self.state_sizes += [_HOLD_WIDTH] * (self.decimation > 1)
        self.health = HealthMonitor(rule, self.pipeline)
        self.state_sizes.append(self.health.state_size)
        if (size := sum(self.state_sizes)) > MAX_STATE:
            raise StreamdetError(
                f"each stream would need {size} numbers of state, and the limit is {MAX_STATE}: "
                "use a shorter window, or fewer targets"
            )
        self.record, self.input_memory = dict(record or {}), input_memory
        self.name = "detector"
        """What events call it. `streamdet.load` sets it to the file's stem."""

    @staticmethod
    def parse_settings(names: Collection[str], rule: str | None = None, **values: Any) -> Settings:
        """Refuse bad settings and target names, which is worth doing before any training."""
        if not all(isinstance(name, str) and name for name in names):
            raise StreamdetError("each target needs a name")
        if UNKNOWN in names and len(names) > 1:
            raise StreamdetError(f"{UNKNOWN!r} is the label for what fits no target; rename it")
        rule = ("cusum" if names else "typicality") if rule is None else rule
        settings = Settings.parse(rule=rule, **values)
        rule, _, option_text = settings.rule.partition(":")
        if rule not in RULES:
            raise StreamdetError(
                f"unknown rule {rule!r}; the rules are {', '.join(RULES.list_names())}"
            )
        pairs = dict(pair.partition("=")[::2] for pair in option_text.split(",") if pair)
        settings = msgspec.structs.replace(settings, options=(settings.options or {}) | pairs)
        options = msgspec.to_builtins(RULES[rule].parse_options(settings)) or None
        settings = Settings.parse(rule=rule, **values | {"options": options})
        RULES[rule].check(settings, bool(names))
        return settings

    rule = property(lambda self: self.settings.rule)
    window = property(lambda self: self.settings.window)
    threshold = property(lambda self: self.settings.threshold)
    end_threshold = property(lambda self: self.settings.end_threshold)
    hold_off = property(lambda self: self.settings.hold_off)
    min_duration = property(lambda self: self.settings.min_duration)
    warm_up = property(lambda self: self.settings.warm_up)
    rate = property(lambda self: self.settings.rate)

    @property
    def channel_names(self) -> list[str]:
        """The names of the input's channels, or an empty list if the training data had none."""
        names = self.record.get("columns")
        is_valid = isinstance(names, list) and len(names) == self.channels
        return list(map(str, names or ())) if is_valid else []

    def __repr__(self) -> str:
        return (
            f"Detector(background={self.background}, targets={self.targets}, "
            f"rule={self.rule!r}, threshold={self.threshold:.4g})"
        )

    def replace(self, **changes: Any) -> Detector:
        """A copy with other arguments. A new `threshold` brings its default `end_threshold`."""
        arguments = msgspec.structs.asdict(self.settings)
        arguments |= {
            name: getattr(self, name) for name in (*_COMPONENTS, "modes", "record", "input_memory")
        }
        if "threshold" in changes:
            del arguments["end_threshold"]
        changed = Detector(**arguments | changes)
        changed.name = self.name
        return changed

    def split_front_end(self) -> tuple[Pipeline, Detector]:
        """The transforms that make the signal which the models describe, and a detector for it."""
        front_end = self.pipeline.get_front_end()
        if not (count := len(front_end.transforms)):
            return front_end, self
        settings = msgspec.structs.asdict(self.settings.decimate(self.decimation))
        settings["input_memory"] = -(-front_end.memory // self.decimation)
        return front_end, self.replace(transforms=self.transforms[count:], modes=(), **settings)

    def find_stopped(self, tables: Sequence[Floats]) -> Bools:
        """Which rows are of a stream that is stopped or gated, and so can give no detection."""
        if self.mode_filter:
            return self.mode_filter.find_stopped(tables)
        return np.zeros(len(tables[-1]), bool)

    def create_tables(self, stream_count: int) -> list[Floats]:
        """The state of new streams: a row each, in a table for each stage."""
        return [np.zeros((stream_count, size)) for size in self.state_sizes]

    @traceable
    def step(self, tables: Sequence[Floats], batch: Batch) -> StepResult:
        """Advance the streams of a batch, in place. Every detection is made here.

        Threads may call it at once on the same tables, if their batches share no row.
        """
        transformed, mode_filter = batch, self.mode_filter
        if mode_filter:
            transformed, verdicts = mode_filter.hide_samples(tables, batch)
        if self.transforms:
            transformed = self.pipeline.advance(tables[self._first_transform_table :], transformed)
        if mode_filter:
            mode_filter.mark_samples(batch, transformed, verdicts)
        models = self.decision_rule.models
        segments = transformed.rows, transformed.offsets, transformed.samples
        scores = np.empty((len(models), len(transformed.samples)))
        if models:
            excess = np.zeros(len(transformed.samples))
            call(models[0].advance_with_excess, tables[0], *segments, scores[0], excess)
            for number in range(1, len(models)):
                call(models[number].advance, tables[number], *segments, scores[number])
            call(standardise_scores, excess, scores)
        merged = self.decision_rule.advance(tables[len(models) :], transformed, scores)
        if self.merger:
            merged = self.merger.advance(
                tables[self._first_transform_table - 1], transformed, merged
            )
        if mode_filter:
            merged = mode_filter.report_episodes(tables, batch, transformed, verdicts, merged)
        crossings, trace, evidence = merged
        self.health.advance(tables[-1], batch, transformed, scores, crossings)
        result = StepResult(call(list_crossings, crossings), trace, evidence)
        if self.decimation > 1:
            return self._map_to_input(result, tables[-2], batch, transformed)
        return result

    def _map_to_input(
        self, result: StepResult, table: Floats, batch: Batch, transformed: Batch
    ) -> StepResult:
        crossings, held_values, trace = [], result.trace.copy(), np.empty(len(batch.samples))
        idle_value = min(self.threshold, 0)  # outside an episode, never above the threshold
        table[batch.rows[table[batch.rows, 1] == 0]] = idle_value, 1
        for crossing in result.crossings:
            if crossing.kind == END:  # the tests begin again, and the trace must not stay high
                position = crossing.sample_index - transformed.start_indices[crossing.segment]
                held_values[transformed.offsets[crossing.segment] + position] = idle_value
            mapped = crossing._replace(
                sample_index=self.pipeline.map_index(crossing.sample_index),
                onset=self.pipeline.map_onset(crossing.onset),
                time_scale=crossing.time_scale * self.decimation,
            )
            crossings.append(mapped)
        segments = batch.rows, batch.offsets, batch.start_indices
        upsample_trace(self.decimation, table, *segments, result.trace, held_values, trace)
        return StepResult(crossings, trace, result.evidence)

    def create_event(
        self,
        crossing: Crossing,
        stream: str,
        time: float | None = None,
        salt: str = "",
        *,
        row: int | None = None,
        names: Sequence[str] | None = None,
    ) -> Event:
        """The event for one of a step's crossings. `names` apply if the detector stores none."""
        names, count = self.channel_names or names or (), self.background.channels
        channel_names = names if len(names) == count else [None] * count  # after the transforms
        kind, index, digest = crossing.kind, crossing.sample_index, crossing.digest
        test = SequentialTest("cusum", UNKNOWN if self.targets else ATYPICAL)
        if crossing.test < NO_TEST:
            test = test._replace(label=self.modes[NO_TEST - crossing.test - 1].design.name)
        elif crossing.test != NO_TEST:
            test = self.decision_rule.tests[crossing.test]
        threshold = self.threshold if kind == START else self.end_threshold
        has_score = crossing.score != NO_SCORE
        return Event(
            id=compute_event_id(self.fingerprint, self.name, stream, kind, index, digest, salt),
            detector=self.name,
            stream=stream,
            index=index,
            onset=crossing.onset,
            time=time,
            row=row,
            score=crossing.score if has_score else None,
            threshold=threshold if has_score else None,
            **describe_crossing(crossing, test, stream, self.rate, channel_names),
        )

    def stream(self, name: str = "") -> DetectorStream:
        """A new stream, to be watched a chunk at a time. Its events carry `name`."""
        return DetectorStream(self, name)

    def detect(self, samples: ArrayLike, stream: str = "") -> list[Event]:
        """The events in a recording.

        Parameters
        ----------
        samples : (T,) or (T, channels). NaN is a missing value. A DataFrame or a Series is read as
            a file is: columns are matched by name, and events have its `time` and `row`.
        stream : the name that the events carry.
        """
        detector_stream = self.stream(stream)
        events = detector_stream.update(self.convert_recording(samples))
        detector_stream.warn_if_warming_up()
        return events

    def trace(self, samples: ArrayLike) -> Any:
        """(T,): the statistic at each sample. An episode starts where it passes the threshold.

        It is a Series if `samples` is a DataFrame or a Series.
        """
        steps = self.stream().iterate_steps(recording := self.convert_recording(samples))
        trace = np.concatenate([[], *(step.trace for step in steps)])
        if isinstance(recording, np.ndarray):
            return trace
        from streamdet.timeseries.conversion import wrap_values

        return wrap_values(trace, samples, recording, "trace")

    def convert_recording(self, samples: ArrayLike) -> Floats | Recording:
        """A whole recording with the detector's channels, and with its times if it has any."""
        if not is_labelled(samples):
            return as_samples(samples, self.channels)
        from streamdet.timeseries.conversion import as_recording

        return as_recording(samples, self.record, self.channels, self.rate)

    def compute_valid_mask(self, samples: Floats) -> Bools:
        """(T,): which samples have enough channels to give evidence."""
        is_valid = self.pipeline.compute_valid_mask(samples)
        handles_missing_channels = self.decision_rule.tracker.parameters.handles_missing_channels
        return np.asarray(is_valid.any(1) if handles_missing_channels else is_valid.all(1))

    def to_parts(self) -> list[Part]:
        """The contents of its file, which docs/files.md describes."""
        fields = msgspec.to_builtins(self.settings)
        fields["calibration"] = msgspec.to_builtins(self.calibration)
        fields |= {"targets": list(self.targets), "record": self.record}
        parts = [Part(self.kind, fields, {}), *(model.stored() for model in self.models)]
        for kind, stages in ("transform", self.transforms), ("feature", self.features):
            parts += [Part(kind, {"name": x.name}, x.arrays()) for x in stages]
        if self.scales:
            parts.append(self.scales.to_part())
        if self.modes:
            parts.append(self.modes.to_part())
        if self.whitener:
            parts.append(Part("whitener", {}, self.whitener.arrays()))
        return parts

    def to_anonymous_parts(self) -> list[Part]:
        """The same without the training records, which decide no event."""
        parts = self.to_parts()
        del parts[0].fields["record"]
        for number in range(1, len(self.models) + 1):
            parts[number] = parts[number]._replace(fields={})
        return parts

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all that decides the events."""
        return container.compute_fingerprint(self.to_anonymous_parts())

    def save(self, path: container.FilePath) -> None:
        """Write a detector file, which `streamdet.load` opens."""
        container.write_parts(path, self.to_parts())


def _check_components(models: list[Model], calibration: Calibration, settings: Settings) -> None:
    if not all(isinstance(model, Model) for model in models):
        raise StreamdetError("the background and the targets must be models")
    if len(counts := {model.channels for model in models}) > 1:
        raise StreamdetError(f"the models differ in their number of channels: {sorted(counts)}")
    if len({model.given for model in models}) > 1:
        raise StreamdetError("the models differ in which channels are given")
    if calibration.test_weights and settings.threshold <= 0:
        raise StreamdetError("test_weights need a positive threshold")
