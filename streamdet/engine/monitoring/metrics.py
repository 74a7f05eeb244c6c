"""The engine's Prometheus metrics and health check."""

from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from streamdet.arrays import Bools
from streamdet.engine.monitoring.engine_view import EngineView
from streamdet.engine.processing.state_table import StateTable
from streamdet.engine.processing.stream_table import StreamTable

WORK_COUNTERS = {
    "messages": "Messages read",
    "samples": "Samples scored, once for each detector",
    "events": "Events raised",
    "checkpoints": "Checkpoints written",
    "streams expired": "Idle streams forgotten",
}

_STREAM_GAUGES: dict[str, tuple[str, Callable[[StateTable], Bools]]] = {
    "streams": ("Known", lambda x: x.is_live),
    "silent streams": ("Known, and not sending", lambda x: x.is_silent),
    "degraded streams": ("Not judged, or only in part", lambda x: x.is_degraded),
    "warming up streams": ("Not judged yet", StateTable.find_warming_up),
}


def find_faults(engine: EngineView) -> list[str]:
    """Describe each reason why the engine is unhealthy."""
    messages = [] if engine.ready.is_set() else ["starting"]
    for name, consumer in engine.consumers.items():
        if not consumer.source.connected:
            messages.append(f"source {name} is cut off")
    closed = engine.config.sources.keys() - engine.consumers
    closed |= engine.config.sinks.keys() - engine.dispatcher.outboxes
    messages += [f"{name} is not open" for name in sorted(closed)]
    waiting_counts = engine.dispatcher.count_waiting()
    for name, outbox in engine.dispatcher.outboxes.items():
        if outbox.is_failing or (not outbox.sink.connected and waiting_counts[name]):
            messages.append(f"events wait for sink {name}")
    if engine.checkpointer and engine.checkpointer.is_failing:
        messages.append("checkpoints are failing")
    if engine.history and engine.history.is_failing:
        messages.append("the history cannot be written")
    messages += filter(None, (table.rates.describe_mismatch() for table in engine.tables))
    messages += filter(None, map(_describe_degraded, engine.tables))
    return messages + engine.dead_letters.find_faults()


def _describe_degraded(table: StreamTable) -> str | None:
    """A silent stream is left out, since its sensor may have been retired."""
    rows = np.flatnonzero(table.states.is_degraded & ~table.states.is_silent)
    if not (len(rows) and (event := table.states.by_row[rows[0]].degradation)):
        return None
    return (
        f"{table.detector.name} has {len(rows)} degraded stream(s), "
        f"such as {event.stream!r} ({event.reason})"
    )


def build_registry(engine: EngineView) -> CollectorRegistry:
    collectors = CollectorRegistry(auto_describe=False)
    collectors.register(_EngineCollector(engine))
    ProcessCollector(registry=collectors)
    return collectors


class _EngineCollector(Collector):
    def __init__(self, engine: EngineView) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        engine, counts = self._engine, dict(self._engine.counters.counts)
        for kind, help_text in WORK_COUNTERS.items():
            yield CounterMetricFamily(_format_name(kind), help_text, counts.pop(kind, 0))
        troubles = CounterMetricFamily(
            _format_name("troubles"), "Losses and faults", labels=["kind"]
        )
        for kind, count in counts.items():
            troubles.add_metric([kind], count)
        yield troubles
        yield GaugeMetricFamily(
            _format_name("healthy"), "1 if /health says ok", not find_faults(engine)
        )
        for words, (help_text, get_flags) in _STREAM_GAUGES.items():
            stream_counts: Counter[str] = Counter()
            for table in engine.tables:  # a detector may have several
                stream_counts[table.detector.name] += int(get_flags(table.states).sum())
            yield _build_gauge(words, help_text, "detector", stream_counts)
        backlogs = {name: consumer.backlog.size for name, consumer in engine.consumers.items()}
        yield _build_gauge("backlog bytes", "Read, and not yet scored", "source", backlogs)
        waiting = engine.dispatcher.count_waiting()
        yield _build_gauge("waiting events", "Not yet confirmed", "sink", waiting)
        if history := engine.history:
            name, help_text = _format_name("history write seconds"), "CPU time of periodic writes"
            yield CounterMetricFamily(name, help_text, history.write_seconds)
        if checkpointer := engine.checkpointer:
            name = _format_name("checkpoint pause seconds")
            help_text = "Time that checkpoints held up scoring"
            yield CounterMetricFamily(name, help_text, checkpointer.total_pause_seconds)
            name = _format_name("checkpoint longest pause seconds")
            yield GaugeMetricFamily(name, "The longest such pause", checkpointer.max_pause_seconds)


def _format_name(words: str) -> str:
    return f"streamdet {words}".replace(" ", "_")


def _build_gauge(words: str, help_text: str, label: str, values: dict[str, int]) -> Metric:
    family = GaugeMetricFamily(_format_name(words), help_text, labels=[label])
    for name, value in values.items():
        family.add_metric([name], value)
    return family
