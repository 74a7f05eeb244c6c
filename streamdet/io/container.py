"""The file that holds a model or a detector: a ZIP of one JSON header and .npy arrays.

docs/files.md describes the format. Nothing in it is pickled, and equal contents give equal bytes.
"""

import hashlib
import io
import os
import uuid
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from streamdet.errors import StreamdetError
from streamdet.io.migrations import upgrade_from_version_1
from streamdet.io.parts import Part
from streamdet.io.zip_reader import open_members

type FilePath = str | os.PathLike[str]

VERSION = 2
MAX_HEADER = 2**23  # bytes
MAX_DEPTH = 32
MAX_ITEMS = 2**16
HEADER_NAME = "streamdet.json"
_MAX_CAUSE_LENGTH = 400
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    OverflowError,
    RuntimeError,
    ValueError,
)


class _Version(msgspec.Struct):
    version: int


class _Entry(msgspec.Struct):
    kind: str
    fields: dict[str, Any]
    arrays: list[str]


class _Header(_Version):
    parts: list[_Entry]


def _serialise_members(parts: Sequence[Part], version: int = VERSION) -> dict[str, bytes]:
    entries = [_Entry(part.kind, part.fields, list(part.arrays)) for part in parts]
    header = msgspec.json.encode(_Header(version, entries), enc_hook=lambda value: value.tolist())
    members = {HEADER_NAME: msgspec.json.format(header)}
    for number, part in enumerate(parts):
        for name, array in part.arrays.items():
            buffer = io.BytesIO()
            np.save(buffer, np.asarray(array, order="C"), allow_pickle=False)
            members[f"{number}/{name}.npy"] = buffer.getvalue()
    return members


def compute_fingerprint(parts: Sequence[Part], version: int = VERSION) -> str:
    """A digest that differs whenever the contents do."""
    return hashlib.sha256(b"".join(_serialise_members(parts, version).values())).hexdigest()


def write_parts(path: FilePath, parts: Sequence[Part]) -> None:
    """Replace `path` atomically, so that neither a reader nor a crash sees half a file.

    The draft is read back first, so that no file is written which is past the reader's limits.
    """
    target, members = Path(path).resolve(), _serialise_members(parts)
    if target.exists() and not target.is_file():
        raise StreamdetError(f"cannot write {path}: it is a directory or a device")
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        try:
            _write_draft(draft, members, zipfile.ZIP_DEFLATED)
        except StreamdetError:  # it may have shrunk more than the reader allows
            draft.unlink()
            _write_draft(draft, members, zipfile.ZIP_STORED)
        draft.replace(target)
    except OSError as error:
        raise StreamdetError(f"cannot write {path}: {error.strerror}") from None
    except _CORRUPTION_ERRORS as error:
        raise StreamdetError(f"cannot write {path}: {truncate_error_message(error)}") from None
    finally:
        draft.unlink(missing_ok=True)


def _write_draft(path: Path, members: Mapping[str, bytes], method: int) -> None:
    with path.open("xb") as file:
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in members.items():
                archive.writestr(zipfile.ZipInfo(name), content, method)
        file.flush()
        os.fsync(file.fileno())
    _read_container(path)


def read_parts(path: FilePath) -> list[Part]:
    try:
        return _read_container(Path(path))
    except StreamdetError as error:
        raise StreamdetError(f"cannot read {path}: {truncate_error_message(error)}") from None
    except OSError as error:
        raise StreamdetError(f"cannot read {path}: {error.strerror or error}") from None
    except _CORRUPTION_ERRORS as error:
        raise StreamdetError(
            f"{path} is not a streamdet model or detector file, or is damaged "
            f"({truncate_error_message(error)})"
        ) from None


def truncate_error_message(error: Exception) -> str:
    """A cause may quote the file, at any length."""
    text = str(error)
    return text if len(text) <= _MAX_CAUSE_LENGTH else f"{text[:_MAX_CAUSE_LENGTH]}..."


def _read_container(path: Path) -> list[Part]:
    with open_members(path) as members:
        header, parts = _parse_header(members.read_bytes(HEADER_NAME, MAX_HEADER)), []
        for number, entry in enumerate(header.parts):
            arrays = {name: members.read_array(f"{number}/{name}.npy") for name in entry.arrays}
            parts.append(Part(entry.kind, entry.fields, arrays))
        return upgrade_from_version_1(parts) if header.version == 1 else parts


def _parse_header(header: bytearray) -> _Header:
    too_deep = StreamdetError(f"its header nests deeper than {MAX_DEPTH} levels")
    try:
        version = msgspec.json.decode(header, type=_Version).version
        if not 1 <= version <= VERSION:
            raise StreamdetError(
                f"it has format version {version}, and this streamdet reads up to {VERSION}: "
                "upgrade streamdet"
            )
        entries = msgspec.json.decode(header, type=_Header).parts
    except RecursionError:
        raise too_deep from None
    if not entries or sum(1 + len(entry.arrays) for entry in entries) > MAX_ITEMS:
        raise StreamdetError(f"its header must list from 1 to {MAX_ITEMS} parts and arrays")
    level: list[Any] = [entry.fields for entry in entries]
    for _ in range(MAX_DEPTH):
        level = [
            value
            for outer in level
            for value in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(value, dict | list)
        ]
    if level:
        raise too_deep
    return _Header(version, entries)
