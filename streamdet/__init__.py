"""Detect changes in the dynamics of sensor streams. `streamdet_tools` trains what this runs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from streamdet.detection.detector import Detector
from streamdet.detection.events import Event
from streamdet.detection.loading import load
from streamdet.errors import StreamdetError
from streamdet.models import AR, HFHMM, KDE, AdaptiveAR, Ladder, Model, Whitened

if TYPE_CHECKING:
    from streamdet.engine.embedding import Engine
    from streamdet.publisher import Publisher

__all__ = [
    "AR",
    "HFHMM",
    "KDE",
    "AdaptiveAR",
    "Detector",
    "Engine",
    "Event",
    "Ladder",
    "Model",
    "Publisher",
    "StreamdetError",
    "Whitened",
    "load",
]

# Imported on first use, since they bring in asyncio and ZeroMQ.
_MODULE_BY_NAME = {"Engine": "engine.embedding", "Publisher": "publisher"}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
