"""Checks that no output of the engine overwrites an input or another output."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from streamdet.engine.config.schema import Config
from streamdet.engine.monitoring.episode_files import MANIFEST_NAME, encode_name
from streamdet.overwrites import STANDARD_OUTPUT, FileUse, check_overwrites
from streamdet.transports.contract import Transport
from streamdet.transports.files import StdoutSink

_SQLITE_SUFFIXES = "-journal", "-wal", "-shm"


def check_output_paths(
    config: Config, config_path: Path | None, detector_paths: Iterable[Path]
) -> None:
    """Raise StreamdetError if an output of `config` would overwrite an input or another output.

    A transport's paths are the `Path` values in its settings. A source reads them. A sink reads
    those whose key ends in `_file`, and writes the others.
    """
    engine_inputs = [FileUse("the detector file", path) for path in detector_paths]
    if config_path:
        engine_inputs.append(FileUse("the config file", config_path))
    if config.http and config.http.token_file:
        engine_inputs.append(FileUse("`token_file` of [http]", config.http.token_file))
    inputs, outputs = list(engine_inputs), [*_list_state_files(config)]
    outputs += _list_recorder_paths(config)
    for name, source in config.sources.items():
        for key, path in _find_paths([source.settings, source.format]):
            inputs.append(FileUse(f"`{key}` of the source {name!r}", path))
        outputs += _list_socket_files(source)
    for name, sink in config.sinks.items():
        for key, path in _find_paths(sink.settings):
            use = FileUse(f"`{key}` of the sink {name!r}", path)
            # A plugin may write to a `_file` key too, and no sink has a reason to read these.
            check_overwrites([use], engine_inputs)
            (inputs if key.endswith("_file") else outputs).append(use)
        outputs += _list_socket_files(sink)
        if type(sink) is StdoutSink:
            outputs.append(STANDARD_OUTPUT)
    if config.state:
        outputs = [*_list_spool_files(config.state.path, inputs + outputs), *outputs]
    check_overwrites(outputs, inputs)


def _list_state_files(config: Config) -> Iterator[FileUse]:
    if config.state:
        path = config.state.path
        yield FileUse("the state file", path)
        for suffix in _SQLITE_SUFFIXES:  # SQLite creates them beside the target of a link.
            yield FileUse("the state file's journal", Path(f"{path.resolve()}{suffix}"))
        yield FileUse("the crash marker", config.state.crash_marker_path)
        yield FileUse("the feedback directory", config.state.feedback_path, is_tree=True)
    if config.history and (history_path := config.history.path):
        yield FileUse("the history file", history_path)
        for suffix in _SQLITE_SUFFIXES:
            yield FileUse("the history file's journal", Path(f"{history_path.resolve()}{suffix}"))
    if config.dead_letter_path:
        yield FileUse("the dead-letter file", config.dead_letter_path)


def _list_spool_files(state_path: Path, uses: Iterable[FileUse]) -> Iterator[FileUse]:
    """Each STATE.*.spool file or journal of one that exists, or that one of `uses` names."""
    directory = state_path.parent.resolve()
    paths = {*directory.glob("*.spool*"), *(use.path.resolve() for use in uses)}
    pattern = rf"{re.escape(state_path.name)}\..*\.spool({'|'.join(_SQLITE_SUFFIXES)})?"
    for path in paths:
        if path.parent == directory and re.fullmatch(pattern, path.name):
            yield FileUse("an MQTT source's spool file", path)


def _list_recorder_paths(config: Config) -> Iterator[FileUse]:
    if config.recorder:
        path = config.recorder.path
        yield FileUse("the recorder's directory", path)
        yield FileUse("the recorder's manifest", path / MANIFEST_NAME)
        for name in {encode_name(binding.detector.name) for binding in config.bindings}:
            yield FileUse("the recorder's directory", path / name, is_tree=True)


def _list_socket_files(transport: Transport) -> Iterator[FileUse]:
    """ZeroMQ deletes the file at an ipc:// address before it binds."""
    address = str(getattr(transport.settings, "bind", ""))
    if address.startswith("ipc://") and not address.startswith(("ipc://@", "ipc://*")):
        yield FileUse("the socket of `bind`", Path(address.removeprefix("ipc://")))


def _find_paths(value: Any, key: str = "") -> Iterator[tuple[str, Path]]:
    """Yield each path in nested settings, with the name of the field that holds it."""
    if isinstance(value, Path):
        yield key, value
    elif isinstance(value, msgspec.Struct):
        for field in value.__struct_fields__:
            yield from _find_paths(getattr(value, field), field)
    elif isinstance(value, Mapping | list | tuple | set | frozenset):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _find_paths(item, key)
