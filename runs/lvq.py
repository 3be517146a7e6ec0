"""Kohonen's LVQ1, in which student k is the prototype of cluster k."""

from fastar import Parameter, Rule


def find_nearest(x, p):
    """Return the index of the nearer prototype: distance² is Q_kk − 2 x_k plus a common term."""
    return 0 if 2 * x[0] - p.Q[0, 0] > 2 * x[1] - p.Q[1, 1] else 1


def step(x, y, p, f, d):
    """Move the nearer prototype towards a pattern of its own cluster, or away from another's."""
    for k in range(2):
        if k == find_nearest(x, p):
            f[k] = p.eta if k == p.cluster else -p.eta
            d.J[k, k] = -f[k]


def error(x, y, p):
    return 1.0 if find_nearest(x, p) != p.cluster else 0.0


lvq1 = Rule(step, error=error, parameters={"eta": Parameter(at_least=0)}, fixed={"K": 2, "L": 1})
