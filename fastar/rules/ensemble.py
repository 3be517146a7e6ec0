"""A perceptron with a margin that learns from an ensemble of teachers (Hara and Miyoshi 2012)."""

import math

from fastar.numerics.arrays import Floats
from fastar.rules.contract import Exact, Parameter, Parameters, Rule
from fastar.toolkit import angle, length, normal_cdf, normal_pdf, owens_t, sgn

MARGINS = ("field", "normalized")
FIELD, NORMALIZED = range(2)


def step(x: Floats, y: Floats, p: Parameters, f: Floats) -> None:
    """Take a Hebbian step unless the student's output is correct by more than the margin."""
    margin = p.kappa * math.sqrt(p.Q[0, 0]) if p.margin == NORMALIZED else p.kappa
    if not x[0] * sgn(y[0]) > margin:
        f[0] = p.eta * sgn(y[0])


def error(x: Floats, y: Floats, p: Parameters) -> float:
    return 1.0 if sgn(x[0]) != sgn(y[0]) else 0.0


def eps_g(J: Floats, B: Floats, p: Parameters) -> float:
    return angle(J[0], B[0]) / math.pi


def averages(J: Floats, B: Floats, p: Parameters, response: Floats, diffusion: Floats) -> None:
    """Set `response` and `diffusion` in closed form. docs/exact-flow.md derives them."""
    norm, theta = length(J[0]), max(angle(J[0], B[0]), 1e-100)
    cos, sin = math.cos(theta), math.sin(theta)
    h = p.kappa if p.margin == NORMALIZED else p.kappa / norm
    response[0, 0] = -2 * p.eta * normal_pdf(h) * normal_cdf(cos * h / sin) / norm
    response[0, 1] = p.eta * math.sqrt(2 / math.pi) * normal_cdf(h / sin)
    if cos < sin:
        step_probability = normal_cdf(h) - 2 * owens_t(h, cos / sin)
    else:  # the same by Owen's reflection formula, which has no cancellation as θ → 0
        reflected_h = cos * h / sin
        step_probability = normal_cdf(reflected_h) * math.erf(h / math.sqrt(2)) + 2 * owens_t(
            reflected_h, sin / cos
        )
    diffusion[0, 0] = p.eta**2 * step_probability


ensemble = Rule(
    step,
    error=error,
    eps_g=eps_g,
    teachers="ensemble",
    fixed={"L": 1},
    parameters={
        "eta": Parameter(at_least=0),
        "kappa": Parameter(0.0, at_least=0, infinite=True),
        "margin": Parameter("field", choices=MARGINS),
    },
    exact=Exact(averages, resolution=0),
)
