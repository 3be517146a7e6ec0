"""AR learning in a perceptron whose reward is noisy, or discounted by a pattern's position."""

import math

from fastar import Parameter, Rule
from fastar.toolkit import angle, sgn


def error(x, y, p):
    return 1.0 if sgn(x[0]) != sgn(y[0]) else 0.0


def eps_g(J, B, p):
    return angle(J[0], B[0]) / math.pi


def associate(x, y, p, f):
    f[0] = p.lam * sgn(x[0])
    return sgn(y[0]) - sgn(x[0])


def associate_with_noise(x, y, p, f):
    """Also return a normal number from the first pattern only, so `mean[1]` is one per bag."""
    return associate(x, y, p, f), p.L * p.normal[0] if p.position == 0 else 0.0


def unlearn_noisy(x, y, mean, p, g):
    g[0] = -((mean[0] / 2) ** 2 + p.noise * mean[1]) * sgn(x[0])


def unlearn_discounted(x, y, mean, p, g):
    """Scale the reward by `discount` for each later pattern in the bag."""
    age = p.L - 1 - p.position
    g[0] = -(p.discount**age) * (mean / 2) ** 2 * sgn(x[0])


common_options = {"error": error, "eps_g": eps_g, "fixed": {"K": 1, "M": 1}}
lam = {"lam": Parameter(at_least=0)}

noisy = Rule(
    associate_with_noise,
    bag=unlearn_noisy,
    parameters=lam | {"noise": Parameter(at_least=0)},
    normals=1,
    **common_options,
)
discounted = Rule(
    associate,
    bag=unlearn_discounted,
    parameters=lam | {"discount": Parameter(at_least=0, at_most=1)},
    **common_options,
)
