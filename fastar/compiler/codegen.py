"""Emits the C functions that wrap a rule's scalar functions.

A tile function is a loop over lanes in which every shape and stride is a constant, so that LLVM
unrolls the rule's own loops and vectorises across the lanes. In a tile of one lane it vectorises
across the units instead. A formula takes its sizes at run time. An exception gives NaN outputs.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numba

from fastar.compiler.function_copies import make_compiled_copy
from fastar.compiler.kernel_interface import FORMULA_SIGNATURE, TILE_FUNCTION_SIGNATURE
from fastar.compiler.parameter_values import ArrayDeclaration, ValueLayout
from fastar.compiler.signatures import RoleSignature, RuleShape
from fastar.compiler.tiles import CLUSTER_OFFSET, VARIABLES_OFFSET
from fastar.numerics.jit.compilation import HEAP_OPTIONS, NO_HEAP_OPTIONS, use_disk_cache
from fastar.numerics.jit.emitter import (
    CallResult,
    Emitter,
    Pointer,
    TypedValue,
    Value,
    emitter_intrinsic,
)
from fastar.numerics.jit.pipelines import (
    LOOP_VECTORISED_PIPELINE,
    SLP_VECTORISED_PIPELINE,
    THREAD_LOCAL_PIPELINE,
)
from fastar.numerics.jit.vector import LANES
from fastar.rules.contract import resolve_size

# A rule writes its steps into a local array with this stride. The gaps stop LLVM from vectorising
# the rule's own loop over the students, which would prevent vectorisation across the lanes.
_STEP_STRIDE = 2
_MAX_CASE_COUNT = 8  # each case is a separate loop, which adds to the compile time


@dataclass(frozen=True)
class WrapperDefinition:
    """Everything that determines the wrapper of `function`."""

    function: Callable[..., Any]
    signature: RoleSignature
    shape: RuleShape
    uses_heap: bool
    digest: str  # of all the rule's code


# Numba's cache pickles a function's closure, so the closure holds only a key to this table.
_definitions: dict[str, WrapperDefinition] = {}


def compile_wrapper(definition: WrapperDefinition, key: str) -> Any:
    """Return the `cfunc` for `definition`, from the disk cache if it has an entry for `key`."""
    _definitions[key] = definition

    def tile_function(tiles: Any, count: int, values: Any) -> float:
        return _emit_wrapper(key, (tiles, count, values))

    def formula_function(
        J: Any, B: Any, K: int, M: int, n: int, context: Any, values: Any, out: Any, descriptor: Any
    ) -> float:
        return _emit_wrapper(key, (J, B, K, M, n, context, values, out))

    entry_point, signature = (
        (tile_function, TILE_FUNCTION_SIGNATURE)
        if definition.signature.is_tiled
        else (formula_function, FORMULA_SIGNATURE)
    )
    vectorised = (
        SLP_VECTORISED_PIPELINE if definition.shape.width == 1 else LOOP_VECTORISED_PIPELINE
    )
    pipeline = vectorised if definition.signature.is_tiled else THREAD_LOCAL_PIPELINE
    entry_point.__qualname__ = f"rule_{key}"  # gives it a separate cache file
    with use_disk_cache() as is_cached:
        return numba.cfunc(
            signature,
            cache=is_cached,
            pipeline_class=pipeline,
            **(HEAP_OPTIONS if definition.uses_heap else NO_HEAP_OPTIONS),
        )(entry_point)


@emitter_intrinsic
def _emit_wrapper(emit: Emitter, key: str, *arguments: Value) -> Value | None:
    """Emit the body of the wrapper `_definitions[key]`, whose C arguments are `arguments`."""
    wrapper = _WrapperEmitter(emit, _definitions[key])
    if wrapper.signature.is_tiled:
        wrapper.emit_tile_function(*arguments)
        return None
    return wrapper.emit_formula(*arguments)


def _list_choice_cases(layout: ValueLayout) -> list[dict[str, int]]:
    """Return the combinations of values of the parameters with `choices` to specialise for.

    A parameter that would raise their number above `_MAX_CASE_COUNT` stays a run-time value.
    """
    cases: list[dict[str, int]] = [{}]
    for name, _, _, choice_count in layout.scalars:
        if 0 < len(cases) * choice_count <= _MAX_CASE_COUNT:
            cases = [case | {name: choice} for case in cases for choice in range(choice_count)]
    return cases


class _WrapperEmitter:
    """Emits code that builds a function's arguments from raw pointers, and calls it."""

    def __init__(self, emit: Emitter, definition: WrapperDefinition) -> None:
        self.emit, self.signature, self.shape = emit, definition.signature, definition.shape
        self.arguments = definition.signature.get_arguments(definition.function)
        self.function = make_compiled_copy(
            definition.function,
            len(self.arguments),
            definition.digest,
            uses_heap=definition.uses_heap,
        )
        self.K: Value = definition.shape.sizes[0]
        self.M: Value = definition.shape.sizes[1]

    def emit_tile_function(self, tiles: Pointer, count: Value, values: Pointer) -> None:
        """Emit the calls for every lane of `count` tiles.

        Before a loop, LLVM copies the rule's constants to the stack. That is worthwhile only for
        wide tiles, so each narrow tile gets an out-of-line call instead.
        """
        emit, width = self.emit, self.shape.width
        if width > LANES:
            self._emit_tile_loops(tiles, values, count)
        else:
            with emit.loop(count) as index:
                tile = emit.offset_pointer(tiles, index, self.shape.rows.total * width)
                emit.call_out_of_line(self._emit_tile_loops, tile, values)

    def _emit_tile_loops(self, tiles: Pointer, values: Pointer, count: Value = 1) -> None:
        """Emit one loop over `count` tiles for each case, in which the choices are constants.

        A vectorised loop would otherwise compute the branches of all choices.
        """
        emit, width, constants = self.emit, self.shape.width, self._load_constants(values)
        for case in _list_choice_cases(self.shape.layout):
            case_constants = constants | {name: emit.make_integer(case[name]) for name in case}
            conditions = [(constants[name].value, case[name]) for name in case]
            with emit.if_equal(conditions), emit.loop(count) as index:
                tile = emit.offset_pointer(tiles, index, self.shape.rows.total * width)
                with emit.vector_loop(width) if width > 1 else nullcontext(0) as lane:
                    self._emit_lane(emit.offset_pointer(tile, lane), case_constants)

    def _emit_lane(self, lane: Pointer, constants: dict[str, TypedValue]) -> None:
        """Emit the call for the pattern at `lane`, and the stores of its results and steps."""
        emit, (K, M, tracked_count), rows = self.emit, self.shape.sizes, self.shape.rows

        def get_row(start: int) -> Pointer:
            return emit.offset_pointer(lane, start, self.shape.width)

        def view_rows(start: int, *shape: int) -> TypedValue:
            return emit.make_array(get_row(start), shape, stride=self.shape.width)

        output_rows = range(rows.total)[rows.get_output_slice(self.signature.output_rows)]
        steps = emit.allocate_zeros(max(len(output_rows), K) * _STEP_STRIDE)
        tuple_length = self.shape.tuple_length
        p_fields = {
            "position": emit.make_scalar(emit.load(get_row(rows.position)), as_integer=True),
            "normal": view_rows(rows.normal, rows.uniform - rows.normal),
            "uniform": view_rows(rows.uniform, rows.position - rows.uniform),
            "Q": view_rows(rows.Q, K, K),
            "R": view_rows(rows.R, K, tracked_count),
        }
        returned, has_raised = self._emit_call(
            x=view_rows(0, K),
            y=view_rows(rows.y, M),
            mean=view_rows(rows.result, tuple_length)
            if tuple_length
            else emit.make_scalar(emit.load(get_row(rows.result))),
            p=self._make_p(
                p_fields | self._load_context(get_row(rows.alpha), self.shape.width) | constants
            ),
            steps=emit.make_array(steps, (K,), _STEP_STRIDE, readonly=False),
            d=self._make_d(emit.offset_pointer(steps, K, _STEP_STRIDE), _STEP_STRIDE)[0],
        )
        for i, result in enumerate(returned if self.signature.returns_value else ()):
            emit.store(get_row(rows.result + i), result)
        for i, row in enumerate(output_rows):
            step = emit.load(emit.offset_pointer(steps, i, _STEP_STRIDE))
            emit.store(get_row(row), emit.select_nan(has_raised, step) if i < K else step)

    def emit_formula(self, *arguments: Value) -> Value:
        """Emit the call of a formula with zeroed output arrays, and return its result."""
        J, B, self.K, self.M, dimension, context, values, out = arguments
        emit, K, outputs = self.emit, self.K, {}
        for name, columns in (("response", emit.add(K, self.M)), ("diffusion", K)):
            size = emit.multiply(K, columns)
            if name in self.arguments:
                emit.fill_zeros(out, size)
                outputs[name] = emit.make_array(out, (K, columns), readonly=False)
            out = emit.offset_pointer(out, size)
        if self.signature.may_take_d:
            outputs["d"], size = self._make_d(out, 1)
            emit.fill_zeros(out, size)
        return self._emit_call(
            J=emit.make_array(J, (K, dimension)),
            B=emit.make_array(B, (self.M, dimension)),
            p=self._make_p(self._load_context(context, 1) | self._load_constants(values)),
            **outputs,
        ).values[0]

    def _load_constants(self, values: Pointer) -> dict[str, TypedValue]:
        """Return the fields of `p` that `values` holds: the parameters, L and T."""
        emit, layout, (_, _, tracked_count) = self.emit, self.shape.layout, self.shape.sizes
        scalars = {
            name: emit.make_scalar(emit.load(emit.offset_pointer(values, index)), is_integer)
            for name, is_integer, index, _ in layout.scalars
        }
        values = emit.offset_pointer(values, len(scalars))
        lists, size = self._make_consecutive_arrays(layout.lists, values, 1, readonly=True)
        return (
            scalars
            | lists
            | {
                "T": emit.make_array(
                    emit.offset_pointer(values, size), (tracked_count, tracked_count)
                )
            }
        )

    def _load_context(self, first: Pointer, stride: int) -> dict[str, TypedValue]:
        """Return α, the cluster and the variables, from the context that starts at `first`."""
        emit, variables = self.emit, self.emit.offset_pointer(first, VARIABLES_OFFSET, stride)
        return {
            "alpha": emit.make_scalar(emit.load(first)),
            "cluster": emit.make_scalar(
                emit.load(emit.offset_pointer(first, CLUSTER_OFFSET, stride)), as_integer=True
            ),
        } | self._make_consecutive_arrays(self.shape.variables, variables, stride, readonly=True)[0]

    def _make_d(self, first: Pointer, stride: int) -> tuple[TypedValue, Value]:
        """Return `d` as views of the memory at `first`, and its total number of entries."""
        emit, K = self.emit, self.K
        arrays, size = self._make_consecutive_arrays(
            self.shape.variables, first, stride, readonly=False
        )
        if self.shape.sets_dJ:
            arrays["J"] = emit.make_array(
                emit.offset_pointer(first, size, stride), (K, K), stride, readonly=False
            )
            size = emit.add(size, emit.multiply(K, K))
        return emit.make_named_tuple(self.shape.d_class, arrays), size

    def _make_consecutive_arrays(
        self,
        declarations: tuple[ArrayDeclaration, ...],
        first: Pointer,
        stride: int,
        readonly: bool,
    ) -> tuple[dict[str, TypedValue], Value]:
        """Return consecutive views from `first` on, by name, and their total number of entries."""
        emit, arrays, total = self.emit, {}, 0
        for name, size in declarations:
            count = resolve_size(size, self.K, self.M)
            arrays[name] = emit.make_array(
                emit.offset_pointer(first, total, stride), (count,), stride, readonly
            )
            total = emit.add(total, count)
        return arrays, total

    def _make_p(self, fields: dict[str, TypedValue]) -> TypedValue:
        return self.emit.make_named_tuple(self.shape.get_p_class(self.signature), fields)

    def _emit_call(self, **available: TypedValue) -> CallResult:
        """Emit the call of the function, with those of `available` that it takes."""
        arguments = [available[name] for name in self.arguments]
        return self.emit.call(self.function, arguments, use_result=self.signature.returns_value)
