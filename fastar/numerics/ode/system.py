"""The interface through which the solver sees an equation."""

from typing import Protocol

from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import compile_methods

# What `System.begin_step` reports: f is unchanged; f or y has changed, so that a stored slope is
# stale; y is now in other units, so that all stored vectors are stale; the solution ends here.
UNCHANGED, CHANGED, RESCALED, HALT = range(4)


class System(Protocol):
    """A named tuple with these methods, which compiled code may then call."""

    def begin_step(
        self, epoch: int, is_stiff: bool, is_stalled: bool, t: float, y: Floats
    ) -> tuple[int, float]:
        """Prepare a step from `y`, which may be projected or rescaled in place.

        A sampled f must keep its samples while `epoch` is unchanged, and should use more of them
        while `is_stalled`. Return one of the codes above, and the largest allowed step size.
        """

    def compute_first_rates(self, t: float, y: Floats, out: Floats) -> bool:
        """Do `compute_rates` at the start of a step, where a sampled f uses all its samples."""

    def compute_rates(self, t: float, y: Floats, out: Floats) -> bool:
        """Set `out` to f(t, y), and return whether `y` lies in the equation's domain.

        This is the guard: a step with a stage outside the domain is rejected and shortened.
        """

    def get_sampling_error(self, out: Floats) -> None:
        """Set `out` to one draw of the sampling error of `compute_rates`."""

    def compute_distance(self, y: Floats, other: Floats) -> float:
        """Return the distance between two states in tolerances, or inf outside the domain."""

    def move_inward(self, y: Floats, out: Floats) -> None:
        """Set `out` to a state near `y` that is far enough inside the domain for differences."""

    def is_at_boundary(self) -> bool:
        """Return whether the solution has converged to the domain's boundary, within roundoff."""

    def compute_error_bound(
        self, t: float, y: Floats, state_roundoff: Floats, step_error: float
    ) -> float:
        """Return a bound on the error of the result at `y`, or inf to end the solution.

        Each component of `y` may be off by its `state_roundoff`. The steps have added `step_error`
        tolerances beyond what was requested.
        """


compile_methods(
    begin_step=lambda self, epoch, is_stiff, is_stalled, t, y: self.instance_class.begin_step,
    compute_first_rates=lambda self, t, y, out: self.instance_class.compute_first_rates,
    compute_rates=lambda self, t, y, out: self.instance_class.compute_rates,
    get_sampling_error=lambda self, out: self.instance_class.get_sampling_error,
    compute_distance=lambda self, y, other: self.instance_class.compute_distance,
    move_inward=lambda self, y, out: self.instance_class.move_inward,
    is_at_boundary=lambda self: self.instance_class.is_at_boundary,
    compute_error_bound=lambda self, t, y, state_roundoff, step_error: (
        self.instance_class.compute_error_bound
    ),
)
