"""How kernels write a rule's inputs into tiles, and call its compiled functions.

Every call goes through this module, which passes the parameter values at the call's α. Engines
therefore keep no state for schedules.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from fastar.compiler.parameter_values import (
    NOT_SCHEDULED,
    ScheduleTable,
    get_scheduled_value,
    write_values,
)
from fastar.compiler.tiles import ABSENT, TileRows, count_result_rows
from fastar.model.model import Model
from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.jit.intrinsics import allocate_stack_doubles, call_address, prevent_inlining
from fastar.numerics.jit.vector import Vector
from fastar.numerics.jit.views import View

_DOUBLE_POINTER = types.CPointer(types.float64)
# (tiles, tile count, values)
TILE_FUNCTION_SIGNATURE = types.float64(_DOUBLE_POINTER, types.intp, _DOUBLE_POINTER)
# (J, B, K, M, dimension of J and B, context, values, out, sign descriptor).
# The array `out` receives response[K, K + M], then diffusion[K, K], then the mean of d.
FORMULA_SIGNATURE = types.float64(
    _DOUBLE_POINTER,
    _DOUBLE_POINTER,
    *[types.intp] * 3,
    _DOUBLE_POINTER,
    _DOUBLE_POINTER,
    _DOUBLE_POINTER,
    types.voidptr,
)

# What `sign_formulas` needs of a rule. The functions are addresses, for tiles of `LANES` lanes.
SIGN_DESCRIPTOR_DTYPE = np.dtype(
    [
        ("rows", [(name, "i8") for name in TileRows._fields]),
        *((role, "i8") for role in ("step", "bag", "error")),
        ("L", "i8"),
    ]
)


class RuleFunctionTable(NamedTuple):
    """A bound rule for kernels. Each function is an address, or 0 if absent or not requested."""

    rows: TileRows
    values: Floats  # the model's constants, in a `ValueLayout`
    schedule_table: ScheduleTable  # for the values that depend on α
    L: int
    normals: int  # the number of the rule's own normal variates per pattern
    uniforms: int
    sphere: bool
    # At α = 0. For other α, use `get_decay`, `get_teacher_drift` and `write_cluster_weights`.
    decay: float
    drift: float
    weights: Floats
    sign_descriptor: NDArray[np.uint8]  # see `make_sign_descriptor`
    step: int
    bag: int
    known: int
    error: int
    eps_g: int
    response: int  # of the known term
    averages: int


class FieldDistribution(NamedTuple):
    """The fields of one cluster: (J, B) z + means, for a standard normal vector z."""

    J: Floats
    B: Floats
    means: Floats
    context_lane: Floats  # one lane of a tile, with the context written


@inline
def apply_to_lanes(function: int, rule: RuleFunctionTable, tiles: Floats, tile_count: int) -> None:
    """Call the per-pattern `function` of `rule` on every lane of the first `tile_count` tiles."""
    if len(rule.schedule_table.entries):
        _apply_with_schedules(function, rule, tiles, tile_count)
    else:
        call_address(function, (tiles, tile_count, rule.values))


@routine
def _apply_with_schedules(
    function: int, rule: RuleFunctionTable, tiles: Floats, tile_count: int
) -> None:
    """Call `function` on each tile with the parameter values at that tile's α.

    Sampled tiles share one α and need one call, but each pattern of a simulated bag has its own α.
    """
    prevent_inlining()
    row = rule.rows.alpha
    tiles_per_call = tile_count if tiles[0, row, 0] == tiles[tile_count - 1, row, 0] else 1
    for t in range(0, tile_count, tiles_per_call):
        _call_at_alpha(function, rule, tiles[t, row, 0], (tiles[t:], tiles_per_call), ())


@inline
def evaluate_formula(
    formula: int, rule: RuleFunctionTable, distribution: FieldDistribution, out: Floats
) -> float:
    """Return the value of `formula` for `distribution`, or NaN if it raised an exception.

    Its output arrays are written to `out`, in the order given at `FORMULA_SIGNATURE`.
    """
    J, B, context = distribution.J, distribution.B, distribution.context_lane[rule.rows.alpha :]
    state, alpha = (J, B, len(J), len(B), J.shape[1], context), context[0]
    if len(rule.schedule_table.entries):
        return _call_at_alpha(formula, rule, alpha, state, (out, rule.sign_descriptor))
    return call_address(formula, (*state, rule.values, out, rule.sign_descriptor))


@routine
def _call_at_alpha(
    function: int, rule: RuleFunctionTable, alpha: float, leading: Any, trailing: Any
) -> float:
    """Return function(*leading, values, *trailing), with the parameter values at `alpha`."""
    prevent_inlining()
    values = allocate_stack_doubles(len(rule.values))
    write_values(rule.schedule_table, rule.values, alpha, values)
    return call_address(function, (*leading, values, *trailing))


@inline
def get_decay(rule: RuleFunctionTable, alpha: float) -> float:
    """Return the weight decay at `alpha`."""
    entry = rule.schedule_table.decay
    return (
        rule.decay
        if entry == NOT_SCHEDULED
        else get_scheduled_value(rule.schedule_table, entry, alpha)
    )


@inline
def get_teacher_drift(rule: RuleFunctionTable, alpha: float) -> float:
    """Return the rate of the teachers' drift at `alpha`."""
    entry = rule.schedule_table.drift
    return (
        rule.drift
        if entry == NOT_SCHEDULED
        else get_scheduled_value(rule.schedule_table, entry, alpha)
    )


@inline
def write_cluster_weights(rule: RuleFunctionTable, alpha: float, out: Floats) -> None:
    """Write the clusters' probabilities at `alpha` to `out`. Scheduled ones are normalised."""
    first_entry, total = rule.schedule_table.weights, 0.0
    for c in range(len(out)):
        is_constant = first_entry == NOT_SCHEDULED
        out[c] = (
            rule.weights[c]
            if is_constant
            else get_scheduled_value(rule.schedule_table, first_entry + c, alpha)
        )
        total += out[c]
    for c in range(0 if first_entry == NOT_SCHEDULED else len(out)):
        out[c] /= total


@inline
def broadcast_bag_mean(rule: RuleFunctionTable, bag: View) -> None:
    """Replace the results of `step` in the tiles of `bag` by their mean, for the role "bag"."""
    for row in range(rule.rows.result, rule.rows.result + count_result_rows(rule.rows)):
        total = 0.0
        for l in range(len(bag)):
            total += bag[l, row]
        mean = total / len(bag)
        for l in range(len(bag)):
            bag[l, row] = mean


@inline
def write_context(
    rows: TileRows, tile: View, alpha: float, position: int, cluster: Vector, variables: View
) -> None:
    """Write `alpha`, the `position` in the bag, `cluster` and `variables` to `tile`."""
    tile[rows.alpha], tile[rows.position], tile[rows.cluster] = alpha, position, cluster
    for i in range(rows.variable_count):
        tile[rows.variables + i] = variables[i]


@inline
def write_overlaps(
    rows: TileRows,
    tile: View,
    block: int,
    J: View,
    along: View,
    tracked: Floats,
    dot: Callable[..., Vector],
    dot_arguments: tuple[int, ...],
) -> None:
    """Write Q and R to `tile` if the rule reads them. Block 0 sets them, and later blocks add.

    Engines store the students `J` in different forms, so `dot(J[k], J[j], *dot_arguments)` computes
    Q. R follows from the coordinates in the teachers' frame: `along` for the students, and
    `tracked` for the teachers.
    """
    K, M = len(J), len(tracked)
    for k in range(K if rows.Q != ABSENT else 0):
        for j in range(k + 1):
            Q = dot(J[k], J[j], *dot_arguments) + (tile[rows.Q + k * K + j] if block else 0.0)
            tile[rows.Q + k * K + j] = tile[rows.Q + j * K + k] = Q
        for m in range(M if rows.R != ABSENT else 0):
            R = tile[rows.R + k * M + m] if block else 0.0
            for c in range(M):
                R += tracked[m, c] * along[k, c]
            tile[rows.R + k * M + m] = R


@inline
def write_noise(
    rule: RuleFunctionTable,
    tile: View,
    normals: View,
    first_normal: int,
    uniforms: View,
    first_uniform: int,
) -> None:
    """Copy the rule's random variates to `tile`, from `first_normal` and `first_uniform` on."""
    for i in range(rule.normals):
        tile[rule.rows.normal + i] = normals[first_normal + i]
    for i in range(rule.uniforms):
        tile[rule.rows.uniform + i] = uniforms[first_uniform + i]


def make_sign_descriptor(
    model: Model, rows: TileRows, addresses: dict[str, int]
) -> NDArray[np.uint8]:
    """Return a record of `SIGN_DESCRIPTOR_DTYPE` as bytes, which are empty if `addresses` is.

    With bytes, the engines' kernels need no record type.
    """
    if not addresses:
        return np.zeros(0, np.uint8)
    record: Any = np.zeros(1, SIGN_DESCRIPTOR_DTYPE)
    record["rows"], record["L"] = tuple(rows), model.L
    for role, address in addresses.items():
        record[role] = address
    return record.view(np.uint8)
