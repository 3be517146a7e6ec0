"""A SIMD vector as a Numba value, so that a vector kernel reads like its scalar formula.

Operators work lane by lane, and a scalar operand is broadcast. LLVM splits a vector over the CPU's
registers. Every lane runs the same instructions, so a result never depends on its lane. A product
and a sum may be contracted into a fused multiply-add.
"""

import math
import operator
from collections.abc import Callable
from functools import wraps
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import (
    intrinsic,
    lower_builtin,
    lower_cast,
    models,
    register_model,
    type_callable,
)

from fastar.numerics.jit.internals import Conversion, cgutils

# Eight doubles are one AVX-512 register, or two of AVX2.
LANES = 8
# With enough independent work, wider vectors hide latency and amortise the loop overhead.
WIDE_LANES = 32

# The annotation for a value of `VectorType`.
Vector = Any


class VectorType(types.Type):
    """The Numba type of a vector with `width` lanes of `dtype`."""

    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"vector({dtype}, {width})")

    def unify(self, context: Any, other: Any) -> Any:
        return self if isinstance(other, types.Number) else None

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Number) else None


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.width))


@lower_cast(types.Number, VectorType)
def _broadcast(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    empty = context.get_value_type(target)(None)
    element = context.cast(builder, value, source, target.dtype)
    first = builder.insert_element(empty, element, cgutils.int32_t(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(cgutils.int32_t, target.width)(None))


@lower_cast(VectorType, VectorType)
def _convert(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    instruction = {
        (types.float32, types.float64): builder.fpext,
        (types.float64, types.float32): builder.fptrunc,
        (types.float64, types.int32): builder.fptosi,
        (types.uint64, types.float64): builder.uitofp,
        (types.int32, types.float32): builder.sitofp,
        (types.int32, types.float64): builder.sitofp,
        (types.uint64, types.int32): builder.trunc,
    }[source.dtype, target.dtype]
    return instruction(value, context.get_value_type(target))


def _find_common_type(*operands: Any) -> Any:
    """Return the vector type among `operands` with the widest dtype, or None if there is none."""
    vectors = [operand for operand in operands if isinstance(operand, VectorType)]
    return max(vectors, key=lambda vector: getattr(vector.dtype, "bitwidth", 1), default=None)


def _register_binary(
    functions: list[Any], emit: Callable[..., Any], is_comparison: bool = False
) -> None:
    """Overload `functions` for vectors, with the code from `emit(builder, dtype, a, b)`."""

    def typer(a: Any, b: Any) -> Any:
        common = _find_common_type(a, b)
        return VectorType(types.boolean, common.width) if common and is_comparison else common

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        common = _find_common_type(*signature.args)
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, common.dtype, *(context.cast(builder, *p, common) for p in pairs))

    for function in functions:
        type_callable(function)(lambda context: typer)
        lower_builtin(function, VectorType, VectorType)(lower)
        lower_builtin(function, VectorType, types.Number)(lower)
        lower_builtin(function, types.Number, VectorType)(lower)


def _make_arithmetic_emitter(name: str) -> Callable[..., Any]:
    def emit(builder: Any, dtype: Any, a: Any, b: Any) -> Any:
        if isinstance(dtype, types.Float):
            return getattr(builder, f"f{name}")(a, b, flags=("contract",))
        return getattr(builder, name)(a, b)

    return emit


def _make_comparison_emitter(symbol: str) -> Callable[..., Any]:
    return lambda builder, _, a, b: builder.fcmp_ordered(symbol, a, b)


def _call_llvm(builder: Any, name: str, *values: Any) -> Any:
    """Emit a call of LLVM's lane-wise intrinsic `name` on `values`."""
    vector_type = values[0].type
    signature = ir.FunctionType(vector_type, [vector_type] * len(values))
    full_name = f"llvm.{name}.v{vector_type.count}{vector_type.element.intrinsic_name}"
    return builder.call(
        cgutils.get_or_insert_function(builder.module, signature, full_name), values
    )


def _register_unary(function: Any, emit: Callable[..., Any]) -> None:
    type_callable(function)(lambda context: lambda a: _find_common_type(a))
    lower_builtin(function, VectorType)(lambda _, builder, __, values: emit(builder, *values))


_register_binary([operator.add, operator.iadd], _make_arithmetic_emitter("add"))
_register_binary([operator.sub, operator.isub], _make_arithmetic_emitter("sub"))
_register_binary([operator.mul, operator.imul], _make_arithmetic_emitter("mul"))
_register_binary([operator.truediv], _make_arithmetic_emitter("div"))
_register_binary([operator.and_, operator.iand], lambda builder, _, a, b: builder.and_(a, b))
_register_binary([operator.or_], lambda builder, _, a, b: builder.or_(a, b))
_register_binary([operator.xor], lambda builder, _, a, b: builder.xor(a, b))
_register_binary([operator.lshift], lambda builder, _, a, b: builder.shl(a, b))
_register_binary(
    [operator.rshift],
    lambda builder, dtype, a, b: (builder.ashr if dtype.signed else builder.lshr)(a, b),
)
_register_binary([operator.lt], _make_comparison_emitter("<"), is_comparison=True)
_register_binary([operator.gt], _make_comparison_emitter(">"), is_comparison=True)
_register_binary([math.copysign], lambda builder, _, a, b: _call_llvm(builder, "copysign", a, b))
_register_unary(operator.neg, lambda builder, a: builder.fneg(a))
_register_unary(abs, lambda builder, a: _call_llvm(builder, "fabs", a))
_register_unary(math.sqrt, lambda builder, a: _call_llvm(builder, "sqrt", a))


def vector_intrinsic(definition: Callable[..., Any]) -> Any:
    """Make `definition` an intrinsic that accepts only a vector as its first argument.

    Numba first types a sum that starts at 0.0 as a scalar. Rejecting that makes it try again.
    """

    @wraps(definition)
    def type_call(context: Any, first: Any, *others: Any) -> Any:
        return definition(context, first, *others) if isinstance(first, VectorType) else None

    return intrinsic(type_call)


@vector_intrinsic
def where(_: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where `mask` is true, and `if_false` in the others."""
    result_type = _find_common_type(if_true, if_false)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(*values)

    return (result_type(mask, result_type, result_type), emit) if result_type else None


@vector_intrinsic
def all_lanes(_: Any, mask: Any) -> Any:
    """Return whether `mask` is true in every lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = ir.IntType(mask.width)
        return builder.icmp_unsigned("==", builder.bitcast(values[0], bits), bits(-1))

    return types.boolean(mask), emit


@vector_intrinsic
def reverse_bits(_: Any, vector: Any) -> Any:
    """Return `vector` with the bit order of each lane reversed."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _call_llvm(builder, "bitreverse", values[0])

    return vector(vector), emit


@vector_intrinsic
def split_words(_: Any, words: Any) -> Any:
    """Return the low 32-bit halves of `words`, then their high halves, on a little-endian CPU."""
    result_type = VectorType(types.int32, 2 * words.width)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        interleaved = builder.bitcast(values[0], context.get_value_type(result_type))
        order = [*range(0, result_type.width, 2), *range(1, result_type.width, 2)]
        return builder.shuffle_vector(interleaved, interleaved, interleaved.type(order))

    return result_type(words), emit


def _replace_dtype(value: Any, dtype: Any) -> Any:
    return VectorType(dtype, value.width) if isinstance(value, VectorType) else dtype


@intrinsic
def convert(_: Any, value: Any, dtype: Any) -> Any:
    """Return the vector or scalar `value`, numerically converted to `dtype`."""
    result_type = _replace_dtype(value, dtype.instance_type)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.cast(builder, values[0], value, result_type)

    return result_type(value, dtype), emit


@intrinsic
def reinterpret(_: Any, value: Any, dtype: Any) -> Any:
    """Return the bits of the vector or scalar `value` as a `dtype` of the same size."""
    result_type = _replace_dtype(value, dtype.instance_type)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(result_type))

    return result_type(value, dtype), emit


@type_callable(operator.getitem)
def _type_getitem(context: Any) -> Any:
    return lambda vector, lane: vector.dtype if isinstance(vector, VectorType) else None


@lower_builtin(operator.getitem, VectorType, types.Integer)
def _lower_getitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.extract_element(*values)


@vector_intrinsic
def replace_lane(_: Any, vector: Any, lane: Any, value: Any) -> Any:
    """Return a copy of `vector` with `value` in `lane`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.insert_element(values[0], values[2], values[1])

    return vector(vector, types.intp, vector.dtype), emit


@vector_intrinsic
def to_double(_: Any, vector: Any) -> Any:
    """Return `vector` in double precision, so that a scalar operand is not rounded to single."""
    result_type = VectorType(types.float64, vector.width)
    return result_type(result_type), lambda context, builder, signature, values: values[0]
