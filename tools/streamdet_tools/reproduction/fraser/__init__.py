"""Table 1 and Figures 2 to 7 of Fraser, "Chaos and Detection"."""

from collections.abc import Iterator

from streamdet_tools.reproduction.exhibits import Exhibit, ExhibitOptions
from streamdet_tools.reproduction.fraser import detection, likelihood
from streamdet_tools.reproduction.fraser.experiment import Experiment


def build_exhibits(options: ExhibitOptions) -> Iterator[Exhibit]:
    experiment = Experiment(options.quick)
    yield from likelihood.build_exhibits(experiment)
    yield from detection.build_exhibits(experiment)
