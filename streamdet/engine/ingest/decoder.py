"""Decodes payloads with the source's format, then names and joins channels by its layout."""

import struct
from collections.abc import Sequence

from streamdet.engine.alignment.joiner import Joiner
from streamdet.engine.config.limits import Limits
from streamdet.engine.counters import EngineCounters
from streamdet.errors import BadMessage
from streamdet.transports.contract import Delivery, Source
from streamdet.transports.layout import Layout, make_topic_parser
from streamdet.transports.payloads import FLAT, MAX_NAME, Decoded, Message, Reading
from streamdet.transports.payloads.contract import MAX_INDEX, MAX_TIME
from streamdet.transports.payloads.native import Native

MAX_ITEMS = 2**17  # per payload, since each item can have its own long name

_pack_float = struct.Struct("d").pack


class Decoder:
    def __init__(self, source: Source, counters: EngineCounters, limits: Limits) -> None:
        self._source, self._counters, layout = source, counters, source.layout
        self.joiner = Joiner(layout, counters, limits)
        self._parse_topic = make_topic_parser(getattr(source.settings, "topic", ""))
        self._channel_indexes = {
            name: channel_index for channel_index, name in enumerate(layout.channels)
        }
        self._logged_kinds: set[str] = set()
        self._decode_native = None
        if isinstance(source.format, Native) and layout == Layout() and not self._parse_topic:
            self._decode_native = source.format.encoding.decode_message

    def decode(self, deliveries: Sequence[Delivery], now: float) -> list[Message]:
        self._counters.counts["messages"] += len(deliveries)
        if decode_native := self._decode_native:
            messages = []
            for topic, payload in deliveries:
                try:
                    messages.append(decode_native(topic, payload))
                except BadMessage as error:
                    self._report_error(topic, error)
            return messages
        for topic, payload in deliveries:
            try:
                self._decode_payload(topic, payload, now)
            except BadMessage as error:
                self._report_error(topic, error)
            except Exception as error:  # an exception in a plugin must not stop the other streams
                self._report_error(topic, BadMessage(f"the format failed on it: {error!r}"))
        return self.joiner.collect()

    def _decode_payload(self, topic: str | None, payload: bytes, now: float) -> None:
        parse_topic = self._parse_topic
        stream, channel = parse_topic(topic) if parse_topic and topic else (topic or "", "")
        if channel and self._channel_indexes and channel not in self._channel_indexes:
            return self._ignore_channel(topic, channel)
        items, item = self._source.format.read(self._source.layout.stream or stream, payload), None
        for item_index, item in enumerate(items):
            if item_index == MAX_ITEMS:
                raise BadMessage(f"readings after the first {MAX_ITEMS} are dropped")
            try:
                self._add_item(item, topic, channel, now)
            except BadMessage as error:
                self._report_error(topic, error)
        if item is None:
            self._count_ignored("ignored messages", topic, "it has no field to read")

    def _add_item(self, item: Decoded, topic: str | None, channel: str, now: float) -> None:
        if isinstance(item, BadMessage):
            raise item
        if isinstance(item, Reading):
            channel = item.channel or channel
            item = Message(item.stream, _pack_float(item.value), FLAT, None, item.time, item.fold)
        channel_index = self._channel_indexes.get(channel)
        if channel and channel_index is None:
            if self._channel_indexes:
                return self._ignore_channel(topic, channel)
            item.stream = f"{item.stream}/{channel}" if item.stream else channel
        _validate_message(item)
        self.joiner.add(item, channel_index, now)

    def _report_error(self, topic: str | None, error: BadMessage) -> None:
        self._counters.report_trouble("bad messages", f"{self._describe_origin(topic)}: {error}")

    def _ignore_channel(self, topic: str | None, channel: str) -> None:
        self._count_ignored("ignored readings", topic, f"{channel!r} is not in `channels`")

    def _count_ignored(self, kind: str, topic: str | None, cause: str) -> None:
        """Count ignored input. Only the first of each kind is logged, to reveal a misspelt name."""
        if kind in self._logged_kinds:
            self._counters.counts[kind] += 1
        else:
            self._logged_kinds.add(kind)
            origin = self._describe_origin(topic)
            self._counters.report_trouble(kind, f"{origin}: {cause}; others are only counted")

    def _describe_origin(self, topic: str | None) -> str:
        return self._source.address if topic is None else f"topic {topic!r}"


def _validate_message(message: Message) -> None:
    if not 0 < len(message.stream) <= MAX_NAME:
        raise BadMessage(f"it needs a topic or the source's `stream`, up to {MAX_NAME} characters")
    if not message.stream.isascii():
        message.stream = message.stream.encode(errors="replace").decode()  # lone surrogates
    # NumPy scalars are converted because a checkpoint cannot serialise them.
    if message.index is not None:
        message.index = int(message.index)
        if not 0 <= message.index <= MAX_INDEX:
            raise BadMessage(f"its index, {message.index}, is not between 0 and {MAX_INDEX}")
    if message.time is not None:
        message.time = float(message.time)
        if not abs(message.time) <= MAX_TIME:
            raise BadMessage(f"its time, {message.time}, is out of range")
    if len(message.values) % (8 * max(message.width, 1)):
        raise BadMessage(f"{len(message.values)} bytes are not whole rows of {message.width=}")
