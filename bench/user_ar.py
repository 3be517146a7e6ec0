"""The rule `ar` for K = M = 2, as a user would write it."""

import math

from fastar import KnownTerm, Parameter, Rule
from fastar.rules.ar import ar
from fastar.toolkit import length, sgn


def add_hebb_step(x, y, p, f):
    for k in range(len(x)):
        f[k] = p.lam * sgn(x[k])


def step(x, y, p, f):
    add_hebb_step(x, y, p, f)
    t, s = sgn(y[0]) + sgn(y[1]), sgn(x[0]) + sgn(x[1])
    return p.teacher_scale * t - p.student_scale * s


def bag(x, y, mean, p, g):
    for k in range(len(x)):
        g[k] = -((mean / 2) ** 2) * sgn(x[k])


def compute_response(J, B, p, out):
    for k in range(len(J)):
        out[k, k] = p.lam * math.sqrt(2 / math.pi) / length(J[k])


scale = Parameter(2**-0.5)
user_ar = Rule(
    step,
    bag=bag,
    error=ar.error,
    eps_g=ar.eps_g,
    symmetric=True,
    known=KnownTerm(add_hebb_step, compute_response),
    parameters={"lam": Parameter(), "student_scale": scale, "teacher_scale": scale},
)
