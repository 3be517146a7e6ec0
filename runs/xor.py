"""Two ReLU layers that learn the label of a cluster: +1 for the first two, and else −1."""

from fastar import Parameter, Rule, Variable
from fastar.toolkit import sgn


def get_label(p):
    return 1.0 if p.cluster < 2 else -1.0


def compute_output(x, p):
    total = 0.0
    for k in range(len(x)):
        total += p.v[k] * max(x[k], 0.0)
    return total


def step(x, y, p, f, d):
    scaled_residual = p.eta * (get_label(p) - compute_output(x, p))
    for k in range(len(x)):
        if x[k] > 0:
            f[k], d.v[k] = scaled_residual * p.v[k], scaled_residual * x[k]


def error(x, y, p):
    return 1.0 if sgn(compute_output(x, p)) != get_label(p) else 0.0


xor = Rule(
    step,
    error=error,
    parameters={"eta": Parameter(at_least=0), "weight_decay": Parameter(0.0, at_least=0)},
    variables={"v": Variable(1.0, size="K")},
    fixed={"L": 1},
    decay="weight_decay",
)
