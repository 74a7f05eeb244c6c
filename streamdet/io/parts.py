"""The parts of a model or detector file."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray


class Part(NamedTuple):
    """A model, another stage of a detector, or a detector's own settings."""

    kind: str
    fields: dict[str, Any]
    arrays: dict[str, NDArray[Any]]


def nest(name: str, arrays: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """The arrays of one component, with names that cannot clash with those of another."""
    return {f"{name}/{key}": array for key, array in arrays.items()}


def unnest(name: str, arrays: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    prefix = f"{name}/"
    return {key[len(prefix) :]: array for key, array in arrays.items() if key.startswith(prefix)}
