"""Copies a rule's functions and all their helpers, for compilation or to run as plain Python.

The originals may hold machine code that was compiled before an edit. In both kinds of copy, a plain
function has Python's semantics, and a helper under one of Numba's decorators has Numba's.
"""

from annotationlib import Format, get_annotations
from functools import cache, partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.extending import overload

from fastar.compiler.adapters import make_adapter, read_signature, takes_exactly
from fastar.compiler.bytecode import find_external_names, get_outer_values, merge_duplicated_returns
from fastar.compiler.dependencies import Names, get_module_members
from fastar.compiler.origins import is_from_fastar, is_rule_code, list_user_overloads
from fastar.numerics.jit.compilation import CALLEE_OPTIONS, HEAP_OPTIONS, INLINE_OPTIONS
from fastar.numerics.jit.integers import add_integer_checks
from fastar.numerics.jit.introspection import (
    JittedFunction,
    RegisteredOverload,
    as_jitted,
    get_python_function,
)
from fastar.numerics.jit.pipelines import STANDALONE_PIPELINE, UNROLLED_PIPELINE


def make_compiled_copy(function: Any, argument_count: int, digest: str, *, uses_heap: bool) -> Any:
    """Return a dispatcher that calls `function` with `argument_count` positional arguments.

    The functions of one `digest` share their helpers. With `uses_heap`, they may allocate arrays.
    """
    if not takes_exactly(function := get_python_function(function), argument_count):
        function = make_adapter(function, argument_count, (), _is_plain_function)
    return _get_callee_copier(digest, uses_heap).copy_function(function)


def make_python_copy(function: Any, digest: str) -> Any:
    """Return a copy of `function` that runs as plain Python. Copies are cached by `digest`."""
    return _get_python_copier(digest).copy_function(function)


def _is_plain_function(function: Any) -> bool:
    """Return whether `function` is compiled from its own code, with Python's semantics."""
    return is_rule_code(function, FunctionType) and not list_user_overloads(function)


class _FunctionCopier:
    """Copies functions recursively, each once. Subclasses define how each kind is copied."""

    def __init__(self, digest: str) -> None:
        self._digest = digest
        self._copies: dict[Any, Any] = {}

    def copy_function(self, function: Any) -> Any:
        """Return a copy of the rule's top-level `function`, without its Numba decorator."""
        function = get_python_function(function)
        try:
            if isinstance(function, partial):
                return self.copy_value(function)
            return self._copies.get(function) or self._copy_plain(function)
        except BaseException:
            self._copies.clear()  # some copies are incomplete
            raise

    def copy_value(self, value: Any, names: Names = frozenset()) -> Any:
        """Return a copy of `value` if it holds rule code, or else `value` itself.

        `names` are the attributes that may be read from it if it is a module.
        """
        if isinstance(value, ModuleType):
            return self._copy_module(value, names)
        if jitted := as_jitted(value):
            return self._copies.get(value) or self._copy_jitted(value, jitted)
        if callable(value) and (overloads := list_user_overloads(value)):
            key = value, "overloaded"
            return self._copies.get(key) or self._copy_overloaded(key, value, overloads)
        if is_rule_code(value, FunctionType):
            return self._copies.get(value) or self._copy_plain(value)
        return value

    def _copy_module(self, module: ModuleType, names: Names) -> ModuleType:
        """Return `module` with copies of its members `names`, or itself if none needs a copy."""
        if (key := (module, names)) not in self._copies:
            # Registered before its members are copied, since modules may import each other.
            clone = self._copies[key] = ModuleType(module.__name__)
            vars(clone).update(vars(module))
            members = get_module_members(module, names).items()
            copies = {name: self.copy_value(member, names) for name, member in members}
            vars(clone).update(copies)
            if all(copies[name] is member for name, member in members):
                self._copies[key] = module
        return self._copies[key]

    def _copy_plain(self, function: FunctionType) -> Any:
        raise NotImplementedError

    def _copy_jitted(self, key: Any, jitted: JittedFunction) -> Any:
        raise NotImplementedError

    def _copy_overloaded(self, key: Any, function: Any, overloads: list[RegisteredOverload]) -> Any:
        raise NotImplementedError

    def _prepare_code(self, function: FunctionType) -> CodeType:
        return function.__code__

    def _clone_function(
        self, key: Any, function: FunctionType, decorate: Any = lambda clone: clone
    ) -> Any:
        """Return `decorate` of a clone of `function` whose outer values and defaults are copies.

        The result is registered under `key` before the outer values are copied, since they may call
        it.
        """
        code, namespace = function.__code__, {"__name__": __name__}
        cells = {name: CellType() for name in code.co_freevars}
        clone = FunctionType(self._prepare_code(function), namespace, closure=tuple(cells.values()))
        names = find_external_names(code).member_names
        clone.__defaults__ = (
            tuple(self.copy_value(v, names) for v in function.__defaults__ or ()) or None
        )
        clone.__kwdefaults__ = {
            name: self.copy_value(value, names)
            for name, value in (function.__kwdefaults__ or {}).items()
        }
        clone.__qualname__ = f"{function.__name__}_{self._digest}"  # the linker merges equal names
        decorated = self._copies[key] = decorate(clone)
        for name, value in get_outer_values(function).items():
            namespace[name] = self.copy_value(value, names)
            if name in cells:
                cells[name].cell_contents = namespace.pop(name)
        return decorated


class _NumbaCopier(_FunctionCopier):
    """Makes copies that Numba compiles with `options`."""

    def __init__(self, digest: str, options: dict[str, Any]) -> None:
        super().__init__(digest)
        self._options = {"pipeline_class": STANDALONE_PIPELINE, "boundscheck": True} | options

    def copy_value(self, value: Any, names: Names = frozenset()) -> Any:
        if isinstance(value, partial) or (
            _is_plain_function(value) and value.__code__.co_kwonlyargcount
        ):
            key = value, "adapted"
            return self._copies.get(key) or self._adapt_calls(key, value)
        if is_rule_code(value, type) and issubclass(value, tuple):
            # Numba evaluates the annotations of a named tuple's constructor, unless they are set.
            constructor = value.__new__
            if getattr(constructor, "__annotate__", None):
                constructor.__annotations__ = get_annotations(constructor, format=Format.FORWARDREF)
        return super().copy_value(value, names)

    def _prepare_code(self, function: FunctionType) -> CodeType:
        code = function.__code__
        return code if is_from_fastar(function) else merge_duplicated_returns(code)

    def _adapt_calls(self, key: Any, function: Any) -> Any:
        """Return a stub for `function` that compiles each call through an adapter."""

        def stub() -> None: ...

        def select_adapter(*types: Any, **keyword_types: Any) -> Any:
            adapter = make_adapter(function, len(types), list(keyword_types), _is_plain_function)
            return self._clone_function(adapter, adapter)

        overload(stub, self._options, strict=False)(select_adapter)
        return self._copies.setdefault(key, stub)

    def _copy_plain(self, function: FunctionType) -> Any:
        options = dict(self._options)
        if not is_from_fastar(function):
            options["pipeline_class"] = add_integer_checks(options["pipeline_class"])
        return self._clone_function(function, function, numba.njit(**options))

    def _copy_jitted(self, key: Any, jitted: JittedFunction) -> Any:
        if not jitted.is_elementwise:
            decorated = self._clone_function(
                key, jitted.function, numba.njit(**self._options | jitted.options)
            )
        elif self is _get_standalone_copier(self._digest):
            decorated = self._clone_function(
                key, jitted.function, numba.vectorize(**jitted.options)
            )
        else:  # `numba.vectorize` always uses Numba's own pipeline
            return _get_standalone_copier(self._digest).copy_value(key)
        for signature in jitted.signatures:
            (decorated.add if jitted.is_elementwise else decorated.compile)(signature)
        if jitted.signatures:
            decorated.disable_compile()
        return decorated

    def _copy_overloaded(self, key: Any, function: Any, overloads: list[RegisteredOverload]) -> Any:
        """Return a stub that has copies of the `overloads` of `function`."""

        def stub() -> None: ...

        self._copies[key] = stub
        for selector, options, prefer_literal in overloads:
            register = overload(
                stub, self._options | options, strict=False, prefer_literal=prefer_literal
            )
            register(self._wrap_selector(selector))
        if not is_rule_code(function, FunctionType):  # Numba may support it for other types
            register(lambda *types: lambda *arguments: function(*arguments))
        return stub

    def _wrap_selector(self, selector: FunctionType) -> Any:
        """Return an `@overload` selector that clones the implementation from `selector`."""

        def select_clone(*types: Any, **keyword_types: Any) -> Any:
            selected = selector(*types, **keyword_types)
            if isinstance(selected, tuple):  # a signature comes first
                return selected[0], self._clone_function(object(), selected[1])
            return selected and self._clone_function(object(), selected)

        vars(select_clone)["__signature__"] = read_signature(selector)
        return select_clone


class _PythonCopier(_FunctionCopier):
    """Makes copies for the interpreter. Only decorated and overloaded helpers are compiled."""

    def copy_value(self, value: Any, names: Names = frozenset()) -> Any:
        if value is np.empty or value is np.empty_like:
            return partial(_allocate_nan_filled, value)
        if isinstance(value, partial):
            keywords = {name: self.copy_value(item) for name, item in value.keywords.items()}
            return partial(
                self.copy_value(value.func), *map(self.copy_value, value.args), **keywords
            )
        return super().copy_value(value, names)

    def _copy_plain(self, function: FunctionType) -> Any:
        return self._clone_function(function, function)

    def _copy_jitted(self, key: Any, jitted: JittedFunction) -> Any:
        return _get_standalone_copier(self._digest).copy_value(key)

    def _copy_overloaded(self, key: Any, function: Any, overloads: list[RegisteredOverload]) -> Any:
        stub = _get_standalone_copier(self._digest).copy_value(function)
        compiled = numba.njit(**HEAP_OPTIONS)(lambda *arguments: stub(*arguments))

        def call_compiled(*arguments: Any, **keywords: Any) -> Any:
            if keywords:
                bound = read_signature(function).bind(*arguments, **keywords)
                bound.apply_defaults()
                arguments = bound.args
            return compiled(*arguments)

        return self._copies.setdefault(key, call_compiled)


def _allocate_nan_filled(allocate: Any, *arguments: Any, **options: Any) -> Any:
    """Call `allocate` and fill the array with NaN, or with 0 if it does not hold floats.

    A read of an uninitialised entry is then visible and reproducible.
    """
    array = allocate(*arguments, **options)
    array.fill(np.nan if array.dtype.kind == "f" else 0)
    return array


@cache
def _get_callee_copier(digest: str, uses_heap: bool) -> _NumbaCopier:
    """Return the copier for functions that only the generated wrappers call."""
    if uses_heap:
        return _NumbaCopier(digest, HEAP_OPTIONS | CALLEE_OPTIONS)
    return _NumbaCopier(digest, INLINE_OPTIONS | {"pipeline_class": UNROLLED_PIPELINE})


@cache
def _get_standalone_copier(digest: str) -> _NumbaCopier:
    """Return the copier for compiled functions that Python can call."""
    return _NumbaCopier(digest, HEAP_OPTIONS)


@cache
def _get_python_copier(digest: str) -> _PythonCopier:
    return _PythonCopier(digest)
