"""The scale monitor: it compares block statistics at every time scale with normal ones.

It runs beside a detector's rule, and merges the episodes of both. See docs/time-scales.md.
"""

from collections.abc import Iterator
from typing import Annotated, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamdet.arrays import Floats
from streamdet.detection.episodes import RuleResult
from streamdet.detection.rules.brief import Brief
from streamdet.detection.rules.contract import Rule
from streamdet.detection.rules.multiscale import Multiscale
from streamdet.errors import StreamdetError
from streamdet.io.batch import Batch
from streamdet.io.parts import Part
from streamdet.kernels.brief import lasting_changes
from streamdet.kernels.episodes.crossings import allocate_crossings, clear_result
from streamdet.kernels.jit.call_graph import call, traceable
from streamdet.kernels.jit.records import get_width
from streamdet.kernels.scales import blocks, limits
from streamdet.kernels.scales.loop import EPISODE_WIDTH, monitor_scales
from streamdet.kernels.scales.merging import MergeParameters
from streamdet.kernels.scales.references import GROUP_WIDTH
from streamdet.kernels.scales.seasons import FIXED_TOLERANCE, MAX_SLOTS_PER_DAY
from streamdet.kernels.scales.state import (
    CHANGE_KINDS,
    MonitorParameters,
    StateColumns,
    define_columns,
)

MAX_LEVELS, MAX_SHAPE_LEVELS, MAX_SPECTRA, MAX_DAYS = 20, 4, 4, 28
SECONDS_PER_DAY = 86_400
MIN_WINDOWS, _MIN_SAMPLES = 10, 100  # of normal data, for a test to have thresholds
_SEASONAL_WINDOWS = {limits.TIME_OF_DAY: (1, 3, (1, 4, 16)), limits.TIME_OF_WEEK: (7, 7, (4, 16))}
"""Each season's days, the days of distances that its thresholds need, and its windows in slots."""
_BLOCK_FEATURES = limits.SAMPLE, limits.LEVEL, limits.VARIANCE, limits.SHAPE, limits.DETAIL
_LIMITS_WIDTH = get_width(limits.LIMITS)
_DELAY_FACTOR, _MAX_DELAY = 2, 128  # a value is learned after so many holds, or samples
_ADAPTATION_SECONDS = 600
_MAX_PAUSE = 0.01  # of the false-alarm interval: two episodes this close are no coincidence
_LASTING_WINDOWS = 3  # one transient keeps an episode open for about 1.5 windows
_LEARNING_RECORD_FACTOR = 2  # new shapes keep coming while a stream has seen few days
_MIN_SEASONS = 3  # in a profile: the present one, and two to compare it with
_MARGINS = {
    limits.SAMPLE: 0.75,
    limits.LEVEL: 0.75,
    limits.VARIANCE: 0.2,
    limits.BAND: 0.25,
    limits.SHAPE: 0.3,
    limits.DETAIL: 0.3,
    limits.TIME_OF_DAY: 0.3,
    limits.TIME_OF_WEEK: 0.6,
}
"""`limits.compute_limits` has the units: deviations for levels, and fractions for the others."""

type _Count = Annotated[int, msgspec.Meta(ge=0, le=2**52)]
type _Positive = Annotated[float, msgspec.Meta(gt=0, le=1e300)]


class ScaleDesign(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Which tests a monitor has. Lengths are in samples at the models' rate."""

    level_count: Annotated[int, msgspec.Meta(ge=1, le=MAX_LEVELS)]
    shape_level_count: Annotated[int, msgspec.Meta(ge=0, le=MAX_SHAPE_LEVELS)] = 0
    group_count: Annotated[int, msgspec.Meta(ge=1, le=4096)] = 1
    """Of references, for each shape."""
    spectrum_count: Annotated[int, msgspec.Meta(ge=0, le=MAX_SPECTRA)] = 0
    day_count: Annotated[int, msgspec.Meta(ge=0, le=MAX_DAYS)] = 0
    """In the seasonal profile."""
    rate: _Positive | None = None
    is_waveform: bool = False
    interval: _Positive
    """The false-alarm interval that each test's thresholds are extrapolated to."""
    learns: bool = False
    """Whether each stream learns its own references: in its warm-up, or else all the time."""
    rejects_outliers: bool = False
    start_delay: _Count = 0
    min_hold: _Count = 0
    rule_hold: _Count = 0
    threshold: _Positive = 1.0
    """The detector's threshold at which the monitor keeps `interval`."""

    @property
    def slots_per_day(self) -> int:
        samples_per_day = round(SECONDS_PER_DAY * (self.rate or 0), 6)
        return min(int(samples_per_day), MAX_SLOTS_PER_DAY) * (self.day_count > 0)

    @property
    def samples_per_slot(self) -> float:
        return SECONDS_PER_DAY * (self.rate or 1) / max(self.slots_per_day, 1)

    @property
    def reference_size(self) -> int:
        return 2 * self.shape_level_count * self.group_count * GROUP_WIDTH

    def list_tests(self) -> NDArray[np.void]:
        """A `limits.TEST` record for each."""
        rows = [
            (
                *test[:5],
                max(test.min_length, MIN_WINDOWS * test.window, _MIN_SAMPLES),
                min(_DELAY_FACTOR * self.min_hold, _MAX_DELAY),
                _ADAPTATION_SECONDS * (self.rate or 0),
                self.interval,
                _LEARNING_RECORD_FACTOR if self.learns else 1,
                _MARGINS[test.feature],
            )
            for test in self._iterate_tests()
        ]
        return np.array(rows, limits.TEST)

    def _iterate_tests(self) -> Iterator[_Test]:
        yield _Test(limits.SAMPLE, 0, 0, 1, 1)
        for level in range(self.level_count):
            size = blocks.BRANCHING**level
            # The roughness of a few samples is too noisy to be of use.
            for feature in (limits.LEVEL, limits.VARIANCE)[: 1 + (level > 0)]:
                yield _Test(feature, level, 0, blocks.BRANCHING * size, size)
            for number, feature in enumerate((limits.SHAPE, limits.DETAIL)):
                if level < self.shape_level_count:
                    yield _Test(
                        feature, level, 2 * level + number, blocks.SHAPE_LENGTH * size, size
                    )
        for level in range(self.spectrum_count):
            size = blocks.FRAME_LENGTH * blocks.FRAMES_PER_SPECTRUM * blocks.BRANCHING**level
            for band in range(blocks.BAND_COUNT):
                yield _Test(limits.BAND, level, band, size, size)
        for feature, (days, min_days, widths) in _SEASONAL_WINDOWS.items():
            slots, size = days * self.slots_per_day, self.samples_per_slot
            for width in widths if self.day_count >= _MIN_SEASONS * days else ():
                if width + 2 * FIXED_TOLERANCE <= slots:
                    yield _Test(
                        feature, 0, width, width * size, size, min_days * self.slots_per_day * size
                    )

    def define_columns(self) -> StateColumns:
        """Of one channel's state."""
        counts = self.level_count, self.spectrum_count, len(self.list_tests())
        profile_size = self.day_count * self.slots_per_day
        return define_columns(*counts, profile_size, self.reference_size, self.learns)


class _Test(NamedTuple):
    feature: int
    level: int
    output: int
    window: float
    hop: float
    min_length: float = 0


class ScaleMonitor:
    """A design and, unless its streams learn their own, the references for each watched channel.

    Parameters
    ----------
    channels : the numbers of the channels to watch.
    limits : (channels, tests, LIMITS). A test whose thresholds are zero is disabled.
    references : (channels, reference_size), as kernels/scales/references.py lays them out.
    profiles : (channels, day_count × slots_per_day).
    """

    kind = "scales"

    def __init__(
        self,
        design: ScaleDesign,
        channels: ArrayLike,
        limits: ArrayLike = (),
        references: ArrayLike = (),
        profiles: ArrayLike = (),
    ) -> None:
        self.design, self.tests = design, design.list_tests()
        self.channels = np.array(channels, np.int64).reshape(-1)
        count, is_fitted = len(self.channels), not design.learns
        shapes = (
            (count, len(self.tests) * is_fitted, _LIMITS_WIDTH),
            (count, design.reference_size * is_fitted),
            (count, design.day_count * design.slots_per_day * is_fitted),
        )
        arrays = (
            np.array(limits, float),
            np.array(references, np.float32),
            np.array(profiles, float),
        )
        if any(
            x.size != np.prod(shape) or np.isnan(x).any()
            for x, shape in zip(arrays, shapes, strict=True)
        ):
            raise StreamdetError("the scale monitor's arrays do not fit its design, or hold NaN")
        if design.shape_level_count > design.level_count or not count:
            raise StreamdetError("a scale monitor needs a channel, and a level for each shape")
        self.limits, self.references, self.profiles = map(np.reshape, arrays, shapes, strict=True)

    def to_part(self) -> Part:
        names = "channels", "limits", "references", "profiles"
        return Part(
            self.kind, msgspec.to_builtins(self.design), {x: getattr(self, x) for x in names}
        )

    @classmethod
    def from_part(cls, part: Part) -> Self:
        return cls(msgspec.convert(part.fields, ScaleDesign), **part.arrays)


def build_merger(monitor: ScaleMonitor | None, rule: Rule) -> EpisodeMerger | None:
    """None if the settings leave no room for the monitor, as when episodes have a fixed length."""
    settings = rule.settings
    if monitor and isinstance(rule, Brief) and not settings.min_duration:
        return LastingChangeMerger(monitor, rule)
    is_suitable = not (settings.hold_off or settings.window) and settings.threshold > 0
    if monitor and is_suitable and (monitor.design.learns or not settings.warm_up):
        return EpisodeMerger(monitor, rule)
    if settings.min_duration or isinstance(rule, Multiscale):
        cause = "min_duration" if settings.min_duration else f"the {rule.name} rule"
        raise StreamdetError(
            f"{cause} needs the scale monitor that `learn` adds, and no hold_off or window"
        )
    return None


class EpisodeMerger:
    """Runs a monitor beside a rule."""

    def __init__(self, monitor: ScaleMonitor, rule: Rule) -> None:
        design, tests, settings = monitor.design, monitor.tests, rule.settings
        channel_count, threshold = rule.components.background.channels, settings.threshold
        if not set(monitor.channels.tolist()) <= set(range(channel_count)):
            raise StreamdetError(
                f"the scale monitor watches channels {monitor.channels.tolist()} of {channel_count}"
            )
        self.uses_time = design.slots_per_day > 0
        is_band, is_block = (
            tests["feature"] == limits.BAND,
            np.isin(tests["feature"], _BLOCK_FEATURES),
        )
        block_ends = np.searchsorted(tests["level"][is_block], np.arange(design.level_count + 1))
        spectrum_ends = np.searchsorted(
            tests["level"][is_band], np.arange(design.spectrum_count + 1)
        )
        columns, learning_length = (
            design.define_columns(),
            (settings.warm_up or np.inf) if design.learns else 0,
        )
        self._monitor = MonitorParameters(
            channels=monitor.channels,
            tests=tests.view(float).reshape(len(tests), -1),
            block_ends=block_ends,
            spectrum_ends=block_ends[-1] + spectrum_ends,
            learning_length=float(learning_length),
            limits=monitor.limits,
            references=monitor.references,
            profiles=monitor.profiles,
            set_size=design.group_count * GROUP_WIDTH,
            shape_level_count=design.shape_level_count,
            slots_per_day=design.slots_per_day,
            samples_per_slot=design.samples_per_slot,
            rate=float(design.rate or np.nan),
            is_waveform=design.is_waveform,
            rejects_outliers=design.rejects_outliers,
            sensitivity=threshold / design.threshold,
            columns=columns,
        )
        self._merge = MergeParameters(
            threshold=float(threshold),
            start_delay=design.start_delay,
            min_hold=design.min_hold,
            max_pause=0.0 if learning_length == np.inf else _MAX_PAUSE * design.interval,
            rule_hold=design.rule_hold,
            min_duration=settings.min_duration or 0,
            test_groups=np.array(
                [x.group for x in rule.tests if rule.components.targets], np.int64
            ),
            # A warm-up may be flat or faulty, which the rule allows for and the monitor does not.
            can_start=not settings.warm_up or bool(rule.components.targets),
            learns=learning_length == np.inf,
        )
        self.state_size = (
            EPISODE_WIDTH + channel_count * CHANGE_KINDS + len(monitor.channels) * columns.end
        )

    @traceable
    def advance(self, table: Floats, batch: Batch, result: RuleResult) -> RuleResult:
        """`result` is the rule's, and its trace is raised in place."""
        crossings = allocate_crossings(len(batch.samples))
        arguments = self._monitor, self._merge, table, *batch, result.crossings, result.trace
        call(monitor_scales, *arguments, crossings)
        return result._replace(crossings=crossings)


class LastingChangeMerger(EpisodeMerger):
    """Runs a monitor apart from the brief rule, whose episodes are neither merged nor delayed."""

    def __init__(self, monitor: ScaleMonitor, rule: Brief) -> None:
        super().__init__(monitor, rule)
        self._monitor = self._monitor._replace(sensitivity=1.0)
        self._merge = self._merge._replace(learns=True, max_pause=0.0)  # no hold over pauses
        self._min_length = int(_LASTING_WINDOWS * monitor.tests["window"].max())
        self._first_brief_test = sum(test.kind != "peak" for test in rule.tests)
        self.state_size += lasting_changes.CHANGE_WIDTH

    @traceable
    def advance(self, table: Floats, batch: Batch, result: RuleResult) -> RuleResult:
        count = len(batch.samples)
        empty = result._replace(crossings=allocate_crossings(0), trace=np.empty(count))
        call(clear_result, empty.crossings, empty.trace)
        changes, crossings = super().advance(table, batch, empty), allocate_crossings(2 * count)
        call(
            lasting_changes.add_lasting_changes,
            *(self._min_length, self._first_brief_test, table),
            *(batch.rows, batch.offsets, batch.start_indices, batch.samples),
            *(changes.crossings, result.crossings, result.trace, crossings),
        )
        return result._replace(crossings=crossings)
