"""Classifies functions, modules and overloads by origin: library, built-in rule or user."""

import sys
import sysconfig
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from fastar.compiler.signatures import get_rule_functions
from fastar.numerics.jit.introspection import RegisteredOverload, list_overloads
from fastar.rules.contract import Rule
from fastar.rules.loading import BUILT_IN_PACKAGE, get_imported_built_ins

_LIBRARIES = ("fastar", "numba", "numpy", "scipy")


def get_module_name(value: Any) -> str:
    """Return the name of the module of `value`. For a method, it is that of its object's class."""
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, FunctionType):  # `functools.wraps` gives it another's `__module__`
        return value.__globals__.get("__name__", "")
    owner = type(getattr(value, "__self__", value))
    return getattr(value, "__module__", None) or owner.__module__


def is_from_fastar(value: Any) -> bool:
    """Return whether `value` is defined in fastar, which includes the built-in rules."""
    return get_module_name(value).startswith("fastar.")


def is_from_scipy(value: Any) -> bool:
    """Return whether `value` comes from SciPy, whose ufuncs do not name their module."""
    special = getattr(sys.modules.get("scipy.special"), getattr(value, "__name__", ""), None)
    return value is special or get_module_name(value).partition(".")[0] == "scipy"


def is_rule_code(value: Any, kind: type) -> bool:
    """Return whether `value` is an instance of `kind` from the user's code or a built-in rule.

    fastar analyses and compiles such code itself, and leaves library code to Numba.
    """
    if not isinstance(value, kind):
        return False
    namespace = value.__globals__ if isinstance(value, FunctionType) else vars(value)
    return not _is_library(get_module_name(value), namespace.get("__file__"))


@cache
def _is_library(module: str, file: str | None) -> bool:
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:  # a user's module may shadow such a name
        return file is None or Path(file).is_relative_to(sysconfig.get_path("stdlib"))
    return package in _LIBRARIES and not module.startswith(BUILT_IN_PACKAGE)


def is_library_file(filename: str) -> bool:
    """Return whether `filename` is in a library, and is neither a built-in rule nor an example."""
    path = Path(filename).resolve()
    rules = Path(sys.modules[BUILT_IN_PACKAGE].__path__[0]).resolve()
    if path.is_relative_to(rules) or path.is_relative_to(rules.with_name("runs")):
        return False
    packages = (sys.modules[name] for name in _LIBRARIES if name in sys.modules)
    return any(path.is_relative_to(Path(package.__path__[0]).resolve()) for package in packages)


def find_built_in_with_functions(rule: Rule, roles: tuple[str, ...]) -> Rule | None:
    """Return a built-in rule that has the same functions as `rule` in all `roles`, or None."""
    functions = get_rule_functions(rule)
    for built_in in get_imported_built_ins().values():
        built_in_functions = get_rule_functions(built_in)
        if all(built_in_functions.get(role) is functions.get(role) for role in roles):
            return built_in
    return None


def list_user_overloads(function: Any) -> list[RegisteredOverload]:
    """Return what the user registered for `function` with `@overload` or `@register_jitable`."""
    if is_from_fastar(function):
        return []
    overloads = list_overloads(function)
    if is_rule_code(function, FunctionType):
        return overloads
    # Each load of the user's file adds an overload to a library's function. Keep the latest load.
    from_user = [each for each in overloads if is_rule_code(each.selector, FunctionType)]
    return [
        each
        for each in from_user
        if each.selector.__globals__ is from_user[-1].selector.__globals__
    ]
