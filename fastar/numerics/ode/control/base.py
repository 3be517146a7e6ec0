"""The interface of a step-size controller, and the formula that all controllers share."""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import compile_methods, routine
from fastar.numerics.ode.system import System
from fastar.numerics.ode.workspace import Workspace

# The safety factor, and the limits of one change of the step size, are within the ranges that
# Hairer, Nørsett and Wanner recommend (Solving Ordinary Differential Equations I, section II.4).
_SAFETY, _MIN_FACTOR, MAX_FACTOR = 0.85, 0.2, 4.0
_GUARD_DIVISOR = 3.0  # of a step that left the domain, and so has no error estimate
_FIRST_STEP = 1e-2
# A decade of t takes over 1,000 steps of this size, where a smooth solution needs under 100.
SHORT_STEP = 2e-3

_COMMON_FIELDS = [
    ("h", "f8"),  # the size of the next step
    ("tolerance_factor", "f8"),  # the error at which a step aims, in tolerances
    ("step_error", "f8"),  # the global error that the steps have added, in tolerances
    ("epoch", "i8"),  # a sampled f draws new samples when this changes
    ("is_stalled", "i8"),  # whether the jumps of a sampled f limit the implicit steps
    ("short_step_count", "i8"),  # recent steps below `SHORT_STEP`, less the longer ones
]


class TrialStep(NamedTuple):
    """An attempted step. Its vectors are in the `Workspace`."""

    h: float  # its size in τ
    dt: float  # and in t
    error: float  # the estimate of its local error, in tolerances; inf if it left the domain
    order: int  # of that estimate in h
    is_implicit: bool


class Controller(Protocol):
    """A named tuple with these members, which compiled code may then use."""

    @property
    def state(self) -> Any:
        """One record from `create_state`. The solver reads its common fields."""

    @property
    def rate_error(self) -> Floats:
        """The recent sampling error of each component of f."""

    def update_tolerance(self, system: System, work: Workspace, step: TrialStep) -> None:
        """Set `tolerance_factor` for `step`."""

    def adapt_step_size(
        self, system: System, work: Workspace, step: TrialStep, is_at_rest: bool
    ) -> bool:
        """Set `h` for the next attempt, and return whether `step` is accepted.

        `is_at_rest` says whether it moved the state by less than `tolerance_factor`.
        """

    def get_rate_floor(self, index: int) -> float:
        """Return the size below which this component of a stalled f counts as 0."""


compile_methods(
    update_tolerance=lambda self, system, work, step: self.instance_class.update_tolerance,
    adapt_step_size=lambda self, system, work, step, is_at_rest: (
        self.instance_class.adapt_step_size
    ),
    get_rate_floor=lambda self, index: self.instance_class.get_rate_floor,
)


def define_state(*fields: tuple[str, str]) -> np.dtype[Any]:
    """Return the record type with the common fields and a controller's own `fields`."""
    return np.dtype((np.record, [*_COMMON_FIELDS, *fields]))


def create_state(record_type: np.dtype[Any]) -> Any:
    """Return one record of a type from `define_state`, as it is before the first step."""
    state = np.zeros(1, record_type)
    state["h"], state["tolerance_factor"] = _FIRST_STEP, 1.0
    return state


@routine
def propose_step_size(h: float, scaled_error: float, order: int) -> float:
    """Return the step size for which an error of `scaled_error` at `h` would be just below 1."""
    if not scaled_error < math.inf:
        return h / _GUARD_DIVISOR
    return h * min(max(_SAFETY * (scaled_error + 1e-30) ** (-1 / order), _MIN_FACTOR), MAX_FACTOR)
