"""NumPy reference of any rule on any data, on N-vectors, with the engine's random numbers."""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np
from scipy.linalg import sqrtm

from fastar.engines.simulation.engine import RANDOM_BATCH_SIZE
from fastar.numerics.jit.memory import round_up
from fastar.numerics.random.streams import StreamPurpose
from fastar.numerics.random.variates import NORMAL_CHUNK_SIZE, SIGN_CHUNK_SIZE, UNIFORM_CHUNK_SIZE
from tests.numerics.random import draws


class ReferenceData:
    """The patterns and the teachers of one replica."""

    def __init__(self, case, B, seed, replica, is_binary):
        self.B, self.is_binary, self.pending = B.copy(), is_binary, []
        self.stream = draws.create_stream(seed, StreamPurpose.PATTERNS, replica)
        M, self.N = B.shape
        data, self._schedules = case.data, case.schedules or {}
        blocks = len(data.get("spectrum", data.get("teacher_shares", [1])))
        shares = np.cumsum(data.get("shares", np.ones(blocks)))
        edges = np.round([0, *shares / shares[-1] * self.N]).astype(int)
        self.blocks = [slice(*ends) for ends in pairwise(edges)]
        spectrum = np.array(data.get("spectrum", np.ones(blocks)))
        rows = data.get("variances", [1])
        self.variances = np.array([np.repeat(row * spectrum, np.diff(edges)) for row in rows])
        self.means = np.array(data.get("means", np.zeros((len(rows), M))))
        self.spikes = np.array(data.get("spikes", []))
        self._constants = {
            "data.weights": data.get("weights", [1]),
            "data.drift": data.get("drift"),
        }
        sizes = np.diff(edges)
        self._is_used = np.concatenate([np.arange(round_up(size, 8)) < size for size in sizes])
        self._patterns_per_batch = (
            max(RANDOM_BATCH_SIZE // (case.model["L"] * len(self._is_used)), 1) * case.model["L"]
        )

    def _evaluate_key(self, key, alpha):
        return self._schedules[key][1](alpha) if key in self._schedules else self._constants[key]

    def _draw_variates(self, draw, chunk_size, count):
        return draw(self.stream, round_up(count, chunk_size))[:count].astype(float)

    def _draw_vectors(self, count, is_binary=False):
        source = (
            (draws.draw_signs, SIGN_CHUNK_SIZE)
            if is_binary
            else (draws.draw_normals, NORMAL_CHUNK_SIZE)
        )
        return self._draw_variates(*source, count * len(self._is_used)).reshape(count, -1)[
            :, self._is_used
        ]

    def _draw_cluster_uniform(self):
        """Return the uniform variate that selects a cluster: lane 0 of a draw in all lanes."""
        lanes = range(8 if len(self.variances) > 1 else 0)
        return [*(draws.draw_lane_uniform(self.stream, lane) for lane in lanes), 0.0][0]

    def draw_pattern(self, alpha):
        """Return ξ and the rest of the rule's context, with one normal and one uniform variate."""
        if not self.pending:
            count = self._patterns_per_batch
            z = self._draw_vectors(count, self.is_binary)
            normals = self._draw_variates(
                draws.draw_normals, NORMAL_CHUNK_SIZE, count * (1 + len(self.spikes))
            )
            uniforms = self._draw_variates(draws.draw_uniforms, UNIFORM_CHUNK_SIZE, count)
            normals = normals.reshape(count, -1)
            clusters = [self._draw_cluster_uniform() for _ in range(count)]
            self.pending = list(zip(z, normals, uniforms, clusters, strict=True))
        z, (normal, *a), uniform, cluster_uniform = self.pending.pop(0)
        weights = np.cumsum(self._evaluate_key("data.weights", alpha))
        c = np.searchsorted(weights / weights[-1], cluster_uniform)
        shifts = self.means[c] + (np.sqrt(self.spikes) * a if len(a) else 0)
        xi = np.sqrt(self.variances[c]) * z + shifts @ self.B / np.sqrt(self.N)
        context = {"cluster": c, "normal": [normal], "uniform": [uniform]}
        return xi.astype(np.float32).astype(float), context

    def apply_drift(self, alpha):
        if (delta := self._evaluate_key("data.drift", alpha)) is None:
            return
        c, random_vectors = 1 - delta / self.N, np.vstack([self._draw_vectors(1) for _ in self.B])
        for block in self.blocks:
            B = self.B[:, block]
            if B.any():
                axes, triangle = np.linalg.qr(np.vstack([B, random_vectors[:, block]]).T)
                W = sqrtm(B @ B.T) @ (axes * np.sign(triangle.diagonal())).T[len(B) :]
                self.B[:, block] = c * B + np.sqrt(1 - c * c) * W


def learn_reference(model, J, data_source, pattern_count):
    """Return the students `J` and the variables after `pattern_count` patterns."""
    rule, L, (K, N) = model["rule"], model["L"], J.shape
    gamma, radii = model.get("gamma", 0.2), np.linalg.norm(J, axis=1, keepdims=True)
    variables = {name: np.array(v.start, ndmin=1) for name, v in rule.variables.items()}

    def call_rule(function, *arguments):
        f, d = np.zeros(K), {name: np.zeros(len(v)) for name, v in variables.items()}
        d = SimpleNamespace(J=np.zeros((K, K)), **d)
        return f, d, function(*arguments, f, d)

    def apply_steps(decay_factor, steps):
        new_J = decay_factor * J + sum(
            np.outer(f, xi) / np.sqrt(N) + d.J @ J / N for xi, f, d in steps
        )
        if model.get("sphere"):
            new_J *= radii / np.linalg.norm(new_J, axis=1, keepdims=True)
        changes = {name: sum(getattr(d, name) for *_, d in steps) / N for name in variables}
        return new_J, {name: variables[name] + changes[name] for name in variables}

    for first_pattern in range(0, pattern_count, L):
        bag_patterns, step_results = [], []
        for position in range(L):
            alpha, B = (first_pattern + position) / N, data_source.B
            xi, context = data_source.draw_pattern(alpha)
            p = SimpleNamespace(
                Q=J @ J.T / N, R=J @ B.T / N, position=position, **context, **variables
            )
            x, y = J @ xi / np.sqrt(N), B @ xi / np.sqrt(N)
            f, d, result = call_rule(rule.step, x, y, p)
            J, variables = apply_steps(1 - gamma / N, [(xi, f, d)])
            data_source.apply_drift(alpha)
            bag_patterns.append((xi, x, y, p))
            step_results.append(result)
        mean = np.mean(step_results, axis=0)
        J, variables = apply_steps(
            1, [(xi, *call_rule(rule.bag, x, y, mean, p)[:2]) for xi, x, y, p in bag_patterns]
        )
    return J, variables
