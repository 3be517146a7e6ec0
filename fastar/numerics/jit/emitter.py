"""Generation of LLVM IR for the rule wrappers, whose shapes and strides must be constants.

An `Emitter` builds the body of one C function. Its methods take and return IR values. An integer
operand may also be a Python `int`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fastar.numerics.jit.internals import cgutils
from fastar.numerics.jit.pipelines import add_loop_hints
from fastar.numerics.jit.vector import LANES

Value = Any  # an IR double, integer or boolean
Pointer = Any  # an IR pointer to doubles

_DOUBLE_BYTES = 8


class TypedValue(NamedTuple):
    """An IR value with its Numba type: an argument for a compiled Python function."""

    numba_type: Any
    value: Value


class CallResult(NamedTuple):
    """The result of `Emitter.call`."""

    values: list[Value]  # doubles, which are NaN if the function raised
    has_raised: Value


class Emitter:
    """Emits instructions through llvmlite's `builder`, for Numba's target `context`."""

    def __init__(self, context: Any, builder: Any) -> None:
        self._context, self._builder = context, builder

    def add(self, a: Value, b: Value) -> Value:
        """Return the integer `a + b`."""
        return self._builder.add(_to_ir_integer(a), _to_ir_integer(b))

    def multiply(self, a: Value, b: Value) -> Value:
        """Return the integer `a * b`."""
        return self._builder.mul(_to_ir_integer(a), _to_ir_integer(b))

    def offset_pointer(self, start: Pointer, index: Value, stride: int = 1) -> Pointer:
        """Return the address `index * stride` doubles after `start`."""
        return self._builder.gep(start, [self.multiply(index, stride)], inbounds=True)

    def load(self, pointer: Pointer) -> Value:
        """Return the double at `pointer`."""
        return self._builder.load(pointer)

    def store(self, pointer: Pointer, value: Value) -> None:
        """Write `value` to `pointer`."""
        self._builder.store(value, pointer)

    def fill_zeros(self, start: Pointer, count: Value) -> None:
        """Set `count` doubles from `start` to 0."""
        cgutils.memset(self._builder, start, self.multiply(count, _DOUBLE_BYTES), 0)

    def allocate_zeros(self, count: int) -> Pointer:
        """Return a pointer to `count` zeros on the stack, which LLVM may keep in registers."""
        zeros = cgutils.alloca_once(self._builder, ir.ArrayType(ir.DoubleType(), count), zfill=True)
        return self._builder.bitcast(zeros, ir.DoubleType().as_pointer())

    def select_nan(self, condition: Value, value: Value) -> Value:
        """Return NaN if `condition` holds, and otherwise `value`."""
        return self._builder.select(condition, value.type(math.nan), value)

    def make_scalar(self, double: Value, as_integer: bool = False) -> TypedValue:
        """Return `double` as a float64 argument, or as an int64 if `as_integer`."""
        numba_type = types.int64 if as_integer else types.float64
        return TypedValue(
            numba_type, self._context.cast(self._builder, double, types.float64, numba_type)
        )

    def make_integer(self, number: int) -> TypedValue:
        """Return the constant `number` as an int64 argument."""
        return TypedValue(types.int64, _to_ir_integer(number))

    def make_array(
        self, data: Pointer, shape: Sequence[Value], stride: int = 1, readonly: bool = True
    ) -> TypedValue:
        """Return a 1-D or 2-D array of `shape` at `data`, with elements `stride` doubles apart."""
        array_type = types.Array(types.float64, len(shape), "C" if stride == 1 else "A", readonly)
        lengths, strides = [*map(_to_ir_integer, shape)], [_to_ir_integer(_DOUBLE_BYTES * stride)]
        if len(shape) == 2:
            strides.insert(0, self.multiply(strides[0], lengths[1]))
        array = self._context.make_array(array_type)(self._context, self._builder)
        self._context.populate_array(
            array,
            data=data,
            shape=lengths,
            strides=strides,
            itemsize=_to_ir_integer(_DOUBLE_BYTES),
            meminfo=None,
        )
        return TypedValue(array_type, array._getvalue())

    def make_named_tuple(self, tuple_class: Any, available: dict[str, TypedValue]) -> TypedValue:
        """Return an instance of `tuple_class`, whose fields are taken by name from `available`."""
        members = [available[name] for name in tuple_class._fields]
        tuple_type = types.BaseTuple.from_types(
            [member.numba_type for member in members], tuple_class
        )
        values = [member.value for member in members]
        return TypedValue(tuple_type, self._context.make_tuple(self._builder, tuple_type, values))

    def call(self, function: Any, arguments: Sequence[TypedValue], use_result: bool) -> CallResult:
        """Compile the `njit` dispatcher `function` for `arguments`, and emit a call of it.

        A returned tuple gives one value per element. The value is 0 if the function returns None or
        `use_result` is false.
        """
        context, builder = self._context, self._builder
        argument_types, values = zip(*arguments, strict=True)
        function.compile(argument_types)
        compiled = function.overloads[argument_types]
        context.add_linking_libs([compiled.library])
        status, value = context.call_internal_no_propagate(
            builder, compiled.fndesc, compiled.signature, values
        )
        return_type = compiled.signature.return_type
        if return_type == types.none or not use_result:
            value, return_type = ir.DoubleType()(0), types.float64
        elif isinstance(return_type, types.Optional):  # some path ends in a bare `return`
            value = builder.select(status.is_none, value.type(0), value)
            return_type = return_type.type
        members = [(value, return_type)]
        if isinstance(return_type, types.BaseTuple):
            members = list(zip(cgutils.unpack_tuple(builder, value), return_type, strict=True))
        doubles = (context.cast(builder, *member, types.float64) for member in members)
        return CallResult([self.select_nan(status.is_error, x) for x in doubles], status.is_error)

    def call_out_of_line(self, emit_body: Callable[..., None], *arguments: Value) -> None:
        """Emit `emit_body(*arguments)` as a separate `noinline` function, and call it."""
        caller, module = self._builder, self._builder.module
        function_type = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        function = ir.Function(module, function_type, module.get_unique_name("out_of_line"))
        function.linkage = "internal"
        function.attributes.add("noinline")
        self._builder = ir.IRBuilder(function.append_basic_block())
        emit_body(*function.args)
        self._builder.ret_void()
        self._builder = caller
        caller.call(function, arguments)

    def if_equal(self, pairs: Sequence[tuple[Value, Value]]) -> AbstractContextManager[Any]:
        """Return a context whose code runs only if the two integers of all `pairs` are equal."""
        are_equal = cgutils.true_bit
        for a, b in pairs:
            are_equal = self._builder.and_(
                are_equal, self._builder.icmp_signed("==", _to_ir_integer(a), _to_ir_integer(b))
            )
        return self._builder.if_then(are_equal)

    @contextmanager
    def loop(self, count: Value) -> Iterator[Value]:
        """Repeat the context's code `count` times. Yield the loop index."""
        with cgutils.for_range(self._builder, _to_ir_integer(count)) as loop:
            yield loop.index

    @contextmanager
    def vector_loop(self, count: int) -> Iterator[Value]:
        """Like `loop`, but force vectorisation: LLVM would unroll a short loop into scalar code."""
        builder = self._builder
        preheader, body = builder.block, builder.append_basic_block("lane")
        builder.branch(body)
        builder.position_at_end(body)
        lane = builder.phi(cgutils.intp_t)
        lane.add_incoming(_to_ir_integer(0), preheader)
        yield lane
        next_lane, exit_block = self.add(lane, 1), builder.append_basic_block("lanes.end")
        lane.add_incoming(next_lane, builder.block)
        add_loop_hints(
            builder.cbranch(
                builder.icmp_signed("<", next_lane, _to_ir_integer(count)), body, exit_block
            ),
            ["llvm.loop.vectorize.width", cgutils.int32_t(LANES)],
            # Without this hint, LLVM skips a loop that needs a run-time aliasing check.
            ["llvm.loop.vectorize.enable", cgutils.true_bit],
            ["llvm.loop.unroll.disable"],
        )
        builder.position_at_end(exit_block)


def emitter_intrinsic(emit_body: Callable[..., Value | None]) -> Any:
    """Turn `emit_body` into an intrinsic `f(key, arguments)`, where `key` is a string literal.

    A call of `f` compiles to the code that `emit_body(emitter, key, *arguments)` emits. It
    evaluates to the double that `emit_body` returns, or to 0 for None.
    """

    def type_call(_: Any, key: Any, arguments: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            unpacked = cgutils.unpack_tuple(builder, values[1])
            value = emit_body(Emitter(context, builder), key.literal_value, *unpacked)
            return ir.DoubleType()(0) if value is None else value

        return types.float64(key, arguments), emit

    return intrinsic(prefer_literal=True)(type_call)


def _to_ir_integer(value: Value) -> Value:
    return cgutils.intp_t(value) if isinstance(value, int) else value
