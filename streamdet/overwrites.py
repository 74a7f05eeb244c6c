"""The check that no output is the same file as an input or as another output."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from streamdet.errors import StreamdetError

type _FileId = tuple[int | str, ...]


class FileUse(NamedTuple):
    description: str
    """For the error message, such as "the state file"."""
    path: Path
    is_tree: bool = False
    """Whether an output is a directory in which any file may be written."""

    def __str__(self) -> str:
        return f"{self.description} ({self.path})"


STANDARD_OUTPUT = FileUse("standard output", Path("/dev/stdout"))


def check_overwrites(outputs: Iterable[FileUse], inputs: Iterable[FileUse]) -> None:
    """Raise StreamdetError if an output would overwrite an input or an earlier output.

    Symbolic links, hard links and equivalent paths are the same file. Paths need not exist.
    Terminals, pipes, sockets, /dev/null and directories hold no data, so they may be shared.
    """
    outputs, inputs = list(outputs), list(inputs)
    uses = {_get_file_id(use.path): use for use in inputs}
    for output in outputs:
        file_id = _get_file_id(output.path)
        if file_id in uses and not _is_shareable(output.path):
            raise StreamdetError(f"{output} would overwrite {uses[file_id]}")
        uses[file_id] = output
    trees = {_get_file_id(output.path): output for output in outputs if output.is_tree}
    for use in (*inputs, *outputs) if trees else ():
        for parent in _resolve_path(use.path).parents:
            if tree := trees.get(_get_file_id(parent)):
                raise StreamdetError(f"{tree} contains {use}, and could overwrite it")


def _resolve_path(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _get_file_id(path: Path) -> _FileId:
    """The device and inode. For a new file, those of its nearest ancestor, and the names below."""
    try:
        status = path.stat()
    except OSError:
        resolved = _resolve_path(path)
        if resolved != path:  # "missing/../file" may name a file that exists.
            return _get_file_id(resolved)
        return (*_get_file_id(path.parent), path.name) if path.name else (str(path),)
    return status.st_dev, status.st_ino


def _is_shareable(path: Path) -> bool:
    try:
        mode = path.stat().st_mode
    except OSError:
        return False
    return not (stat.S_ISREG(mode) or stat.S_ISBLK(mode))
