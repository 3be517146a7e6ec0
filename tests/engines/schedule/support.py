"""Schedules for the tests, each paired with the equivalent function of α."""

import math
from itertools import pairwise

import numpy as np
from scipy.integrate import quad

LINEAR_UNIT = {"rule": "sgd", "activation": "linear"}

RATE_SCHEDULES = {
    "steps": (
        {"at": [0, 1, 2.5], "values": [0.2, 1.5, 0.1]},
        lambda alpha: 0.2 if alpha < 1 else 1.5 if alpha < 2.5 else 0.1,
    ),
    "linear": (
        {"at": [0, 1, 2.5], "values": [0.2, 1.5, 0.3], "shape": "linear"},
        lambda alpha: np.interp(alpha, [0, 1, 2.5], [0.2, 1.5, 0.3]),
    ),
    "log": (
        {"at": [0, 1, 7], "values": [1, 0.5, 0.125], "shape": "log"},
        lambda alpha: 1 / (1 + min(alpha, 7)),
    ),
    "periodic steps": (
        {"at": [0, 0.5], "values": [0.1, 1], "period": 1.5},
        lambda alpha: 0.1 if alpha % 1.5 < 0.5 else 1.0,
    ),
    "sawtooth": (
        {"at": [0, 2], "values": [0.1, 1.1], "shape": "linear", "period": 2},
        lambda alpha: 0.1 + alpha % 2 / 2,
    ),
    "periodic log": (
        {"at": [0, 1], "values": [1, 0.25], "shape": "log", "period": 1.5},
        lambda alpha: 1 / (1 + min(alpha % 1.5, 1)) ** 2,
    ),
}


def make_step_schedule(*values, at=None, **options):
    """Return a schedule with `values` at the breakpoints `at`, by default 0, 1, 2, …."""
    return {"at": at or list(range(len(values))), "values": list(values), **options}


def make_ramp_schedule(*values, **options):
    """Return a schedule like `make_step_schedule`, interpolated linearly."""
    return make_step_schedule(*values, shape="linear", **options)


def integrate_piecewise(function, end):
    """Return the integral of `function` over [0, `end`], with breakpoints at multiples of 0.5."""
    ends = [*np.arange(0, end, 0.5), end]
    return sum(quad(function, a, b, epsabs=1e-13)[0] for a, b in pairwise(ends))


def compute_linear_unit_error(eta, alpha):
    """Return ε_g at `alpha` of one linear unit from Q = 1 and R = 0: dε/dα = (η² − 2η) ε."""
    return math.exp(integrate_piecewise(lambda t: eta(t) ** 2 - 2 * eta(t), alpha))
