"""The decorators that compile kernels."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.core.types import unliteral

# No fastmath: it would delete the NaN checks, and let the rounding depend on where a message ends.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
_DIGEST = hashlib.sha256(_SOURCES).hexdigest()[:8]


class _Cache(FunctionCache):  # type: ignore[misc]
    """numba initialises its whole compiler, which imports scipy.linalg, before it reads the cache.
    Cached code needs only the runtime, and after a miss the compiler initialises itself."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            rtsys.initialize(target_context)
            return self._load_overload(sig, target_context)
        except AttributeError, OSError, TypeError:  # these are numba's internals, and may change
            return super().load_overload(sig, target_context)


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile an entry point on first use, and keep the result on disk where that is possible."""
    # numba files its cache under this name, and would not notice a change in another module.
    function.__qualname__ += f"_{_DIGEST}"
    dispatcher = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # no writable directory
        dispatcher._cache = _Cache(function)
    return cast(Function, dispatcher)


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a part of a kernel, to be inlined. It counts no references, so cannot allocate."""
    options = {**_OPTIONS, "forceinline": True, "no_cpython_wrapper": True, "_nrt": False}
    dispatcher = numba.njit(**options)(function)
    # numba would compile it again for each literal argument, which inlining folds in anyway.
    resolve = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kws: resolve(tuple(map(unliteral, args)), kws)
    return cast(Function, dispatcher)
