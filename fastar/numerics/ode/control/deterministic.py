"""Step-size control for an f that is exact up to roundoff.

A step is accepted if its local error is within the tolerance. If many steps in a row are short
although the state hardly moves, an error of f or of its Jacobian limits them, which shorter steps
do not reduce. The tolerance is then relaxed, and `step_error` reports the cost.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from fastar.numerics.arrays import Floats
from fastar.numerics.ode.control.base import (
    SHORT_STEP,
    TrialStep,
    create_state,
    define_state,
    propose_step_size,
)
from fastar.numerics.ode.system import System
from fastar.numerics.ode.workspace import Workspace

# The tolerance grows tenfold after this many stalled steps. Without that, about 1 in 300 random
# models with extreme scales takes over 30 times as long.
_STALLED_STEP_LIMIT, _RELAXATION = 200, 10.0
# A step whose error is below this fraction of the tolerance is short for another reason.
_MIN_LIMITING_ERROR = 0.01
_ACCUMULATING_STEP_COUNT = 100  # whose excess errors are taken to add up

_STATE = define_state()


class DeterministicController(NamedTuple):
    """See `Controller`."""

    state: Any
    rate_error: Floats  # empty
    stall_distance: float  # a short step that moves the state by fewer tolerances has stalled

    @classmethod
    def create(cls, stall_distance: float) -> Self:
        """Return a controller before its first step."""
        return cls(create_state(_STATE), np.zeros(0), stall_distance)

    def update_tolerance(self, system: System, work: Workspace, step: TrialStep) -> None:
        state = self.state[0]
        has_stalled = (
            step.h < SHORT_STEP and step.error > _MIN_LIMITING_ERROR * state.tolerance_factor
        )
        if has_stalled and step.error < math.inf:
            has_stalled = system.compute_distance(work.y, work.new_y) < self.stall_distance
        state.short_step_count = max(state.short_step_count + (1 if has_stalled else -1), 0)
        if state.short_step_count == _STALLED_STEP_LIMIT:
            state.short_step_count = 0
            state.tolerance_factor *= _RELAXATION
            state.step_error = _ACCUMULATING_STEP_COUNT * (state.tolerance_factor - 1)

    def adapt_step_size(
        self, system: System, work: Workspace, step: TrialStep, is_at_rest: bool
    ) -> bool:
        state = self.state[0]
        scaled_error = step.error / state.tolerance_factor
        state.h = propose_step_size(step.h, scaled_error, step.order)
        return scaled_error <= 1

    def get_rate_floor(self, index: int) -> float:
        return 0.0
