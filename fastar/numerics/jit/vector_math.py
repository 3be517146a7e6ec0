"""Sums across the lanes of a vector, and polynomial approximations of functions.

Sums are pairwise, in a fixed order. Polynomials replace functions that have no vector instruction.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.polynomial import Chebyshev, Polynomial

from fastar.numerics.arrays import Floats
from fastar.numerics.jit.internals import cgutils
from fastar.numerics.jit.vector import LANES, VectorType, vector_intrinsic


@vector_intrinsic
def fold_lanes(_: Any, vector: Any) -> Any:
    """Return `vector` reduced to `LANES` partial sums."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_partial_sums(builder, values, LANES)

    return VectorType(vector.dtype, LANES)(vector), emit


@vector_intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes of `vector`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_element(_emit_partial_sums(builder, values, 1), cgutils.int32_t(0))

    return vector.dtype(vector), emit


@intrinsic
def sum_lanes_of_each(typing_context: Any, vectors: Any) -> Any:
    """Return the `sum_lanes` of each of two, four or eight `vectors`, as the lanes of one.

    A scalar among them is broadcast. Python duplicates the code that follows `vector if c else 0.0`
    into both branches, so Numba cannot be relied on to unify the two types first.
    """
    common = typing_context.unify_types(*vectors) if isinstance(vectors, types.BaseTuple) else None
    if not isinstance(common, VectorType):
        return None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_partial_sums(builder, cgutils.unpack_tuple(builder, values[0]), 1)

    return VectorType(common.dtype, len(vectors))(types.UniTuple(common, len(vectors))), emit


def _emit_partial_sums(builder: Any, vectors: Any, width: int) -> Any:
    """Return `width` partial sums of each of `vectors`, concatenated in one vector.

    Each round halves the number of sums, and merges the vectors in pairs.
    """
    sum_count = vectors[0].type.count
    while sum_count > width:
        sum_count, pairs = sum_count // 2, zip(vectors[::2], vectors[1::2] or [None], strict=True)
        vectors = [
            _add_adjacent_groups(builder, first, second, sum_count) for first, second in pairs
        ]
    return vectors[0]


def _add_adjacent_groups(builder: Any, first: Any, second: Any, group_size: int) -> Any:
    """Concatenate `first` and `second` (or None), and add adjacent groups of `group_size` lanes."""
    lane_count = first.type.count * (2 if second else 1)
    mask_type = ir.VectorType(cgutils.int32_t, lane_count // 2)
    low, high = (
        builder.shuffle_vector(first, second or first, mask_type(order))
        for order in (
            [i for i in range(lane_count) if i // group_size % 2 == side] for side in (0, 1)
        )
    )
    return builder.fadd(low, high, flags=("contract",))


_MAX_HORNER_TERMS = 5


def fit_polynomial(
    function: Callable[[Floats], Floats], low: float, high: float, degree: int
) -> Any:
    """Return the coefficients, highest power first, of a polynomial of `degree` for `function`.

    It interpolates at the Chebyshev points of [`low`, `high`].
    """
    series = Chebyshev.interpolate(function, degree, (low, high))
    return tuple(series.convert(kind=Polynomial).coef[::-1].tolist())


@intrinsic
def evaluate_polynomial(_: Any, coefficients: Any, t: Any) -> Any:
    """Return the polynomial with `coefficients` at the scalar or vector `t`, in its precision.

    Steps of Estrin's scheme first shorten a long polynomial, since Horner's scheme is one serial
    dependency chain. Multiply-adds are fused if the CPU supports it.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        power, value_type = values[1], values[1].type
        suffix = (
            f"v{t.width}{value_type.element.intrinsic_name}" if isinstance(t, VectorType) else "f64"
        )
        function_type = ir.FunctionType(value_type, [value_type] * 3)
        multiply_add = cgutils.get_or_insert_function(
            builder.module, function_type, f"llvm.fmuladd.{suffix}"
        )
        numbers = cgutils.unpack_tuple(builder, values[0])
        terms = [context.cast(builder, number, types.float64, t) for number in numbers]
        while len(terms) > _MAX_HORNER_TERMS:
            odd = len(terms) % 2
            pairs = zip(terms[odd::2], terms[odd + 1 :: 2], strict=True)
            terms = terms[:odd] + [
                builder.call(multiply_add, [high, power, low]) for high, low in pairs
            ]
            power = builder.fmul(power, power)
        return reduce(lambda total, term: builder.call(multiply_add, [total, power, term]), terms)

    return t(coefficients, t), emit


@intrinsic
def fused_multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c` for doubles, rounded once. A CPU without the instruction calls libm."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.fma(*values)

    return types.float64(types.float64, types.float64, types.float64), emit
