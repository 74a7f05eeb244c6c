"""Buffers the new streams of a self-starting detector, and moves each to the table for its rate."""

import logging
import time
from collections.abc import Collection, Iterable

import numpy as np

from streamdet.detection import self_starting
from streamdet.detection.detector import Detector
from streamdet.detection.events import Event
from streamdet.detection.scales import ScaleDesign, ScaleMonitor
from streamdet.engine.alignment.sampling import Probe, Variant, choose_variant
from streamdet.engine.config.limits import Limits
from streamdet.engine.config.schema import DetectorBinding
from streamdet.engine.counters import EngineCounters
from streamdet.engine.processing import silence
from streamdet.engine.processing.state_table import StreamState
from streamdet.engine.processing.stream_table import StreamTable
from streamdet.engine.processing.workers import WorkerPool
from streamdet.engine.self_starting.variant_table import VariantTable, parse_variant
from streamdet.transports.payloads import MISSING, Message

log = logging.getLogger(__name__)

MAX_VARIANTS = 64  # each message is looked up in every table
_MIN_DETECTABLE_SAMPLES = 100  # with fewer, a stream is still warming up
_IDLE_SECONDS = 30.0  # after which so many samples wait for no further message


def build_placeholder_detector(name: str) -> Detector:
    """The detector of a ProbeTable. It scores nothing, but it compiles the variants' kernels."""
    design = ScaleDesign(level_count=1, interval=1.0, learns=True)
    detector = self_starting.build_detector(ScaleMonitor(design, [0]))
    detector.name = name
    return detector


class ProbeTable(StreamTable):
    """Its streams are listed, saved and expired like any others, and are not yet scored."""

    is_scoring = False

    def __init__(
        self,
        binding: DetectorBinding,
        counters: EngineCounters,
        limits: Limits,
        workers: WorkerPool,
    ) -> None:
        super().__init__(binding, counters, limits, workers)
        self._binding, self._workers = binding, workers
        self._variant_tables: dict[Variant, VariantTable] = {}
        self._ready_names: dict[str, None] = {}  # the streams that have a choice, in order

    def bind(self, binding: DetectorBinding, tables: Iterable[StreamTable]) -> None:
        """Take the settings and the variants' tables that a start or a reload has left."""
        self._binding = binding
        self._variant_tables = {
            table.variant: table
            for table in tables
            if isinstance(table, VariantTable) and table.detector.name == self.detector.name
            if table.revision.stream is None
        }

    def restore_stream(
        self, stream: StreamState, now: float, deadline: float | None = None
    ) -> None:
        super().restore_stream(stream, now, deadline)
        if stream.probe and stream.probe.choice:
            self._ready_names[stream.name] = None

    def process(self, messages: Iterable[Message], now: float = 0.0) -> list[Event]:
        states, self.scorer.now, arrival_time = self.states, now, time.time()
        for table in self._variant_tables.values():
            adopted = table.states.streams
            messages = [x for x in messages if x.stream not in adopted]
        for message in messages:
            name, has_samples = message.stream, message.values or message.width == MISSING
            if not (has_samples and self.matches(name)):
                continue
            if (stream := states.streams.get(name) or self._add_stream(name)) is None:
                continue
            message.arrival_time = message.arrival_time or arrival_time
            stream.probe = stream.probe or Probe()
            stream.probe.add_message(message)
            states.is_dirty[stream.row], states.arrival_times[stream.row] = True, now
            self._choose_variant(stream, is_final=False)
        return []

    def sweep(self, now: float) -> list[Event]:
        """No stream is silent, since none is known to be due."""
        states = self.states
        self.stop_probing(now - _IDLE_SECONDS)
        expired = silence.find_expired(states, self._limits, self._capacity, now).tolist()
        self._counters.counts["streams expired"] += len(expired)
        return self.drop_streams([states.by_row[row] for row in expired])

    def move_streams(self, now: float) -> dict[VariantTable, list[Message]]:
        """Move the streams that have a choice, and return the messages for each table to score.

        Do not call it while a checkpoint is being copied, which could then lack such a stream.
        """
        names, self._ready_names = self._ready_names, {}
        unscored: dict[VariantTable, list[Message]] = {}
        for stream in filter(None, map(self.states.streams.get, names)):
            if (probe := stream.probe) and (choice := probe.choice):
                table = self.get_or_add_table(choice.variant)
                if not table.states.streams:
                    interval = f"{1 / rate:g} s" if (rate := table.variant.rate) else "unknown"
                    log.info("the interval of %r is %s", stream.name, interval)
                if choice.sampling and not table.variant.rate:
                    choice.sampling.max_step = np.inf
                self.states.remove(stream)
                table.adopt_stream(stream.name, choice, now)
                unscored.setdefault(table, []).extend(probe.messages)
        return unscored

    def stop_probing(self, idle_since: float = np.inf) -> None:
        """Choose from the messages so far, for each idle stream that may have a detection."""
        for stream in self.states.streams.values():
            is_long = stream.probe and stream.probe.sample_count >= _MIN_DETECTABLE_SAMPLES
            if is_long and self.states.arrival_times[stream.row] <= idle_since:
                self._choose_variant(stream, is_final=True)

    def _choose_variant(self, stream: StreamState, is_final: bool) -> None:
        probe, settings = stream.probe, self._binding.self_starting
        assert probe and settings
        probe.choice = probe.choice or choose_variant(
            probe.messages, settings.rate, settings.counters, is_final
        )
        if probe.choice:
            self._ready_names[stream.name], self.states.is_dirty[stream.row] = None, True

    def get_or_add_table(self, variant: Variant) -> VariantTable:
        name, tables = self.detector.name, self._variant_tables
        if variant not in tables and len(tables) >= MAX_VARIANTS and variant != Variant():
            cause = f"{name} has {MAX_VARIANTS} rates or shapes, so others count as one channel"
            self._counters.report_trouble("streams without a rate", f"{cause} of unknown rate")
            variant = Variant()
        if variant not in tables:
            table = VariantTable(
                self._binding, variant, self._counters, self._limits, self._workers
            )
            tables[variant], table.scorer.observers = table, self.scorer.observers
        return tables[variant]


def list_tables(tables: Iterable[StreamTable], keys: Collection[str]) -> list[StreamTable]:
    """`tables`, with a new table for each variant that `keys` shows an earlier setup to have."""
    listed = list(tables)
    for table in [table for table in listed if isinstance(table, ProbeTable)]:
        variants = filter(None, (parse_variant(key, table.detector.name) for key in keys))
        listed += dict.fromkeys(map(table.get_or_add_table, variants))
    return listed
