"""Validation of a report's path. It does not import matplotlib, so a bad path fails quickly."""

import os
from collections.abc import Sequence
from pathlib import Path

from streamdet.errors import StreamdetError

IMAGE_SUFFIXES = ".png", ".svg", ".pdf"
SUFFIXES = *IMAGE_SUFFIXES, ".html"


def validate_path(path: str | os.PathLike[str], suffixes: Sequence[str] = SUFFIXES) -> Path:
    path = Path(path)
    if path.suffix.lower() not in suffixes:
        raise StreamdetError(f"cannot write {path}: it must end in one of {', '.join(suffixes)}")
    if not path.absolute().parent.is_dir():
        raise StreamdetError(f"cannot write {path}: there is no directory {path.parent}")
    if not os.access(path if path.exists() else path.absolute().parent, os.W_OK):
        raise StreamdetError(f"cannot write {path}: permission denied")
    return path
