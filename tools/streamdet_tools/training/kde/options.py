"""The options of KDE training. docs/kde.md explains each."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from streamdet.errors import StreamdetError
from streamdet.models.regressions import MAX_ORDER
from streamdet_tools.training.corpus import check_integer

_RANGES = {
    "history": (1, MAX_ORDER - 1),
    "statistics": (1, 16),
    "layers": (1, 4),
    "examples": (8, 100_000),
}
_CHOICES = {
    "bandwidth": ("variable", "per-dimension", "global"),
    "objective": ("leave-one-out", "ise"),
    "given_as": ("appended", "input"),
}
_COORDINATES = ("level", "difference", "time")


@dataclass
class KDEOptions:
    history: int | None = None
    statistics: int | None = None
    layers: int = 1
    examples: int = 1000
    bandwidth: str = "variable"
    objective: str = "leave-one-out"
    coordinates: Sequence[str] = ()
    given: Sequence[int] = ()
    given_as: str = "appended"

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            if (value := getattr(self, name)) is not None:
                check_integer(name, value, low, high)
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise StreamdetError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        if isinstance(self.coordinates, str):
            self.coordinates = self.coordinates.split(",")
        if not set(self.coordinates) <= set(_COORDINATES):
            raise StreamdetError(f"coordinates must be a subset of {', '.join(_COORDINATES)}")
        if isinstance(self.given, Integral | str):
            self.given = [self.given]  # type: ignore[list-item]

    def check_given(self, channels: int) -> None:
        are_integers = all(isinstance(channel, Integral) for channel in self.given)
        if not are_integers or not set(self.given) < set(range(channels)):
            raise StreamdetError(
                f"given must list channels from 0 to {channels - 1} and leave one to score, "
                f"not {list(self.given)}"
            )
        self.given = sorted(map(int, set(self.given)))
