"""Checked integer arithmetic: compiled code gives Python's result, or raises `ArithmeticError`.

Numba's integers have 64 bits. They overflow silently, and `2 ** -1` and `1 // 0` are 0.
"""

import math
import operator
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir as llvm
from numba import types

from fastar.numerics.jit.internals import (
    FunctionPass,
    InlineClosureLikes,
    NativeLowering,
    build_definitions,
    cgutils,
    get_definition,
    guard,
    ir,
    register_pass,
)
from fastar.numerics.jit.pipelines import replace_pass
from fastar.numerics.jit.tuples import TupleFieldLower

_MAX_MAGNITUDE = 9.2e18  # a little below 2⁶³, to allow for rounding
_ROUNDING_FUNCTIONS = (int, round, math.floor, math.ceil, math.trunc)
_POWER_FUNCTIONS = (pow, operator.pow, np.power)


@cache
def add_integer_checks(pipeline: Any) -> type:
    """Return a subclass of the compiler `pipeline` whose integer operations are checked."""

    class Pipeline(pipeline):
        def define_pipelines(self) -> list[Any]:
            (manager,) = super().define_pipelines()
            manager.add_pass_after(_NegativePowerRewrite, InlineClosureLikes)
            replace_pass(manager, NativeLowering, _CheckedLowering)
            return [manager]

    return Pipeline


@register_pass(mutates_CFG=False, analysis_only=False)
class _NegativePowerRewrite(FunctionPass):
    """Rewrites `a ** -b` as `(a * 1.0) ** -b`."""

    _name = "fastar_negative_powers"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for block in state.func_ir.blocks.values():
            for statement in list(block.find_insts(ir.Assign)):
                if _is_negative_power(state.func_ir, power := statement.value):
                    one, base = (block.scope.make_temp(power.loc) for _ in range(2))
                    product = ir.Expr.binop(operator.mul, power.lhs, one, power.loc)
                    position = block.body.index(statement)
                    for value, variable in ((product, base), (ir.Const(1.0, power.loc), one)):
                        block.body.insert(position, ir.Assign(value, variable, power.loc))
                    power.lhs = base
        state.func_ir._definitions = build_definitions(state.func_ir.blocks)
        return True


def _is_negative_power(function_ir: Any, value: Any) -> bool:
    if not (isinstance(value, ir.Expr) and value.op == "binop" and value.fn is operator.pow):
        return False
    exponent = guard(get_definition, function_ir, value.rhs)
    if isinstance(exponent, ir.Const | ir.Global | ir.FreeVar):
        return isinstance(exponent.value, int) and exponent.value < 0
    return isinstance(exponent, ir.Expr) and exponent.op == "unary" and exponent.fn is operator.neg


class _CheckedLower(TupleFieldLower):
    def lower_binop(self, result_type: Any, expression: Any, operation: Any) -> Any:
        if result_type == types.int64:
            _IntegerChecks(self).check_operator(operation, (expression.lhs, expression.rhs))
        return super().lower_binop(result_type, expression, operation)

    def lower_call(self, result_type: Any, expression: Any) -> Any:
        callee = self.typeof(expression.func.name)
        if result_type == types.int64 and isinstance(callee, types.Function):
            _IntegerChecks(self).check_call(callee.typing_key, expression.args)
        return super().lower_call(result_type, expression)


class _IntegerChecks:
    """Emits checks that first evaluate an integer operation in floating point.

    Unlike a test of the overflow flag, such a check vectorises.
    """

    def __init__(self, lower: Any) -> None:
        self._lower, self._builder = lower, lower.builder

    def check_operator(self, operation: Any, operands: Any) -> None:
        if self._have_type(types.Integer | types.Boolean, operands):
            self._check_operation(operation, *map(self._load_as_float, operands))

    def check_call(self, function: Any, arguments: Any) -> None:
        if function in _ROUNDING_FUNCTIONS and self._have_type(types.Float, arguments):
            self._require_in_range(self._load_as_float(arguments[0]))
        elif function in _POWER_FUNCTIONS and self._have_type(types.Integer, arguments[1:2]):
            self._check_operation(operator.pow, *map(self._load_as_float, arguments[:2]))

    def _check_operation(self, operation: Any, a: Any, b: Any) -> None:
        builder, zero = self._builder, a.type(0)
        match operation.__name__:
            case "add" | "iadd":
                self._require_in_range(builder.fadd(a, b))
            case "sub" | "isub":
                self._require_in_range(builder.fsub(a, b))
            case "mul" | "imul":
                self._require_in_range(builder.fmul(a, b))
            case "floordiv" | "ifloordiv" | "mod" | "imod":
                self._require(builder.fcmp_ordered("!=", b, zero))
            case "pow" | "ipow":
                is_unit = builder.fcmp_ordered("==", self._call_llvm("fabs", a), a.type(1))
                self._require(builder.or_(builder.fcmp_ordered(">=", b, zero), is_unit))
                self._require_in_range(self._call_llvm("pow", a, b))
            case "lshift" | "ilshift":
                self._require(builder.fcmp_ordered(">=", b, zero))
                self._require_in_range(builder.fmul(a, self._call_llvm("exp2", b)))
            case "rshift" | "irshift":
                self._require(builder.fcmp_ordered(">=", b, zero))
                self._require(builder.fcmp_ordered("<", b, b.type(64)))

    def _have_type(self, expected_type: Any, variables: Any) -> bool:
        actual_types = [self._lower.typeof(variable.name) for variable in variables]
        return bool(actual_types) and all(
            isinstance(actual, expected_type) for actual in actual_types
        )

    def _load_as_float(self, variable: Any) -> Any:
        value, numba_type = self._lower.loadvar(variable.name), self._lower.typeof(variable.name)
        return self._lower.context.cast(self._builder, value, numba_type, types.float64)

    def _call_llvm(self, name: str, *arguments: Any) -> Any:
        double = llvm.DoubleType()
        function_type = llvm.FunctionType(double, [double] * len(arguments))
        function = cgutils.get_or_insert_function(
            self._lower.module, function_type, f"llvm.{name}.f64"
        )
        return self._builder.call(function, arguments)

    def _require_in_range(self, value: Any) -> None:
        magnitude = self._call_llvm("fabs", value)
        self._require(self._builder.fcmp_ordered("<", magnitude, magnitude.type(_MAX_MAGNITUDE)))

    def _require(self, condition: Any) -> None:
        with self._builder.if_then(self._builder.not_(condition)):
            message = "the result of an integer operation is undefined or does not fit in 64 bits"
            self._lower.return_exception(ArithmeticError, (message,), loc=self._lower.loc)


@register_pass(mutates_CFG=True, analysis_only=False)
class _CheckedLowering(NativeLowering):
    _name = "fastar_checked_lowering"
    lowering_class = _CheckedLower
