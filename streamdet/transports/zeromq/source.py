"""Receives messages of one payload frame, or of a topic frame and a payload frame."""

import zmq

from streamdet.transports.contract import ALONE, BATCH_BYTES, BATCH_MESSAGES, Delivery, Host, Source
from streamdet.transports.layout import make_zmq_prefix
from streamdet.transports.payloads import MAX_NAME
from streamdet.transports.zeromq.endpoint import NOBLOCK, Endpoint
from streamdet.transports.zeromq.settings import SourceSettings

MIN_FRAME_LIMIT = 2**24
_MAX_TOPIC_BYTES = 4 * MAX_NAME


class ZmqSource(Endpoint, Source):
    settings_type = SourceSettings

    def __init__(self, settings: SourceSettings) -> None:
        super().__init__(settings)
        self.pushes_back = settings.socket == "pull"

    def open(self, host: Host = ALONE) -> None:
        # At MAXMSGSIZE libzmq disconnects, which loses valid messages too, so set it high.
        limit = max(2 * host.max_bytes, MIN_FRAME_LIMIT)
        options: dict[int, int] = {zmq.MAXMSGSIZE: limit, zmq.RCVHWM: self.settings.high_water_mark}
        if self.pushes_back:
            self._open_socket(host, zmq.PULL, options)
        else:
            subscription = make_zmq_prefix(self.settings.topic).encode()
            self._open_socket(host, zmq.SUB, {**options, zmq.SUBSCRIBE: subscription})

    async def wait(self) -> None:
        await self._wait_until(self._is_readable)

    def drain(self) -> list[Delivery]:
        deliveries: list[Delivery] = []
        receive, limit, size = self._socket.recv, self._host.max_bytes, 0
        try:
            for _ in range(BATCH_MESSAGES):
                frame, topic = receive(NOBLOCK, False), None
                if frame.more:
                    topic_frame, frame = frame, receive(NOBLOCK, False)
                    if frame.more or len(topic_frame) > _MAX_TOPIC_BYTES:
                        while frame.more:
                            frame = receive(NOBLOCK, False)
                        self._reject("expected a payload frame, after at most a short topic")
                        continue
                    topic = topic_frame.bytes.decode(errors="replace")
                if (length := len(frame)) > limit:
                    self._reject(f"the payload has {length} bytes; the limit is {limit}")
                    continue
                deliveries.append((topic, frame.bytes))
                if (size := size + length) >= BATCH_BYTES:
                    break
        except zmq.Again:
            pass
        return deliveries

    def _reject(self, cause: str) -> None:
        self._host.trouble("bad messages", f"{self.address}: {cause}", 1)

    def close(self) -> None:
        if not self._context.closed:
            self._close_socket(0)
            self._context.term()
