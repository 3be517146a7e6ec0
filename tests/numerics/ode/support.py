"""A `System` for any Python function. The solver also runs uncompiled."""

import math
from typing import NamedTuple

import numpy as np

from fastar.numerics.ode.integration import Integration, SolverOptions
from fastar.numerics.ode.solver import advance
from fastar.numerics.ode.system import UNCHANGED

OPTIONS = SolverOptions(
    implicit_order=6, difference_distance=10.0, max_attempts=10**4, is_sampled=False
)


class Equation(NamedTuple):
    f: object
    tolerance: float = 1e-8  # absolute
    is_guarded: bool = False  # whether negative states lie outside the domain
    sampling_error: float = 0.0

    def begin_step(self, epoch, is_stiff, is_stalled, t, y):
        return UNCHANGED, 1.0

    def compute_rates(self, t, y, out):
        out[:] = self.f(t, y)
        return not (self.is_guarded and y.min() < 0)

    compute_first_rates = compute_rates

    def get_sampling_error(self, out):
        out.fill(self.sampling_error)

    def move_inward(self, y, out):
        for i in range(len(y)):
            out[i] = y[i]

    def is_at_boundary(self):
        return False

    def compute_error_bound(self, t, y, state_roundoff, step_error):
        return abs(state_roundoff[0]) if step_error < 1e4 else math.inf

    def compute_distance(self, y, other):
        is_outside = self.is_guarded and min(y.min(), other.min()) < 0
        return math.inf if is_outside else abs(y - other).max() / self.tolerance


def integrate(equation, y, times, is_autonomous=False):
    """Return the finished integration."""
    run = Integration.create(np.array(y, float), np.array(times, float), is_autonomous, OPTIONS)
    with np.errstate(all="ignore"):
        advance(equation, run, 100_000)
    return run
