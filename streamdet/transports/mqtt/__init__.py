"""MQTT 5 and 3.1.1 sources and sinks at QoS 1 where the broker allows it.

They run on the event loop.
"""

from streamdet.transports.mqtt.sink import MqttSink
from streamdet.transports.mqtt.source import MqttSource

__all__ = ["MqttSink", "MqttSource"]
