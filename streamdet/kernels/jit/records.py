"""A component's state as NumPy records, which kernels read in place from a float64 table.

>>> import numpy as np
>>> COUNTER = define_record("count", "total")
>>> get_width(COUNTER), float(np.arange(4.0).view(COUNTER)[1]["count"])
(2, 2.0)
"""

from typing import Any

import numpy as np
from numba.core import cgutils, types
from numba.extending import intrinsic

type Record = Any
"""One record. In a kernel its fields are attributes, and assigning to one writes to the table."""
type Records = Any
"""A one-dimensional array of records."""


def define_record(*fields: str | tuple[Any, ...]) -> np.dtype[np.void]:
    """A record of float64 values. All zero must be the state of a new stream.

    A field is a name, (name, record) for a nested record, or (name, type, count) for an array.
    """
    return np.dtype([(f, np.float64) if isinstance(f, str) else f for f in fields], align=True)


def get_width(record: np.dtype[np.void]) -> int:
    """The number of table columns that `record` takes."""
    return record.itemsize // 8


@intrinsic  # type: ignore[untyped-decorator]
def view_records(typing_context: Any, values: Any, record: Any) -> Any:
    """`values.view(record)` for contiguous values, with no checks. Leftover columns are ignored.

    The view does not own its memory, so it must not outlive the kernel.
    """
    return _define_view(values, record.dtype, record.dtype.size, record)


@intrinsic  # type: ignore[untyped-decorator]
def view_singles(typing_context: Any, values: Any) -> Any:
    """The same for `values.view(np.float32)`."""
    return _define_view(values, types.float32, 4)


def _define_view(values: Any, item_type: Any, item_bytes: int, *other_arguments: Any) -> Any:
    if not (values.dtype == types.float64 and (values.ndim == 1 or values.layout == "C")):
        return None
    result = types.Array(item_type, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        from numba.np.arrayobj import populate_array  # slow to import, and only for compiling

        source = context.make_array(values)(context, builder, arguments[0])
        view = context.make_array(result)(context, builder)
        item_size = cgutils.intp_t(item_bytes)
        count = builder.udiv(builder.mul(source.nitems, cgutils.intp_t(8)), item_size)
        data = builder.bitcast(source.data, view.data.type)
        populate_array(view, data, [count], [item_size], item_size, meminfo=None)
        return view._getvalue()

    return result(values, *other_arguments), emit
