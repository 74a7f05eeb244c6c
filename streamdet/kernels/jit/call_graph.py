"""Record the calls that a step makes on fixed arrays, and repeat them without its Python code."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from itertools import batched, groupby
from typing import Any

from numba.extending import is_jitted

type _Call = tuple[Callable[..., Any], tuple[Any, ...]]
type CallGraph = list[Callable[[], Any]]
"""Calling each in order repeats the step. The last one returns its result."""

_recorded_calls: ContextVar[list[_Call] | None] = ContextVar("recorded_calls", default=None)
_traceable_methods: set[Any] = set()
_KERNELS_PER_BINDING = 5  # each distinct sequence of argument types is compiled


def traceable[Method: Callable[..., Any]](method: Method) -> Method:
    """Mark a method that reads and writes the values of its arrays only through `call`."""
    _traceable_methods.add(method)
    return method


def call[T](function: Callable[..., T], *arguments: Any) -> T:
    """Call `function`, which must write its results to its arguments unless it ends the step."""
    calls = _recorded_calls.get()
    if calls is None or getattr(function, "__func__", None) in _traceable_methods:
        return function(*arguments)
    calls.append((function, arguments))
    return _call_with_recorder(None, function, *arguments)


def record_calls[T](step: Callable[..., T], *arguments: Any) -> tuple[T, CallGraph]:
    """Run `step` once. Returns its result, and the calls that repeat it on the same arrays."""
    from streamdet.kernels.jit.binding import bind_kernels  # few programs need it

    calls: list[_Call] = []
    result: T = _call_with_recorder(calls, call, step, *arguments)
    graph: CallGraph = []
    for is_kernel, group in groupby(calls, lambda recorded: is_jitted(recorded[0])):
        if is_kernel:
            graph += map(bind_kernels, batched(group, _KERNELS_PER_BINDING, strict=False))
        else:
            graph += [partial(function, *values) for function, values in group]
    return result, graph


def _call_with_recorder[T](calls: Any, function: Callable[..., T], *arguments: Any) -> T:
    token = _recorded_calls.set(calls)
    try:
        return function(*arguments)
    finally:
        _recorded_calls.reset(token)
