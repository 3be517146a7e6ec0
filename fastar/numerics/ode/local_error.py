"""The estimate of a step's local error, in tolerances."""

import math

from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.ode.integration import Integration
from fastar.numerics.ode.jacobian import solve_iteration_matrix
from fastar.numerics.ode.roundoff import compute_excess_distance
from fastar.numerics.ode.system import System


@routine
def estimate_local_error(system: System, run: Integration, end: float) -> float:
    """Return the error of a step to `end`, from `new_y` and the lower order's `reference`."""
    progress, work, max_damped_error = run.progress[0], run.work, run.options.max_damped_error
    is_implicit, dt = progress.is_stiff == 1, end - progress.t
    error = compute_excess_distance(run.roundoff, system, work, work.reference, dt, is_implicit)
    if error < math.inf and is_implicit and max_damped_error > 1:
        # Without this allowance, a spectrum of 50 blocks takes over five times as long.
        error = min(error, max(_estimate_damped_error(system, run), error / max_damped_error))
    if error < math.inf and not run.is_autonomous:
        error = max(error, _estimate_jump_error(system, run, end))
    return error


@inline
def _estimate_damped_error(system: System, run: Integration) -> float:
    """Return what the next implicit step will leave of the difference from `reference`."""
    work = run.work
    for i in range(len(work.y)):
        work.reference[i] -= work.new_y[i]
    solve_iteration_matrix(work.jacobian, work.reference)
    for i in range(len(work.y)):
        work.reference[i] += work.new_y[i]
    return system.compute_distance(work.new_y, work.reference)


@inline
def _estimate_jump_error(system: System, run: Integration, end: float) -> float:
    """Return the error from a jump of f in t before `end`, which an embedded pair can miss.

    The p-th forward difference of f across the step, at fixed y, is O(dt^p) for a smooth f, and
    at least the size of a jump. It amplifies roundoff by 2^p.
    """
    progress, work, p = run.progress[0], run.work, run.options.implicit_order
    difference, rates, weight, dt = work.scratch[0], work.scratch[1], 1.0, end - progress.t
    difference.fill(0.0)
    for node in range(1, p + 1):
        progress.evaluations += 1
        if not system.compute_rates(min(progress.t + dt * node / p, end), work.y, rates):
            return math.inf
        weight *= -(p + 1 - node) / node
        for i in range(len(rates)):
            difference[i] += weight * (rates[i] - work.slope[i])
    for i in range(len(difference)):
        difference[i] *= abs(difference[i]) > 2.0**p * run.roundoff.rhs[i]
    if progress.is_stiff:  # a fast mode forgets the jump
        solve_iteration_matrix(work.jacobian, difference)
    for i in range(len(difference)):
        work.reference[i] = work.y[i] + difference[i] * dt / p
    return system.compute_distance(work.y, work.reference)
