"""NumPy reference of weight-space learning, written from the papers, on the engine's patterns."""

import numpy as np
from scipy.special import erf

from fastar.numerics.jit.memory import round_up
from fastar.numerics.random.streams import StreamPurpose
from fastar.numerics.random.variates import NORMAL_CHUNK_SIZE, SIGN_CHUNK_SIZE
from tests.numerics.random import draws


class PatternSource:
    """Draws from one replica's stream in the same order as the engine."""

    def __init__(self, seed, replica, N, patterns_per_batch, is_binary, has_noise):
        self.stream = draws.create_stream(seed, StreamPurpose.PATTERNS, replica)
        self.N = N
        self.patterns_per_batch = patterns_per_batch
        self.is_binary = is_binary
        self.has_noise = has_noise
        self.pending = []
        self.pattern_index = -1  # of the latest pattern

    def draw_pattern(self):
        """Return the next pattern, and the rule's normal variate for it."""
        if not self.pending:
            pattern_count, padded_N = self.patterns_per_batch, round_up(self.N, 8)
            draw, chunk_size = (
                (draws.draw_signs, SIGN_CHUNK_SIZE)
                if self.is_binary
                else (draws.draw_normals, NORMAL_CHUNK_SIZE)
            )
            inputs = draw(self.stream, round_up(pattern_count * padded_N, chunk_size))[
                : pattern_count * padded_N
            ]
            noise = (
                draws.draw_normals(self.stream, round_up(pattern_count, NORMAL_CHUNK_SIZE))
                if self.has_noise
                else np.zeros(pattern_count)
            )
            inputs = inputs.reshape(pattern_count, padded_N)[:, : self.N].astype(float)
            self.pending = list(zip(inputs, noise.astype(float), strict=False))
        self.pattern_index += 1
        return self.pending.pop(0)

    def evaluate_parameter(self, value):
        """Return `value` at the latest pattern. It is a number, or a function of α."""
        return value(self.pattern_index / self.N) if callable(value) else value

    def draw_teacher(self, teacher_count):
        return int(draws.draw_lane_uniform(self.stream, 0) * teacher_count)


def sgn(v):
    return np.where(v >= 0, 1.0, -1.0)


def learn_ar(J, B, patterns, pattern_count, L, lam, signal="hidden-instance", **_):
    sqrt_N = np.sqrt(J.shape[1])
    for _ in range(pattern_count // L):
        residuals, hebbian = [], 0
        for _ in range(L):
            xi, _ = patterns.draw_pattern()
            s, t = sgn(J @ xi), sgn(B @ xi)
            residuals.append(round(t.sum() / np.sqrt(len(B)) - s.sum() / np.sqrt(len(J)), 14))
            J = J + patterns.evaluate_parameter(lam) * np.outer(s, xi) / sqrt_N
            hebbian = hebbian + np.outer(s, xi)
        e = {
            "hidden-instance": np.sum(residuals) ** 2 / (4 * L**2),
            "average": np.abs(residuals).sum() / (2 * L),
            "any-error": float(np.any(residuals)),
        }[signal]
        J = J - e * hebbian / sqrt_N
    return J


def learn_ensemble(J, B, patterns, pattern_count, eta, kappa, margin="field", **_):
    sqrt_N = np.sqrt(J.shape[1])
    for _ in range(pattern_count):
        xi, _ = patterns.draw_pattern()
        label = sgn(B[1 + patterns.draw_teacher(len(B) - 1)] @ xi)
        field = J[0] @ xi / (np.linalg.norm(J) if margin == "normalized" else sqrt_N)
        if field * label <= kappa:
            J = J + eta * label * xi / sqrt_N
    return J


def learn_sgd(
    J, B, patterns, pattern_count, eta, activation="erf", noise=0.0, weight_decay=0.0, **_
):
    N = J.shape[1]
    g, slope = {
        "erf": (lambda h: erf(h / np.sqrt(2)), lambda h: np.sqrt(2 / np.pi) * np.exp(-h * h / 2)),
        "relu": (lambda h: np.maximum(h, 0), lambda h: 1.0 * (h >= 0)),
        "linear": (lambda h: h, np.ones_like),
    }[activation]
    for _ in range(pattern_count):
        xi, z = patterns.draw_pattern()
        x, y = J @ xi / np.sqrt(N), B @ xi / np.sqrt(N)
        residual = g(y).sum() + patterns.evaluate_parameter(noise) * z - g(x).sum()
        rate, gamma = patterns.evaluate_parameter(eta), patterns.evaluate_parameter(weight_decay)
        J = (1 - gamma / N) * J + rate * residual * np.outer(slope(x), xi) / np.sqrt(N)
    return J


def learn_overlap_reading(J, B, patterns, pattern_count, L, gamma, **_):
    """Apply weight decay at each pattern, but not to the steps deferred to the end of the bag."""
    N = J.shape[1]
    for first_pattern in range(0, pattern_count, L):
        residuals, bag_step = [], 0
        for pattern_index in range(first_pattern, first_pattern + L):
            xi, z = patterns.draw_pattern()
            x, y, Q, R = J @ xi / np.sqrt(N), B @ xi / np.sqrt(N), J @ J.T / N, J @ B.T / N
            overlap_terms = (R @ [1, 2, 3] - Q @ [2, 3]) / (1 + Q.diagonal())
            f = 0.3 * (y[:2] - x) + 0.1 * overlap_terms * y[-1] + 0.1 * z
            J = (1 - patterns.evaluate_parameter(gamma) / N) * J + np.outer(f, xi) / np.sqrt(N)
            residuals.append(y[0] - x[0])
            bag_step = bag_step + np.outer(overlap_terms / (1 + pattern_index / N), xi)
        J = J + 0.1 * np.mean(residuals) * bag_step / np.sqrt(N)
    return J


# By the name of the rule. Each returns `J` after `pattern_count` patterns.
LEARN_FUNCTIONS = {
    "ar": learn_ar,
    "ensemble": learn_ensemble,
    "sgd": learn_sgd,
    "overlap-reading": learn_overlap_reading,
}
