"""Finds the helpers that a rule's functions call, and the constants that they read.

Numba compiles all of these into the machine code, so all of them enter the digest that names it.
"""

import hashlib
from collections.abc import Iterable, Mapping, Set
from enum import Enum
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from fastar.compiler.bytecode import (
    describe_code,
    find_external_names,
    resolve_references,
    walk_code,
)
from fastar.compiler.origins import get_module_name, is_rule_code, list_user_overloads
from fastar.numerics.jit.introspection import as_jitted, get_jitclass_members, is_type_or_signature

Names = frozenset[str]


class DependencyGraph:
    """The functions and values reachable from `root`, and a digest of their code and contents."""

    def __init__(self, root: Any) -> None:
        self.functions: list[FunctionType] = []
        self.partials: list[partial[Any]] = []
        self.attributes: set[str] = set()  # such as the `alpha` of `p.alpha`
        self.library_values: list[
            tuple[FunctionType, Any]
        ] = []  # (the function that reads it, value)
        self._modules: list[ModuleType] = []
        self._member_names: set[str] = set()
        self._ancestor_ids: list[int] = []  # of the values being described, which may be cyclic
        self._readers: list[FunctionType] = []
        # All that is reached, except for the bodies of `functions`.
        self.description = self._describe(root) + self._describe_modules()
        self.digest = self.compute_digest(describe_code(f.__code__) for f in self.functions)

    def compute_digest(self, bodies: Iterable[str]) -> str:
        """Return a hash of `description` and of `bodies`, a text for each of `functions`."""
        return hashlib.sha256(f"{self.description} {list(bodies)}".encode()).hexdigest()[:20]

    def _describe(self, value: Any) -> str:
        """Return a text that differs for any two values that a rule can distinguish."""
        if isinstance(value, str):  # it may be an argument of `getattr`
            self._member_names.add(value)
        if value is None or isinstance(value, bool | int | float | complex | str | bytes):
            return repr(value.item() if isinstance(value, np.generic) else value)
        if is_rule_code(value, FunctionType):
            return self._describe_function(value)
        if is_rule_code(value, ModuleType):
            self._modules += [] if value in self._modules else [value]
            return f"module {self._modules.index(value)}"
        if id(value) in self._ancestor_ids:
            return f"ancestor {self._ancestor_ids.index(id(value))}"
        self._ancestor_ids.append(id(value))
        label, parts = self._decompose(value)
        text = ", ".join(map(self._describe, parts))
        self._ancestor_ids.pop()
        return f"{label}({text})"

    def _describe_function(self, function: FunctionType) -> str:
        if function in self.functions:
            return f"function {self.functions.index(function)}"
        uses = find_external_names(function.__code__)
        self.functions.append(function)
        self.attributes |= uses.attributes
        constants = (
            constant for code in walk_code(function.__code__) for constant in code.co_consts
        )
        self._member_names |= uses.member_names | {
            each for each in constants if isinstance(each, str)
        }
        defaults = function.__defaults__ or (), function.__kwdefaults__ or {}
        self._readers.append(function)
        text = self._describe((resolve_references(function), defaults, _list_overloads(function)))
        self._readers.pop()
        return f"function{text}"

    def _describe_modules(self) -> str:
        """Describe each member of the user's modules whose name occurs as an attribute or string.

        A module can be passed as an argument, so its members may be read far from its name.
        """
        texts: dict[tuple[int, str], str] = {}
        self._readers = self.functions[:1]
        while pending := [
            ((index, name), member)
            for index, module in enumerate(self._modules)
            for name, member in get_module_members(module, self._member_names).items()
            if (index, name) not in texts
        ]:
            texts |= {key: self._describe(member) for key, member in pending}
        return repr(texts) if texts else ""

    def _decompose(self, value: Any) -> tuple[str, Any]:
        """Return a label for `value`, and the values that it consists of."""
        if isinstance(value, np.ndarray | np.generic):
            if value.dtype.hasobject:
                return "objects", [value.tolist()]
            return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}", ()
        if isinstance(value, tuple | list):
            return str(getattr(value, "_fields", "")), value
        if isinstance(value, Mapping):
            return "mapping", value.items()
        if isinstance(value, Set):
            return "set", sorted(value, key=repr)
        if isinstance(value, Enum):
            return value.name, [value.value]
        if is_type_or_signature(value):
            return str(value), ()
        if jitted := as_jitted(value):
            return "jitted", jitted
        if jitclass := get_jitclass_members(value):
            return "jitclass", jitclass
        if isinstance(value, partial):
            self.partials.append(value)
            return "partial", (value.func, value.args, value.keywords)
        if isinstance(value, MethodType) and is_rule_code(value.__func__, FunctionType):
            return "method", (value.__func__, value.__self__)
        if is_rule_code(value, type):
            return "class", _list_class_members(value)
        if is_rule_code(inner := getattr(value, "__wrapped__", None), FunctionType):
            return type(value).__name__, [inner]
        if is_rule_code(type(value), type):
            return "object", (type(value), getattr(value, "__dict__", None) or repr(value))
        return self._decompose_library_value(value)

    def _decompose_library_value(self, value: Any) -> tuple[str, Any]:
        self.library_values += [(reader, value) for reader in self._readers[-1:]]
        if not hasattr(value, "__name__"):
            return repr(value), ()
        # Libraries move things between their modules, so only the package counts.
        package = (
            "numpy" if isinstance(value, np.ufunc) else get_module_name(value).partition(".")[0]
        )
        return f"{package}.{value.__name__}", _list_overloads(value)


def _list_overloads(value: Any) -> list[tuple[Any, ...]]:
    """Return the user's overloads of `value` as plain tuples, so no name of fastar's is hashed."""
    return [tuple(overload) for overload in list_user_overloads(value)]


def get_module_members(module: ModuleType, names: Set[str]) -> dict[str, Any]:
    """Return those members of `module` that are in `names`, sorted by name."""
    return {name: vars(module)[name] for name in sorted(vars(module).keys() & names)}


def _list_class_members(kind: type) -> list[Any]:
    """Return the members of the class `kind` that can affect a rule's results."""
    if issubclass(kind, Enum):
        return list(kind)
    if issubclass(kind, tuple):
        return [getattr(kind, "_fields", ()), getattr(kind, "_field_defaults", {})]
    return [
        (name, getattr(member, "fget", getattr(member, "__func__", member)))
        for name, member in sorted(vars(kind).items())
        if name == "__call__" or not name.startswith("__")
    ]
