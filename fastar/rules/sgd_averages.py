"""The averages of the `sgd` rule in closed form. docs/exact-flow.md derives them.

With h_i the field of vector V[i], students first, the residual on one pattern is Δ = Σ w_i g(h_i),
and σz is the label noise. The function for each activation sets the response and the lower triangle
of the diffusion of (Δ + σz) g′(x_k), which is the step without its factor η v_k. Likewise
`v_gradient[k]` is ⟨Δ g(x_k)⟩, the mean step of v_k without its factor η₂.

For linear and square units, the residual on a pattern ξ is a·ξ or ξᵀAξ, with a = Σ w_i V_i and A =
Σ w_i V_i V_iᵀ. These vanish at perfect learning, so the formulas have no cancellation there.
"""

import numpy as np

from fastar.numerics.arrays import Floats
from fastar.rules.contract import Increments, Parameters
from fastar.rules.sgd_relu import average_relu_product, set_relu_averages
from fastar.rules.sgd_sigmoid import (
    average_erf_product,
    average_tanh_product,
    compute_covariances,
    compute_erf_squared_residual,
    set_erf_averages,
)
from fastar.toolkit import overlap

ACTIVATIONS = ("erf", "relu", "linear", "square", "tanh")
ERF, RELU, LINEAR, SQUARE, TANH = range(5)


def stack_units(J: Floats, B: Floats, p: Parameters) -> tuple[Floats, Floats]:
    """Return V and w: the weight vectors and signed output weights of students and teachers."""
    K, size = J.shape
    V, w = np.empty((K + len(B), size)), np.empty(K + len(B))
    for i in range(len(w)):
        w[i] = -p.v[i] if i < K else p.v_teacher[i - K]
        for c in range(size):
            V[i, c] = J[i, c] if i < K else B[i - K, c]
    return V, w


def eps_g(J: Floats, B: Floats, p: Parameters) -> float:
    """Return ⟨Δ²⟩/2."""
    V, w = stack_units(J, B, p)
    if p.activation == LINEAR:
        return compute_linear_squared_residual(V, w) / 2
    if p.activation == SQUARE:
        return compute_quadratic_form(V, w)[2] / 2
    if p.activation == ERF:
        return max(compute_erf_squared_residual(compute_covariances(V), w) / 2, 0.0)
    total = 0.0
    for a in range(len(w)):
        for b in range(a + 1):
            u, v = V[a], V[b]
            product = (
                average_relu_product(u, v) if p.activation == RELU else average_tanh_product(u, v)
            )
            total += w[a] * w[b] * product * (0.5 if a == b else 1.0)
    return max(total, 0.0)


def averages(
    J: Floats, B: Floats, p: Parameters, response: Floats, diffusion: Floats, d: Increments
) -> None:
    """Set `response`, `diffusion` and the mean `d.v`, for any activation except tanh."""
    (K, n), (V, w) = response.shape, stack_units(J, B, p)
    if p.activation == LINEAR:
        set_linear_averages(V, w, p.noise, response, diffusion, d.v)
    elif p.activation == SQUARE:
        set_square_averages(V, w, p.noise, response, diffusion, d.v)
    elif p.activation == ERF:
        C = compute_covariances(V)
        set_erf_averages(C, w, p.noise, response, diffusion)
        for k in range(K if p.eta2 else 0):
            for i in range(n):
                d.v[k] += w[i] * average_erf_product(C[k, i], C[k, k], C[i, i])
    else:
        set_relu_averages(V, w, p.noise, response, diffusion)
        for k in range(K if p.eta2 else 0):
            for i in range(n):
                d.v[k] += w[i] * average_relu_product(V[k], V[i])
    for k in range(K):
        d.v[k] *= p.eta2
        for i in range(n):
            response[k, i] *= p.eta * p.v[k]
        for j in range(k + 1):
            diffusion[k, j] = diffusion[j, k] = p.eta**2 * p.v[k] * p.v[j] * diffusion[k, j]


def compute_linear_form(V: Floats, w: Floats, c: int) -> float:
    """Return component `c` of the vector a."""
    total = 0.0
    for i in range(len(w)):
        total += w[i] * V[i, c]
    return total


def compute_linear_squared_residual(V: Floats, w: Floats) -> float:
    """Return ⟨Δ²⟩ for linear units."""
    total = 0.0
    for c in range(V.shape[1]):
        total += compute_linear_form(V, w, c) ** 2
    return total


def set_linear_averages(
    V: Floats, w: Floats, noise: float, response: Floats, diffusion: Floats, v_gradient: Floats
) -> None:
    """Set `response` and `diffusion` for linear units, and add to `v_gradient`."""
    squared_residual = compute_linear_squared_residual(V, w) + noise**2
    for k in range(len(response)):
        for i in range(len(w)):
            response[k, i] = w[i]
        for j in range(k + 1):
            diffusion[k, j] = squared_residual
    for c in range(V.shape[1]):
        a = compute_linear_form(V, w, c)
        for k in range(len(response)):
            v_gradient[k] += a * V[k, c]


def compute_quadratic_form(V: Floats, w: Floats) -> tuple[Floats, float, float]:
    """Return A, ⟨Δ⟩ = tr A and ⟨Δ²⟩ = (tr A)² + 2 tr A², for square units."""
    size, trace, squares = V.shape[1], 0.0, 0.0
    A = np.empty((size, size))
    for a in range(size):
        for b in range(a + 1):
            entry = 0.0
            for i in range(len(w)):
                entry += w[i] * V[i, a] * V[i, b]
            A[a, b] = A[b, a] = entry
            squares += entry * entry * (1 if a == b else 2)
        trace += A[a, a]
    return A, trace, trace * trace + 2 * squares


def set_square_averages(
    V: Floats, w: Floats, noise: float, response: Floats, diffusion: Floats, v_gradient: Floats
) -> None:
    """Set `response`, `diffusion` and `v_gradient` for square units, by Wick's theorem."""
    A, mean, squared_residual = compute_quadratic_form(V, w)
    AJ = np.empty((len(response), len(A)))
    for k in range(len(response)):
        for c in range(len(A)):
            AJ[k, c] = overlap(A[c], V[k])
        for i in range(len(w)):
            response[k, i] = 4 * w[i] * overlap(V[k], V[i])
        response[k, k] += 2 * mean
        v_gradient[k] = mean * overlap(V[k], V[k]) + 2 * overlap(V[k], AJ[k])
        for j in range(k + 1):
            disconnected = (squared_residual + noise**2) * overlap(V[k], V[j])
            connected = 4 * mean * overlap(V[j], AJ[k]) + 8 * overlap(AJ[j], AJ[k])
            diffusion[k, j] = 4 * (disconnected + connected)
