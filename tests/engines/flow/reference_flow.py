"""A linear rule that uses every feature of the rule interface, and its flow in plain NumPy.

The reference works on each block's Gram matrix, and averages by Gauss–Hermite quadrature.
"""

from itertools import product

import numpy as np
from scipy.integrate import solve_ivp

from fastar import Exact, Observable, Parameter, Rule, Variable
from fastar.toolkit import overlap

K = M = 2


def compute_residual(x, y, p):
    return (1 + p.cluster) * (p.heads[0] * y[0] + p.heads[1] * y[1]) - p.v[0] * x[0] - p.v[1] * x[1]


def step(x, y, p, f, d):
    for k in range(2):
        f[k] = p.rate[0] * p.v[k] * compute_residual(x, y, p)
        d.v[k] = 0.2 * compute_residual(x, y, p) * x[k]
        for j in range(k + 1):
            d.J[k, j] = -0.1 * x[k] * x[j]
    d.rate[0] = 0.1 * p.rate[0] * (compute_residual(x, y, p) ** 2 - 4 * p.rate[0])


def error(x, y, p):
    return compute_residual(x, y, p) ** 2 / 2


def get_field_weight(p, i):
    """Return the coefficient of field `i` in the residual."""
    return -p.v[i] if i < 2 else (1 + p.cluster) * p.heads[i - 2]


def compute_residual_covariance(vector, J, B, p):
    """Return the covariance of the residual with the field of `vector`."""
    total = 0.0
    for i in range(2):
        total += get_field_weight(p, i) * overlap(J[i], vector) + get_field_weight(
            p, i + 2
        ) * overlap(B[i], vector)
    return total


def eps_g(J, B, p):
    total = 0.0
    for i in range(2):
        total += get_field_weight(p, i) * compute_residual_covariance(J[i], J, B, p)
        total += get_field_weight(p, i + 2) * compute_residual_covariance(B[i], J, B, p)
    return total / 2


def averages(J, B, p, response, diffusion, d):
    for k in range(2):
        for i in range(4):
            response[k, i] = p.rate[0] * p.v[k] * get_field_weight(p, i)
        for j in range(2):
            diffusion[k, j] = p.rate[0] ** 2 * p.v[k] * p.v[j] * 2 * eps_g(J, B, p)
            d.J[k, j] = -0.1 * overlap(J[k], J[j]) * (j <= k)
        d.v[k] = 0.2 * compute_residual_covariance(J[k], J, B, p)
    d.rate[0] = 0.1 * p.rate[0] * (2 * eps_g(J, B, p) - 4 * p.rate[0])


def agreement(x, y, p):
    return -x[0] * y[1]


RULE = Rule(
    step,
    error=error,
    eps_g=eps_g,
    exact=Exact(averages),
    fixed={"K": K, "M": M, "L": 1},
    parameters={"heads": Parameter([1.0, -0.5], size="M"), "gamma": Parameter(0.02)},
    variables={"v": Variable([0.8, -0.4], size="K"), "rate": Variable(0.3)},
    observables={
        "by_formula": Observable(agreement, mean=lambda J, B, p: -overlap(J[0], B[1])),
        "by_samples": agreement,
    },
    decay="gamma",
)
START = {"Q0": [[0.6, 0.1], [0.1, 0.9]], "R0": [[0.3, -0.1], [0.05, 0.2]]}
T = [[1.0, 0.3], [0.3, 0.8]]

_nodes_1d = -1.0, 1.0  # with equal weights, exact up to cubics
NODES = np.array(list(product(_nodes_1d, repeat=K + M))).T


class ReferenceFlow:
    """The flow of `RULE` for the table `data`, with or without the `sphere`."""

    def __init__(self, data, sphere):
        w = np.array(data.get("weights", [1.0]))
        shares = np.array(data.get("shares", [1.0]))
        tau = np.array(data.get("teacher_shares", shares))
        self.w, self.phi, self.tau = w / w.sum(), shares / shares.sum(), tau / tau.sum()
        variances = np.reshape(data.get("variances", np.ones(len(w))), (len(w), -1))
        self.s = variances * data.get("spectrum", np.ones(len(shares)))
        self.mu = np.array(data.get("means", np.zeros((len(w), M))))
        self.omega = np.array(data.get("spikes", np.zeros(M)))
        self.delta, self.sphere = data.get("drift", 0.0), sphere

    def unpack_state(self, state):
        """Return each block's Gram matrix of students and teachers, then `v` and `rate`."""
        rows = state[:-3].reshape(-1, K, K + M)
        teacher_rows = np.concatenate([rows[..., K:].mT, self.tau[:, None, None] * T], axis=2)
        return np.concatenate([rows, teacher_rows], axis=1), state[-3:-1], state[-1]

    def iterate_clusters(self, state):
        """Yield each cluster's index, weight, fields at the nodes, and residual coefficients."""
        blocks, v, _ = self.unpack_state(state)
        C = blocks.sum(axis=0)
        for c, w in enumerate(self.w):
            covariance = np.tensordot(self.s[c], blocks, 1) + C[:, K:] * self.omega @ C[K:]
            h = (C[:, K:] @ self.mu[c])[:, None] + np.linalg.cholesky(covariance) @ NODES
            yield c, w, h, np.concatenate([-v, (1 + c) * np.array([1.0, -0.5])])

    def compute_rates(self, _, state):
        blocks, v, rate = self.unpack_state(state)
        C, G, noise, changes = blocks.sum(axis=0), -0.02 * blocks[:, :K], 0.0, 0.0
        for c, w, h, u in self.iterate_clusters(state):
            F, A, x = rate * np.outer(v, u @ h), rate * np.outer(v, u), h[:K]
            along = self.omega * (A @ C)[:, K:] + np.outer(F.mean(axis=1), self.mu[c])
            dJ = -0.1 * np.tril(x @ x.T) / h.shape[1]
            s = self.s[c][:, None, None]
            G = G + w * (s * A @ blocks + along @ blocks[:, K:] + dJ @ blocks[:, :K])
            noise += w * s * self.phi[:, None, None] * (F @ F.T) / h.shape[1]
            squared = np.mean((u @ h) ** 2)
            dv = 0.2 * (x * (u @ h)).mean(axis=1)
            changes += w * np.append(dv, 0.1 * rate * (squared - 4 * rate))
        if self.sphere:
            growth = (2 * G[..., :K] + noise).sum(axis=0).diagonal()
            G = G - blocks[:, :K] * (growth / (2 * C.diagonal()[:K]))[:, None]
        dQ, dR = G[..., :K] + G[..., :K].mT + noise, G[..., K:] - self.delta * blocks[:, :K, K:]
        return np.append(np.concatenate([dQ, dR], axis=2), changes)

    def solve(self, alpha):
        """Return the result's datasets at `alpha`, by name."""
        Q, R = np.array(START["Q0"]), np.array(START["R0"])
        P, tau, phi = R @ np.linalg.solve(T, R.T), self.tau[:, None, None], self.phi[:, None, None]
        rows = np.concatenate([tau * P + phi * (Q - P), tau * R], axis=2)
        start = np.append(rows, [0.8, -0.4, 0.3])
        states = solve_ivp(
            self.compute_rates, (0, alpha[-1]), start, "DOP853", alpha, rtol=1e-11, atol=1e-13
        ).y.T
        blocks, v, rate = map(np.array, zip(*map(self.unpack_state, states), strict=True))

        def compute_means(function):
            return [
                sum(w * function(h, u).mean() for _, w, h, u in self.iterate_clusters(s))
                for s in states
            ]

        agreement = compute_means(lambda h, u: -h[0] * h[3])
        return {
            "Q": blocks[..., :K, :K].sum(axis=1),
            "R": blocks[..., :K, K:].sum(axis=1),
            "Q_block": blocks[..., :K, :K],
            "R_block": blocks[..., :K, K:],
            "v": v,
            "rate": rate[:, None],
            "eps_g": compute_means(lambda h, u: (u @ h) ** 2 / 2),
            "by_formula": agreement,
            "by_samples": agreement,
        }
