"""Four classic rules for one student and one teacher: Hebb, perceptron, AdaTron and the optimal."""

import math

from fastar import Exact, Parameter, Rule
from fastar.toolkit import angle, length, normal_cdf, normal_pdf, sgn


def error(x, y, p):
    return 1.0 if sgn(x[0]) != sgn(y[0]) else 0.0


def eps_g(J, B, p):
    return angle(J[0], B[0]) / math.pi


def hebb_step(x, y, p, f):
    f[0] = p.eta * sgn(y[0])


def hebb_averages(J, B, p, response, diffusion):
    response[0, 1] = p.eta * math.sqrt(2 / math.pi) / length(B[0])
    diffusion[0, 0] = p.eta**2


def perceptron_step(x, y, p, f):
    if error(x, y, p):
        f[0] = p.eta * sgn(y[0])


def adatron_step(x, y, p, f):
    if error(x, y, p):
        f[0] = -p.eta * x[0]


def optimal_step(x, y, p, f):
    """Take Kinouchi and Caticha's (1992) step. It divides by R, so R must start above 0."""
    noise_scale = math.sqrt(p.Q[0, 0] * (p.Q[0, 0] * p.T[0, 0] / p.R[0, 0] ** 2 - 1))
    margin = max(x[0] * sgn(y[0]) / noise_scale, -30.0)
    f[0] = sgn(y[0]) * noise_scale * normal_pdf(margin) / normal_cdf(margin)


common_options = {"error": error, "eps_g": eps_g, "fixed": {"K": 1, "M": 1, "L": 1}}
rate_parameter = {"eta": Parameter(1.0, above=0)}

hebb = Rule(
    hebb_step, parameters=rate_parameter, exact=Exact(hebb_averages, resolution=0), **common_options
)
perceptron = Rule(perceptron_step, parameters=rate_parameter, **common_options)
adatron = Rule(adatron_step, parameters=rate_parameter, **common_options)
optimal = Rule(optimal_step, **common_options)
