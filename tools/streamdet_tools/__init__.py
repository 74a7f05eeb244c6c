"""The offline half of streamdet: training, calibration, simulators and the command line."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streamdet_tools.calibration import calibrate
    from streamdet_tools.evaluation import evaluate
    from streamdet_tools.evaluation.episodes import tabulate_episodes
    from streamdet_tools.evaluation.events import evaluate_events
    from streamdet_tools.learning.learner import learn
    from streamdet_tools.modes.updating import update_detector
    from streamdet_tools.recordings import read, read_blocks
    from streamdet_tools.reports.descriptions import describe
    from streamdet_tools.reports.detections import plot
    from streamdet_tools.reports.training_report import report
    from streamdet_tools.training.composition import compose
    from streamdet_tools.training.fitting import fit
    from streamdet_tools.training.in_noise.fitting import fit_in_noise
    from streamdet_tools.training.in_noise.mixer import fit_noise
    from streamdet_tools.training.mixing import mix
    from streamdet_tools.verification import enroll

__all__ = [
    "calibrate",
    "compose",
    "describe",
    "enroll",
    "evaluate",
    "evaluate_events",
    "fit",
    "fit_in_noise",
    "fit_noise",
    "learn",
    "mix",
    "plot",
    "read",
    "read_blocks",
    "report",
    "tabulate_episodes",
    "update_detector",
]

# Imported on first use, so that `streamdet --help` does not wait for numba and SciPy.
_MODULE_BY_NAME = {
    "calibrate": "calibration",
    "fit_noise": "training.in_noise.mixer",
    "compose": "training.composition",
    "fit_in_noise": "training.in_noise.fitting",
    "mix": "training.mixing",
    "read": "recordings",
    "read_blocks": "recordings",
    "enroll": "verification",
    "evaluate": "evaluation",
    "evaluate_events": "evaluation.events",
    "tabulate_episodes": "evaluation.episodes",
    "fit": "training.fitting",
    "update_detector": "modes.updating",
    "learn": "learning.learner",
    "describe": "reports.descriptions",
    "plot": "reports.detections",
    "report": "reports.training_report",
}


def __dir__() -> list[str]:
    return sorted(__all__)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
