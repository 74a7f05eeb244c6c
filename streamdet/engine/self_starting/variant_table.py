"""The streams of a self-starting detector that share a rate and a channel count."""

import math
import struct
import time
from collections.abc import Iterable
from typing import Self
from urllib.parse import quote, unquote

import msgspec

from streamdet.detection import self_starting
from streamdet.detection.detector import Detector
from streamdet.detection.events import Event
from streamdet.engine.alignment.ordering import Chunk
from streamdet.engine.alignment.sampling import MAX_REGULAR_STEP, Choice, Sampling, Variant
from streamdet.engine.alignment.timestamps import StampedValues
from streamdet.engine.config.limits import Limits
from streamdet.engine.config.schema import DetectorBinding, SelfStartingSettings
from streamdet.engine.counters import EngineCounters
from streamdet.engine.processing.state_table import StreamState
from streamdet.engine.processing.stream_table import Revision, StreamTable
from streamdet.engine.processing.workers import WorkerPool
from streamdet.transports.payloads import FLAT, Message

_MAX_GAP = 2**32
_MAX_MISMATCHES, _MAX_DECREASES = 64, 3  # after which a stream's sampling is inferred again
_DECREASE_DECAY = 0.995  # per sample, since a counter may lose a little at each reboot
_RESET_FRACTION = 0.5  # a counter that falls below this fraction of its value was reset
_FLOAT = struct.Struct("d")


def build_variant_detector(name: str, settings: SelfStartingSettings, variant: Variant) -> Detector:
    """The detector that `learn(rate=variant.rate)` gives."""
    rate, interval = variant.rate, self_starting.get_default_interval(variant.rate)
    detector = self_starting.build_detector(
        self_starting.design_self_starting_monitor(variant.channel_count, rate, interval, None),
        rate=rate,
        threshold=settings.threshold,
        record={"columns": list(variant.channel_names)},
    )
    detector.name = name
    return detector


def parse_variant(key: str, name: str) -> Variant | None:
    """The variant in a table's `key`, if that is a VariantTable of the detector `name`."""
    prefix, _, key_name = key.partition(" ")
    text = unquote(prefix.partition(":")[2])
    return msgspec.json.decode(text, type=Variant) if text and key_name == name else None


class VariantTable(StreamTable):
    """It scores only the streams that `adopt_stream` has added."""

    adds_streams = False

    def __init__(
        self,
        binding: DetectorBinding,
        variant: Variant,
        counters: EngineCounters,
        limits: Limits,
        workers: WorkerPool,
    ) -> None:
        assert binding.self_starting
        self.variant, self._interval = variant, 1 / variant.rate if variant.rate else math.nan
        detector = build_variant_detector(binding.detector.name, binding.self_starting, variant)
        super().__init__(DetectorBinding(detector, binding.streams), counters, limits, workers)
        self._stale_causes: dict[str, str] = {}

    def format_key(self, fingerprint: str) -> str:
        return super().format_key(f"{fingerprint}:{quote(msgspec.json.encode(self.variant))}")

    def derive(self, detector: Detector, revision: Revision) -> Self:
        table = super().derive(detector, revision)
        table._stale_causes = {}
        return table

    def adopt_stream(self, name: str, choice: Choice, now: float) -> None:
        self.scorer.now = now
        if stream := self._add_stream(name):
            stream.sampling, self.states.is_dirty[stream.row] = choice.sampling, True
            self.states.intervals[stream.row] = choice.longest_step

    def process(self, messages: Iterable[Message], now: float = 0.0) -> list[Event]:
        get_stream, others, self.scorer.now = self.states.streams.get, [], now
        for message in messages:
            if (stream := get_stream(message.stream)) is None:
                continue
            if not stream.sampling or message.index is not None or stream.held is not None:
                others.append(message)
            elif not (values := self._shape_values(message)):
                continue
            elif message.time is None:
                self._add_untimed(stream, stream.sampling, values, message.arrival_time)
            else:
                self._filter_by_time(stream, StampedValues(values, message.time), message.fold)
        return super().process(others, now)

    def sweep(self, now: float) -> list[Event]:
        """Also drop the streams whose sampling has changed, so that they start again."""
        causes, self._stale_causes = self._stale_causes, {}
        stale = [stream for name in causes if (stream := self.states.streams.get(name))]
        for stream in stale:
            cause = f"stream {stream.name!r} {causes[stream.name]}, so it learns from the start"
            self._counters.report_trouble("restarts", cause)
        return self.drop_streams(stale) + super().sweep(now)

    def _add_stamped(self, stream: StreamState, message: StampedValues) -> None:
        """Insert a gap where the timestamps skip samples. No value is dropped for being early."""
        if not (sampling := stream.sampling) or stream.held is not None:
            return super()._add_stamped(stream, message)
        corrected = message.time + (stream.timestamps.shift if stream.timestamps else 0)
        is_one_row = len(message.values) == self._stride
        step, sampling.last_time = corrected - sampling.last_time, corrected
        if not is_one_row:
            sampling.last_time = math.nan
        step_count = 1
        if step > sampling.max_step:
            step_count = max(round(min(step / self._interval, _MAX_GAP)), 2)
        self._check_step(stream, sampling, step)
        values = self._convert_values(stream, sampling, message.values, step_count)
        if step_count > 1:
            index = stream.next_index + step_count - 1
            chunk = Chunk(index, len(values) // self._stride, values, message.time)
            cause = f"stream {stream.name!r} sent nothing for {step:.6g} seconds"
            self._counters.report_trouble("samples lost in gaps", cause, step_count - 1)
            self.scorer.add_gap(stream, chunk)
            stream.next_index = index
        super()._add_stamped(stream, StampedValues(values, message.time))

    def _add_untimed(
        self, stream: StreamState, sampling: Sampling, values: bytes, arrival_time: float
    ) -> None:
        """Samples are consecutive, since a pause may be followed by those that a broker queued.

        Only a message that arrives on time sets the stream's time of day.
        """
        arrival_time = arrival_time or time.time()
        step, sampling.last_time = arrival_time - sampling.last_time, arrival_time
        if step > 0:
            self._check_step(stream, sampling, step, is_arrival=True)
        values = self._convert_values(
            stream, sampling, values, math.nan if step > sampling.max_step else 1
        )
        is_on_time = not stream.next_index or self._is_usual_step(step)
        message = Message(stream.name, values, FLAT, None, arrival_time if is_on_time else None)
        first, count = stream.next_index, len(values) // self._stride
        stream.next_index += count
        self.scorer.add(stream.row, first, count, values, message)

    def _is_usual_step(self, step: float) -> bool:
        return 1 / MAX_REGULAR_STEP <= step / self._interval <= MAX_REGULAR_STEP

    def _check_step(
        self, stream: StreamState, sampling: Sampling, step: float, is_arrival: bool = False
    ) -> None:
        # Steps of zero come from coarse timestamps, and short arrival steps from a backlog.
        is_short = 0 < step < self._interval / MAX_REGULAR_STEP and not is_arrival
        is_mismatch = sampling.max_step < math.inf and (is_short or step > sampling.max_step)
        sampling.mismatch_count = (sampling.mismatch_count + 1) * is_mismatch
        if sampling.mismatch_count >= _MAX_MISMATCHES:
            self._stale_causes[stream.name] = f"has left its interval of {self._interval:g} seconds"

    def _convert_values(
        self, stream: StreamState, sampling: Sampling, values: bytes, step_count: float
    ) -> bytes:
        """A counter's value becomes its increase per interval, which is missing after a reset."""
        if not sampling.is_counter or len(values) != _FLOAT.size:
            return values
        previous, (value,) = sampling.last_value, _FLOAT.unpack(values)
        sampling.last_value = value
        sampling.decrease_count *= _DECREASE_DECAY
        if value < previous:
            sampling.decrease_count += value > _RESET_FRACTION * previous
            if sampling.decrease_count >= _MAX_DECREASES:
                self._stale_causes[stream.name] = "decreases, and is not a counter"
        return _FLOAT.pack((value - previous) / step_count if value >= previous else math.nan)
