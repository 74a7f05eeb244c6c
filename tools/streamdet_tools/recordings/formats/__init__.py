"""Detect a file's format and open it with that format's reader.

A reader is a module in this package with an `open_table` function. Readers are imported lazily.
"""

import io
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from streamdet.errors import StreamdetError
from streamdet.io.container import HEADER_NAME
from streamdet.timeseries.tables import Table
from streamdet_tools.recordings.formats import raw
from streamdet_tools.recordings.options import ReadOptions


class Format(NamedTuple):
    name: str
    module: str
    suffixes: str
    magic: bytes | None = None


FORMATS = [
    Format("NumPy", "npy", ".npy", rb"\x93NUMPY"),
    Format("a NumPy archive", "npz", ".npz", rb"PK\x03\x04.{26}[^\0]{1,200}?\.npy"),
    Format("a workbook", "workbook", ".xlsx .xlsm .xlsb .xls .ods", rb"\xd0\xcf\x11\xe0"),
    Format("HDF5", "hdf5", ".h5 .hdf5", rb"\x89HDF"),
    Format("audio", "audio", ".wav .flac", rb"(RIFF|RIFX|RF64)....WAVE|fLaC"),
    Format("MATLAB", "matlab", ".mat", rb"MATLAB \d\.\d MAT-file"),
    Format("Parquet", "parquet", ".parquet", rb"PAR1\x15"),
    Format("EDF", "edf", ".edf .bdf", rb"(0 {7}|\xffBIOSEMI)[^\n]{160}(\d\d\.\d\d\.\d\d){2}"),
    Format("WFDB", "wfdb", ".hea"),
    Format("miniSEED", "miniseed", ".mseed .miniseed", rb"\d{6}[DRQM][ \0].{12}[\0-\x08]|MS\x03"),
    Format("LabVIEW", "lvm", ".lvm", rb"LabVIEW Measurement"),
    Format("LabVIEW TDMS", "tdms", ".tdms", rb"TDSm"),
    Format("SigMF", "sigmf", ".sigmf .sigmf-meta .sigmf-data"),
]
_COMPRESSIONS = {
    rb"\x1f\x8b\x08": "gzip",
    rb"BZh\d1AY": "bz2",
    rb"\xfd7zXZ": "lzma",
    rb"\x28\xb5\x2f\xfd": "compression.zstd",
}
_WORKBOOK_MEMBERS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}


@contextmanager
def open_table(path: Path, options: ReadOptions) -> Iterator[Table]:
    with ExitStack() as stack:
        is_stdin = str(path) == "-"
        file: Any = io.BufferedReader(sys.stdin.buffer) if is_stdin else path.open("rb")
        stack.callback(file.detach if is_stdin else file.close)
        try:
            yield _open_file(file, None if is_stdin else path, path, stack, options)
        except Exception as error:  # The modules are imported only for a file that needs them.
            if type(error).__name__ not in ("error", "LZMAError", "ZstdError", "BadZipFile"):
                raise
            raise StreamdetError(f"cannot be decompressed: {error}") from None


def _open_file(
    file: Any, path: Path | None, name: Path, stack: ExitStack, options: ReadOptions
) -> Table:
    """`path` is None if `file` exists only as a stream. `name` gives the suffix."""
    prefix = file.peek(256)
    dtype = options.dtype or raw.DTYPE_BY_SUFFIX.get(name.suffix.lower())
    # Raw binary can begin with any bytes.
    may_be_archive = not dtype or name.suffix.lower() in (".gz", ".bz2", ".xz", ".zst", ".zip")
    for magic, module in _COMPRESSIONS.items() if may_be_archive else ():
        if re.match(magic, prefix):
            file = io.BufferedReader(stack.enter_context(import_module(module).open(file)))
            return _open_file(file, None, name.with_suffix(""), stack, options)
    format = _detect_format(name, prefix)
    if may_be_archive and not format and prefix.startswith(b"PK\x03\x04"):
        path = _ensure_seekable(file, path, name, stack)
        archive = stack.enter_context(zipfile.ZipFile(path))
        if _WORKBOOK_MEMBERS.isdisjoint(archive.namelist()):
            member = _choose_member(archive, options.sheet)
            file = io.BufferedReader(stack.enter_context(archive.open(member)))
            return _open_file(file, None, Path(member), stack, options._replace(sheet=None))
        format, file = _detect_format(Path("a.xlsx"), b""), archive.fp
    if dtype:
        return raw.open_table(file, dtype, options.interleaved or 1)
    if options.interleaved:
        raise StreamdetError("--interleaved is for raw binary, and requires --dtype")
    if format is None:
        is_json = re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"', prefix)
        reader = import_module(f"{__name__}.{'json_lines' if is_json else 'delimited'}")
        return reader.open_table(file, options)  # type: ignore[no-any-return]
    path = _ensure_seekable(file, path, name, stack)
    stack.enter_context(wrap_library_errors(format.name))
    reader = import_module(f"{__name__}.{format.module}")
    return reader.open_table(path, stack, options)  # type: ignore[no-any-return]


def _ensure_seekable(file: Any, path: Path | None, name: Path, stack: ExitStack) -> Path:
    """Return `path`, or that of a temporary copy if `file` has no random access."""
    if path is None or not file.seekable():
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), f"recording{name.suffix}")
        with path.open("wb") as copy:
            shutil.copyfileobj(file, copy)
    return path


def _choose_member(archive: zipfile.ZipFile, name: str | None) -> str:
    members = [x for x in archive.namelist() if not re.search(r"(^|/)(\.|__MACOSX)|/$", x)]
    if HEADER_NAME in members:
        raise StreamdetError("it is a model or a detector, not a recording")
    if name not in members and (name is not None or len(members) != 1):
        listed = ", ".join(map(repr, members[:20]))
        raise StreamdetError(
            f"the zip file has {len(members)} files; --sheet takes one of {listed}"
        )
    if archive.getinfo(name := name or members[0]).flag_bits & 1:
        raise StreamdetError("the zip file is encrypted")
    return name


def _detect_format(path: Path, prefix: bytes) -> Format | None:
    """Match the magic bytes, or else the suffix. Return None for text."""
    suffix = path.suffix.lower()
    if suffix == ".dat" and path.with_suffix(".hea").exists():
        suffix = ".hea"
    by_magic = [f for f in FORMATS if f.magic and re.match(f.magic, prefix, re.DOTALL)]
    return next(iter(by_magic + [f for f in FORMATS if suffix in f.suffixes.split()]), None)


@contextmanager
def wrap_library_errors(format_name: str) -> Iterator[None]:
    try:
        yield
    except StreamdetError:
        raise
    except Exception as error:  # Each library raises its own exception types for a corrupt file.
        if isinstance(error, ModuleNotFoundError):
            raise StreamdetError(
                f"reading this {format_name} file needs the package {error.name}, from the "
                "`formats` extra: run pip install '.[formats]' in a clone of streamdet"
            ) from None
        raise StreamdetError(f"cannot be read as {format_name}: {error}") from error
