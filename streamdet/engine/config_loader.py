"""Loads the engine's TOML file. Paths are relative to it, and unknown keys are errors."""

import hashlib
import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
import platformdirs

from streamdet.detection.loading import load_detector
from streamdet.engine.compatibility import check_compatibility, configure_holding
from streamdet.engine.config.limits import Limits, Seconds
from streamdet.engine.config.schema import (
    Config,
    DetectorBinding,
    HistorySettings,
    HttpSettings,
    RecorderSettings,
    SelfStartingSettings,
    StateSettings,
)
from streamdet.engine.output_paths import check_output_paths
from streamdet.engine.self_starting.probe_table import build_placeholder_detector
from streamdet.errors import StreamdetError
from streamdet.registry import Registry
from streamdet.transports import SINKS, SOURCES
from streamdet.transports.building import build_transport, convert_table
from streamdet.transports.contract import Transport


class _StateTable(msgspec.Struct, forbid_unknown_fields=True):
    enabled: bool = True
    path: Path | None = None
    every: Seconds = 1.0


class _DetectorTable(SelfStartingSettings, frozen=True, forbid_unknown_fields=True):
    file: Path | None = None
    name: Annotated[str, msgspec.Meta(min_length=1, max_length=255)] | None = None
    streams: str = "*"


class _ConfigFile(msgspec.Struct, forbid_unknown_fields=True):
    source: list[dict[str, Any]] = []
    detector: list[_DetectorTable] = []
    sink: list[dict[str, Any]] | None = None
    state: _StateTable | None = None
    limits: Limits = Limits()
    http: HttpSettings | None = None
    recorder: RecorderSettings | None = None
    history: HistorySettings | None = None


def read_config(path: Path) -> Config:
    """Validate a config file and load its detectors. No socket or sink is opened."""
    tables: dict[str, Any] = {"state": {}} | read_toml(path)  # state is kept by default
    return parse_config(tables, str(path), path.absolute().parent, config_path=path)


def get_default_state_path(stem: str, key: bytes) -> Path | None:
    """The state file for `key`, in the user's state directory. None if there is no home."""
    directory = os.environ.get("STATE_DIRECTORY", "").partition(":")[0]  # set by systemd
    name = f"{stem[:40]}-{hashlib.sha256(key).hexdigest()[:12]}.sqlite"
    try:
        return Path(directory or platformdirs.user_state_path("streamdet"), name)
    except RuntimeError:
        return None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise StreamdetError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise StreamdetError(f"{path} is not TOML: {error}") from None


def parse_config(
    tables: Mapping[str, Any],
    location: str = "config",
    directory: Path = Path(),
    base: Config | None = None,
    config_path: Path | None = None,
) -> Config:
    """Validate `tables`, and add the sources, detectors and sinks of `base`.

    `location` prefixes error messages. Relative paths are resolved against `directory`.
    """
    file, base = convert_table(tables, _ConfigFile, location, directory), base or Config({}, [], {})
    state_table = file.state if file.state and file.state.enabled else None
    for key, table in (
        ("state", state_table),
        ("recorder", file.recorder),
        ("history", file.history),
    ):
        if table and table.path and not table.path.parent.is_dir():
            raise StreamdetError(
                f"{location}, {key}: `path`: no such directory: {table.path.parent}"
            )
    if file.sink is None:
        file.sink = [] if base.sinks else [{"type": "stdout"}]
    sources = base.sources | _build_transports(
        SOURCES, file.source, f"{location}, source", directory
    )
    sinks = base.sinks | _build_transports(SINKS, file.sink, f"{location}, sink", directory)
    bindings = _load_bindings(file.detector, f"{location}, detector", base.bindings)
    for key, entries in {"source": sources, "detector": bindings, "sink": sinks}.items():
        if not entries:
            raise StreamdetError(f"{location}: at least one `{key}` is required")
    state_path = file.state and _find_state_file(file.state.path, config_path)
    if state_table and not state_path:
        raise StreamdetError(
            f"{location}, state: `path` is required, since the default needs a config file "
            "and a home directory"
        )
    state = StateSettings(state_path, state_table.every) if state_table and state_path else None
    dead_letter_path = Path(f"{state_path}.dead-letters.jsonl") if state_path else None
    config = Config(
        sources, bindings, sinks, state, file.limits, file.http, file.recorder, dead_letter_path
    )._replace(history=_resolve_history(file, state))
    check_output_paths(config, config_path, [entry.file for entry in file.detector if entry.file])
    try:
        configure_holding(config)
        check_compatibility(config)
    except StreamdetError as error:
        raise StreamdetError(f"{location}, {error}") from None
    return config


def _resolve_history(file: _ConfigFile, state: StateSettings | None) -> HistorySettings | None:
    """The page needs a history, and decisions stay in force in a config that has no page."""
    if not (file.history or file.http or (state and state.feedback_path.exists())):
        return None
    history = file.history or HistorySettings(enabled=file.http is not None)
    path = history.path or (state and Path(f"{state.path}.history.sqlite"))
    return msgspec.structs.replace(history, path=path if history.enabled else None)


def _find_state_file(path: Path | None, config_path: Path | None) -> Path | None:
    if path is not None:
        return path / "checkpoint.sqlite" if path.is_dir() else path
    if config_path is None:
        return None
    # The file itself is not resolved: deployment tools point one link at each new version.
    key = os.fsencode(config_path.parent.resolve() / config_path.name)
    return get_default_state_path(config_path.stem, key)


def _load_bindings(
    entries: Sequence[_DetectorTable], location: str, base: list[DetectorBinding]
) -> list[DetectorBinding]:
    bindings = {binding.detector.name: binding for binding in base}
    for number, entry in enumerate(entries, 1):
        if not (name := entry.name or (entry.file and entry.file.stem)):
            raise StreamdetError(
                f"{location} {number}: give a `file`, or a `name` for a self-starting detector"
            )
        try:
            if name in bindings:
                raise StreamdetError(f"two detectors are named {name!r}; names must be unique")
            bindings[name] = _load_binding(entry, name)
        except StreamdetError as error:
            key = "file" if entry.file else "name"
            raise StreamdetError(f"{location} {number}: `{key}`: {error}") from None
    return list(bindings.values())


def _load_binding(entry: _DetectorTable, name: str) -> DetectorBinding:
    settings = SelfStartingSettings(entry.rate, entry.threshold, entry.counters)
    if entry.file is None:
        return DetectorBinding(build_placeholder_detector(name), entry.streams, settings)
    if settings != SelfStartingSettings():
        raise StreamdetError("`rate`, `threshold` and `counters` apply only without a file")
    detector = load_detector(entry.file)
    detector.name = name
    return DetectorBinding(detector, entry.streams)


def _build_transports[T: Transport](
    registry: Registry[T], tables: Sequence[Mapping[str, Any]], location: str, directory: Path
) -> dict[str, T]:
    transports: dict[str, T] = {}
    for number, table in enumerate(tables, 1):
        transport = build_transport(registry, table, f"{location} {number}", directory)
        if (name := f"{table['type']} {transport.address}") in transports:
            raise StreamdetError(f"{location} {number}: {transport.address} is given twice")
        transports[name] = transport
    return transports
