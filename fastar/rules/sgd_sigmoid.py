"""The averages of `sgd` for sigmoidal units, in the notation of sgd_averages.py.

For g(h) = erf(h/√2) they are Saad and Solla's integrals I₂, I₃ and I₄.

For g(h) = tanh h only the error is available. tanh h is the mean of erf(h/(s√2)) over a width s
with Kolmogorov's distribution, since a logistic variable is a normal one times 2s (Stefanski, "A
normal scale mixture representation of the logistic distribution").
"""

import math

import numpy as np

from fastar.numerics.arrays import Floats
from fastar.toolkit import overlap

# Nodes and weights of the trapezoidal rule in ln s. It gives tanh h to a relative 4·10⁻¹³.
MIXTURE_WIDTHS = np.geomspace(0.2, 4.0, 22)
_n = np.arange(1, 30)[:, None]
_density = (
    -((-1) ** _n) * (_n * MIXTURE_WIDTHS) ** 2 * np.exp(-2 * (_n * MIXTURE_WIDTHS) ** 2)
).sum(axis=0)
MIXTURE_WEIGHTS = _density / _density.sum()


def compute_covariances(V: Floats) -> Floats:
    """Return the covariance matrix V Vᵀ of the fields of the rows of `V`."""
    C = np.empty((len(V), len(V)))
    for a in range(len(V)):
        for b in range(a + 1):
            total = 0.0
            for c in range(V.shape[1]):
                total += V[a, c] * V[b, c]
            C[a, b] = C[b, a] = total
    return C


def set_erf_averages(
    C: Floats, w: Floats, noise: float, response: Floats, diffusion: Floats
) -> None:
    """Set `response` and the lower triangle of `diffusion`, for fields with covariance `C`."""
    K, n = response.shape
    tilted = np.empty((n, n))
    for k in range(K):
        for i in range(n):
            slopes = w[i] * average_slope_product(C, k, i)
            if i == k:
                response[k, k] += slopes / (1 + C[k, k])
            else:
                response[k, i] = slopes
                response[k, k] -= slopes * C[k, i] / (1 + C[k, k])
        for j in range(k + 1):
            tilt_covariances(C, k, j, tilted)
            diffusion[k, j] = average_slope_product(C, k, j) * (
                compute_erf_squared_residual(tilted, w) + noise**2
            )


def average_erf_product(covariance: float, variance1: float, variance2: float) -> float:
    """Return ⟨g g⟩ for two fields with this `covariance` and these variances."""
    rho = covariance / math.sqrt((1 + variance1) * (1 + variance2))
    if abs(rho) < 0.999:
        return 2 / math.pi * math.asin(rho)
    # For long vectors rho is so near to ±1 that the arcsine would lose half the digits.
    return (
        2
        / math.pi
        * math.atan(covariance / math.sqrt(compute_determinant(covariance, variance1, variance2)))
    )


def compute_determinant(covariance: float, variance1: float, variance2: float) -> float:
    """Return det(1 + C) for two fields, expanded so that the 1s survive roundoff in a large C."""
    return 1 + variance1 + variance2 + max(variance1 * variance2 - covariance * covariance, 0.0)


def average_slope_product(C: Floats, k: int, j: int) -> float:
    """Return ⟨g′ g′⟩ for the fields `k` and `j` of the covariance matrix `C`."""
    return 2 / math.pi / math.sqrt(compute_determinant(C[k, j], C[k, k], C[j, j]))


def tilt_covariances(C: Floats, k: int, j: int, tilted: Floats) -> None:
    """Set the lower triangle of `tilted` to the covariances under the weight g′(x_k) g′(x_j).

    That weight is Gaussian, so the weighted distribution is Gaussian too.
    """
    scale = 1 / compute_determinant(C[k, j], C[k, k], C[j, j])
    for a in range(len(C)):
        # These equal the new covariances with x_k and x_j, without the cancellation of the loop.
        with_k = (C[a, k] + (C[j, j] * C[a, k] - C[k, j] * C[a, j])) * scale
        with_j = (C[a, j] + (C[k, k] * C[a, j] - C[k, j] * C[a, k])) * scale
        for b in range(a + 1 if a != k and a != j else 0):
            tilted[a, b] = C[a, b] - with_k * C[k, b] - with_j * C[j, b]
        tilted[a, k] = tilted[k, a] = with_k
        tilted[a, j] = tilted[j, a] = with_j


def compute_erf_squared_residual(C: Floats, w: Floats) -> float:
    """Return ⟨Δ²⟩ for erf units, from the lower triangle of the covariance matrix `C`."""
    total = 0.0
    for a in range(len(C)):
        for b in range(a + 1):
            total += (
                w[a] * w[b] * average_erf_product(C[a, b], C[a, a], C[b, b]) * (1 if a == b else 2)
            )
    return total


def average_tanh_product(u: Floats, v: Floats) -> float:
    """Return ⟨g g⟩ for tanh units with the weight vectors `u` and `v`."""
    covariance, variance1, variance2 = overlap(u, v), overlap(u, u), overlap(v, v)
    total = 0.0
    for a, s in enumerate(MIXTURE_WIDTHS):
        inner_sum = 0.0
        for b, t in enumerate(MIXTURE_WIDTHS):
            inner_sum += MIXTURE_WEIGHTS[b] * average_erf_product(
                covariance / (s * t), variance1 / (s * s), variance2 / (t * t)
            )
        total += MIXTURE_WEIGHTS[a] * inner_sum
    return total
