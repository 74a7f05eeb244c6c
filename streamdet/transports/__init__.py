"""Input and output: sockets, brokers, files and payload formats."""

from streamdet.registry import Registry
from streamdet.transports.contract import Sink, Source
from streamdet.transports.files import FileSink, StdoutSink
from streamdet.transports.homeassistant.sink import HomeAssistantSink
from streamdet.transports.mqtt import MqttSink, MqttSource
from streamdet.transports.notifications.apprise_sink import AppriseSink
from streamdet.transports.webhook import WebhookSink
from streamdet.transports.zeromq import ZmqSink, ZmqSource

SOURCES: Registry[Source] = Registry(
    "streamdet.sources", Source, {"zmq": ZmqSource, "mqtt": MqttSource}
)
SINKS: Registry[Sink] = Registry(
    "streamdet.sinks",
    Sink,
    {
        "stdout": StdoutSink,
        "file": FileSink,
        "zmq": ZmqSink,
        "mqtt": MqttSink,
        "homeassistant": HomeAssistantSink,
        "webhook": WebhookSink,
        "apprise": AppriseSink,
    },
)
