"""The tables and main figures of A. T. Ihler's thesis, Maximally Informative Subspaces."""

import logging
from collections.abc import Iterator

from streamdet_tools.reproduction import laser, signatures, telegraph, telegraph_density
from streamdet_tools.reproduction.exhibits import Exhibit, ExhibitOptions

log = logging.getLogger(__name__)


def build_exhibits(options: ExhibitOptions) -> Iterator[Exhibit]:
    """Yield exhibits in the order of the thesis. All scores are on held-out samples."""
    quick, directory = options.quick, options.data_directory
    chapters = [telegraph_density.build_exhibits(quick), telegraph.build_exhibits(quick)]
    if directory is None:
        log.info("Ihler's laser and signature figures are skipped: they need public recordings")
    else:  # Read the files first, so that a missing one is reported before any training.
        chapters.append(laser.build_exhibits(laser.read_laser(directory), quick))
        chapters.append(signatures.build_exhibits(signatures.read_writers(directory, quick), quick))
    for chapter in chapters:
        yield from chapter
