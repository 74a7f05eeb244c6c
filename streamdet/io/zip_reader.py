"""Read the members of a ZIP archive that may be corrupt or malicious, in bounded memory."""

import io
import math
import re
import stat
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamdet.errors import StreamdetError

MAX_BYTES = 2**30
MAX_DIRECTORY_BYTES = 2**23
_BASE_BUDGET, _MAX_RATIO = 2**25, 20  # so that only a large file can allocate much memory
_READ_SIZE = 2**20

# NumPy's own parser evaluates the text, and accepts objects, records and negative lengths.
_NPY_HEADER = re.compile(
    rb"\x93NUMPY\x01\x00(?P<length>..)"
    rb"\{'descr': '(?P<dtype>[<>|](?:b1|[iu][1248]|f[248]|U[1-9]\d{0,2}))', "
    rb"'fortran_order': False, 'shape': \((?P<shape>(?:\d{1,19}(?:, ?|(?=\)))){0,8})\), \} *\n",
    re.DOTALL,
)


class _BoundedFile(io.FileIO):
    """Limits the directory's size: zipfile reads it in one call, and keeps every entry."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > MAX_DIRECTORY_BYTES:
            raise StreamdetError(f"its directory is over the limit of {MAX_DIRECTORY_BYTES} bytes")
        return super().read(size)


class MemberReader:
    """All members that are read count against one memory budget."""

    def __init__(self, archive: zipfile.ZipFile, file_size: int) -> None:
        self._archive = archive
        self._budget = self._remaining = min(_BASE_BUDGET + _MAX_RATIO * file_size, MAX_BYTES)
        self._read_names: set[str] = set()
        self._reserve(sum(member.file_size for member in archive.infolist()))

    def _reserve(self, size: int) -> None:
        self._remaining -= size
        if self._remaining < 0:
            raise StreamdetError(
                f"it unpacks to more than {self._budget} bytes, the limit for a file of its size"
            )

    def read_bytes(self, name: str, limit: int = MAX_BYTES) -> bytearray:
        if name in self._read_names:
            raise StreamdetError(f"its header names {name!r} more than once")
        self._read_names.add(name)
        member, content = self._archive.getinfo(name), bytearray()
        if member.file_size > limit:
            raise StreamdetError(f"{name!r} is over the limit of {limit} bytes")
        # zipfile stops at the declared size, but only for these methods and in reads of a set size.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise StreamdetError(f"{name!r} is compressed by a method other than deflate")
        with self._archive.open(member) as source:
            while block := source.read(_READ_SIZE):
                content += block
        return content

    def read_array(self, name: str) -> NDArray[Any]:
        content = self.read_bytes(name)
        header = _NPY_HEADER.match(content)
        length = int.from_bytes(header["length"], "little") if header else 0
        if not header or header.end() != header.end("length") + length:
            raise ValueError(f"{name!r} is not an array of plain numbers or text, in C order")
        dtype = np.dtype(header["dtype"].decode())
        shape = [int(axis) for axis in header["shape"].replace(b",", b" ").split()]
        if math.prod(shape) * dtype.itemsize != len(content) - header.end():
            raise ValueError(f"the length of {name!r} does not fit its shape, {shape}")
        # Models widen numbers to float64, and an empty array can still have many rows to iterate.
        self._reserve(max(8 * math.prod(axis or 1 for axis in shape) - len(content), 0))
        return np.frombuffer(content, dtype, offset=header.end()).reshape(shape)


@contextmanager
def open_members(path: Path) -> Iterator[MemberReader]:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # a pipe or a device may never end
        raise StreamdetError("it is not a regular file")
    with _BoundedFile(path) as file, zipfile.ZipFile(file) as archive:
        yield MemberReader(archive, status.st_size)
