"""The probability that up to four Gaussian fields are all positive.

It is computed from the fields' vectors, and is accurate to 10⁻¹⁵ even if they are linearly
dependent. Correlations, from which `average_four_signs` starts, hold only half the digits of a
small angle. docs/exact-flow.md has the derivation.
"""

import math

import numpy as np
from numpy.polynomial import Polynomial

from fastar.numerics.arrays import Floats, Integers
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.jit.vector import LANES, Vector, where
from fastar.numerics.jit.vector_math import evaluate_polynomial, fit_polynomial, sum_lanes
from fastar.numerics.jit.views import view_lanes
from fastar.toolkit.vectors import length, overlap

_MIN_PIVOT = 1e-16  # regularises linearly dependent fields, by no more than roundoff does
_MAX_ARCTAN_ARGUMENT = math.tan(math.pi / 8)
# (arctan r − r)/r³ in powers of r²: the Taylor series, economised for |r| ≤ tan(π/8).
_ARCTAN_COEFFICIENTS = fit_polynomial(
    Polynomial([(-1) ** n / (2 * n + 1) for n in range(1, 30)]), 0, _MAX_ARCTAN_ARGUMENT**2, 10
)
# Gauss–Legendre on [−1, 1]. It reaches full precision on a panel whose ends have `_PANEL_RATIO`.
_NODES, _WEIGHTS = np.reshape(np.polynomial.legendre.leggauss(2 * LANES), (2, 2, LANES))
_PANEL_RATIO = 4


@routine
def compute_orthant_probability(
    unit_vectors: Floats, theta: Floats, fields: Integers, edges: Floats, scratch: Floats
) -> float:
    """Return the probability that all `fields` are positive. `fields` may be reordered.

    `fields` indexes `unit_vectors` and `theta`, the matrix of their angles. For j < i, set
    `edges[i, j]` to the probability that the other fields are positive, given that `fields[i]` and
    `fields[j]` are 0. `scratch` has the shape 3 × 4 × max(4, the vectors' size).
    """
    if len(fields) < 4:
        for i in range(len(fields)):
            for j in range(i):
                edges[i, j] = 0.5 if len(fields) == 3 else 1.0
        return _evaluate_sheppard_formula(theta, fields, len(fields))
    factor, rays = scratch[0], scratch[1]
    _factorize_with_pivoting(unit_vectors, fields, factor, scratch[2])
    _solve_for_rays(factor, rays)
    volume = factor[0, 0] * factor[1, 1] * factor[2, 2]  # spanned by the first three
    last_pivot, total = factor[3, 3], _evaluate_sheppard_formula(theta, fields, 3) / 2
    for i in range(4):
        for j in range(i):
            k, l = _get_other_indices(i, j)
            sine = math.sin(theta[fields[i], fields[j]])
            leading_product = overlap(rays[k, :3], rays[l, :3])
            last_product = rays[k, 3] * rays[l, 3]
            edges[i, j] = math.atan2(
                sine / (volume * last_pivot), leading_product + last_product
            ) / (2 * math.pi)
            if i == 3:
                integral = _integrate_plackett_term(
                    sine,
                    last_pivot,
                    volume * leading_product,
                    volume * last_product * last_pivot * last_pivot,
                )
                total += math.cos(theta[fields[i], fields[j]]) * integral / (2 * math.pi) ** 2
    return total


@routine
def _evaluate_sheppard_formula(theta: Floats, fields: Integers, count: int) -> float:
    """Return the orthant probability of the first `count` ≤ 3 of `fields`."""
    total = 1.0
    for i in range(count):
        for j in range(i):
            total += 1 - 2 / math.pi * theta[fields[i], fields[j]]
    return total / (1 << count)


@inline
def _get_other_indices(i: int, j: int) -> tuple[int, int]:
    """Return the two of 0, 1, 2 and 3 that are neither `i` nor `j`, for `j` < `i`."""
    k = 0 if j > 0 else 1 if i > 1 else 2
    return k, 6 - i - j - k


@routine
def _factorize_with_pivoting(
    unit_vectors: Floats, fields: Integers, factor: Floats, residuals: Floats
) -> None:
    """Set `factor` to the triangular coordinates of the four `fields`, by pivoted Gram–Schmidt.

    `fields` is reordered so that the largest residual comes next. Then no entry exceeds the
    diagonal above it, and the inverse loses no digits. `residuals` is scratch.
    """
    size = unit_vectors.shape[1]
    for i in range(4):
        for c in range(size):
            residuals[i, c] = unit_vectors[fields[i], c]
    for i in range(4):
        pivot, norm = i, _MIN_PIVOT
        for j in range(i, 4):
            candidate = length(residuals[j, :size])
            if candidate > norm:
                pivot, norm = j, candidate
        fields[i], fields[pivot] = fields[pivot], fields[i]
        for c in range(size):
            residuals[i, c], residuals[pivot, c] = residuals[pivot, c], residuals[i, c]
        for c in range(i):
            factor[i, c], factor[pivot, c] = factor[pivot, c], factor[i, c]
        factor[i, i] = norm
        for j in range(i + 1, 4):
            factor[j, i] = overlap(residuals[j, :size], residuals[i, :size]) / norm
            coefficient = factor[j, i] / norm
            for c in range(size):
                residuals[j, c] -= coefficient * residuals[i, c]


@routine
def _solve_for_rays(factor: Floats, rays: Floats) -> None:
    """Set the orthant's `rays` by inverting `factor`: on ray k, field k is 1 and the others 0."""
    for k in range(4):
        for i in range(4):
            residual = 1.0 if i == k else 0.0
            for c in range(i):
                residual -= factor[i, c] * rays[k, c]
            rays[k, i] = residual / factor[i, i]


@routine
def _integrate_plackett_term(
    sine: float, last_pivot: float, leading_product: float, last_product: float
) -> float:
    """Return ∫ φ (1 − t²ρ²)^(−1/2) dt over [0, 1], where t scales the last field's correlations.

    `sine` is √(1 − ρ²), and φ is the angle between two rays. `leading_product` and `last_product`
    are the scaled parts of the rays' dot product from the first three axes and from the last. With
    t = 1 − z², φ is singular near z = ±i·`last_pivot`, so the panels shrink geometrically towards
    z = 0 until they are that short.
    """
    total, high = 0.0, 1.0
    while high > 0:
        low = high / _PANEL_RATIO if high > last_pivot else 0.0
        half_width = (high - low) / 2
        for row in range(len(_NODES)):
            z = low + half_width * (1 + view_lanes(_NODES)[row])
            t, complement = 1 - z * z, z * z * (2 - z * z)  # the complement is 1 − t²
            scaled_sine = math.sqrt(complement + t * t * (sine * sine))
            residual_variance = complement + t * t * (last_pivot * last_pivot)
            phi = _atan2(
                scaled_sine * math.sqrt(residual_variance),
                leading_product * residual_variance + last_product * t * t,
            )
            total += half_width * view_lanes(_WEIGHTS)[row] * 2 * z * phi / scaled_sine
        high = low
    return sum_lanes(total)


@inline
def _atan2(y: Vector, x: Vector) -> Vector:
    """Return atan2(`y`, `x`) in each lane, for `y` > 0."""
    is_steep = y > abs(x)
    smaller, larger = where(is_steep, abs(x), y), where(is_steep, y, abs(x))
    is_rotated = smaller > _MAX_ARCTAN_ARGUMENT * larger  # by π/4, to shorten the series
    r = where(is_rotated, smaller - larger, smaller) / where(is_rotated, smaller + larger, larger)
    octant = r + r * r * r * evaluate_polynomial(_ARCTAN_COEFFICIENTS, r * r)
    octant = where(is_rotated, octant + math.pi / 4, octant)
    quadrant = where(is_steep, math.pi / 2 - octant, octant)
    return where(x < 0, math.pi - quadrant, quadrant)
