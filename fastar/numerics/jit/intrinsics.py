"""Low-level operations for compiled code: atomic loads, stack frames and indirect calls."""

import ctypes
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

from fastar.numerics.jit.compilation import INLINE_OPTIONS


def load_atomic(address: int) -> int:
    """Return the int64 at `address`. In compiled code, LLVM cannot hoist the load out of a loop."""
    return ctypes.c_int64.from_address(address).value


@overload(load_atomic, jit_options=INLINE_OPTIONS, strict=False)
def _compile_load_atomic(address: Any) -> Any:
    return lambda address: _emit_atomic_load(address)


@intrinsic
def _emit_atomic_load(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = builder.inttoptr(values[0], ir.IntType(64).as_pointer())
        return builder.load_atomic(pointer, "monotonic", align=8)

    return types.int64(address), emit


@intrinsic
def prevent_inlining(_: Any) -> Any:
    """Mark the calling routine `noinline` and `cold`: a loop that skips it keeps its registers."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        attributes = builder.function.attributes
        attributes.discard("alwaysinline")
        attributes.add("noinline")
        attributes.add("cold")
        return context.get_dummy_value()

    return types.none(), emit


@intrinsic
def allocate_stack_doubles(_: Any, count: Any) -> Any:
    """Return a pointer to `count` uninitialised doubles, valid until the caller returns."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.alloca(context.get_value_type(types.float64), values[0])

    return types.CPointer(types.float64)(types.intp), emit


@intrinsic
def call_address(_: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at `address` with the tuple `arguments`, and return its double.

    Arrays are passed as pointers to their data. The caller compiles once for all such functions.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        c_arguments = []
        for index, argument_type in enumerate(arguments):
            value = builder.extract_value(values[1], index)
            is_array = isinstance(argument_type, types.Array)
            c_arguments.append(
                context.make_array(argument_type)(context, builder, value).data
                if is_array
                else value
            )
        function_type = ir.FunctionType(ir.DoubleType(), [value.type for value in c_arguments])
        return builder.call(builder.inttoptr(values[0], function_type.as_pointer()), c_arguments)

    return types.float64(address, arguments), emit
