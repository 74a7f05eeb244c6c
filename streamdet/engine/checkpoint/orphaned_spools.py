"""Recovers the spools of MQTT sources that the config no longer has.

A spool's file is deleted only after a checkpoint covers its messages. That checkpoint also has
the spool's receipt, so that a crash before the deletion does not repeat them.
"""

import glob
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from streamdet.engine.checkpoint.store import Manifest
from streamdet.engine.counters import EngineCounters
from streamdet.errors import StreamdetError
from streamdet.transports import SOURCES
from streamdet.transports.building import build_transport
from streamdet.transports.contract import Delivery, Host, Source
from streamdet.transports.layout import make_mqtt_filter
from streamdet.transports.mqtt.session import Session
from streamdet.transports.mqtt.source import MqttSource
from streamdet.transports.mqtt.spool import Spool

type Decode = Callable[[str, Source, Sequence[list[Delivery]]], None]
"""Receives a source's name, an unopened source with its format and layout, and its batches."""


class _Orphan(NamedTuple):
    source_name: str
    receipt: bytes


class OrphanedSpools:
    def __init__(self, state_path: Path, counters: EngineCounters) -> None:
        self._state_path, self._counters = state_path, counters
        self._orphans: dict[Path, _Orphan] = {}

    def recover(self, manifest: Manifest, sources: Iterable[Source], decode: Decode) -> None:
        """Pass to `decode` the unscored messages of each spool that none of `sources` uses."""
        pattern = f"{glob.escape(self._state_path.name)}.{'[0-9a-f]' * 12}.spool"
        for path in sorted(set(self._state_path.parent.glob(pattern)) - self._get_paths(sources)):
            try:
                self._recover_spool(path, manifest, decode)
            except StreamdetError as error:
                self._counters.report_trouble("failed reads", f"{error}; it is not deleted")

    def add_closed(self, name: str, source: Source, sources: Iterable[Source]) -> None:
        """Register the spool of a drained `source`, unless one of `sources` continues it."""
        for path in self._get_paths([source]) - self._get_paths(sources):
            self._add_orphan(path, name, source.receipt())

    def get_receipts(self) -> dict[str, bytes]:
        """By file name too, since a source with another `client_id` may have the source's name."""
        orphans = self._orphans.items()
        return {key: x.receipt for path, x in orphans for key in (path.name, x.source_name)}

    def delete_covered(self, receipts: Mapping[str, bytes], sources: Iterable[Source]) -> None:
        """Delete the spools that a written checkpoint's `receipts` cover, unless in use again."""
        for path, orphan in list(self._orphans.items()):
            if path in self._get_paths(sources):
                del self._orphans[path]
            elif receipts.get(path.name) == orphan.receipt:
                try:
                    path.unlink(missing_ok=True)
                except OSError as error:
                    cause = f"cannot delete {path}: {error.strerror}"
                    self._counters.report_trouble("failed writes", cause)
                else:
                    del self._orphans[path]

    def _get_paths(self, sources: Iterable[Source]) -> set[Path]:
        return {x.get_spool_path(self._state_path) for x in sources if isinstance(x, MqttSource)}

    def _recover_spool(self, path: Path, manifest: Manifest, decode: Decode) -> None:
        with closing(Spool(path)) as spool:
            origin = spool.read()[0].origin
        name, report = origin.source_name or path.name, self._counters.report_trouble
        receipt = manifest.receipts.get(path.name, manifest.receipts.get(name))
        host = Host(report, identity=manifest.identity, receipt=receipt)
        with closing(Session(host, origin.client_id, lambda: None)) as session:
            session.open_spool(path, make_mqtt_filter(origin.table.get("topic", "#")), origin)
            batches = list(iter(session.drain, []))
            self._add_orphan(path, name, session.make_receipt())
        if batches:
            try:
                source = build_transport(SOURCES, origin.table, f"cannot decode {path}")
            except StreamdetError as error:
                report("messages lost", str(error), sum(map(len, batches)))
            else:
                decode(name, source, batches)

    def _add_orphan(self, path: Path, name: str, receipt: bytes | None) -> None:
        self._orphans[path] = _Orphan(name, receipt or b"")
        cause = f"{name} was changed or removed: messages that its broker still has are not scored"
        self._counters.report_trouble("sessions lost", cause)
