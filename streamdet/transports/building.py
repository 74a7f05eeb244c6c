"""Builds sources and sinks from config tables or URLs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from streamdet.errors import StreamdetError
from streamdet.registry import Registry
from streamdet.transports.contract import Sink, Source, Transport
from streamdet.transports.filtering import EventFilter
from streamdet.transports.layout import Layout
from streamdet.transports.payloads import FORMATS


def make_table_from_url(url: str, socket: str | None = None, bind: bool = False) -> dict[str, Any]:
    """Build the config table for mqtt://HOST/TOPIC or a ZeroMQ address."""
    scheme, _, rest = url.partition("://")
    if scheme.startswith("mqtt"):
        host, _, topic = rest.partition("/")
        return {"type": "mqtt", "url": f"{scheme}://{host}", "topic": topic}
    table = {"type": "zmq", "bind" if bind else "connect": url}
    return table | {"socket": socket} if socket else table


def build_transport[T: Transport](
    registry: Registry[T], table: Mapping[str, Any], location: str, directory: Path = Path()
) -> T:
    """Build the source or sink that `table` describes. `location` prefixes error messages."""
    settings = dict(table)
    name = settings.pop("type", None)
    if not isinstance(name, str) or name not in registry:
        known_types = ", ".join(registry.list_names())
        raise StreamdetError(f"{location}: `type` must be one of {known_types}, not {name!r}")
    cls, components = registry[name], {}
    if issubclass(cls, Sink):
        settings.setdefault("event_kinds", cls.default_event_kinds)
    for attribute, struct in _get_components(cls, settings).items():
        keys = {key: settings.pop(key) for key in struct.__struct_fields__ if key in settings}
        components[attribute] = convert_table(keys, struct, location, directory)
    validated = convert_table(settings, cls.settings_type, location, directory)
    try:
        transport = cls(validated)
    except StreamdetError as error:
        raise StreamdetError(f"{location}: {error}") from None
    vars(transport).update(components)
    return transport


def _get_components(cls: type[Transport], table: dict[str, Any]) -> dict[str, type[msgspec.Struct]]:
    """The structs that take keys from `table` besides the settings, by attribute name."""
    if not issubclass(cls, Source):
        return {"event_filter": EventFilter}
    defaults = {field.name: field.default for field in msgspec.structs.fields(cls.settings_type)}
    if (name := str(table.get("format", defaults["format"]))) not in FORMATS:
        return {"layout": Layout}  # Validation of the settings rejects the format name.
    return {"layout": Layout, "format": FORMATS[name]}


def convert_table[T](table: Any, struct_type: type[T], location: str, directory: Path) -> T:
    def decode_path(_: type, text: Any) -> Path:
        if not isinstance(text, str | Path) or "\0" in str(text):
            raise TypeError("Expected a path")
        return directory / text

    try:
        return msgspec.convert(table, struct_type, dec_hook=decode_path)
    except msgspec.ValidationError as error:
        raise StreamdetError(f"{location}: {error}") from None
