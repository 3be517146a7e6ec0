"""Resolves what Numba cannot bind in a call: partials, keyword-only parameters and defaults.

An *adapter* is a generated function that takes only the arguments of one call, and passes them on
together with the remaining values as constants.
"""

import inspect
from annotationlib import Format
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

from fastar.numerics.jit.introspection import get_python_function

_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


class _Expression(str):
    """Source text in an adapter, as opposed to a constant that is a string."""


def read_signature(function: Callable[..., Any], follow_wrapped: bool = True) -> inspect.Signature:
    """Return the signature of `function`, whose annotations may name what is not defined."""
    return inspect.signature(
        function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF
    )


def get_definition(function: Any) -> FunctionType:
    """Return the Python function inside any partials and Numba decorators of `function`."""
    while isinstance(function, partial):
        function = function.func
    return get_python_function(function)


def takes_exactly(function: Any, count: int) -> bool:
    """Return whether `function` is a plain function of `count` positional parameters."""
    if not isinstance(function, FunctionType):
        return False
    code = function.__code__
    return code.co_argcount == count and not (code.co_kwonlyargcount or code.co_flags & _VARIADIC)


def find_parameter(function: Any, count: int, index: int) -> int:
    """Return which parameter of the definition receives argument `index` of a call with `count`."""
    arguments = _name_arguments(count)
    _, positional, _ = _apply_partials(function, arguments, {})
    return next(i for i, value in enumerate(positional) if value is arguments[index])


def make_adapter(
    function: Any, count: int, keywords: Sequence[str], is_plain: Callable[[Any], bool]
) -> FunctionType:
    """Return an adapter for calls of `function` with `count` positional arguments and `keywords`.

    A callee for which `is_plain` holds gets all its arguments by position. Raise TypeError if the
    call does not match its signature.
    """
    arguments, named = _name_arguments(count), {name: _Expression(name) for name in keywords}
    scope: dict[str, Any] = {"__name__": __name__}

    def write_value(value: Any) -> str:
        if isinstance(value, _Expression):
            return value
        scope[name := f"_constant_{len(scope)}"] = value
        return name

    callee, positional, named = _apply_partials(function, arguments, named)
    if is_plain(callee):
        bound = read_signature(callee, follow_wrapped=False).bind(*positional, **named)
        bound.apply_defaults()
        for name, parameter in bound.signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                raise TypeError(f"`**{name}` is not supported; name each parameter")
            if parameter.kind is parameter.VAR_POSITIONAL:
                items = "".join(f"{write_value(item)}, " for item in bound.arguments[name])
                bound.arguments[name] = _Expression(f"({items})")
        names = callee.__code__.co_varnames[: len(bound.arguments)]
        positional, named = [bound.arguments[name] for name in names], {}
        callee = _make_positional(callee, len(names))
    passed = [*map(write_value, positional), *(f"{k}={write_value(v)}" for k, v in named.items())]
    parameters = ", ".join([*arguments, *keywords])
    source = f"def adapter({parameters}): return {write_value(callee)}({', '.join(passed)})"
    exec(compile(source, __file__, "exec"), scope)
    return scope["adapter"]


def _name_arguments(count: int) -> list[Any]:
    return [_Expression(f"_argument_{index}") for index in range(count)]


def _apply_partials(
    function: Any, positional: Sequence[Any], named: dict[str, Any]
) -> tuple[Any, Sequence[Any], dict[str, Any]]:
    """Return the innermost callee of `function`, and the arguments that reach it."""
    while isinstance(function, partial):
        collect = partial(lambda *args, **kwargs: (args, kwargs), *function.args)
        positional, named = collect(*positional, **function.keywords | named)
        function = function.func
    return function, positional, named


def _make_positional(function: FunctionType, count: int) -> FunctionType:
    """Return a copy of `function` in which all `count` parameters are positional and required."""
    code = function.__code__
    code = code.replace(co_argcount=count, co_kwonlyargcount=0, co_flags=code.co_flags & ~_VARIADIC)
    return FunctionType(code, function.__globals__, function.__name__, None, function.__closure__)
