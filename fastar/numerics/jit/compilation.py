"""The decorators that compile fastar's functions, their Numba options, and the cache directory.

A kernel is called from Python. A routine is called from compiled code, and is optimised as part of
each kernel that calls it (see `pipelines`).
"""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba import types
from numba.extending import overload_method
from platformdirs import user_cache_path

from fastar.errors import FastarError
from fastar.numerics.jit.cache import DiskCache
from fastar.numerics.jit.digest import ENGINE_DIGEST
from fastar.numerics.jit.internals import (
    AbstractTemplate,
    ConfigStack,
    NamedTupleAttribute,  # noqa: F401 (see `compile_methods`)
    ccallback,
    cpu_target,
    global_compiler_lock,
    infer_global,
)
from fastar.numerics.jit.pipelines import KERNEL_PIPELINE, ROUTINE_PIPELINE

if numba.config.DISABLE_JIT:
    raise FastarError("NUMBA_DISABLE_JIT is set, but fastar requires compilation: unset it")


# No fastmath: it hides NaN, and makes a value's rounding depend on its index in a loop.
STRICT_OPTIONS: dict[str, Any] = {"error_model": "numpy"}
# `_nrt=False` is private to Numba. It forbids allocation, and so removes the reference counts
# that cost more than a short kernel's arithmetic and keep loops from vectorising.
NO_HEAP_OPTIONS: dict[str, Any] = {**STRICT_OPTIONS, "_nrt": False}
HEAP_OPTIONS: dict[str, Any] = {**STRICT_OPTIONS, "_nrt": True}
NO_WRAPPER_OPTIONS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
CALLEE_OPTIONS: dict[str, Any] = {**NO_WRAPPER_OPTIONS, "pipeline_class": ROUTINE_PIPELINE}
INLINE_OPTIONS: dict[str, Any] = {**NO_HEAP_OPTIONS, **CALLEE_OPTIONS, "forceinline": True}
# A method would otherwise inherit `forceinline` from an `inline` caller, and so would its callees.
_METHOD_OPTIONS = NO_HEAP_OPTIONS | CALLEE_OPTIONS | {"forceinline": False}


def get_target_cpu() -> tuple[str, str, str]:
    """Return the target's triple, CPU name and features, which NUMBA_CPU_NAME can override."""
    return cpu_target.target_context.codegen().magic_tuple()


@cache
def get_cache_directory() -> Path:
    """Return the cache directory for this source digest, compiler version and target CPU.

    The digest is part of the name because Numba's own cache does not detect an edit to a callee.
    """
    try:
        root = Path(os.environ.get("FASTAR_CACHE_DIR") or user_cache_path("fastar"))
    except RuntimeError:  # the user has no home directory
        root = Path(os.devnull)  # no file can exist below it, so nothing is cached
    toolchain = f"{numba.__version__} {llvmlite.__version__} {get_target_cpu()}"
    return root.absolute() / f"{ENGINE_DIGEST}-{hashlib.sha256(toolchain.encode()).hexdigest()[:8]}"


@contextmanager
def use_disk_cache() -> Iterator[bool]:
    """Make each `cfunc` created in this context use `DiskCache`. Yield its `cache` option."""
    with global_compiler_lock:
        original = ccallback.FunctionCache
        ccallback.FunctionCache = partial(DiskCache, get_cache_directory())
        try:
            yield True
        finally:
            ccallback.FunctionCache = original


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` lazily, for calls from Python. It releases the GIL and cannot allocate.

    Always call it with the same argument types: two signatures can corrupt a shared cache.
    """
    return _create_kernel(function, NO_HEAP_OPTIONS)


def allocating_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` as a `kernel` that may allocate arrays."""
    return _create_kernel(function, HEAP_OPTIONS)


def routine[F: Callable[..., Any]](function: F) -> F:
    """Make `function` callable from compiled code. Called from Python, it runs uncompiled."""
    return _register_routine(function, NO_HEAP_OPTIONS | CALLEE_OPTIONS)


def allocating_routine[F: Callable[..., Any]](function: F) -> F:
    """Register `function` as a `routine` that may allocate arrays."""
    return _register_routine(function, HEAP_OPTIONS | CALLEE_OPTIONS)


def inline[F: Callable[..., Any]](function: F) -> F:
    """Register `function` as a `routine` that is always inlined, with all routines that it calls.

    Each call site compiles a copy, so use it only for small functions and inner loops.
    """
    return _register_routine(function, INLINE_OPTIONS)


def precompile_kernel(function: Any, *arguments: Any) -> None:
    """Compile the kernel `function` for `arguments`, or load it from the cache. Do not run it."""
    if not function.overloads:
        compile_entry_point(function, *arguments)


def compile_entry_point(function: Any, *arguments: Any) -> Callable[..., Any]:
    """Return the kernel `function` for the types of `arguments`, without type checks at a call."""
    return function.compile(tuple(numba.typeof(argument) for argument in arguments))


def compile_methods(**templates: Callable[..., Any]) -> None:
    """Make the named tuples' methods that `templates` names callable from compiled code.

    Each template takes the method's arguments, and returns `self.instance_class.<method>`. A field
    of the same name, such as a rule's parameter, takes precedence: Numba resolves attributes in the
    order of registration, and importing `NamedTupleAttribute` has registered the fields.
    """
    for name, template in templates.items():
        register = overload_method(
            types.BaseNamedTuple, name, jit_options=_METHOD_OPTIONS, strict=False
        )
        register(template)


def _create_kernel[F: Callable[..., Any]](function: F, heap_options: dict[str, Any]) -> F:
    options = {
        **heap_options,
        "nogil": True,
        "no_cfunc_wrapper": True,
        "pipeline_class": KERNEL_PIPELINE,
    }
    dispatcher = numba.njit(**options)(function)
    dispatcher._cache = DiskCache(get_cache_directory(), function)
    return dispatcher


def _register_routine[F: Callable[..., Any]](function: F, options: dict[str, Any]) -> F:
    """Make `function` callable from compiled code, with the Numba `options`, and return it.

    It is compiled once per signature and set of inherited flags. `register_jitable` would compile
    it for each distinct set of its callers' flags, although nearly all are irrelevant to it.
    """
    dispatchers: dict[Any, Any] = {}
    implementations: dict[Any, Any] = {}

    class RoutineTemplate(AbstractTemplate):
        key = staticmethod(function)

        def generic(self, arguments: Any, keywords: Any) -> Any:
            if (flags := _get_inherited_flags(options)) not in dispatchers:
                dispatchers[flags] = numba.njit(**options)(function)
            callee = types.Dispatcher(dispatchers[flags])
            signature = callee.get_call_type(self.context, arguments, keywords)
            implementations[signature.args] = callee.get_overload(signature)
            return signature

        def get_impl_key(self, signature: Any) -> Any:
            return implementations[signature.args]

    infer_global(function, types.Function(RoutineTemplate))
    return function


def _get_inherited_flags(options: dict[str, Any]) -> tuple[bool, frozenset[str]]:
    """Return the `forceinline` and `fastmath` flags that a routine with `options` inherits."""
    caller = ConfigStack.top_or_none()
    if caller is None:
        return False, frozenset()
    return options.get("forceinline", caller.forceinline), frozenset(caller.fastmath.flags)
