"""The options of an integration, and its state."""

from typing import Any, NamedTuple, Self

import numpy as np

from fastar.numerics.arrays import Floats, Integers
from fastar.numerics.jit.compilation import inline
from fastar.numerics.ode.control.base import Controller
from fastar.numerics.ode.control.deterministic import DeterministicController
from fastar.numerics.ode.control.sampled import SampledController
from fastar.numerics.ode.equalities import UNCONSTRAINED
from fastar.numerics.ode.roundoff import Roundoff
from fastar.numerics.ode.workspace import Workspace

# The outcomes: it can continue; it waits for `cross_breakpoint`; all outputs are written; the
# system returned HALT; the step size or the number of attempts has reached its limit; the system's
# error bound is infinite.
RUNNING, AT_BREAKPOINT, FINISHED, HALTED, STEP_FAILURE, UNBOUNDED_ERROR = range(6)
COUNTS = ("steps", "implicit_steps", "rejected", "guarded", "evaluations")

# In units of `difference_distance`: a healthy step moves the state further than the first, and the
# Jacobian says nothing about distances beyond the second.
_STALL_DISTANCE, _MAX_SAMPLED_TOLERANCE = 100.0, 1.7

_PROGRESS_FIELDS = [
    ("t", "f8"),
    ("breakpoint", "f8"),  # no step passes this time
    ("error_bound", "f8"),  # the latest from `System.compute_error_bound`
    ("max_attempts", "i8"),
    ("outcome", "i8"),
    ("output_count", "i8"),  # written so far
    ("has_slope", "i8"),  # whether the workspace's slope belongs to its y
    ("is_at_rest", "i8"),  # whether the last implicit step moved y by less than the tolerance
    ("is_stiff", "i8"),
    ("switch_votes", "i8"),  # for changing `is_stiff`
    ("jacobian_uses_left", "i8"),
    ("spectral_radius", "f8"),  # of that Jacobian
    *((name, "i8") for name in COUNTS),
]
_PROGRESS_RECORD, _PROGRESS = np.dtype((np.record, _PROGRESS_FIELDS)), np.dtype(_PROGRESS_FIELDS)


class SolverOptions(NamedTuple):
    implicit_order: int
    difference_distance: float  # finite differences move the state by this many tolerances
    max_attempts: int  # at a step, in all; each output allows two more
    is_sampled: bool  # whether f is a mean over random samples
    max_damped_error: float = 1.0  # in tolerances, for an error that the next step will damp


class Outputs(NamedTuple):
    """What is recorded at each of `times`, as far as `output_count`."""

    times: Floats
    y: Floats
    error_bound: Floats
    step_error: Floats  # see `Controller.state`


class Integration(NamedTuple):
    """A solution from t = 0. It can be stopped, saved and resumed between any two steps."""

    progress: Any  # one record
    options: SolverOptions
    is_autonomous: bool  # up to the next breakpoint
    controller: Controller
    work: Workspace
    roundoff: Roundoff
    equalities: Integers
    outputs: Outputs
    step_times: Floats  # the t at which each step began, up to its capacity; not saved

    @classmethod
    def create(
        cls,
        y: Floats,
        times: Floats,
        is_autonomous: bool,
        options: SolverOptions,
        step_time_capacity: int = 0,
    ) -> Self:
        """Return an integration from `y` with outputs at `times`, which ascend from 0 or later."""
        size, progress = len(y), np.zeros(1, _PROGRESS_RECORD)
        progress["breakpoint"] = times[-1]
        progress["max_attempts"] = options.max_attempts + 2 * len(times)
        distance = options.difference_distance
        states, bounds = np.full((len(times), size), np.nan), np.full(len(times), np.nan)
        return cls(
            progress=progress,
            options=options,
            is_autonomous=is_autonomous,
            controller=SampledController.create(size, _MAX_SAMPLED_TOLERANCE * distance)
            if options.is_sampled
            else DeterministicController.create(_STALL_DISTANCE * distance),
            work=Workspace.create(y, options.implicit_order),
            roundoff=Roundoff.create(size),
            equalities=np.full(size, UNCONSTRAINED, np.int64),
            outputs=Outputs(times, states, bounds, np.zeros(len(times))),
            step_times=np.empty(step_time_capacity),
        )

    def get_progress(self) -> Any:
        """Return a view of `progress` for Python, which reads a plain record far faster."""
        return self.progress.view(_PROGRESS, np.ndarray)[0]

    def get_state_views(self) -> dict[str, Any]:
        """Return views of all that the next step depends on. Assign to them to restore it."""
        views = {
            "progress": self.progress.view(np.int64),
            "y": self.work.y,
            "slope": self.work.slope,
            "increments": self.work.jacobian.increments,
            "controller": self.controller.state.view(np.int64),
            "rate_error": self.controller.rate_error,
            "rhs_roundoff": self.roundoff.rhs,
            "state_roundoff": self.roundoff.state,
            "roundoff_schedule": self.roundoff.schedule.view(np.int64),
            "equalities": self.equalities,
        }
        if count_jacobian_uses(self) > 1:
            views["jacobian"] = self.work.jacobian.matrix
        return views

    def get_output_views(self) -> dict[str, Any]:
        """Return views of the outputs, which a checkpoint holds beside the state."""
        _, y, error_bound, step_error = self.outputs
        return {"outputs": y, "error_bounds": error_bound, "step_errors": step_error}

    def cross_breakpoint(self, next_breakpoint: float) -> None:
        """Move t to the next float, and forget all that is known of f, which may jump there."""
        progress = self.get_progress()
        progress["t"], progress["breakpoint"] = np.nextafter(progress["t"], np.inf), next_breakpoint
        progress["outcome"] = RUNNING
        progress["has_slope"] = progress["is_at_rest"] = progress["jacobian_uses_left"] = 0
        self.roundoff.schedule["due_attempt"] = 0
        self.roundoff.rhs.fill(0.0)


@inline
def count_jacobian_uses(run: Integration) -> int:
    """Return how many steps share a Jacobian: as many as cost the same number of evaluations.

    It costs 2n of them, and a step of order p about p²/2. A sampled f changes with each step.
    """
    if run.options.is_sampled:
        return 1
    return max(4 * len(run.work.y) // run.options.implicit_order**2, 1)


@inline
def count_attempts(progress: Any) -> int:
    """Return the number of steps that `progress` has attempted."""
    return progress["steps"] + progress["rejected"] + progress["guarded"]
