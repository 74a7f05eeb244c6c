"""One source's decoder and one detector's stream table, on a simulated clock."""

import json

import msgpack

from streamdet.engine.config.limits import Limits
from streamdet.engine.config.schema import DetectorBinding
from streamdet.engine.counters import EngineCounters
from streamdet.engine.ingest.decoder import Decoder
from streamdet.engine.processing.stream_table import StreamTable
from streamdet.transports import SOURCES
from streamdet.transports.building import build_transport
from streamdet.transports.payloads import ENCODINGS

ENCODERS = {"msgpack": msgpack.packb, "json": lambda message: json.dumps(message).encode()}


def decode_messages(sent, format="msgpack"):
    """Encode each dict of `sent` as a payload, and return the decoded messages."""
    return [ENCODINGS[format].decode_message(None, ENCODERS[format](message)) for message in sent]


def score_messages(detector, sent, format="msgpack", streams="*"):
    """Score `sent` in a new stream table, and return the events and the counts."""
    table = StreamTable(DetectorBinding(detector, streams), counters := EngineCounters())
    return table.process(decode_messages(sent, format)) + table.flush(), counters.counts


def build_source(**keys):
    defaults = {"type": "mqtt", "url": "mqtt://127.0.0.1", "topic": "#"}
    return build_transport(SOURCES, defaults | keys, "source")


class Pipeline:
    def __init__(self, detector, limits=None, **source_keys):
        counters, limits = EngineCounters(), limits or Limits()
        self.decoder = Decoder(build_source(**source_keys), counters, limits)
        self.table = StreamTable(DetectorBinding(detector), counters, limits)
        self.counts, self.events, self.now = counters.counts, [], 1000.0

    def send(self, fields, delay=0.001, topic="a"):
        """Advance the clock by `delay` seconds, and then deliver `fields` as JSON."""
        self.advance_clock(delay)
        messages = self.decoder.decode([(topic, json.dumps(fields).encode())], self.now)
        self.events += self.table.process(messages, self.now)

    def advance_clock(self, seconds):
        self.now += seconds
        self.decoder.joiner.stop_waiting(self.now)
        self.events += self.table.process(self.decoder.joiner.collect(), self.now)
        self.events += self.table.stop_waiting(self.now)

    def flush(self):
        """Score all buffered samples, and return all events so far."""
        self.decoder.joiner.flush(self.now)
        self.events += (
            self.table.process(self.decoder.joiner.collect(), self.now) + self.table.flush()
        )
        return self.events

    def get_troubles(self):
        totals = "messages", "samples"
        return {kind: count for kind, count in self.counts.items() if count and kind not in totals}
