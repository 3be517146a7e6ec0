"""A running estimate of rounding error, in f and in the state.

Where the terms of f nearly cancel, f has lost most of its digits, and no step size restores them.
The method is that of stochastic arithmetic (Vignes, Mathematics and Computers in Simulation 35,
1993): the spread of differently rounded evaluations estimates their rounding error.

1. **In f.** Multiply y by 1 + k ε, for the machine epsilon ε and k = 2 to 6 in turn, and evaluate
   f again. The true f hardly changes, but every operation rounds anew, so r = |Δf| is a sample of
   its rounding error. Two roundings can agree by chance, so t × r is at least half its last
   value; the factor t lets r fall with the rates of a power law.
2. **In y, explicit steps.** No mode is known to be damped, so r may add up over the whole time:
   e = `_EXPLICIT_GAIN` × t × r.
3. **In y, implicit steps.** The error obeys the linearised equation, with r as its source. Each
   substep h gives e ← (I − h J)⁻¹ (e + `IMPLICIT_GAIN` × h × r), so a stable mode forgets it.

The system turns e into a bound on the error of its result. The solver also subtracts from each
local error estimate what r can explain, since a shorter step would not reduce that part.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.ode.jacobian import Jacobian, solve_iteration_matrix
from fastar.numerics.ode.system import System
from fastar.numerics.ode.workspace import Workspace

EPSILON = 2.0**-52
# The rounding error of a step over dt × r. One sample r can be a third of the typical error, and
# the extrapolation of an implicit step amplifies that tenfold.
_EXPLICIT_GAIN, IMPLICIT_GAIN = 3.0, 30.0
# No step is excused more than this relative error, so that a bound grows before it is too late.
_MAX_EXCUSED_ERROR = 1e-4
# Explicit steps measure r again after so many attempts, which costs under 3% of their evaluations,
# or once t has grown by this factor. Implicit steps, which cost far more, always do.
_MEASUREMENT_INTERVAL, _MEASUREMENT_TIME_RATIO = 8, 3.0

_SCHEDULE = np.dtype((np.record, [("measured_at", "f8"), ("due_attempt", "i8")]))


class Roundoff(NamedTuple):
    rhs: Floats  # r, for each component of f
    state: Floats  # e, for each component of y
    schedule: Any  # one record: the t of the last measurement, and the attempt of the next

    @classmethod
    def create(cls, size: int) -> Self:
        """Return zeros for `size` components, with a measurement due."""
        return cls(np.zeros(size), np.zeros(size), np.zeros(1, _SCHEDULE))


@inline
def is_measurement_due(roundoff: Roundoff, t: float, attempt: int) -> bool:
    """Return whether explicit steps must measure r before this `attempt`, which starts at `t`."""
    schedule = roundoff.schedule[0]
    return attempt >= schedule.due_attempt or t > _MEASUREMENT_TIME_RATIO * schedule.measured_at


@inline
def measure_rhs_roundoff(
    roundoff: Roundoff, system: System, work: Workspace, t: float, attempt: int, is_sampled: bool
) -> None:
    """Update r at `work.y`, with one evaluation of f.

    The roundings of a sampled f never agree, but one sample may change sides, which must be
    forgotten: AdaTron would otherwise end as unresolved.
    """
    moved, rates, schedule = work.scratch[0], work.scratch[1], roundoff.schedule[0]
    memory = 0.0 if is_sampled else 0.5 * schedule.measured_at / t if t > 0 else 0.5
    for i in range(len(moved)):
        moved[i] = work.y[i] * (1 + EPSILON * (2 + attempt % 5))
    if system.compute_rates(t, moved, rates):
        for i in range(len(moved)):
            roundoff.rhs[i] = max(abs(rates[i] - work.slope[i]), memory * roundoff.rhs[i])
    schedule.measured_at, schedule.due_attempt = t, attempt + _MEASUREMENT_INTERVAL


@inline
def include_state_precision(roundoff: Roundoff, jacobian: Jacobian, y: Floats) -> None:
    """Raise r to at least ε |J| |y|, which the last digit of each component of `y` causes."""
    for i in range(len(y)):
        total = 0.0
        for j in range(len(y)):
            total += abs(jacobian.matrix[i, j] * (y[j] / jacobian.increments[j]))
        roundoff.rhs[i] = max(roundoff.rhs[i], EPSILON * total * abs(jacobian.increments[i]))


@inline
def accumulate_roundoff(roundoff: Roundoff, t: float) -> None:
    """Set e for explicit steps up to `t`."""
    for i in range(len(roundoff.state)):
        roundoff.state[i] = _EXPLICIT_GAIN * t * roundoff.rhs[i]


@inline
def propagate_roundoff(
    roundoff: Roundoff, jacobian: Jacobian, dt: float, substep_count: int
) -> None:
    """Advance e through an implicit step of length `dt`."""
    for _ in range(substep_count):
        for i in range(len(roundoff.state)):
            roundoff.state[i] += IMPLICIT_GAIN * dt / substep_count * roundoff.rhs[i]
        solve_iteration_matrix(jacobian, roundoff.state)


@routine
def compute_excess_distance(
    roundoff: Roundoff, system: System, work: Workspace, other: Floats, dt: float, is_implicit: bool
) -> float:
    """Return the distance from `work.new_y` to `other`, less what r explains in a step of `dt`.

    `work.reference` is left as `other`, moved towards `work.new_y` by that amount.
    """
    excused, gain = work.scratch[0], IMPLICIT_GAIN if is_implicit else 1.0
    for i in range(len(excused)):
        excused[i] = gain * dt * roundoff.rhs[i]
    if is_implicit:
        solve_iteration_matrix(work.jacobian, excused)
    for i, value in enumerate(work.new_y):
        shift = min(abs(excused[i]), _MAX_EXCUSED_ERROR * max(abs(value), 1.0))
        work.reference[i] = min(max(value, other[i] - shift), other[i] + shift)
    return system.compute_distance(work.new_y, work.reference)
