"""The engine as a standalone process, controlled by signals."""

import asyncio
import gc
import signal
import sys
from collections.abc import Callable

from streamdet.engine.config.schema import Config
from streamdet.engine.feedback.revisions import DetectorUpdater
from streamdet.engine.loop import Engine
from streamdet.errors import StreamdetError


def check_platform() -> None:
    """Raise StreamdetError if the service cannot run on this platform."""
    if sys.platform == "win32":
        raise StreamdetError(
            "`streamdet run` needs Linux or macOS: Windows lacks SIGHUP and the event loop's "
            "add_reader. Run it under WSL or in a Linux container"
        )


async def serve(
    load_config: Callable[[], Config],
    workers: int = 1,
    update_detector: DetectorUpdater | None = None,
) -> None:
    """Run a config until SIGINT or SIGTERM, and load it again on SIGHUP.

    Raises StreamdetError if an output pipe closed, or events were lost during shutdown.
    """
    loop, reload_requested = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGHUP, reload_requested.set)
    engine = Engine(load_config(), workers, update_detector)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(signal_number, engine.stop)
    background_tasks = [
        loop.create_task(_reload_on_request(engine, load_config, reload_requested)),
        loop.create_task(_freeze_gc(engine)),
    ]
    try:
        await engine.run()
    finally:
        for task in background_tasks:
            task.cancel()
    failures = [f"the reader of {address} has exited" for address in engine.dispatcher.broken_pipes]
    if engine.lost_at_stop_count:
        failures.append(f"{engine.lost_at_stop_count} event(s) were lost at the stop")
    if failures:
        raise StreamdetError("; ".join(failures))


async def _reload_on_request(
    engine: Engine, load_config: Callable[[], Config], reload_requested: asyncio.Event
) -> None:
    while await reload_requested.wait():
        reload_requested.clear()
        try:
            await engine.reload(await asyncio.to_thread(load_config))
        except Exception as error:  # even a plugin's error must not disable reloading
            engine.counters.report_trouble("failed reloads", f"{error}; the old setup is kept")


async def _freeze_gc(engine: Engine) -> None:
    """Exclude numba's million objects from garbage collection, which would pause scoring."""
    await engine.ready.wait()
    gc.freeze()
