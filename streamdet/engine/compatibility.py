"""Rejects a config whose sources cannot produce the samples that its detectors require."""

from fnmatch import fnmatchcase

import msgspec

from streamdet.detection.detector import Detector
from streamdet.engine.config.schema import Config
from streamdet.engine.ingest.channels import match_channels
from streamdet.engine.processing.rates import is_same_duration
from streamdet.errors import StreamdetError
from streamdet.transports.contract import Source
from streamdet.transports.layout import CHANNEL
from streamdet.transports.payloads import Format
from streamdet.transports.payloads.influx import Influx
from streamdet.transports.payloads.json_paths import JsonPaths
from streamdet.transports.payloads.number import Number
from streamdet.transports.payloads.raw import Raw


def check_compatibility(config: Config) -> None:
    """Raise StreamdetError for a mismatch of channel names, width or rate that `config` shows.

    A detector must be compatible with each source whose streams are known to match its pattern,
    and with at least one source whose streams may match.
    """
    for watch in (binding for binding in config.bindings if not binding.self_starting):
        errors, has_compatible_source = [], False
        for name, source in config.sources.items():
            stream = _get_fixed_stream(source)
            if stream is not None and not fnmatchcase(stream, watch.streams):
                continue
            try:
                _check_source(source, watch.detector)
            except StreamdetError as error:
                errors.append(StreamdetError(f"source {name}: {error}"))
                if stream is not None or watch.streams == "*":
                    raise errors[-1] from None
            else:
                has_compatible_source = True
        if errors and not has_compatible_source:
            raise errors[0]


def configure_holding(config: Config) -> None:
    """Set each source's default `hold`, and with it `interval`, from the detectors it may feed."""
    for name, source in config.sources.items():
        stream, layout = _get_fixed_stream(source), source.layout
        detectors = [
            watch.detector
            for watch in config.bindings
            if stream is None or fnmatchcase(stream, watch.streams)
        ]
        rates = {detector.rate for detector in detectors}
        interval = layout.interval or (
            1 / rate if len(rates) == 1 and (rate := min(rates)) else None
        )
        is_held = interval and detectors and all(x.record.get("is_held") for x in detectors)
        if layout.hold and not interval:
            raise StreamdetError(
                f"source {name}: `hold` needs `interval`, unless its detectors have one rate"
            )
        if layout.hold or (layout.hold is None and is_held):
            source.layout = msgspec.structs.replace(layout, hold=True, interval=interval)


def _get_fixed_stream(source: Source) -> str | None:
    """The name of the source's only stream, if neither payloads nor topics can name another."""
    splits_channels = (
        CHANNEL in getattr(source.settings, "topic", "") and not source.layout.channels
    )
    if isinstance(source.format, JsonPaths | Number | Raw) and not splits_channels:
        return source.layout.stream
    return None


def _get_width(format: Format) -> int | None:
    """The number of channels in each sample, or None if payloads decide it."""
    if isinstance(format, JsonPaths):
        return len(format.paths)
    if isinstance(format, Raw):
        return format.width
    return 1 if isinstance(format, Number | Influx) else None


def _check_source(source: Source, detector: Detector) -> None:
    layout, format = source.layout, source.format
    width = len(layout.channels) or _get_width(format)
    if layout.columns and width not in (None, len(layout.columns)):
        raise StreamdetError(f"`columns` has {len(layout.columns)} names for {width} channel(s)")
    if layout.names:
        match_channels(layout.names, detector, strict=True)
    elif isinstance(format, JsonPaths):
        match_channels(format.names, detector)
    elif width not in (None, detector.channels):
        raise StreamdetError(
            f"{detector.name} takes {detector.channels} channel(s), and the source gives {width}"
        )
    if layout.interval and detector.rate:
        trained_interval = 1 / detector.rate
        if not is_same_duration(layout.interval, trained_interval):
            raise StreamdetError(
                f"{detector.name} was trained at {detector.rate:g} Hz, an interval of "
                f"{trained_interval:g} seconds, and the source's `interval` is {layout.interval:g}"
            )
