"""Config keys for a source's stream names, channels and sampling interval."""

import re
from collections.abc import Callable
from typing import Annotated

import msgspec

from streamdet.errors import StreamdetError
from streamdet.transports.payloads import MAX_NAME

STREAM, CHANNEL = "{stream}", "{channel}"

_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_NAME)]


class Layout(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    stream: _Name | None = None
    """The stream name to use instead of the topic."""
    channels: Annotated[tuple[_Name, ...], msgspec.Meta(max_length=1024)] = ()
    """The names of the channels that form a sample."""
    columns: Annotated[tuple[_Name, ...], msgspec.Meta(max_length=1024)] = ()
    """For each channel, the name of the detector's column, where the names differ."""
    interval: Annotated[float, msgspec.Meta(ge=1e-6, le=1e7)] | None = None
    """The sampling interval in seconds. If set, samples are aligned to a time grid."""
    wait: Annotated[float, msgspec.Meta(gt=0, le=1e8)] | None = None
    """The timeout in seconds for a sample's remaining channels."""
    hold: bool | None = None
    """Whether a value lasts until the next one arrives. By default, as in the training data."""

    def __post_init__(self) -> None:
        if len(set(self.channels)) < len(self.channels):
            raise StreamdetError(f"`channels` has a duplicate name: {self.channels}")
        if len(set(self.columns)) < len(self.columns):
            raise StreamdetError(f"`columns` has a duplicate name: {self.columns}")
        if self.channels and len(self.columns) not in (0, len(self.channels)):
            raise StreamdetError(
                f"`columns` has {len(self.columns)} names, and `channels` has {len(self.channels)}"
            )
        if self.wait and not (self.channels or self.interval or self.hold):
            raise StreamdetError("`wait` applies only with `channels` or `interval`")

    @property
    def names(self) -> tuple[str, ...]:
        """The names by which the channels are matched to a detector's columns."""
        return self.columns or self.channels


def make_mqtt_filter(template: str) -> str:
    """Replace the {stream} and {channel} levels of a topic template with MQTT wildcards."""
    levels = ["+" if level in (STREAM, CHANNEL) else level for level in template.split("/")]
    if re.search(r"\{\w+\}", topic_filter := "/".join(levels)) or template.count(CHANNEL) > 1:
        raise StreamdetError(
            f"`topic` allows only {STREAM} and one {CHANNEL} as placeholders, each a whole level"
        )
    return topic_filter


def make_zmq_prefix(template: str) -> str:
    """The constant prefix of a topic template, for a ZeroMQ subscription."""
    make_mqtt_filter(template)
    return template.partition(STREAM)[0].partition(CHANNEL)[0]


def make_topic_parser(template: str) -> Callable[[str], tuple[str, str]] | None:
    """Build a function from topic to (stream, channel). None if `template` has no placeholder."""
    template_levels = template.split("/")
    if STREAM not in template_levels and CHANNEL not in template_levels:
        return None
    stream_levels = [i for i, level in enumerate(template_levels) if level == STREAM]
    channel_level = template_levels.index(CHANNEL) if CHANNEL in template_levels else None
    min_level_count = max(*stream_levels, channel_level or 0, 0) + 1

    def parse_topic(topic: str) -> tuple[str, str]:
        if len(levels := topic.split("/")) < min_level_count:
            return topic, ""
        channel_name = "" if channel_level is None else levels[channel_level]
        indices = stream_levels or [i for i in range(len(levels)) if i != channel_level]
        return "/".join([levels[i] for i in indices]), channel_name

    return parse_topic
