"""Two tasks that share a first layer and have a head each (Lee, Goldt and Saxe 2021)."""

import math

from fastar import Parameter, Rule, Variable
from fastar.toolkit import erf, normal_pdf


def g(h):
    return erf(h / math.sqrt(2))


def compute_residual(x, label, head):
    prediction = 0.0
    for k in range(len(x)):
        prediction += head[k] * g(x[k])
    return label - prediction


def set_gradient_step(x, label, head, eta, f, d_head):
    scaled_residual = eta * compute_residual(x, label, head)
    for k in range(len(x)):
        f[k] = scaled_residual * head[k] * 2 * normal_pdf(x[k])
        d_head[k] = scaled_residual * g(x[k])


def step(x, y, p, f, d):
    if p.task == 0:
        set_gradient_step(x, g(y[0]), p.first_head, p.eta, f, d.first_head)
    else:
        set_gradient_step(x, g(y[1]), p.second_head, p.eta, f, d.second_head)


def first_error(x, y, p):
    return compute_residual(x, g(y[0]), p.first_head) ** 2 / 2


def second_error(x, y, p):
    return compute_residual(x, g(y[1]), p.second_head) ** 2 / 2


two_tasks = Rule(
    step,
    error=first_error,
    observables={"second_error": second_error},
    parameters={"eta": Parameter(1.0, at_least=0), "task": Parameter(choices=("first", "second"))},
    variables={"first_head": Variable(0.1, size="K"), "second_head": Variable(0.1, size="K")},
    fixed={"M": 2, "L": 1},
)
