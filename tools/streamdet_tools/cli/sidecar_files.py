"""Find the other files of a recording in a multi-file format."""

import json
from contextlib import suppress
from pathlib import Path

_WFDB_SUFFIXES = ".hea", ".dat", ".atr"
_SIGMF_SUFFIXES = ".sigmf", ".sigmf-meta", ".sigmf-data"


def find_companion_files(path: Path) -> set[Path]:
    """The paths may not exist. The format's reader reports a damaged header."""
    suffix = path.suffix.lower()
    if suffix == ".hea" or (suffix == ".dat" and path.with_suffix(".hea").exists()):
        return {*map(path.with_suffix, _WFDB_SUFFIXES), *_find_wfdb_files(path.with_suffix(".hea"))}
    if suffix in _SIGMF_SUFFIXES:
        return {*map(path.with_suffix, _SIGMF_SUFFIXES), *_find_sigmf_dataset(path)}
    if suffix == ".tdms":
        return {Path(f"{path}_index")}
    return set()


def _find_wfdb_files(header_path: Path) -> set[Path]:
    """The signal files that a header names, and its segments' headers and signal files."""
    paths, pending = {header_path}, [header_path]
    while pending:
        path = pending.pop()
        with suppress(Exception):  # wfdb may be absent, and has many errors for a damaged header.
            import wfdb

            header = wfdb.read_header(str(path.absolute()))
            segments = {path.parent / f"{s.name}.hea" for s in getattr(header, "segments", ())}
            pending += segments - paths
            paths |= segments
            paths |= {path.parent / signal.file_name for signal in getattr(header, "signals", ())}
    return paths


def _find_sigmf_dataset(path: Path) -> set[Path]:
    """The file that `core:dataset` names, if the samples are not in a .sigmf-data file."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        metadata = json.loads(path.with_suffix(".sigmf-meta").read_bytes())
        return {path.parent / metadata["global"]["core:dataset"]}
    return set()
