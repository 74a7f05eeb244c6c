"""Splits a byte stream into packets, and parses PUBLISH (MQTT 5.0, sections 2.1 and 3.3).

paho buffers a whole packet of up to 256 MiB before exposing it, and makes three system calls
for each. So incoming messages are read here, and paho gets the other packets.
"""

CONNACK, PUBLISH, PUBACK, PINGRESP, DISCONNECT = 0x20, 0x30, 0x40, 0xD0, 0xE0
DUP, QOS, RETAIN = 8, 6, 1
PINGREQ = b"\xc0\0"
_MAX_HEADER_BYTES = 2**17  # allowance for the topic and properties

type PublishPacket = tuple[int, int, bytes, bytes | None]
"""The first byte, the packet id (0 at QoS 0), the topic, and the payload unless it is too large."""


def _decode_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Decode a variable byte integer. Return its value and its end offset."""
    value = 0
    for i in range(4):
        value |= (data[offset + i] & 127) << 7 * i
        if data[offset + i] < 128:
            return value, offset + i + 1
    raise ValueError("a variable byte integer exceeds four bytes")


def refuses_version(packet: bytes) -> bool:
    """Whether `packet` refuses the protocol version: code 1 in MQTT 3.1.1, 0x84 in MQTT 5."""
    return packet[0] == CONNACK and get_body(packet)[1] in (1, 0x84)


def get_body(packet: bytes) -> bytes:
    """Return the bytes after the fixed header."""
    return packet[_decode_varint(packet, 1)[1] :]


def compute_publish_size(topic: str, payload: bytes, qos: int, has_properties: bool) -> int:
    """The size of the whole PUBLISH packet, to which Maximum Packet Size applies."""
    length = 2 + len(topic.encode()) + 2 * qos + has_properties + len(payload)
    return 1 + -(-length.bit_length() // 7) + length


class PacketParser:
    def __init__(self, max_bytes: int, has_properties: bool) -> None:
        self._max_bytes, self._has_properties = max_bytes, has_properties
        self._partial = bytearray()
        self._required_size = self._skip_size = 0

    def parse(self, data: bytes) -> tuple[list[PublishPacket], list[bytes]]:
        """Return the PUBLISH packets and the control packets that `data` completes."""
        messages: list[PublishPacket] = []
        control_packets: list[bytes] = []
        if self._partial:
            self._partial += data
            if len(self._partial) < self._required_size:
                return messages, control_packets
            data, self._partial = bytes(self._partial), bytearray()
        offset, size, limit = self._skip_size, len(data), self._max_bytes
        while offset < size:
            try:
                flags, length, body_start = data[offset], data[offset + 1], offset + 2
                if length > 127:
                    length, body_start = _decode_varint(data, offset + 1)
            except IndexError:
                self._required_size = 0
                break
            end = body_start + length
            is_oversized = length > limit + _MAX_HEADER_BYTES
            if (required_end := body_start + _MAX_HEADER_BYTES if is_oversized else end) > size:
                self._required_size = required_end - offset
                break
            if flags & 0xF0 != PUBLISH:
                if is_oversized:
                    raise ValueError(f"a control packet of {length} bytes is too large")
                control_packets.append(data[offset:end])
                offset = end
                continue
            start = body_start + 2 + (data[body_start] << 8 | data[body_start + 1])
            topic, packet_id = data[body_start + 2 : start], 0
            if flags & QOS:
                packet_id = data[start] << 8 | data[start + 1]
                start += 2
            if self._has_properties:
                skipped, start = _decode_varint(data, start) if data[start] else (0, start + 1)
                start += skipped
            if start > end:
                raise ValueError("a PUBLISH packet is shorter than its header")
            payload = None if is_oversized or end - start > limit else data[start:end]
            messages.append((flags, packet_id, topic, payload))
            offset = end
        self._skip_size = max(offset - size, 0)
        self._partial += data[offset:]
        return messages, control_packets
