"""Inspection of a user's functions through Numba's private API.

It finds the function and options behind a Numba decorator, and whether a function can write to an
array argument. The latter analyses Numba's IR, which needs no source and is the same for every
version of Python.
"""

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from numba import NumbaError, types

from fastar.numerics.jit.internals import (
    Dispatcher,
    DUFunc,
    JitClassType,
    OverloadTemplate,
    Signature,
    UnsupportedBytecodeError,
    builtin_registry,
    ccallback,
    get_definition,
    guard,
    ir,
    run_frontend,
)

# The options that affect a function's results. The others only control execution and caching.
_SEMANTIC_OPTIONS = ("fastmath", "error_model")


class JittedFunction(NamedTuple):
    """A function decorated with `@njit`, `@cfunc` or `@vectorize`."""

    function: Any
    signatures: tuple[Any, ...]  # empty if it compiles lazily for any types
    options: dict[str, Any]
    is_elementwise: bool = False


class RegisteredOverload(NamedTuple):
    """An implementation that `@overload` or `@register_jitable` has registered for a function."""

    selector: Any  # given the arguments' types, it returns an implementation or None
    options: dict[str, Any]
    prefer_literal: bool


def as_jitted(value: Any) -> JittedFunction | None:
    """Return the `JittedFunction` that describes `value`, or None if it is not one."""
    if isinstance(value, Dispatcher):
        signatures = () if value._can_compile else tuple(value.nopython_signatures)
        local_types = {"locals": dict(value.locals)} if value.locals else {}
        return JittedFunction(
            value.py_func, signatures, _select_semantic_options(value.targetoptions) | local_types
        )
    if isinstance(value, ccallback.CFunc):
        return JittedFunction(
            value._pyfunc, (value._sig,), _select_semantic_options(value._compiler.targetoptions)
        )
    if isinstance(value, DUFunc):
        dispatcher = value._dispatcher
        loops = dispatcher.overloads.values() if value._frozen else ()
        signatures = tuple(loop.signature for loop in loops)
        return JittedFunction(
            dispatcher.py_func, signatures, _select_semantic_options(dispatcher.targetoptions), True
        )
    return None


def get_python_function(function: Any) -> FunctionType:
    """Return `function` without its Numba decorator, if it has one."""
    jitted = as_jitted(function)
    return jitted.function if jitted else function


def list_overloads(function: Any) -> list[RegisteredOverload]:
    """Return the overloads of `function`, in the order of registration."""
    return [
        RegisteredOverload(
            template._overload_func,
            _select_semantic_options(template._jit_options),
            template.prefer_literal,
        )
        for value, numba_type in builtin_registry.globals
        if value is function and isinstance(numba_type, types.Function)
        for template in numba_type.templates
        if issubclass(template, OverloadTemplate)
    ]


def get_jitclass_members(value: Any) -> tuple[Any, ...] | None:
    """Return the fields and methods of `value` if it is a `@jitclass`, and otherwise None."""
    if not isinstance(value, JitClassType):
        return None
    class_type = value.class_type
    return (
        class_type.struct,
        class_type.methods,
        class_type.jit_props,
        class_type.jit_static_methods,
    )


def is_type_or_signature(value: Any) -> bool:
    """Return whether `value` is a Numba type or signature."""
    return isinstance(value, types.Type | Signature)


def disable_caching(value: Any) -> None:
    """Undo `cache=True` if `value` is an `@njit` function."""
    if isinstance(value, Dispatcher):
        value._cache.disable()


def _select_semantic_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in _SEMANTIC_OPTIONS if options.get(name)}


# These neither modify an array nor return a view of it.
_READ_ONLY_FUNCTIONS = (
    len,
    range,
    np.zeros_like,
    np.ones_like,
    np.empty_like,
    np.full_like,
    np.copy,
)
_READ_ONLY_ATTRIBUTES = ("shape", "size", "dtype", "copy", "sum")

# Returns the Python function that runs when a value is called, or None if that is unknown.
CalleeResolver = Callable[[Any], FunctionType | None]


class UnreadableCodeError(Exception):
    """Numba cannot translate the function's bytecode, and so cannot compile it either."""


class ArrayArgument:
    """An alias analysis of the array that is argument number `index` of `function`.

    An alias is a variable that may refer to the array or to a part of it.
    """

    def __init__(self, function: FunctionType, index: int, resolve_callee: CalleeResolver) -> None:
        self._function, self._resolve_callee = function, resolve_callee
        try:
            # Numba would evaluate the annotations, which this copy does not have.
            code, closure = function.__code__, function.__closure__
            self._ir = run_frontend(FunctionType(code, function.__globals__, closure=closure))
        except (NumbaError, UnsupportedBytecodeError) as error:
            raise UnreadableCodeError from error
        self.name = self._ir.arg_names[min(index, code.co_argcount, self._ir.arg_count - 1)]
        self._statements = [s for block in self._ir.blocks.values() for s in block.body]
        self._assignments = [s for s in self._statements if isinstance(s, ir.Assign)]
        self._aliases: set[str] = set()
        while new_aliases := {
            s.target.name
            for s in self._assignments
            if s.target.name not in self._aliases and self._may_alias(s.value)
        }:
            self._aliases |= new_aliases

    def find_rebinding(self) -> str | None:
        """Return "file:line" of an assignment of another value to the argument's name, or None."""
        for statement in self._assignments:
            is_same_name = statement.target.unversioned_name == self.name
            if is_same_name and not self._may_alias(statement.value):
                return f"{statement.loc.filename}:{statement.loc.line}"
        return None

    def may_be_written(self, callers: tuple[FunctionType, ...] = ()) -> bool:
        """Return whether the function or a callee may write to the array.

        `callers` is the call stack of the analysis. A recursive or unknown callee counts as a
        write.
        """
        stores = (s for s in self._statements if isinstance(s, ir.SetItem | ir.StaticSetItem))
        return any(store.target.name in self._aliases for store in stores) or any(
            self._may_write(s.value, (*callers, self._function))
            for s in self._assignments
            if isinstance(s.value, ir.Expr) and self._may_alias(s.value)
        )

    def _may_alias(self, value: Any) -> bool:
        if isinstance(value, ir.Arg):
            return value.name == self.name
        if isinstance(value, ir.Var):
            return value.name in self._aliases
        if not isinstance(value, ir.Expr) or value.op in ("binop", "unary"):
            return False
        if value.op == "getattr" and value.attr in _READ_ONLY_ATTRIBUTES:
            return False
        if value.op == "call" and any(
            self._get_constant(value.func) is f for f in _READ_ONLY_FUNCTIONS
        ):
            return False
        return any(variable.name in self._aliases for variable in value.list_vars())

    def _may_write(self, value: Any, callers: tuple[FunctionType, ...]) -> bool:
        if value.op != "call":
            return value.op in ("inplace_binop", "make_function")
        callee = self._resolve_callee(self._get_constant(value.func))
        if callee is None or callee in callers or value.kws or value.vararg:
            return True
        return any(
            ArrayArgument(callee, index, self._resolve_callee).may_be_written(callers)
            for index, argument in enumerate(value.args)
            if argument.name in self._aliases
        )

    def _get_constant(self, variable: Any) -> Any:
        """Return the global, free variable or module attribute that `variable` holds, or None."""
        definition = guard(get_definition, self._ir, variable)
        if isinstance(definition, ir.Expr) and definition.op == "getattr":
            module = self._get_constant(definition.value)
            return (
                getattr(module, definition.attr, None) if isinstance(module, ModuleType) else None
            )
        return definition.value if isinstance(definition, ir.Global | ir.FreeVar) else None
