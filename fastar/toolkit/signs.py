"""Means of products of the signs σ_i of Gaussian fields. docs/exact-flow.md derives them."""

import math

import numpy as np

from fastar.numerics.arrays import Floats, Integers
from fastar.numerics.jit.compilation import allocating_routine, inline, routine
from fastar.numerics.jit.vector import LANES
from fastar.numerics.jit.vector_math import fused_multiply_add, sum_lanes
from fastar.numerics.jit.views import view_lanes
from fastar.toolkit.plackett import arcsine, build_graded_quadratures, select_quadrature
from fastar.toolkit.vectors import angle, length, overlap

# Each field gets independent noise of this relative variance, so that no correlation is exactly ±1.
_RIDGE = 2e-15
_T, _ONE_MINUS_T2, _WEIGHTS, _STARTS = build_graded_quadratures(level_count=25, min_node_count=7)


@inline
def _select_rows(conditional_variance: float) -> tuple[int, int]:
    return select_quadrature(max(conditional_variance, _RIDGE), _STARTS)


@inline
def _partial_correlation(ab: float, aj: float, bj: float) -> float:
    """Return the correlation of the fields a and b given j, from their pairwise correlations."""
    scale = math.sqrt((1 - aj) * (1 + aj) * (1 - bj) * (1 + bj))
    return _clamp_correlation(_partial_covariance(ab, aj, bj) / scale)


@inline
def _partial_covariance(ab: float, aj: float, bj: float) -> float:
    """Return `ab − aj bj`, fused: for nearly parallel fields, rounding the product loses it all."""
    return fused_multiply_add(-aj, bj, ab)


@inline
def _clamp_correlation(rho: float) -> float:
    return min(max(rho, _RIDGE - 1), 1 - _RIDGE)


@routine
def _integrate_plackett_term(
    ij: float, ik: float, il: float, jk: float, jl: float, kl: float
) -> float:
    """Return ∫ ρ_ij (1 − t²ρ_ij²)^(−1/2) arcsin ρ_kl·ij dt, where t scales i's correlations.

    The arguments are the correlations of the fields i, j, k and l. ρ_kl·ij is a partial
    correlation.
    """
    if ij == 0:
        return 0.0
    u = _partial_correlation(ik, ij, jk)
    v = _partial_correlation(il, ij, jl)
    w = _partial_correlation(kl, jk, jl)
    sine_squared, last_correlation = (1 - ij) * (1 + ij), _partial_correlation(u, w, v)
    total = 0.0
    for row in range(
        *_select_rows(sine_squared * (1 - v * v) * (1 - last_correlation * last_correlation))
    ):
        t, one_minus_t2 = view_lanes(_T)[row], view_lanes(_ONE_MINUS_T2)[row]
        scaled_variance = sine_squared * t * t
        k_variance = one_minus_t2 + scaled_variance * ((1 - u) * (1 + u))
        l_variance = one_minus_t2 + scaled_variance * ((1 - v) * (1 + v))
        rho = (one_minus_t2 * w + scaled_variance * _partial_covariance(w, u, v)) / math.sqrt(
            k_variance * l_variance
        )
        total += (
            view_lanes(_WEIGHTS)[row] * arcsine(rho) / math.sqrt(one_minus_t2 + scaled_variance)
        )
    return ij * sum_lanes(total)


@routine
def average_four_signs(rho: Floats, a: int, b: int, c: int, d: int) -> float:
    """Return ⟨σ_a σ_b σ_c σ_d⟩ for four different fields, which index the correlations `rho`."""
    ab, ac, ad, bc, bd, cd = rho[a, b], rho[a, c], rho[a, d], rho[b, c], rho[b, d], rho[c, d]
    return (2 / math.pi) ** 2 * (
        _integrate_plackett_term(ab, ac, ad, bc, bd, cd)
        + _integrate_plackett_term(ac, ab, ad, bc, cd, bd)
        + _integrate_plackett_term(ad, ab, ac, bd, cd, bc)
    )


@routine
def _compute_conditional_variance(rho: Floats, fields: Integers, scratch: Floats) -> float:
    """Return the variance of the first of six `fields`, given the other five."""
    for a in range(6):
        for b in range(a):
            scratch[a, b] = rho[fields[a], fields[b]]
    variance = 1.0
    for j in range(5, 0, -1):
        variance *= (1 - scratch[j, 0]) * (1 + scratch[j, 0])
        for a in range(j):
            for b in range(a):
                scratch[a, b] = _partial_correlation(scratch[a, b], scratch[j, a], scratch[j, b])
    return variance


@inline
def _get_other_field(fields: Integers, skipped_index: int, index: int) -> int:
    """Return element `index` of `fields` without its element at `skipped_index`."""
    return fields[index if index < skipped_index else index + 1]


@routine
def average_six_signs(rho: Floats, fields: Integers, scratch: Floats) -> float:
    """Return ⟨Π σ⟩ over six different `fields` of `rho`. `scratch` has the shape 2 × 6 × 6."""
    given_j, given_both = scratch[0], scratch[1]
    i, total = fields[0], 0.0
    first, last = _select_rows(_compute_conditional_variance(rho, fields, given_j))
    for index in range(1, 6):
        j = fields[index]
        if rho[i, j] == 0:
            continue
        for a in range(5):
            for b in range(a):
                k, l = _get_other_field(fields, index, a), _get_other_field(fields, index, b)
                given_j[a, b] = _partial_correlation(rho[k, l], rho[k, j], rho[l, j])
        sine_squared = (1 - rho[i, j]) * (1 + rho[i, j])
        for node in range(first * LANES, last * LANES):
            row, lane = node // LANES, node % LANES
            scaled_variance = sine_squared * _T[row, lane] ** 2
            one_minus_t2 = _ONE_MINUS_T2[row, lane]
            tau = math.sqrt(scaled_variance / (one_minus_t2 + scaled_variance))
            for a in range(1, 5):
                for b in range(1, a):
                    given_both[a, b] = _partial_correlation(
                        given_j[a, b], tau * given_j[a, 0], tau * given_j[b, 0]
                    )
            inner = average_four_signs(given_both, 4, 3, 2, 1)
            total += (
                _WEIGHTS[row, lane] * rho[i, j] * inner / math.sqrt(one_minus_t2 + scaled_variance)
            )
    return 2 / math.pi * total


@allocating_routine
def compute_directions(J: Floats, B: Floats) -> Floats:
    """Return the unit vectors of the rows of `J` and `B`.

    Each gets a tiny component on an extra axis of its own, so that no two coincide.
    """
    K, n, size = len(J), len(J) + len(B), J.shape[1]
    directions = np.zeros((n, size + n))
    for i in range(n):
        vector = J[i] if i < K else B[i - K]
        norm = length(vector)
        for c in range(size):
            directions[i, c] = vector[c] / norm
        directions[i, size + i] = 1e-14
    return directions


@allocating_routine
def compute_correlations(directions: Floats) -> Floats:
    """Return the correlation matrix of the unit vectors `directions`, regularised by `_RIDGE`."""
    rho = np.ones((len(directions), len(directions)))
    for i in range(len(directions)):
        for j in range(i):
            rho[i, j] = rho[j, i] = overlap(directions[i], directions[j]) * (1 - _RIDGE)
    return rho


@routine
def average_sign_pairs_given(directions: Floats, i: int, residuals: Floats, out: Floats) -> None:
    """Set `out[j, k]` = ⟨σ_j σ_k | h_i = 0⟩ for j, k ≠ `i`.

    `directions` holds the fields' unit vectors, and `residuals` is scratch of the same shape.
    """
    n, size = directions.shape
    for j in range(n):
        # For a vector nearly parallel to i, subtracting ±i is exact and leaves little to project.
        sign = math.copysign(1.0, overlap(directions[j], directions[i]))
        for c in range(size):
            residuals[j, c] = directions[j, c] - sign * directions[i, c]
        projection = overlap(residuals[j], directions[i])
        for c in range(size):
            residuals[j, c] -= projection * directions[i, c]
        out[j, j] = 1.0
        for k in range(j):
            if j != i and k != i:
                out[j, k] = out[k, j] = 1 - 2 / math.pi * angle(residuals[j], residuals[k])
