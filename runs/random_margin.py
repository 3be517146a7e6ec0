"""Ensemble-teacher learning with a new random margin at every step, as Hara and Miyoshi propose."""

from fastar import Parameter, Rule
from fastar.rules.ensemble import ensemble
from fastar.toolkit import sgn


def step(x, y, p, f):
    if x[0] * sgn(y[0]) <= p.largest_margin * p.uniform[0]:
        f[0] = p.eta * sgn(y[0])


random_margin = Rule(
    step,
    error=ensemble.error,
    eps_g=ensemble.eps_g,
    teachers="ensemble",
    fixed={"L": 1},
    uniforms=1,
    parameters={"eta": Parameter(0.1, above=0), "largest_margin": Parameter(1.0, at_least=0)},
)
