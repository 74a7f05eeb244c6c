"""Detectors with accepted and named episodes added, and the tables that score streams with them.

A configured table has the decisions that apply to all its streams. A stream with decisions of its
own has a table of its own. A table's key names its revision, so that a checkpoint can be restored
whether it was written before or after a decision.
"""

import hashlib
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple
from urllib.parse import unquote

from streamdet.detection.detector import Detector
from streamdet.engine.counters import EngineCounters
from streamdet.engine.feedback.decisions import Decision, DecisionStore
from streamdet.engine.processing.stream_table import Revision, StreamTable
from streamdet.errors import StreamdetError

type DetectorUpdater = Callable[..., Detector]
"""`streamdet_tools.update_detector`, which the runtime may not import."""

_KEY_PATTERN = re.compile(r"\w+\+(?P<digest>\w+)(@(?P<stream>[^: ]*))?")


class Move(NamedTuple):
    """The streams that `table` has must be scored with `decisions`: all, or only `stream`."""

    table: StreamTable
    stream: str | None
    decisions: list[Decision]

    def list_streams(self) -> list[str]:
        return [name for name in self.table.states.streams if self.stream in (None, name)]


class Reviser:
    def __init__(
        self,
        store: DecisionStore,
        update_detector: DetectorUpdater | None,
        counters: EngineCounters,
    ) -> None:
        self._store, self._update_detector, self._counters = store, update_detector, counters
        self._detectors: dict[str, Detector] = {}
        self._unfit: set[tuple[str, str]] = set()  # a base's fingerprint, and a decision's id

    def restore_tables(self, tables: list[StreamTable], keys: Collection[str]) -> list[StreamTable]:
        """`tables` as they were when a checkpoint with `keys` was written."""
        configured, own_tables, digests = list(tables), [], []
        for key in keys:
            if not (match := _KEY_PATTERN.match(key)):
                continue
            stream = None if match["stream"] is None else unquote(match["stream"])
            revision = Revision(match["digest"], stream)
            digests.append(revision.digest)
            for number, table in enumerate(tables):
                if key != table.format_key(table.base_detector.fingerprint + revision.suffix):
                    continue
                if detector := self._load_detector(table.base_detector, revision.digest):
                    if stream is None:
                        configured[number] = table.derive(detector, revision)
                    else:
                        own_tables.append(table.derive(detector, revision))
        self._store.remove_unused_files(digests)
        return configured + own_tables

    def find_moves(self, tables: Sequence[StreamTable]) -> Iterator[Move]:
        decisions = [x for x in self._store.decisions if x.scope]
        streams = {x.stream for x in decisions if x.scope == "stream"}
        for table in tables if decisions or any(x.revision.digest for x in tables) else ():
            if not table.is_scoring:
                continue
            own_stream = table.revision.stream
            shared = self._select_decisions(table.base_detector, None)
            if own_stream is None and _compute_digest(table, shared) != table.revision.digest:
                yield Move(table, None, shared)
                continue
            if own_stream is not None and not table.claims_stream(own_stream):
                yield Move(table, own_stream, shared)
            for stream in filter(
                table.claims_stream, streams if own_stream is None else [own_stream]
            ):
                selected = self._select_decisions(table.base_detector, stream)
                is_misplaced = (selected == shared) != (own_stream is None)
                if is_misplaced or _compute_digest(table, selected) != table.revision.digest:
                    yield Move(table, stream, selected)

    def _select_decisions(self, base: Detector, stream: str | None) -> list[Decision]:
        return [
            decision
            for decision in self._store.list_revisions(stream)
            if decision.applies_to(base, stream)
            and (base.fingerprint, decision.id) not in self._unfit
        ]

    def prepare_move(self, move: Move) -> None:
        """Build its detector, which may be slow. A decision that does not fit is left out."""
        for count, decision in enumerate(move.decisions, 1):
            try:
                self.build_detector(move.table, move.decisions[:count])
            except Exception as error:  # no fault in the tools may stop the engine
                self._unfit.add((move.table.base_detector.fingerprint, decision.id))
                cause = f"{decision.id} on {move.table.detector.name}: {error}"
                return self._counters.report_trouble("feedback not applied", cause)

    def try_decision(self, table: StreamTable, decision: Decision) -> None:
        """Raise StreamdetError unless it can be added to those of its stream."""
        earlier = self._select_decisions(table.base_detector, decision.stream)
        self.build_detector(table, [*earlier, decision])

    def build_stream_detector(self, table: StreamTable, stream: str) -> Detector:
        return self.build_detector(table, self._select_decisions(table.base_detector, stream))

    def build_detector(self, table: StreamTable, decisions: Sequence[Decision]) -> Detector:
        if not (digest := _compute_digest(table, decisions)):
            return table.base_detector
        if detector := self._load_detector(table.base_detector, digest):
            return detector
        if self._update_detector is None:
            raise StreamdetError(
                "this engine cannot update detectors; create it with "
                "`update_detector=streamdet_tools.update_detector`"
            )
        *earlier, last = decisions
        previous, recordings = self.build_detector(table, earlier), [self._store.load_samples(last)]
        change = {"targets": {last.label: recordings}} if last.label else {"normal": recordings}
        detector = self._update_detector(previous, episode=last.span, **change)
        detector.name = previous.name
        self._store.save_detector(digest, detector)
        self._detectors[digest] = detector
        return detector

    def _load_detector(self, base: Detector, digest: str) -> Detector | None:
        if digest not in self._detectors and (detector := self._store.load_detector(digest)):
            self._detectors[digest], detector.name = detector, base.name
        return self._detectors.get(digest)

    def apply_move(self, tables: Sequence[StreamTable], move: Move) -> list[StreamTable] | None:
        """Return the tables after it, or None if `prepare_move` has yet to build its detector."""
        source, stream, decisions = move
        digest = _compute_digest(source, decisions)
        if not (detector := self._detectors.get(digest) if digest else source.base_detector):
            return None
        if stream is not None and decisions == self._select_decisions(source.base_detector, None):
            target = next(
                x for x in tables if x.base_key == source.base_key and x.revision.stream is None
            )
        else:
            target = source.derive(detector, Revision(digest, stream))
        source.transfer_streams(move.list_streams(), target)
        if stream is None:
            return [target if table is source else table for table in tables]
        kept = [x for x in tables if x is not source or source.revision.stream is None]
        return kept if target in kept else [*kept, target]


def _compute_digest(table: StreamTable, decisions: Sequence[Decision]) -> str:
    """Empty for no decisions."""
    text = " ".join([table.base_detector.fingerprint, *(decision.id for decision in decisions)])
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest() if decisions else ""
