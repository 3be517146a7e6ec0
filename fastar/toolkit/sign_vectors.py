"""The probability of each sign vector σ of up to seven Gaussian fields. See docs/exact-flow.md.

A sign vector is an integer whose bit i is set if field i is negative. A field is represented by a
unit vector, a row of `unit_vectors`. Unlike `signs`, this module never subtracts cosines, so small
angles keep their relative accuracy.
"""

import math

import numpy as np

from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import allocating_routine, inline, routine
from fastar.numerics.jit.vector import LANES, Vector, where
from fastar.numerics.jit.vector_math import sum_lanes
from fastar.numerics.jit.views import view_chunks, view_lanes
from fastar.toolkit.plackett import arcsine, build_graded_quadratures, select_quadrature
from fastar.toolkit.vectors import length

_WIDTH = 16  # of a unit vector: its coordinates, and then an extra axis for each field
_PERTURBATION = 1e-24  # on a field's extra axis; it gives coinciding fields a definite limit
# Below this angle, the midpoint rule across a wedge is more accurate than the Walsh transform.
_MAX_WEDGE_ANGLE = 1e-5
_PROBABILITY_ROUNDOFF = 3e-16  # of a probability from the Walsh transform
_T, _ONE_MINUS_T2, _WEIGHTS, _STARTS = build_graded_quadratures(level_count=50, min_node_count=14)


@allocating_routine
def compute_unit_vectors(J: Floats, B: Floats) -> Floats:
    """Return the unit vectors of the rows of `J` and `B`. A zero row is orthogonal to the rest."""
    n, size = len(J) + len(B), J.shape[1]
    unit_vectors = np.zeros((n, _WIDTH))
    for i in range(n):
        vector = J[i] if i < len(J) else B[i - len(J)]
        norm = length(vector)
        for c in range(size if norm != 0 else 0):
            unit_vectors[i, c] = vector[c] / norm
        unit_vectors[i, size + i] = _PERTURBATION if norm != 0 else 1.0
    return unit_vectors


@allocating_routine
def compute_sign_probabilities(unit_vectors: Floats) -> Floats:
    """Return P[σ] for the fields `unit_vectors`.

    Where two nearly parallel fields disagree, P keeps its relative accuracy however small it is.
    """
    walsh_estimate = _compute_walsh_probabilities(unit_vectors)
    u = view_chunks(unit_vectors, _WIDTH)
    P, min_angle = walsh_estimate.copy(), np.full(len(walsh_estimate), math.pi)
    for i in range(len(unit_vectors)):
        for j in range(i):
            cosine, residual = _dot(u[i], u[j]), _orthogonalize(u[i], u[j])
            angle = math.atan2(math.sqrt(_dot(residual, residual)), abs(cosine))
            # For two fields, the midpoint rule is exact at any angle.
            if angle > _MAX_WEDGE_ANGLE and len(unit_vectors) > 2:
                continue
            angle = 0.0 if angle < 2 * _PERTURBATION else angle  # they coincide, and never disagree
            for s, density in enumerate(_compute_wedge_density(unit_vectors, i, j)):
                if (
                    get_field_sign(s, i) * get_field_sign(s, j) * cosine < 0
                    and angle < min_angle[s]
                ):
                    # One node is too few if a third field changes sign within the wedge.
                    is_consistent = abs(angle * density - walsh_estimate[s]) < _PROBABILITY_ROUNDOFF
                    P[s] = angle * density if is_consistent else walsh_estimate[s]
                    min_angle[s] = angle
    for s in range(len(P)):
        P[s] = abs(P[s])  # roundoff can make a zero probability negative
    return P


@allocating_routine
def compute_face_probabilities(unit_vectors: Floats) -> Floats:
    """Return the array whose entry [i, σ] is the probability of σ's other signs, given h_i = 0."""
    n, u = len(unit_vectors), view_chunks(unit_vectors, _WIDTH)
    out, others = np.empty((n, 1 << n)), np.empty((n - 1, _WIDTH))
    for i in range(n):
        for j in range(n - 1):
            view_chunks(others, _WIDTH)[j] = _condition_on(u[j if j < i else j + 1], u[i])
        P = _compute_walsh_probabilities(others)
        for s in range(1 << n):
            out[i, s] = P[_remove_field(s, i)]
    return out


@inline
def get_field_sign(sign_vector: int, field: int) -> float:
    """Return the sign of `field` in `sign_vector`, as ±1."""
    return -1.0 if sign_vector >> field & 1 else 1.0


@inline
def _remove_field(sign_vector: int, field: int) -> int:
    """Return `sign_vector` without the bit of `field`."""
    return (sign_vector >> (field + 1) << field) | (sign_vector & ((1 << field) - 1))


@allocating_routine
def _compute_wedge_density(unit_vectors: Floats, i: int, j: int) -> Floats:
    """Return P[σ] per radian between the fields `j` < `i`, for each σ in which they disagree.

    It is the midpoint rule. As one field rotates into the other, a pattern on which it is 0 changes
    sign at the rate w, the field of their difference. Stein's lemma gives the mean of w within each
    orthant.
    """
    n, u = len(unit_vectors), view_chunks(unit_vectors, _WIDTH)
    aligned = math.copysign(1.0, _dot(u[i], u[j])) * u[j]
    middle, w = _normalize(u[i] + aligned), _normalize(u[i] - aligned)
    others, density = np.empty((n - 1, _WIDTH)), np.zeros(1 << n)
    v = view_chunks(others, _WIDTH)
    for k in range(n):
        if k != j:
            v[k if k < j else k - 1] = _condition_on(w if k == i else u[k], middle)
    face_probabilities = compute_face_probabilities(others)
    for k in range(n - 1):
        slope = _dot(v[i - 1], v[k]) / (2 * math.pi)
        for s in range(1 << n):
            other_signs = _remove_field(s, j)
            density[s] += (
                get_field_sign(s, i)
                * get_field_sign(other_signs, k)
                * slope
                * face_probabilities[k, other_signs]
            )
    return density


@allocating_routine
def _compute_walsh_probabilities(unit_vectors: Floats) -> Floats:
    """Return P[σ] = 2⁻ⁿ Σ_S σ_S ⟨Π_S sgn h⟩ over the subsets S of fields: a Walsh transform."""
    n = len(unit_vectors)
    P = np.empty(1 << n)
    for subset in range(1 << n):
        P[subset] = _average_sign_product(unit_vectors, subset) / (1 << n)
    for i in range(n):
        for s in range(1 << n):
            if get_field_sign(s, i) < 0:
                positive = s - (1 << i)
                P[positive], P[s] = P[positive] + P[s], P[positive] - P[s]
    return P


@routine
def _average_sign_product(unit_vectors: Floats, subset: int) -> float:
    """Return ⟨Π sgn h⟩ over the fields whose bits are set in `subset`."""
    u, count = view_chunks(unit_vectors, _WIDTH), 0
    a = b = c = d = e = f = 0  # the indices of the last six fields in the subset
    for i in range(len(unit_vectors)):
        if subset >> i & 1:
            a, b, c, d, e, f, count = i, a, b, c, d, e, count + 1
    if count == 2:
        residual = _orthogonalize(u[a], u[b])
        return 2 / math.pi * math.atan2(_dot(u[a], u[b]), math.sqrt(_dot(residual, residual)))
    if count == 4:
        return _average_four_signs(u[a], u[b], u[c], u[d])
    if count == 6:
        total = 0.0
        for _ in range(5):
            total += _integrate_six_sign_term(u[a], u[b], u[c], u[d], u[e], u[f])
            b, c, d, e, f = c, d, e, f, b
        return 2 / math.pi * total
    return 1.0 if count == 0 else 0.0


@routine
def _average_four_signs(a: Vector, b: Vector, c: Vector, d: Vector) -> float:
    terms = (
        _integrate_four_sign_term(a, b, c, d)
        + _integrate_four_sign_term(a, c, d, b)
        + _integrate_four_sign_term(a, d, b, c)
    )
    return (2 / math.pi) ** 2 * terms


@routine
def _integrate_four_sign_term(i: Vector, j: Vector, k: Vector, l: Vector) -> float:
    """Return ∫ ρ_ij (1 − t²ρ_ij²)^(−1/2) arcsin ρ_kl·ij dt, where t scales the correlations of `i`.

    Given h_j = 0, the condition h_i = 0 shrinks the components of `k` and `l` along `axis`, the
    direction of the part of `i` that is orthogonal to `j`.
    """
    residual = _orthogonalize(i, j)
    sine_squared = _dot(residual, residual)
    axis = _normalize(residual)
    k = _condition_on(k, j)
    l = _condition_on(l, j)
    k_along = _dot(k, axis)
    l_along = _dot(l, axis)
    k = _orthogonalize(k, axis)
    l = _orthogonalize(l, axis)
    # The squared area that k and l span has a part that scales with t, and a fixed part.
    mixed, height = k_along * l - l_along * k, l - _dot(k, l) / _dot(k, k) * k
    scaled_area = _dot(mixed, mixed)
    fixed_area = _dot(k, k) * _dot(height, height)
    across_product = _dot(k, l)
    total = 0.0
    for row in range(*_select_rows(sine_squared, fixed_area / (scaled_area + fixed_area))):
        t, one_minus_t2 = view_lanes(_T)[row], view_lanes(_ONE_MINUS_T2)[row]
        reciprocal = 1 / (one_minus_t2 + sine_squared * t * t)
        remaining_fraction = one_minus_t2 * reciprocal  # of the variance along `axis`
        arcsine_rho = _arctan_ratio(
            remaining_fraction * (k_along * l_along) + across_product,
            remaining_fraction * scaled_area + fixed_area,
        )
        total += view_lanes(_WEIGHTS)[row] * arcsine_rho * math.sqrt(reciprocal)
    return _dot(i, j) * sum_lanes(total)


@routine
def _integrate_six_sign_term(
    i: Vector, j: Vector, k: Vector, l: Vector, m: Vector, n: Vector
) -> float:
    """Return the integral of `_integrate_four_sign_term` with a four-sign mean for the arcsine."""
    residual = _orthogonalize(i, j)
    sine_squared, axis = _dot(residual, residual), _normalize(residual)
    k, l, m, n = _condition_on(k, j), _condition_on(l, j), _condition_on(m, j), _condition_on(n, j)
    first, last = _select_rows(sine_squared, _compute_conditional_variance(axis, k, l, m, n))
    total = 0.0
    for node in range(first * LANES, last * LANES):
        row, lane = node // LANES, node % LANES
        reciprocal = 1 / (_ONE_MINUS_T2[row, lane] + sine_squared * _T[row, lane] ** 2)
        factor = math.sqrt(_ONE_MINUS_T2[row, lane] * reciprocal)
        inner = _average_four_signs(
            _scale_component(k, axis, factor),
            _scale_component(l, axis, factor),
            _scale_component(m, axis, factor),
            _scale_component(n, axis, factor),
        )
        total += _WEIGHTS[row, lane] * inner * math.sqrt(reciprocal)
    return _dot(i, j) * total


@inline
def _select_rows(sine_squared: float, unexplained_fraction: float) -> tuple[int, int]:
    """Return the start and stop row of the quadrature for two fields with sin² θ = `sine_squared`.

    `unexplained_fraction` is the fraction of it that remains given the other fields. The interval
    up to ψ holds at most ψ²/sin θ of the integral, which bounds the resolution that is needed.
    """
    return select_quadrature(
        max(sine_squared * unexplained_fraction, 1e-13 * math.sqrt(sine_squared)), _STARTS
    )


@routine
def _compute_conditional_variance(u: Vector, k: Vector, l: Vector, m: Vector, n: Vector) -> float:
    """Return the variance of the field `u`, given the fields `k`, `l`, `m` and `n`."""
    l, m, n = _condition_on(l, k), _condition_on(m, k), _condition_on(n, k)
    m, n = _condition_on(m, l), _condition_on(n, l)
    n = _condition_on(n, m)
    for direction in (k, l, m, n):
        u = u - _dot(u, direction) * direction
    return _dot(u, u)


@inline
def _arctan_ratio(y: Vector, x_squared: Vector) -> Vector:
    """Return arctan(`y`/√`x_squared`), from the smaller of its sine and cosine."""
    is_steep = y * y > x_squared
    smaller_angle = arcsine(math.sqrt(where(is_steep, x_squared, y * y) / (x_squared + y * y)))
    return math.copysign(where(is_steep, math.pi / 2 - smaller_angle, smaller_angle), y)


@routine
def _scale_component(v: Vector, u: Vector, factor: float) -> Vector:
    """Return the direction of `v` after its component along `u` is scaled by `factor`."""
    return _normalize(_orthogonalize(v, u) + factor * _dot(v, u) * u)


@routine
def _condition_on(v: Vector, u: Vector) -> Vector:
    """Return the unit vector of the field `v`, given that the field `u` is 0."""
    return _normalize(_orthogonalize(v, u))


@routine
def _orthogonalize(v: Vector, u: Vector) -> Vector:
    """Return the part of `v` that is orthogonal to the unit vector `u`.

    It first subtracts ±`u`, which is exact if the two are nearly parallel.
    """
    v = v - math.copysign(1.0, _dot(v, u)) * u
    return v - _dot(v, u) * u


@routine
def _normalize(v: Vector) -> Vector:
    return v * (1 / math.sqrt(_dot(v, v)))


@routine
def _dot(u: Vector, v: Vector) -> float:
    return sum_lanes(u * v)
