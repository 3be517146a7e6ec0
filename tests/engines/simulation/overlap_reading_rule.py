"""A rule with a bag and weight decay, whose steps depend on every entry of Q and R."""

from fastar import Parameter, Rule
from fastar.toolkit import overlap


def combine_overlaps(k, p):
    """Return a sum of Q and R with distinct weights, so that swapping two entries changes it."""
    total = 0.0
    for m in range(p.R.shape[1]):
        total += (m + 1) * p.R[k, m]
    for j in range(len(p.Q)):
        total -= (j + 2) * p.Q[k, j]
    return total / (1 + p.Q[k, k])


def step(x, y, p, f):
    for k in range(len(x)):
        f[k] = 0.3 * (y[k] - x[k]) + 0.1 * combine_overlaps(k, p) * y[-1] + 0.1 * p.normal[0]
    return y[0] - x[0]


def bag(x, y, mean, p, g):
    for k in range(len(x)):
        g[k] = 0.1 * mean * combine_overlaps(k, p) / (1 + p.alpha)


def error(x, y, p):
    return p.R[1, 2] - p.Q[0, 1]


def eps_g(J, B, p):
    return overlap(J[1], B[2]) - overlap(J[0], J[1])


_DECAY = {"parameters": {"gamma": Parameter()}, "decay": "gamma"}
OVERLAP_READING_MODEL = {
    "rule": Rule(step, bag=bag, error=error, eps_g=eps_g, normals=1, **_DECAY),
    "K": 2,
    "M": 3,
    "L": 4,
    "T": [[1, 0.3, 0.1], [0.3, 2, -0.2], [0.1, -0.2, 0.7]],
    "gamma": 0.5,
}
