"""Quadrature rules and a vector arcsine, for the integrals from Plackett's identity."""

import math
from functools import cache

import numpy as np

from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import inline
from fastar.numerics.jit.vector import LANES, Vector, where
from fastar.numerics.jit.vector_math import evaluate_polynomial, fit_polynomial

_ARCSINE_COEFFICIENTS = fit_polynomial(lambda s: np.arcsin(np.sqrt(s)) / np.sqrt(s), 0, 0.25, 11)


@cache
def _compute_gauss_legendre(node_count: int) -> tuple[Floats, Floats]:
    """Return `node_count` Gauss–Legendre nodes on [0, 1], and their weights.

    It applies Newton's method to P(cos θ) = Σ c_k cos kθ. NumPy's rule loses two digits at the
    ends.
    """
    central_binomials = np.array([math.comb(2 * k, k) / 4**k for k in range(node_count + 1)])
    c, k = central_binomials * central_binomials[::-1], np.arange(-node_count, node_count + 1, 2)
    theta = math.pi * (np.arange(node_count) + 0.75) / (node_count + 0.5)
    for _ in range(5):
        slope = -np.sin(np.outer(theta, k)) @ (k * c)
        theta -= np.cos(np.outer(theta, k)) @ c / slope
    return np.sin(theta / 2) ** 2, slope**-2


def build_graded_quadratures(
    level_count: int, min_node_count: int
) -> tuple[Floats, Floats, Floats, tuple[int, ...]]:
    """Return quadratures over t = cos ψ in [0, 1], for integrands singular at ψ = ±i 2⁻ⁿ.

    There is one for each n < `level_count`, with more than `min_node_count` nodes. With ψ = 2⁻ⁿ
    sinh v, the integrands are analytic in a strip around real v, so Gauss–Legendre converges
    geometrically. The result is cos ψ, sin² ψ and the weights of dt, in rows of `LANES` nodes, and
    the first row of each quadrature, followed by the total row count.
    """
    psi, weights, starts = [], [], [0]
    for n in range(level_count):
        max_v = math.asinh(math.pi / 2 * 2**n)
        row_count = math.ceil((min_node_count + 4 * max_v) / LANES)
        nodes, gauss_weights = _compute_gauss_legendre(row_count * LANES)
        # 2⁻ⁿ exp(±v)/2, counted from the end ψ = π/2, where a rounded v would cost digits.
        rising = (math.pi / 2 + math.hypot(math.pi / 2, 2.0**-n)) / 2 * np.exp(-max_v * nodes)
        falling = 4.0 ** -(n + 1) / rising
        psi.append(rising - falling)
        weights.append(gauss_weights * max_v * (rising + falling) * np.sin(psi[-1]))
        starts.append(starts[-1] + row_count)
    angles = np.concatenate(psi).reshape(-1, LANES)
    return (
        np.cos(angles),
        np.sin(angles) ** 2,
        np.concatenate(weights).reshape(-1, LANES),
        tuple(starts),
    )


@inline
def select_quadrature(conditional_variance: float, starts: tuple[int, ...]) -> tuple[int, int]:
    """Return the start and stop row of the quadrature for a field's `conditional_variance`.

    That is its variance given the other fields. `starts` is from `build_graded_quadratures`.
    """
    level = max(min(int(0.9 - 0.5 * math.log2(conditional_variance)), len(starts) - 2), 0)
    return starts[level], starts[level + 1]


@inline
def arcsine(x: Vector) -> Vector:
    """Return the arcsine of each lane of `x`, which is clamped to [−1, 1]."""
    magnitude = where(abs(x) < 1, abs(x), 1)
    square = where(magnitude > 0.5, (1 - magnitude) * 0.5, x * x)
    series = evaluate_polynomial(_ARCSINE_COEFFICIENTS, square)
    return math.copysign(
        where(magnitude > 0.5, math.pi / 2 - 2 * math.sqrt(square) * series, magnitude * series), x
    )
