"""The averages of the `ar` rule in closed form. docs/exact-flow.md derives them.

With σ_i the sign of field i, students first, the residual on one pattern is d = Σ w_i σ_i. Its
moments are m2 = ⟨d²⟩ and m4 = ⟨d⁴⟩, and e is the error signal of a bag.
"""

import math

import numpy as np

from fastar.numerics.arrays import Floats, Integers
from fastar.rules.contract import Parameters
from fastar.toolkit import angle, length
from fastar.toolkit.signs import (
    average_four_signs,
    average_sign_pairs_given,
    average_six_signs,
    compute_correlations,
    compute_directions,
)

SIGNALS = ("hidden-instance", "average", "any-error")
HIDDEN_INSTANCE, AVERAGE, ANY_ERROR = range(3)
TIE_TOLERANCE = 1e-12  # a smaller difference of outputs, relative to their scale, is roundoff
PARALLEL_CORRELATION = 1 - 2.6e-15  # fields with a larger correlation are equal up to roundoff


def eps_g(J: Floats, B: Floats, p: Parameters) -> float:
    """Return ⟨d²⟩/4, using ⟨σ_i σ_j⟩ = 1 − 2θ_ij/π."""
    a, b = p.student_scale, p.teacher_scale
    angles = 2 * a * b * sum_angles(J, B) - a * a * sum_angles(J, J) - b * b * sum_angles(B, B)
    return max((b * len(B) - a * len(J)) ** 2 / 4 + angles / (2 * math.pi), 0.0)


def sum_angles(U: Floats, V: Floats) -> float:
    """Return the sum of the angles between each row of `U` and each row of `V`."""
    total = 0.0
    for i in range(len(U)):
        for j in range(len(V)):
            total += angle(U[i], V[j])
    return total


def averages(J: Floats, B: Floats, p: Parameters, response: Floats, diffusion: Floats) -> None:
    """Set `response` and `diffusion` for the hidden-instance signal, at any K and M.

    The other signals use the sums over sign vectors that `signs=True` provides.
    """
    directions = compute_directions(J, B)
    w = np.empty(len(directions))
    for i in range(len(w)):
        w[i] = -p.student_scale if i < len(J) else p.teacher_scale
    m2 = 4 * eps_g(J, B, p)
    set_response(J, B, directions, w, m2, p, response)
    set_diffusion(directions, w, m2, p, diffusion)


def compute_sign_response(vector: Floats) -> float:
    """Return ⟨∂σ/∂h⟩ for the field h of `vector`: twice its density at 0."""
    return math.sqrt(2 / math.pi) / length(vector)


def set_response(
    J: Floats, B: Floats, directions: Floats, w: Floats, m2: float, p: Parameters, response: Floats
) -> None:
    """Set `response`. Signs jump where a field is 0, so column i is a mean given h_i = 0."""
    K, n, L = len(J), len(w), p.L
    projected, pair_means = np.empty(directions.shape), np.empty((n, n))
    for i in range(n):
        average_sign_pairs_given(directions, i, projected, pair_means)
        density = compute_sign_response(J[i] if i < K else B[i - K])
        mean_square = w[i] ** 2  # ⟨d² | h_i = 0⟩, averaged over both sides
        for k in range(n):
            if k != i:
                d_sigma = 0.0  # ⟨(d − w_i σ_i) σ_k | h_i = 0⟩
                for j in range(n):
                    if j != i:
                        d_sigma += w[j] * pair_means[j, k]
                mean_square += w[k] * d_sigma
                if k < K:
                    response[k, i] = -density * 2 * w[i] * d_sigma / (4 * L * L)
        if i < K:
            response[i, i] = density * (p.lam - (mean_square + (L - 1) * m2) / (4 * L * L))


def set_diffusion(
    directions: Floats, w: Floats, m2: float, p: Parameters, diffusion: Floats
) -> None:
    """Set `diffusion[k, j]` to ⟨(λ − e)² h⟩ with h = σ_k σ_j."""
    K, L = len(diffusion), p.L
    h, d2h, d4h, m4 = compute_sign_moments(compute_correlations(directions), w, K)
    for k in range(K):
        for j in range(k + 1):
            eh = (d2h[k, j] + (L - 1) * m2 * h[k, j]) / (4 * L * L)
            cross_terms = 6 * m2 * d2h[k, j] + (m4 + 3 * (L - 2) * m2 * m2) * h[k, j]
            e2h = (d4h[k, j] + (L - 1) * cross_terms) / (4 * L * L) ** 2
            diffusion[k, j] = diffusion[j, k] = p.lam**2 * h[k, j] - 2 * p.lam * eh + e2h


def compute_sign_moments(rho: Floats, w: Floats, K: int) -> tuple[Floats, Floats, Floats, float]:
    """Return the matrices ⟨h⟩, ⟨d²h⟩ and ⟨d⁴h⟩ for h = σ_k σ_j with j ≤ k < `K`, and ⟨d⁴⟩.

    `rho` holds the correlations of the fields. Each moment is a sum over subsets S of the fields:
    ⟨Π_S σ⟩ times the coefficient, in the power of d, of the product that h turns into Π_S σ.
    """
    moments, work = np.zeros((3, K, K)), np.empty((2, 6, 6))
    fields, scratch, w2, w4 = np.empty(6, np.int64), np.empty(6, np.int64), 0.0, 0.0
    for weight in w:
        w2, w4 = w2 + weight**2, w4 + weight**4
    for size in range(0, min(len(w), 6) + 1, 2):
        subset = fields[:size]
        for position in range(size):
            subset[position] = position
        has_subset = True
        while has_subset:
            if size < 6 or subset[1] < K:  # six signs contribute only if two are students'
                add_subset_terms(
                    moments, subset, average_sign_product(rho, subset, scratch, work), w, w2, w4
                )
            has_subset = advance_subset(subset, len(w))
    return moments[0], moments[1], moments[2], moments[2, 0, 0]


def average_sign_product(rho: Floats, subset: Integers, scratch: Integers, work: Floats) -> float:
    """Return ⟨Π σ⟩ over `subset`, after cancelling pairs of equal or opposite fields."""
    sign, count = 1.0, 0
    for i in subset:
        scratch[count], count = i, count + 1
        for position in range(count - 1):
            if abs(rho[scratch[position], i]) > PARALLEL_CORRELATION:
                sign = math.copysign(1.0, sign * rho[scratch[position], i])
                scratch[position], count = scratch[count - 2], count - 2
                break
    if count == 0:
        return sign
    if count == 2:
        return sign * 2 / math.pi * math.asin(rho[scratch[0], scratch[1]])
    if count == 4:
        return sign * average_four_signs(rho, scratch[0], scratch[1], scratch[2], scratch[3])
    return average_six_signs(rho, subset, work)


def add_subset_terms(
    moments: Floats, subset: Integers, mean: float, w: Floats, w2: float, w4: float
) -> None:
    """Add to `moments` the terms of `subset`, whose ⟨Π σ⟩ is `mean`.

    `w2` and `w4` are the sums of w² and w⁴ over all fields.
    """
    product, squares = 1.0, 0.0
    for i in subset:
        product, squares = product * w[i], squares + w[i] ** 2
    for k in range(moments.shape[1]):
        for j in range(k + 1):
            size, coefficient, toggled_squares = len(subset), product * mean, squares
            if k != j:
                for i in (k, j):  # σ_i² = 1, so h toggles the membership of k and j
                    change = -1 if i in subset else 1
                    size, toggled_squares = size + change, toggled_squares + change * w[i] ** 2
                    coefficient *= w[i] if change > 0 else 1 / w[i]
            if size == 0:
                moments[0, k, j] += coefficient
                moments[1, k, j] += coefficient * w2
                moments[2, k, j] += coefficient * (3 * w2 * w2 - 2 * w4)
            elif size == 2:
                moments[1, k, j] += coefficient * 2
                moments[2, k, j] += coefficient * (12 * w2 - 8 * toggled_squares)
            elif size == 4:
                moments[2, k, j] += coefficient * 24


def advance_subset(subset: Integers, n: int) -> bool:
    """Set `subset` to its lexicographic successor in range(`n`). Return whether there is one."""
    for position in range(len(subset) - 1, -1, -1):
        if subset[position] < n - len(subset) + position:
            subset[position] += 1
            for later in range(position + 1, len(subset)):
                subset[later] = subset[later - 1] + 1
            return True
    return False
