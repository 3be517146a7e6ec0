"""Oja's and Sanger's rules, which find principal components. The teachers are the spikes."""

from fastar import Exact, Parameter, Rule
from fastar.toolkit import overlap


def error(x, y, p):
    """Return 1 − cos² of the angle between student k and teacher k, averaged over k."""
    total = 0.0
    for k in range(len(x)):
        total += p.R[k, k] ** 2 / (p.Q[k, k] * p.T[k, k])
    return 1 - total / len(x)


def hebb_step(x, y, p, f):
    for k in range(len(x)):
        f[k] = p.eta * x[k]


def hebb_averages(J, B, p, response, diffusion):
    for k in range(len(J)):
        response[k, k] = p.eta
        for j in range(len(J)):
            diffusion[k, j] = p.eta**2 * overlap(J[k], J[j])


def sanger_step(x, y, p, f, d):
    """Take the Hebbian step, minus its projection on this student and the earlier ones."""
    hebb_step(x, y, p, f)
    for k in range(len(x)):
        for j in range(k + 1):
            d.J[k, j] = -p.eta * x[k] * x[j]


def sanger_averages(J, B, p, response, diffusion, d):
    hebb_averages(J, B, p, response, diffusion)
    for k in range(len(J)):
        for j in range(k + 1):
            d.J[k, j] = -p.eta * overlap(J[k], J[j])


common_options = {"error": error, "parameters": {"eta": Parameter(at_least=0)}, "fixed": {"L": 1}}

oja = Rule(hebb_step, exact=Exact(hebb_averages), **common_options)  # with `sphere = true`
sanger = Rule(sanger_step, exact=Exact(sanger_averages), **common_options)
