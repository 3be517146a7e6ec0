"""The averages of `sgd` for g(h) = max(h, 0), in the notation of sgd_averages.py.

The slope g′ is the step function Θ. The formulas use angles, so no term loses digits where fields
are parallel or opposite.
"""

import math

import numpy as np

from fastar.numerics.arrays import Floats, Integers
from fastar.toolkit import angle, length
from fastar.toolkit.orthants import compute_orthant_probability

MIN_TANGENT = 1e-16  # of a half angle; below it, two cosines differ only by roundoff


def average_relu_product(u: Floats, v: Floats) -> float:
    """Return ⟨g g⟩ for units with the weight vectors `u` and `v`."""
    theta = angle(u, v)
    kernel = math.sin(theta) + (math.pi - theta) * math.cos(theta)
    return length(u) * length(v) * kernel / (2 * math.pi)


def set_relu_averages(
    V: Floats, w: Floats, noise: float, response: Floats, diffusion: Floats
) -> None:
    """Set `response` and the lower triangle of `diffusion`, for the weight vectors `V`."""
    K, (n, size) = len(response), V.shape
    directions, theta, scaled_w = np.empty((n, size)), np.empty((n, n)), np.empty(n)
    for i in range(n):
        norm = max(length(V[i]), 1e-300)
        scaled_w[i] = w[i] * norm  # the weight of the field scaled to unit variance
        for c in range(size):
            directions[i, c] = V[i, c] / norm
        for j in range(i + 1):
            theta[i, j] = theta[j, i] = angle(V[i], V[j])
    for k in range(K):
        delta_term = 0.0  # ⟨Δ δ(x_k)⟩, times the student's length
        for i in range(n):
            both_positive = (math.pi - theta[k, i]) / (2 * math.pi)
            response[k, i] = w[i] * both_positive
            delta_term += scaled_w[i] * math.sin(theta[k, i]) / (2 * math.pi)
            if i <= k:
                diffusion[k, i] = noise**2 * both_positive
        response[k, k] += delta_term / length(V[k])
    add_residual_terms(directions, theta, scaled_w, diffusion)


def add_residual_terms(
    directions: Floats, theta: Floats, scaled_w: Floats, diffusion: Floats
) -> None:
    """Add ⟨Δ² Θ_k Θ_j⟩ = Σ_ab w_a w_b ⟨h_a h_b Θ_a Θ_b Θ_k Θ_j⟩ to `diffusion[k, j]`.

    Terms are grouped by the subset {a, b, k, j}, so each orthant probability is computed once.
    """
    K, (n, size) = len(diffusion), directions.shape
    rho, tangent = np.empty((n, n)), np.empty((n, n))
    for i in range(n):
        for j in range(i + 1):
            rho[i, j] = rho[j, i] = math.cos(theta[i, j])
            tangent[i, j] = tangent[j, i] = max(math.tan(theta[i, j] / 2), MIN_TANGENT)
    indices, edge_probabilities, work = (
        np.empty(4, np.int64),
        np.empty((4, 4)),
        np.empty((3, 4, max(size, 4))),
    )
    # Enumerate subsets of one to four fields as increasing indices, padded with n. Each must
    # contain a student, and a subset of four must contain two.
    for a in range(K):
        for b in range(a + 1, n + 1):
            for c in range(min(b + 1, n), n + 1):
                for d in range(min(c + 1, n) if b < K else n, n + 1):
                    indices[0], indices[1], indices[2], indices[3] = a, b, c, d
                    fields = indices[: 1 + (b < n) + (c < n) + (d < n)]
                    probability = compute_orthant_probability(
                        directions, theta, fields, edge_probabilities, work
                    )
                    add_subset_terms(
                        fields, probability, edge_probabilities, rho, tangent, scaled_w, diffusion
                    )


def add_subset_terms(
    fields: Integers,
    probability: float,
    edge_probabilities: Floats,
    rho: Floats,
    tangent: Floats,
    scaled_w: Floats,
    diffusion: Floats,
) -> None:
    """Add the terms for which {a, b, k, j} equals `fields`, whose orthant has `probability`."""
    count = len(fields)
    for k in range(count):
        for j in range(count):
            if not fields[j] <= fields[k] < len(diffusion):
                continue
            for a in range(count):
                for b in range(a + 1):
                    if 1 << a | 1 << b | 1 << k | 1 << j == (1 << count) - 1:
                        u, v = fields[a], fields[b]
                        moment = rho[u, v] * probability + sum_edge_terms(
                            u, v, fields, edge_probabilities, rho, tangent
                        )
                        weight = scaled_w[u] * scaled_w[v] * (1 if a == b else 2)
                        diffusion[fields[k], fields[j]] += weight * moment


def sum_edge_terms(
    a: int, b: int, fields: Integers, edge_probabilities: Floats, rho: Floats, tangent: Floats
) -> float:
    """Return the terms that Stein's lemma adds to ⟨h_a h_b Π Θ⟩ where two of `fields` are 0.

    `edge_probabilities[i, j]` is the probability that the other fields are then positive. Each pair
    is expressed by its sum and its difference, so that neither term exceeds sin θ.
    """
    total = 0.0
    for first in range(len(fields)):
        for second in range(first):
            i, j = fields[first], fields[second]
            sum_term = (rho[a, i] + rho[a, j]) * (rho[b, i] + rho[b, j]) * tangent[i, j]
            difference_term = (rho[a, i] - rho[a, j]) * (rho[b, i] - rho[b, j]) / tangent[i, j]
            total += edge_probabilities[first, second] * (sum_term - difference_term)
    return total / (4 * math.pi)
