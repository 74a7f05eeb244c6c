"""Causal, normalised densities over streams of samples."""

from streamdet.models.adaptive import AdaptiveAR
from streamdet.models.ar import AR
from streamdet.models.brief import BriefTarget
from streamdet.models.contract import KINDS, Model
from streamdet.models.hfhmm import HFHMM
from streamdet.models.kde import KDE
from streamdet.models.ladder import Ladder
from streamdet.models.whitened import Whitened

__all__ = [
    "AR",
    "HFHMM",
    "KDE",
    "KINDS",
    "AdaptiveAR",
    "BriefTarget",
    "Ladder",
    "Model",
    "Whitened",
]

KINDS.update(
    {kind.kind: kind for kind in (AR, HFHMM, KDE, AdaptiveAR, Ladder, Whitened, BriefTarget)}
)
