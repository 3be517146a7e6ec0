"""A perceptron whose learning rate follows its errors (Barkai, Seung and Sompolinsky 1995)."""

from fastar import Parameter, Rule, Variable
from fastar.toolkit import sgn


def error(x, y, p):
    return 1.0 if sgn(x[0]) != sgn(y[0]) else 0.0


def step(x, y, p, f, d):
    rate, is_wrong = p.rate[0], error(x, y, p)
    f[0] = rate * is_wrong * sgn(y[0])
    d.rate[0] = p.speed * rate * (p.gain * is_wrong - rate)


adaptive = Rule(
    step,
    error=error,
    parameters={"speed": Parameter(1.0, at_least=0), "gain": Parameter(2.0, at_least=0)},
    variables={"rate": Variable(0.5)},
    fixed={"K": 1, "M": 1, "L": 1},
    signs=True,
)
