"""Kernels bound to their arguments, for calling again and again.

An ordinary call spends microseconds finding the type of each array and unpacking it. A bound one
keeps them unpacked, and jumps to the machine code that the ordinary call uses.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numba
from numba.core import cgutils, types
from numba.experimental import structref
from numba.extending import intrinsic

from streamdet.kernels.jit.decorators import kernel


@structref.register
class _CallsType(types.StructRef):  # type: ignore[misc]
    pass


class _Calls(structref.StructRefProxy):  # type: ignore[misc]
    pass


structref.define_proxy(_Calls, _CallsType, ["addresses", "result", "arguments"])


def bind_kernels(calls: Sequence[tuple[Any, tuple[Any, ...]]]) -> Callable[[], Any]:
    """One function that calls each kernel with its arguments, for which it must be compiled.

    Only the last kernel may return a value.
    """
    overloads = [compiled.overloads[tuple(map(numba.typeof, values))] for compiled, values in calls]
    addresses = tuple(x.library.get_pointer_to_function(x.fndesc.llvm_func_name) for x in overloads)
    packed = _pack_calls(
        addresses, overloads[-1].signature.return_type, tuple(values for _, values in calls)
    )
    run: Any = _run_calls
    return partial(run.compile((numba.typeof(packed),)), packed)


@kernel
def _pack_calls(addresses: tuple[int, ...], result: Any, arguments: tuple[Any, ...]) -> Any:
    return _Calls(addresses, result, arguments)


@kernel
def _run_calls(calls: Any) -> Any:
    return _call_addresses(calls)


@intrinsic  # type: ignore[untyped-decorator]
def _call_addresses(typing: Any, calls: Any) -> Any:
    result_type, argument_types = (
        calls.field_dict["result"].instance_type,
        calls.field_dict["arguments"],
    )

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        fields = structref._Utils(context, builder, calls).get_data_struct(operands[0])
        convention = context.call_conv
        for number, call_types in enumerate(argument_types, 1):
            result = result_type if number == len(argument_types) else types.none
            function_type = convention.get_function_type(result, call_types).as_pointer()
            function = builder.inttoptr(
                builder.extract_value(fields.addresses, number - 1), function_type
            )
            values = builder.extract_value(fields.arguments, number - 1)
            arguments = cgutils.unpack_tuple(
                builder, _borrow_arrays(context, builder, call_types, values)
            )
            status, value = convention.call_function(
                builder, function, result, call_types, arguments
            )
            with cgutils.if_unlikely(builder, status.is_error):
                convention.return_status_propagate(builder, status)
        return value

    return result_type(calls), emit


def _borrow_arrays(context: Any, builder: Any, value_type: Any, value: Any) -> Any:
    """The value with no owner for its arrays: counting references would cost more than the work."""
    if isinstance(value_type, types.Array):
        array = context.make_array(value_type)(context, builder, value)
        array.meminfo = cgutils.get_null_value(array.meminfo.type)
        return array._getvalue()
    for index, part in enumerate(value_type if isinstance(value_type, types.BaseTuple) else ()):
        element = _borrow_arrays(context, builder, part, builder.extract_value(value, index))
        value = builder.insert_value(value, element, index)
    return value
