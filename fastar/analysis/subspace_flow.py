"""The flow restricted to a subspace: its rates, its Jacobian and ε_g."""

from functools import cached_property

import numpy as np

from fastar.analysis.base import Journal
from fastar.analysis.basis import SubspaceBasis
from fastar.analysis.jacobian import StateStencil, StepSizes
from fastar.compiler import BoundRule
from fastar.engines.flow.averaging.base import Averaging
from fastar.engines.flow.observables import measure_observable
from fastar.engines.flow.rates import RateEvaluator
from fastar.errors import RuleError
from fastar.model.state import State, Students
from fastar.numerics.arrays import Floats


def count_guesses(size: int) -> int:
    """Return the number of initial guesses for the fixed points in `size` dimensions."""
    return min(16 * size, 128)


def estimate_search_seconds(averaging: Averaging, basis: SubspaceBasis) -> float:
    """Return the estimated CPU time of `find_fixed_points` in `basis`."""
    return (
        count_guesses(basis.size)
        * 15
        * (basis.size + 1)
        * (averaging.seconds_per_evaluation + 8e-5)
    )


def compile_subspace_kernels(averaging: Averaging, basis: SubspaceBasis) -> None:
    """Compile the kernels that a `SubspaceFlow` with `averaging` and `basis` calls."""

    def compile_all() -> None:
        RateEvaluator(averaging).compile()
        flow = SubspaceFlow(averaging, basis, Journal())
        for bound in (averaging.bound, *averaging.bound.observables.values()):
            flow.measure_error(np.zeros((0, basis.size)), bound)

    averaging.bound.prepare_once(("rates", averaging.name), compile_all)


class SubspaceFlow:
    """The flow in the coordinates of `basis`, with the samples of one `repeat`."""

    def __init__(
        self, averaging: Averaging, basis: SubspaceBasis, journal: Journal, repeat: int = 0
    ) -> None:
        self.averaging, self.basis, self.model = averaging, basis, averaging.model
        self.journal, self.repeat, self.precision = journal, repeat, averaging.precision

    @cached_property
    def _evaluator(self) -> RateEvaluator:
        """Created lazily: it validates the rule, which is unnecessary for replaying a journal."""
        return RateEvaluator(
            self.averaging, self.repeat, self.journal.threads, self.journal.cancellation
        )

    def to_students(self, point: Floats) -> Students:
        """Return the students at `point`."""
        return self.basis.to_state(point).to_students(self.model)

    def measure_error(self, point: Floats, bound: BoundRule | None = None) -> Floats:
        """Return ε_g at `point`, or the observable `bound` if one is given."""
        students, cancellation = self.to_students(point), self.journal.cancellation
        return measure_observable(
            self.averaging, students, np.zeros(()), self.repeat, bound, cancellation
        )[0]

    def compute_rates(self, point: Floats) -> Floats:
        """Return the rates of the coordinates at `point`, or NaN if the state is infeasible."""
        return self._project_rates(self.basis.to_state(point), self.basis)

    def _project_rates(self, state: State, basis: SubspaceBasis) -> Floats:
        rates = self._compute_state_rates(state)
        return basis.project(*rates) if rates else np.full(basis.size, np.nan)

    def _compute_state_rates(self, state: State) -> State | None:
        along, across, variables = self._evaluator.evaluation.state
        along[...], across[...], variables[...] = state
        return self._evaluator.evaluation.velocity if self._evaluator.evaluate_state(0.0) else None

    def check_constant_variables(self, point: Floats) -> None:
        """Raise `RuleError` if a variable that was classified as constant changes at `point`."""
        if self.basis.is_dynamic.all():
            return
        rates = self._compute_state_rates(self.basis.to_state(point))
        is_changing = ~self.basis.is_dynamic & (rates is not None and rates.variables != 0)
        for name, entries in self.model.variable_slices.items():
            if is_changing[entries].any():
                raise RuleError(
                    f"the rule moves `{name}` so rarely that it was classified as constant, and "
                    "the fixed points cannot be found; let [theory] run to a large α instead"
                )

    def compute_jacobian(
        self,
        point: Floats,
        length: float,
        block: SubspaceBasis | None = None,
        step_factors: tuple[float, float] = (1, 1),
    ) -> Floats:
        """Return the Jacobian at `point` among the modes of `block`, by default the subspace's.

        Coordinates are scaled for students of about this `length`, which leaves the eigenvalues
        unchanged. `step_factors` multiply the two `StepSizes`.
        """
        block, states = block or self.basis, self.basis.to_state(point[None])
        variables = self.basis.split_point(point)[2]
        step_sizes = StepSizes(*np.multiply(step_factors, self.precision.difference_steps))
        variable_scales = self.basis.compute_variable_scales(variables)
        stencil = StateStencil(
            block, states, variable_scales, step_sizes, self.averaging.resolution, length
        )
        rates = [
            self._project_rates(State(*state), block) for state in zip(*stencil.points, strict=True)
        ]
        (jacobian,), modes = stencil.differentiate(np.array(rates)), block.mode_indices
        tangents = block.compute_tangents(states.along[0, 0])
        scales = block.compute_scales(variables, length)[modes]
        return (jacobian @ tangents.T)[modes] * scales / scales[:, None]
