"""Rules with variables, and models with each optional feature, alone and combined."""

from typing import NamedTuple

from fastar import Observable, Parameter, Rule, Variable
from fastar.toolkit import overlap


def step(x, y, p, f, d):
    residual = y[0] - 0.5 * y[-1] + 0.1 * p.normal[0] + 0.2 * p.cluster
    for k in range(len(x)):
        residual -= p.v[k] * x[k]
    residual /= 1 + abs(residual)
    for k in range(len(x)):
        f[k] = p.rate[0] * p.v[k] * residual + 0.1 * p.position * y[k]
        d.v[k] = 0.5 * residual * x[k] + 0.1 * (p.R[k, 1] - p.Q[k, 0])
    d.rate[0] = residual * residual - p.rate[0]
    return residual, p.uniform[0] * (p.position == 0)


def bag(x, y, mean, p, g, d):
    for k in range(len(x)):
        g[k] = mean[0] * (1 + k) * 0.3 + mean[1] * (y[k] - x[k]) + 0.1 * p.cluster
        d.v[k] = 0.2 * mean[1] * (p.position - p.v[k])


def mixing_step(x, y, p, f, d):
    means = step(x, y, p, f, d)
    for k in range(len(x)):
        for j in range(len(x)):
            d.J[k, j] = -0.1 * (1 + j) * x[k] * x[j] / (1 + x[j] ** 2) + 0.05 * (k - j)
    return means


def mixing_bag(x, y, mean, p, g, d):
    bag(x, y, mean, p, g, d)
    d.J[0, 1], d.J[1, 1] = 0.3 * mean[0] * y[0], -0.2 * mean[1] * p.position


def error(x, y, p):
    return (y[0] - p.v[0] * x[0]) ** 2 * (1 + p.cluster)


def eps_g(J, B, p):
    v = p.v[0]
    square = overlap(B[0], B[0]) - 2 * v * overlap(J[0], B[0]) + v * v * overlap(J[0], J[0])
    return square * (1 + p.cluster)


def agreement(x, y, p):
    return p.rate[0] * x[1] * y[1]


def mean_agreement(J, B, p):
    return p.rate[0] * overlap(J[1], B[1])


_RULE_OPTIONS = {
    "error": error,
    "eps_g": eps_g,
    "variables": {"v": Variable([0.8, -0.5], size="K"), "rate": Variable(0.7)},
    "parameters": {"gamma": Parameter(0.2)},
    "decay": "gamma",
    "normals": 1,
    "uniforms": 1,
}
_SIZES = {"K": 2, "M": 3, "L": 2, "T": [[1, 0.3, 0.1], [0.3, 2, -0.2], [0.1, -0.2, 0.7]]}
_OBSERVABLES = {"agreement": Observable(agreement, mean=mean_agreement)}
STATEFUL_MODEL = {"rule": Rule(step, bag=bag, observables=_OBSERVABLES, **_RULE_OPTIONS), **_SIZES}
MIXING_MODEL = {"rule": Rule(mixing_step, bag=mixing_bag, **_RULE_OPTIONS), **_SIZES}
START = {"Q0": [[0.9, 0.2], [0.2, 1.4]], "R0": [[0.3, 0.1, 0], [-0.2, 0.4, 0.1]]}

CLUSTERS = {"weights": [3, 0, 2, 1], "variances": [1.5, 9, 0.4, 0]}
MEANS = {"means": [[1, 0, -0.5], [9, 9, 9], [0, 0.8, 0], [-1, 0.3, 0]]}
SPIKES = {"spikes": [1.5, 0, 0.6]}
BLOCKS = {"spectrum": [1.8, 0.3], "shares": [1, 1.3], "teacher_shares": [1, 3]}
DRIFT = {"drift": 0.8}
ALL_DATA_FEATURES = (
    CLUSTERS | MEANS | SPIKES | BLOCKS | DRIFT | {"variances": [[1, 2], 9, 0.4, [0, 1]]}
)
# Each entry is (the schedule as in a spec, the equivalent function of α).
SCHEDULES = {
    "data.drift": ({"at": [0, 0.5], "values": [0, 1.5]}, lambda alpha: 1.5 * (alpha >= 0.5)),
    "data.weights": (
        {"at": [0, 4], "values": [[1, 0, 0, 4], [5, 0, 8, 0]], "shape": "linear"},
        lambda alpha: [1 + alpha, 0, 2 * alpha, 4 - alpha],
    ),
}


class ModelCase(NamedTuple):
    """The tables of a test model."""

    model: dict
    data: dict
    min_N: int  # the smallest N that overlap space supports
    schedules: dict | None = None

    @property
    def tables(self):
        """The keyword arguments for `solve`."""
        schedule = {key: entry for key, (entry, _) in (self.schedules or {}).items()}
        return {"model": self.model, "data": self.data, "schedule": schedule}


CASES = {
    "variables": ModelCase(STATEFUL_MODEL, {}, 7),
    "variables, no decay": ModelCase(STATEFUL_MODEL | {"gamma": 0.0}, {}, 7),
    "d.J": ModelCase(MIXING_MODEL, {}, 7),
    "sphere": ModelCase(STATEFUL_MODEL | {"sphere": True}, {}, 7),
    "drift": ModelCase(STATEFUL_MODEL, DRIFT, 13),
    "clusters": ModelCase(STATEFUL_MODEL, CLUSTERS, 7),
    "means": ModelCase(STATEFUL_MODEL, CLUSTERS | MEANS, 7),
    "spikes": ModelCase(STATEFUL_MODEL, SPIKES, 7),
    "blocks": ModelCase(STATEFUL_MODEL, BLOCKS, 16),
    "a block without teachers": ModelCase(STATEFUL_MODEL, DRIFT | {"teacher_shares": [0, 1]}, 26),
    "schedules": ModelCase(STATEFUL_MODEL, {"variances": CLUSTERS["variances"]}, 13, SCHEDULES),
    "all features": ModelCase(MIXING_MODEL | {"sphere": True}, ALL_DATA_FEATURES, 30),
    "all but the sphere, in longer bags": ModelCase(MIXING_MODEL | {"L": 5}, ALL_DATA_FEATURES, 58),
}
