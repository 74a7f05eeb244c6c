"""A detector's user settings, and the values that calibration fits."""

import math
from typing import Annotated, Any, Self

import msgspec

from streamdet.errors import StreamdetError

MAX_WINDOW = 1_000_000
MAX_TESTS = 4096
MIN_WARM_UP = 128

_Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
_Nats = Annotated[float, msgspec.Meta(ge=-1e50, le=1e50)]  # their products stay finite


class _Validated(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    @classmethod
    def parse(cls, **values: Any) -> Self:
        try:
            plain = msgspec.to_builtins(values, enc_hook=lambda value: value.tolist())
            parsed = msgspec.convert(plain, cls, strict=False)
        except (msgspec.ValidationError, AttributeError) as error:
            raise StreamdetError(f"bad detector setting: {error}".replace("`$.", "`")) from None
        for name, value in msgspec.to_builtins(parsed).items():
            if not _is_finite(value):
                raise StreamdetError(f"{name} must be finite, not {value}")
        return parsed


class Settings(_Validated, frozen=True, kw_only=True):
    """What the user chooses. Lengths are in samples. docs/detectors.md describes each."""

    rule: str
    threshold: float
    end_threshold: float | None = None
    window: Annotated[int, msgspec.Meta(ge=1, le=MAX_WINDOW)] | None = None
    hold_off: Annotated[int, msgspec.Meta(ge=1, le=2**52)] | None = None
    min_duration: Annotated[int, msgspec.Meta(ge=1, le=2**52)] | None = None
    warm_up: Annotated[int, msgspec.Meta(ge=MIN_WARM_UP, le=2**52)] | None = None
    rate: Annotated[float, msgspec.Meta(gt=0)] | None = None
    options: dict[str, Any] | None = None
    """The settings that only this rule has."""

    def decimate(self, factor: int) -> Self:
        """The same durations, at a sample rate that is `factor` times lower."""
        if self.warm_up and self.warm_up < MIN_WARM_UP * factor:
            raise StreamdetError(
                f"with a decimation of {factor}, warm_up must be at least "
                f"{MIN_WARM_UP * factor} samples; got {self.warm_up}"
            )
        lengths = {
            name: getattr(self, name) for name in ("window", "hold_off", "min_duration", "warm_up")
        }
        lengths = {name: length and -(-length // factor) for name, length in lengths.items()}
        return msgspec.structs.replace(self, rate=self.rate and self.rate / factor, **lengths)


class ControlChart(msgspec.Struct, frozen=True, array_like=True):
    """One test on an output of a feature. Its increment is slope × bounded value + offset."""

    feature: str
    output: int
    floor: _Nats
    ceiling: _Nats
    slope: _Nats
    offset: _Nats

    def __post_init__(self) -> None:
        if self.floor >= self.ceiling:
            raise StreamdetError("a control chart's floor must be below its ceiling")


class Signature(msgspec.Struct, frozen=True, array_like=True):
    """A linear model of one test's signal, which names episodes whatever their gain."""

    filters: list[list[_Nats]]
    """For each channel, the weights on (1, window), oldest sample first, that give its innovation.
    The background's mean gives zero."""
    offsets: list[_Nats]
    """For each channel, the mean of that innovation."""
    offset_slacks: list[_Nats]
    """For each channel, how far that mean may be off at no cost, as a sensor's offset is."""
    max_gain: Annotated[float, msgspec.Meta(ge=1, le=1e6)]
    """The largest factor by which an episode may be louder or quieter."""
    tolerance: _Nats = 0.0
    """Nats per sample by which another signature may fit better, without ruling this one out."""
    margin: _Nats = 0.0
    """Nats per sample by which an episode's own predictor may fit better, if it is known."""


class Calibration(_Validated, frozen=True, kw_only=True):
    """What is fitted to normal data for a rule's tests. A rule fills in what it needs and lacks.

    A test is one target at one SNR, or one control chart.
    """

    outlier_thresholds: list[float] | None = None
    """For the background and each test, the score below which a sample may be an outlier."""
    test_weights: list[_Fraction] | None = None
    """For each test, `threshold` over its own threshold."""
    baselines: list[tuple[_Nats, _Nats]] | None = None
    """For each test, the mean and deviation of its evidence, to which a warm-up brings a stream."""
    charts: list[ControlChart] | None = None
    shares_end_threshold: bool = False
    """Whether `end_threshold` holds for every test, however high its own start threshold is."""
    signatures: list[Signature] | None = None
    """One for each test."""
    burst_limit: Annotated[float, msgspec.Meta(gt=0, le=1e50)] | None = None
    """The nats that a rung can gain from one transient."""


def check_test_count(count: int) -> None:
    if count > MAX_TESTS:
        raise StreamdetError(
            f"a detector has at most {MAX_TESTS} tests (targets' rungs, or control charts), "
            f"not {count}"
        )


def _is_finite(value: object) -> bool:
    if isinstance(value, dict):
        return _is_finite(list(value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_finite, value))
    return not isinstance(value, float) or math.isfinite(value)
