"""A parallel `map` over the cores that this process may run on.

Callers partition their work by the data alone, so that no result depends on the core count.
"""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from threading import Event

# One event for each `map_parallel` call that encloses the running code.
_CANCEL_EVENTS: ContextVar[tuple[Event, ...]] = ContextVar("cancel_events", default=())


def map_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """Return `list(map(function, items))`, computed in a thread pool. Calls may nest.

    `items` is consumed lazily. If several items fail, the first one's exception is raised. After
    an exception or Ctrl-C, running items are not awaited: they stop at `raise_if_cancelled`.
    """
    raise_if_cancelled()
    if (core_count := os.process_cpu_count() or 1) == 1:
        return list(map(function, items))
    context, cancelled = copy_context(), Event()  # The context holds NumPy's error state.
    context.run(_CANCEL_EVENTS.set, (*_CANCEL_EVENTS.get(), cancelled))

    def run_item(item: Item) -> Result:
        return context.copy().run(function, item)

    executor = ThreadPoolExecutor(core_count)
    try:
        return list(executor.map(run_item, items, buffersize=2 * core_count))
    finally:
        cancelled.set()
        executor.shutdown(wait=False, cancel_futures=True)


def raise_if_cancelled() -> None:
    """Call this in long loops: a thread cannot be interrupted, and the process waits at exit."""
    if any(event.is_set() for event in _CANCEL_EVENTS.get()):
        raise CancelledError
