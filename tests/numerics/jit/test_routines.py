"""The optimisations of compile time take effect, and preserve the semantics of the code."""

import re
from typing import NamedTuple

import numba
import numpy as np
import pytest
from numba.core import event

from fastar.numerics.jit import compilation
from fastar.numerics.jit.compilation import compile_methods
from fastar.toolkit import owens_t


class Inner(NamedTuple):
    a: np.ndarray
    b: np.ndarray
    weight: float

    def weight_first(self):
        return self.weight * self.a[0]


class Outer(NamedTuple):
    flag: bool
    first: Inner
    second: Inner


class ThirdPartyTuple(NamedTuple):
    a: np.ndarray
    b: np.ndarray


Inner.__module__ = Outer.__module__ = "fastar.fake_module"
compile_methods(weight_first=lambda self: self.instance_class.weight_first)


def create_outer():
    return Outer(True, *(Inner(np.full(2, n), np.zeros(2), n + 1) for n in (2.0, 5.0)))


def compile_uncached(function, *arguments):
    """Return `function` compiled as a kernel for `arguments`, bypassing the cache."""
    dispatcher = numba.njit(
        **compilation.NO_HEAP_OPTIONS, pipeline_class=compilation.KERNEL_PIPELINE
    )(function)
    compilation.precompile_kernel(dispatcher, *arguments)
    return dispatcher


@compilation.routine
def update_and_swap(inner):
    inner.b[0] += inner.weight * inner.a[0]
    return Inner(inner.b, inner.a, inner.weight + 1)


def mix_tuples(outer_tuple):
    older, newer = outer_tuple.first, outer_tuple.second
    for _ in range(3):
        older, newer = newer, update_and_swap(older)
        update_and_swap(outer_tuple.first if older.weight > 4 else newer)
    return older.weight_first() + update_and_swap(outer_tuple.second).weight_first() + newer.weight


def test_tuples_passed_by_address_behave_as_in_python():
    actual, expected = create_outer(), create_outer()
    assert compile_uncached(mix_tuples, actual)(actual) == mix_tuples(expected)
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize(
    ("value", "argument_count"),
    [(create_outer(), 1), (ThirdPartyTuple(np.zeros(1), np.zeros(1)), 2 * 7)],
)
def test_only_fastar_tuples_are_passed_by_address(value, argument_count):
    context = numba.core.registry.cpu_target.target_context
    assert len(context.get_arg_packer([numba.typeof(value)]).argument_types) == argument_count


def test_routine_is_compiled_once_for_callers_with_different_flags():
    @compilation.routine
    def half(x):
        return x / 2

    @compilation.allocating_routine
    def quarter(x):
        return half(half(x))

    with event.install_recorder("numba:compile") as recorder:
        assert compile_uncached(lambda x: half(x) + quarter(x), 4.0)(4.0) == 3
    started = [e.data["dispatcher"].py_func for _, e in recorder.buffer if e.is_start]
    assert started.count(half) == 1


def test_method_does_not_inherit_forceinline():
    class Single(NamedTuple):
        x: float

        def weight_first(self):
            return self.x

    @compilation.inline
    def caller(single):
        return single.weight_first()

    with event.install_recorder("numba:run_pass") as recorder:
        compile_uncached(lambda single: caller(single), Single(1.0))
    is_inlined = {
        e.data["qualname"].rpartition(".")[2]: bool(
            re.search("'forceinline': True", str(e.data["flags"]))
        )
        for _, e in recorder.buffer
    }
    assert is_inlined["caller"] and not is_inlined["weight_first"]


def test_routine_linked_into_a_kernel_has_a_distinct_symbol():
    """LLVM changes that copy's signature, so the loader must not bind other callers to it."""

    def find_symbols(dispatcher):
        (code,) = dispatcher.inspect_llvm().values()
        return re.findall(r"^define .*@(\S*owens_t\S*)\(", code, re.M)

    (private,) = find_symbols(
        compile_uncached(lambda h, a: owens_t(h, a) + owens_t(a, h), 0.3, 2.0)
    )
    (shared,) = find_symbols(numba.njit("f8(f8, f8)")(lambda h, a: owens_t(h, a) + owens_t(a, h)))
    assert private != shared
