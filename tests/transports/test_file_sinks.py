"""The sinks that write lines."""

import asyncio
import os
import resource
from contextlib import contextmanager

import pytest

from streamdet.errors import StreamdetError
from support.transports import make_sink, run_async


def open_file_sink(path):
    sink = make_sink("file", path=str(path))
    sink.open()
    return sink


@contextmanager
def limit_file_size(size):
    """Simulate a full disk: one write is partial, and the next fails."""
    original = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, original[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", b""),
        (b'{"a":1}\n', b'{"a":1}\n'),
        (b'{"a":1}\n{"a":"\xc3', b'{"a":1}\n'),
        (b'{"a', b""),
        (b'{"a":1}\n\0\0\0', b'{"a":1}\n'),
        (b'{"a":1}', b'{"a":1}\n'),
        (b"a note", b"a note\n"),
    ],
)
@run_async
async def test_only_a_partial_event_is_truncated(tmp_path, content, expected):
    (path := tmp_path / "events").write_bytes(content)
    sink = open_file_sink(path)
    await sink.deliver({"b": 2})
    assert await sink.close(0) and path.read_bytes() == expected + b'{"b":2}\n'


@run_async
async def test_a_full_disk_leaves_whole_lines(tmp_path):
    sink = open_file_sink(path := tmp_path / "events")
    await sink.send(b"first")
    for size in 6, 9, 12:
        with pytest.raises(OSError), limit_file_size(size):
            await sink.send(b"second")
        assert path.read_bytes() == b"first\n"
    await sink.send(b"second")
    assert await sink.close(0) and path.read_bytes() == b"first\nsecond\n"


@run_async
async def test_rotation_by_renaming_truncating_or_removing(tmp_path):
    (directory := tmp_path / "logs").mkdir()
    sink = open_file_sink(path := directory / "events")
    await sink.send(b"1")
    old = path.rename(tmp_path / "old")
    await sink.send(b"2")
    assert (old.read_bytes(), path.read_bytes()) == (b"1\n", b"2\n")
    os.truncate(path, 0)
    await sink.send(b"3")
    assert path.read_bytes() == b"3\n"
    path.unlink()
    directory.rmdir()
    with pytest.raises(OSError):
        await sink.send(b"4")
    sink.sync()
    directory.mkdir()
    await sink.send(b"4")
    assert await sink.close(0) and path.read_bytes() == b"4\n"


@run_async
async def test_sync_covers_the_file_its_directory_and_a_rotated_file(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    sink = open_file_sink(path := tmp_path / "events")
    old = path.rename(tmp_path / "old")
    await sink.send(b"1")
    sink.sync()
    await sink.close(0)
    sink.sync()
    assert synced == [entry.stat().st_ino for entry in (old, path, tmp_path)]


@run_async
async def test_a_named_pipe_never_blocks_the_loop(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with pytest.raises(StreamdetError, match="cannot write"):
        open_file_sink(path)
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        sink, read = open_file_sink(path), b""
        sending = asyncio.create_task(sink.send(bytes(200_000)))
        while not read.endswith(b"\n"):
            await asyncio.sleep(0.005)
            read += reader.read() or b""
        await sending
        sink.sync()
        assert await sink.close(0) and read == bytes(200_000) + b"\n"


@pytest.mark.parametrize("has_reader", [True, False])
@run_async
async def test_lines_in_a_pipe_are_unconfirmed_until_read(tmp_path, has_reader):
    os.mkfifo(path := tmp_path / "pipe")
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader:
        sink = open_file_sink(path)
        for payload in b"1", b"2", b"3":
            await sink.send(payload)
        assert reader.read(3) == b"1\n2" and sink.unconfirmed() == 2
        if not has_reader:
            reader.close()
        assert await sink.close(0) == has_reader and sink.unconfirmed() == 2
