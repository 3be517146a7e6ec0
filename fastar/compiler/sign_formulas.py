"""The formulas `averages` and `eps_g` for any rule with `signs=True`, as sums over sign vectors.

Each sign vector σ of the K + M fields has one lane of a tile. The formulas compile once for all
rules: here `rule` is a record of `SIGN_DESCRIPTOR_DTYPE`, which holds the addresses of the rule's
functions.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import carray, types

from fastar.compiler.bag_sums import DiscreteDistribution, compute_sum_distribution
from fastar.compiler.kernel_interface import FORMULA_SIGNATURE, SIGN_DESCRIPTOR_DTYPE
from fastar.compiler.tiles import count_step_rows, propagate_nan
from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import (
    HEAP_OPTIONS,
    allocating_routine,
    inline,
    routine,
    use_disk_cache,
)
from fastar.numerics.jit.intrinsics import call_address
from fastar.numerics.jit.pipelines import THREAD_LOCAL_PIPELINE
from fastar.numerics.jit.vector import LANES
from fastar.numerics.jit.vector_math import sum_lanes
from fastar.numerics.jit.views import view_chunks, view_lanes
from fastar.toolkit import length, overlap
from fastar.toolkit.sign_vectors import (
    compute_face_probabilities,
    compute_sign_probabilities,
    compute_unit_vectors,
    get_field_sign,
)


class _SignTiles(NamedTuple):
    """Tiles that hold every sign vector. Padding lanes repeat some, with probability 0."""

    values: Any  # the address of the model's constants
    tiles: Floats
    P: Floats  # the probability of each lane's sign vector
    unit_vectors: Floats  # the normalised students, then the teachers


@cache
def compile_sign_formula(role: str) -> Any:
    """Return the `cfunc` that replaces a rule's formula `role`, "averages" or "eps_g"."""
    signature = types.float64(
        *FORMULA_SIGNATURE.args[:-1], types.CPointer(numba.from_dtype(SIGN_DESCRIPTOR_DTYPE))
    )
    with use_disk_cache() as is_cached:
        compiler = numba.cfunc(
            signature, cache=is_cached, pipeline_class=THREAD_LOCAL_PIPELINE, **HEAP_OPTIONS
        )
        return compiler({"averages": _compute_averages, "eps_g": _compute_eps_g}[role])


def _compute_eps_g(
    J: Any,
    B: Any,
    K: int,
    M: int,
    dimension: int,
    context: Any,
    values: Any,
    out: Any,
    descriptor: Any,
) -> float:
    """Return the mean of the rule's `error`. The arguments are those of `FORMULA_SIGNATURE`."""
    rule = carray(descriptor, 1)[0]
    sign_tiles = _make_sign_tiles(
        rule, values, carray(J, (K, dimension)), carray(B, (M, dimension)), context
    )
    _apply_to_tiles(rule.error, sign_tiles)
    return overlap(sign_tiles.P, _gather_row(sign_tiles, rule.rows.result))


def _compute_averages(
    J: Any,
    B: Any,
    K: int,
    M: int,
    dimension: int,
    context: Any,
    values: Any,
    out: Any,
    descriptor: Any,
) -> float:
    """Write the response, the diffusion and the mean of d to `out`. Return 0, or NaN on failure."""
    rule, students, teachers = (
        carray(descriptor, 1)[0],
        carray(J, (K, dimension)),
        carray(B, (M, dimension)),
    )
    response, diffusion = carray(out, (K, K + M)), carray(out, (2 * K + M, K))[K + M :]
    sign_tiles = _make_sign_tiles(rule, values, students, teachers, context)
    _apply_to_tiles(rule.step, sign_tiles)
    results = _gather_row(sign_tiles, rule.rows.result)
    other_count = rule.L - 1 if rule.bag else 0
    other_sums = compute_sum_distribution(other_count, DiscreteDistribution(results, sign_tiles.P))
    steps = _average_steps(rule, sign_tiles, results, other_sums, diffusion)
    face_probabilities = compute_face_probabilities(sign_tiles.unit_vectors)
    _write_response(steps, face_probabilities, students, teachers, response)
    for i in range(K, len(steps)):  # in `out`, the mean of d comes after the diffusion
        out[K * (2 * K + M) + i - K] = overlap(sign_tiles.P, steps[i].flat)
    if len(other_sums.values) == 0:
        return math.nan
    return (
        propagate_nan(overlap(results, sign_tiles.P)) if rule.bag else 0.0
    )  # `bag` may drop a NaN


@allocating_routine
def _make_sign_tiles(rule: Any, values: Any, J: Floats, B: Floats, context: Any) -> _SignTiles:
    """Return the sign vectors of the fields of `J` and `B`, with `context` in every lane."""
    unit_vectors = compute_unit_vectors(J, B)
    tile_count = max((1 << len(unit_vectors)) // LANES, 1)
    tiles, P = np.zeros((tile_count, rule.rows.total, LANES)), np.zeros(tile_count * LANES)
    for s, probability in enumerate(compute_sign_probabilities(unit_vectors)):
        P[s] = probability
    for i in range(len(unit_vectors)):
        # The field of a student of length 0 is 0.
        magnitude = 0.0 if i < len(J) and length(J[i]) == 0 else 1.0
        for s in range(len(P)):
            tiles[s // LANES, i, s % LANES] = magnitude * get_field_sign(s, i)
    for t in range(tile_count):
        for row in range(rule.rows.alpha, rule.rows.total):
            view_lanes(tiles)[t, row] = context[row - rule.rows.alpha]
    return _SignTiles(values, tiles, P, unit_vectors)


@inline
def _apply_to_tiles(function: int, sign_tiles: _SignTiles) -> None:
    call_address(function, (sign_tiles.tiles, len(sign_tiles.tiles), sign_tiles.values))


@allocating_routine
def _gather_row(sign_tiles: _SignTiles, row: int) -> Floats:
    """Return `row` of all tiles as one array, indexed by sign vector."""
    row_values = np.empty(len(sign_tiles.P))
    for t in range(len(sign_tiles.tiles)):
        view_chunks(row_values, LANES)[t] = view_lanes(sign_tiles.tiles)[t, row]
    return row_values


@allocating_routine
def _average_steps(
    rule: Any,
    sign_tiles: _SignTiles,
    results: Floats,
    other_sums: DiscreteDistribution,
    diffusion: Floats,
) -> Floats:
    """Return the steps F[k, σ] averaged over the rest of the bag. Write ⟨F_k F_j⟩ to `diffusion`.

    `results` is what `step` returned for each σ, and `other_sums` is the distribution of its sum
    over the other L - 1 patterns.
    """
    rows, tiles, K = rule.rows, view_lanes(sign_tiles.tiles), len(diffusion)
    steps, products = np.zeros((count_step_rows(rows), len(tiles), LANES)), np.zeros((K, K, LANES))
    for a, probability in enumerate(other_sums.probabilities):
        if probability == 0:
            continue
        if rule.bag:
            for t in range(len(tiles)):
                tiles[t, rows.result] = (
                    other_sums.values[a] + view_chunks(results, LANES)[t]
                ) / rule.L
            _apply_to_tiles(rule.bag, sign_tiles)
        for t in range(len(tiles)):
            weight = probability * view_chunks(sign_tiles.P, LANES)[t]
            for k in range(len(steps)):
                F_k = tiles[t, rows.f + k] + tiles[t, rows.g + k]
                view_lanes(steps)[k, t] += probability * F_k
                for j in range(k + 1 if k < K else 0):
                    F_j = tiles[t, rows.f + j] + tiles[t, rows.g + j]
                    view_lanes(products)[k, j] += weight * F_k * F_j
    for k in range(K):
        for j in range(k + 1):
            diffusion[k, j] = diffusion[j, k] = sum_lanes(view_lanes(products)[k, j])
    return steps


@routine
def _write_response(
    steps: Floats, face_probabilities: Floats, J: Floats, B: Floats, response: Floats
) -> None:
    """Write ⟨∂F_k/∂h_i⟩ to `response`.

    It is the mean jump of F_k where the field h_i crosses 0, times the density of h_i at 0.
    `face_probabilities[i, σ]` is the probability of the other signs of σ, given h_i = 0.
    """
    for i in range(len(face_probabilities)):
        density = 1 / (math.sqrt(2 * math.pi) * length(J[i] if i < len(J) else B[i - len(J)]))
        for k in range(len(J)):
            F, jump = steps[k].flat, 0.0
            for s in range(face_probabilities.shape[1]):
                if get_field_sign(s, i) < 0:
                    jump += face_probabilities[i, s] * (F[s - (1 << i)] - F[s])
            response[k, i] = density * jump
