"""Step-size control for an f that is a mean over random samples.

Such an f has a sampling error, and a small jump wherever one sample changes sides. Both enter the
estimate of the local error, and shorter steps hardly reduce them. So the tolerance grows with the
*noise* of a step: the distance, in tolerances, by which the sampling error alone moves the state.

- An explicit step aims at a small fraction of its noise, since each step draws new samples and
  more steps average more of them. It is accepted up to a much larger fraction: rejecting the steps
  that meet a jump would bias the others.
- An implicit step amplifies the jumps. Its fraction of the noise adapts, and is largest when the
  solution has *stalled* at a fixed point of the true f.

Unlike sampling errors, the errors of steps share a sign. Their sum is reported as `step_error`.
The constants are empirical. Each comment says what fails without it, on the models of
tests/engines/flow/test_calibration.py and tests/engines/flow/test_monte_carlo_edge_cases.py.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.ode.control.base import (
    SHORT_STEP,
    TrialStep,
    create_state,
    define_state,
    propose_step_size,
)
from fastar.numerics.ode.jacobian import solve_iteration_matrix
from fastar.numerics.ode.system import System
from fastar.numerics.ode.workspace import Workspace

# An explicit step aims at _BASE_TARGET + fraction × noise. The fraction rises as 1/h² once h is
# below _TYPICAL_STEP; if it stayed at its minimum, flows would take up to a fifth more evaluations.
_BASE_TARGET, _TYPICAL_STEP = 0.1, 0.05
_MIN_EXPLICIT_FRACTION, _MAX_EXPLICIT_FRACTION = 0.005, 0.15
# It is accepted up to 1 + this × noise. With 0, most flows run out of steps.
_ACCEPTED_FRACTION = 0.5
_MAX_GROWTH_LAG = 0.1  # in tolerances; see `_estimate_growth_lag`

# The limits of an implicit step's fraction of the noise, and the level above which it has stalled.
_MIN_IMPLICIT_FRACTION, _STALL_FRACTION, _MAX_IMPLICIT_FRACTION = 0.03, 0.1, 2.0
# The factors on that fraction. A smooth f passes at its second attempt, so two rejections in a row
# indicate jumps; without that rule, flows take up to half as many evaluations again.
_AFTER_REJECTION, _AFTER_TWO_REJECTIONS = 1.25, 8.0
# Without this decay, about 1 in 100 trapped flows stays stalled until it runs out of steps.
_AFTER_ACCEPTANCE = 0.97
# A step that moves this many times its noise has not stalled, and lowers the fraction quickly.
# Without that, a slow escape from a plateau is `undecided`.
_PROGRESS_RATIO, _AFTER_PROGRESS = 5.0, 0.7

# A stalled rate counts as 0 below a multiple of its sampling error, which rises from the first
# value by the second over so many short steps. Without them, few samples never come to rest.
_MIN_RATE_FLOOR, _RATE_FLOOR_RISE, _RATE_FLOOR_STEP_COUNT = 0.3, 3.0, 200

# A solution that slides along a true jump of f crosses it in every step. The tolerance then rises
# quadratically to the first value over so many short steps; without that, it runs out of steps.
_MAX_SLIDING_TOLERANCE, _SLIDING_STEP_COUNT = 20.0, 2000
_SLIDING_ERROR = 4.0  # the `step_error` of a slide, over that tolerance

# One draw of the sampling error may be small by chance, so the estimate is the largest recent one.
# It decays by the first factor in each step, and is at most the second times the latest draw.
_DECAY, _MAX_MEMORY_RATIO = 0.8, 4.0
# This fraction of an implicit step's error estimate is systematic, while `tolerance_factor` is
# below the limit. Above it the estimate is mostly noise, which the scatter of repeats shows.
_SYSTEMATIC_FRACTION, _SYSTEMATIC_LIMIT = 0.6, 3.0

_STATE = define_state(
    ("max_error", "f8"),  # up to which the present step is accepted
    ("implicit_fraction", "f8"),
    ("was_rejected", "i8"),  # the last implicit attempt
)


class SampledController(NamedTuple):
    """See `Controller`."""

    state: Any
    rate_error: Floats
    max_tolerance: float  # `tolerance_factor` never exceeds it

    @classmethod
    def create(cls, size: int, max_tolerance: float) -> Self:
        """Return a controller for `size` components, before its first step."""
        return cls(create_state(_STATE), np.zeros(size), max_tolerance)

    def update_tolerance(self, system: System, work: Workspace, step: TrialStep) -> None:
        if not step.error < math.inf:
            return
        state, noise = self.state[0], _estimate_noise(self.rate_error, system, work, step)
        count = state.short_step_count + (1 if step.h < SHORT_STEP else -2)
        state.short_step_count = min(max(count, 0), _SLIDING_STEP_COUNT)
        if step.is_implicit:
            distance = system.compute_distance(work.y, work.new_y) if noise else 0.0
            _set_implicit_tolerance(state, self.max_tolerance, step.error, noise, distance)
        else:
            _set_explicit_tolerance(state, self.max_tolerance, step.h, noise)

    def adapt_step_size(
        self, system: System, work: Workspace, step: TrialStep, is_at_rest: bool
    ) -> bool:
        state, lag = self.state[0], 0.0
        if step.error < math.inf and not step.is_implicit:
            lag = _estimate_growth_lag(system, work, step.h)
        scaled_error = max(step.error / state.tolerance_factor, lag / _MAX_GROWTH_LAG)
        state.h = propose_step_size(step.h, scaled_error, step.order)
        if not scaled_error <= state.max_error / state.tolerance_factor:
            return False
        if step.is_implicit and is_at_rest and state.is_stalled:
            _damp_overshoot(system, work, step.error)
        if not step.is_implicit:
            state.step_error += lag
        elif state.tolerance_factor < _SYSTEMATIC_LIMIT:
            state.step_error += _SYSTEMATIC_FRACTION * step.error
        # A fast mode would follow the noise of new samples, so a state at rest keeps its own.
        state.epoch += not (step.is_implicit and (is_at_rest or state.is_stalled))
        return True

    def get_rate_floor(self, index: int) -> float:
        rise = min(self.state[0].short_step_count / _RATE_FLOOR_STEP_COUNT, 1.0)
        return (_MIN_RATE_FLOOR + _RATE_FLOOR_RISE * rise) * self.rate_error[index]


@inline
def _estimate_noise(rate_error: Floats, system: System, work: Workspace, step: TrialStep) -> float:
    """Update `rate_error`, and return the noise of `step`; 0 if it would leave the domain."""
    moved = work.scratch[0]
    system.get_sampling_error(moved)
    for i in range(len(moved)):
        draw = abs(moved[i])
        rate_error[i] = min(max(draw, _DECAY * rate_error[i]), _MAX_MEMORY_RATIO * draw)
        moved[i] = step.dt * rate_error[i]
    if step.is_implicit:
        solve_iteration_matrix(work.jacobian, moved)
    for i in range(len(moved)):
        moved[i] += work.y[i]
    distance = system.compute_distance(work.y, moved)
    return distance if distance < math.inf else 0.0


@inline
def _set_explicit_tolerance(state: Any, max_tolerance: float, h: float, noise: float) -> None:
    """Set the error at which an explicit step of size `h` aims, and the largest that passes."""
    sliding = _MAX_SLIDING_TOLERANCE * (state.short_step_count / _SLIDING_STEP_COUNT) ** 2
    fraction = min(_MIN_EXPLICIT_FRACTION * max(_TYPICAL_STEP / h, 1) ** 2, _MAX_EXPLICIT_FRACTION)
    state.tolerance_factor = min(_BASE_TARGET + fraction * noise + sliding, max_tolerance)
    state.max_error = min(1 + _ACCEPTED_FRACTION * noise + sliding, max_tolerance)
    state.step_error = max(state.step_error, _SLIDING_ERROR * sliding)


@inline
def _set_implicit_tolerance(
    state: Any, max_tolerance: float, error: float, noise: float, distance: float
) -> None:
    """Set the tolerance of an implicit step that moved by `distance`, and adapt the next one's."""
    fraction = max(state.implicit_fraction, _MIN_IMPLICIT_FRACTION)
    state.tolerance_factor = state.max_error = min(1 + fraction * noise, max_tolerance)
    is_rejected = error > state.max_error
    if distance > _PROGRESS_RATIO * noise:
        fraction *= _AFTER_PROGRESS
    elif is_rejected:
        fraction *= _AFTER_TWO_REJECTIONS if state.was_rejected else _AFTER_REJECTION
    else:
        fraction *= _AFTER_ACCEPTANCE
    state.implicit_fraction = min(fraction, _MAX_IMPLICIT_FRACTION)
    state.was_rejected, state.is_stalled = is_rejected, state.implicit_fraction > _STALL_FRACTION


@routine
def _damp_overshoot(system: System, work: Workspace, error: float) -> None:
    """Undo the extrapolation of a second-order step that moved by less than twice its `error`.

    With a poor Jacobian it overshoots the fixed point, while the mean of one whole Euler step and
    two half steps converges. Without this, some trapped flows take twice as many steps.
    """
    extrapolated, halves = work.table[0], work.table[1]
    if system.compute_distance(work.y, work.new_y) < 2 * error:
        for i in range(len(halves)):
            work.new_y[i] = halves[i] + (halves[i] - extrapolated[i]) / 2


@routine
def _estimate_growth_lag(system: System, work: Workspace, h: float) -> float:
    """Return how far an explicit step lags behind exponential growth, in tolerances.

    If the speed grows by the factor e^z within the step, the lag is about z⁵/1000 of the distance
    moved. Fehlberg's estimate cannot be relied on for it, since that passes through 0 at z = 8/3.
    """
    first = _compute_speed(system, work, h, work.stages[0])
    last = _compute_speed(system, work, h, work.stages[-1])
    if not 0 < first < last < math.inf:
        return 0.0
    z = min(math.log(last / first), 3.0)
    return system.compute_distance(work.new_y, work.y) * z**5 / 1000


@routine
def _compute_speed(system: System, work: Workspace, h: float, slope: Floats) -> float:
    """Return the distance that `slope` covers in a thousandth of the step `h`."""
    moved = work.scratch[0]
    for i in range(len(moved)):
        moved[i] = work.y[i] + 1e-3 * h * slope[i]
    return system.compute_distance(work.y, moved)
