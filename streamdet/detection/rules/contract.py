"""What every rule provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import msgspec

from streamdet.arrays import Floats
from streamdet.detection.episodes import EpisodeTracker, RuleResult, SequentialTest
from streamdet.detection.features.contract import Feature
from streamdet.detection.features.extractor import FeatureExtractor
from streamdet.detection.settings import Calibration, Settings
from streamdet.errors import StreamdetError
from streamdet.io.batch import Batch
from streamdet.models import AR, Model

ATYPICAL = "atypical"
_END_FACTOR = 3  # times the threshold by default, so that one fault gives one episode
DRAW_COUNT = 10_000  # samples drawn from a model, which stand in for a recording that is lacking


class Components(NamedTuple):
    """What a rule is built from. The lengths in `settings` are at the models' sample rate."""

    background: Model
    targets: Mapping[str, Model]
    settings: Settings
    calibration: Calibration
    whitener: AR | None = None
    features: Sequence[Feature] = ()
    transform_memory: int = 0
    """The further samples, at the models' rate, over which the transforms spread an outlier."""


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A rule's own settings. A detector's file holds them all, defaults included."""


class Rule(ABC):
    name: ClassVar[str]
    options_type: ClassVar[type[Options]] = Options
    unit: ClassVar[str] = "nats"
    """The unit of `threshold`."""
    models: list[Model]
    """The models whose scores `advance` takes."""
    tests: list[SequentialTest]
    extractor: FeatureExtractor | None = None
    """If its tests are control charts, the source of their features."""
    settling: int = 0
    """The samples that a stream may need before a start, beyond those of its models."""

    @abstractmethod
    def __init__(self, components: Components) -> None:
        """Fit what `components` lack, and call `_create_tracker`."""

    @classmethod
    def check(cls, settings: Settings, has_targets: bool) -> None:
        """Refuse settings that do not suit the rule, before any model is trained."""
        if settings.window is not None:
            raise StreamdetError("a window applies only to the window rule")
        if settings.threshold <= 0:
            raise StreamdetError(
                f"a {cls.name} threshold must be positive, not {settings.threshold}"
            )

    @classmethod
    def parse_options(cls, settings: Settings) -> Any:
        try:
            return msgspec.convert(settings.options or {}, cls.options_type, strict=False)
        except msgspec.ValidationError as error:
            known = ", ".join(cls.options_type.__struct_fields__) or "none"
            cause = str(error).replace("`$.", "`")
            raise StreamdetError(f"bad {cls.name} option: {cause}; it takes {known}") from None

    @classmethod
    def list_unfitted(cls, components: Components) -> set[str]:
        """The names of what the rule would have to fit to draws from its models."""
        lacks_baselines = components.settings.warm_up and components.calibration.baselines is None
        return {"baselines"} if lacks_baselines else set()

    @abstractmethod
    def advance(self, tables: Sequence[Floats], batch: Batch, scores: Floats) -> RuleResult:
        """Take the scores of `models` for a batch. There is a table for each of `state_sizes`.

        It must be `traceable`, since the step's later kernels are bound to its arrays.
        """

    def _create_tracker(
        self, components: Components, default_end_threshold: float | None = None, **options: Any
    ) -> None:
        """`options` are those of `EpisodeTracker`."""
        settings = components.settings
        if settings.end_threshold is None:
            end_threshold = float(default_end_threshold or _END_FACTOR * settings.threshold)
            settings = msgspec.structs.replace(settings, end_threshold=end_threshold)
        self.settings = settings
        self.components = components._replace(settings=settings)
        """With all that the rule has filled in, which a file must hold."""
        options["transform_memory"] = components.transform_memory
        self.tracker = EpisodeTracker(self.tests, settings, components.calibration, **options)
        self.state_sizes = [self.tracker.state_size]
        """The width of each table that `advance` needs. A row of zeros is a new stream."""
