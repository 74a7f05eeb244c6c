"""One run upgrades a version-1 state file, even if no message arrives."""

import asyncio
import sqlite3
from contextlib import closing

import msgpack

import streamdet
from support import release_replay as replay


def read_state_file(path):
    """Return the format version, the manifest's keys and values, and the page bodies by number."""
    with closing(sqlite3.connect(path)) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        (head,) = database.execute("SELECT head FROM pages WHERE number = 0").fetchone()
        pages = dict(database.execute("SELECT number, body FROM pages WHERE number > 0"))
    return version, msgpack.unpackb(head), pages


def test_one_run_sets_version_2_and_replaces_every_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "state").write_bytes(replay.read_fixture("checkpoint.sqlite.gz"))
    old_version, old_manifest, old_pages = read_state_file(path)

    async def run():
        async with replay.receive_sink_events(), streamdet.Engine(replay.build_config()):
            pass

    asyncio.run(run())
    version, manifest, pages = read_state_file(path)
    assert (old_version, version) == (1, 2)
    assert old_pages and pages and pages.keys().isdisjoint(old_pages)
    assert manifest.keys() >= old_manifest.keys()
    assert len(manifest["tables"]) == len(old_manifest["tables"]) and all(
        manifest["tables"].values()
    )
