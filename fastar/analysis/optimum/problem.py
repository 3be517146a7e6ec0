"""The table `[optimum]`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastar.analysis.base import Analysis, Journal
from fastar.analysis.basis import MAX_DIMENSION
from fastar.analysis.optimum.controls import ControlSpace
from fastar.analysis.optimum.objective import (
    COARSE_TOLERANCES,
    FAST_TOLERANCES,
    FINE_TOLERANCES,
    Candidate,
    Objective,
    ObjectiveDefinition,
    SearchTolerances,
)
from fastar.analysis.optimum.search import EvaluatedCandidate, NegativeObjective, Optimizer
from fastar.engines.flow import Theory
from fastar.engines.flow.averaging.selection import select_most_general_model
from fastar.engines.flow.rates import RateEvaluator
from fastar.errors import RuleError, SpecError
from fastar.model import Model
from fastar.model.parameter_refs import ParameterRef, replace_parameters
from fastar.model.state import Start, State
from fastar.model.state.symmetry import build_state_layout
from fastar.numerics.arrays import Floats
from fastar.problem import Arrays, CostEstimate, ResultField
from fastar.rules.names import get_error_name

_SOLVES_PER_CONSTANT, _TYPICAL_ITERATIONS = 35, 40  # for estimates only
_COARSE_PIECE_COUNT, _MAX_DIRECT_PIECE_COUNT = 10, 30
_COST_AGREEMENT = 1e-4  # between the fast and the fine tolerances
_MAX_RELATIVE_ERROR = 0.01  # of a minimum that is not sampled


class Optimum(Analysis):
    """Finds the piecewise constant values within `ranges` that minimise ε_g or an observable."""

    default_sample_count = 2**16

    def __init__(
        self,
        model: Model,
        start: Start,
        output_alpha: Floats,
        ranges: Mapping[ParameterRef, Sequence[float]],
        at: Floats,
        minimise: str = "eps_g",
        seed: int = 0,
        method: str = "auto",
        samples: int | None = None,
    ) -> None:
        """The objective is `minimise` at the last of `output_alpha`."""
        ends = np.array([*ranges.values()], float)
        self.controls = ControlSpace(tuple(ranges), ends[:, :1], ends[:, 1:], at)
        models = [
            replace_parameters(model, dict(zip(ranges, end.tolist(), strict=True)))
            for end in ends.T
        ]
        super().__init__(
            select_most_general_model(models, method, "optimum"), method, samples, seed, "optimum"
        )
        self.start, self.output_alpha, self.samples = start, output_alpha, samples
        self.definition = ObjectiveDefinition(
            self.averaging, start, float(output_alpha[-1]), minimise
        )
        self.repeat_count, self._needs_derivatives = 1, math.prod(self.controls.shape) > 1
        self.expected_part_count = (
            _SOLVES_PER_CONSTANT * len(ranges) + 2 * _TYPICAL_ITERATIONS * self._needs_derivatives
        )
        self._dimension = len(build_state_layout(self.model, start).inverse_multiplicity) - 1
        if self._needs_derivatives and self._dimension > MAX_DIMENSION:
            raise SpecError(
                f"optimum: the flow has {self._dimension:,} dimensions; for more than one "
                f"constant, the limit is {MAX_DIMENSION}"
            )

    def get_axes(self) -> dict[str, NDArray[Any]]:
        names = np.array([*map(str, self.controls.parameters)], object)
        return {
            "parameter": names,
            "piece": np.arange(len(self.controls.at)),
            "alpha": self.output_alpha,
        }

    def get_fields(self) -> dict[str, ResultField]:
        curves = "curve", "constant_curve"
        return {
            "value": ResultField(("parameter", "piece")),
            "at": ResultField(("piece",)),
            "constant": ResultField(("parameter",)),
            **dict.fromkeys(("eps_g", "eps_g_err"), ResultField(())),
            **dict.fromkeys((*curves, *map(get_error_name, curves)), ResultField(("alpha",))),
            "schedule": ResultField(("parameter",), str),
            **dict.fromkeys(("minimise", "status"), ResultField((), str)),
        }

    def estimate_cost(self) -> CostEstimate:
        spaces = self.controls.to_single_piece(), self.controls
        constant, stepped = (
            self._create_theory(each, each.compute_midpoints()).estimate_cost() for each in spaces
        )
        search_seconds = _SOLVES_PER_CONSTANT * len(self.controls.parameters) * constant.seconds
        search_seconds += (
            _TYPICAL_ITERATIONS
            * self._needs_derivatives
            * (3 + self._dimension / 2)
            * stepped.seconds
        )
        seconds = search_seconds / self.averaging.repeat_count + constant.seconds + stepped.seconds
        map_bytes = 2**26 + 32 * len(self.controls.at) * self._dimension**2
        return CostEstimate(
            seconds, stepped.memory_bytes + map_bytes * self._needs_derivatives, stepped.max_threads
        )

    def compile_kernels(self) -> None:
        def compile_derivatives() -> None:
            empty_arguments = State.zeros(self.model, 0), np.zeros(0), np.zeros(0, np.int64)
            RateEvaluator(self.averaging).evaluate_states(*empty_arguments)

        # The optimiser does not validate the rule, so do that here, at both bounds.
        ends = self.controls._replace(at=np.array([0.0, self.definition.alpha / 2]))
        self._create_theory(ends, np.hstack([ends.low, ends.high])).compile_kernels()
        if self._needs_derivatives:
            self.averaging.bound.prepare_once(("derivatives", self.method), compile_derivatives)

    def solve(self, journal: Journal) -> Arrays:
        try:
            constant, best = self._optimize(journal, 0.0)
        except NegativeObjective as error:
            constant, best = self._optimize(journal, error.args[0])
        curves = constant_curves = self._compute_curves(
            journal, self.controls.to_single_piece(), constant
        )
        if len(self.controls.at) > 1:
            curves = self._compute_curves(journal, self.controls, best)
        result = self.create_empty_result("ok") | {
            "at": self.controls.at,
            "value": best.values,
            "constant": constant.values[:, 0],
            "eps_g": curves[0, -1],
            "eps_g_err": curves[1, -1],
            "schedule": np.array(self.controls.format_toml(self.model, best.values)),
            "minimise": np.array(self.definition.name),
        }
        for name, (values, errors) in (("curve", curves), ("constant_curve", constant_curves)):
            result |= {name: values, get_error_name(name): errors}
        return result | self._determine_status(best, *curves[:, -1])

    def _optimize(
        self, journal: Journal, linear_scale: float
    ) -> tuple[EvaluatedCandidate, EvaluatedCandidate]:
        """Return the best constants, and the best schedule found by starting from them."""

        def create_optimizer(controls: ControlSpace, tolerances: SearchTolerances) -> Optimizer:
            return Optimizer(
                Objective(self.definition, controls, tolerances, journal), linear_scale
            )

        controls, (parameter_count, piece_count) = self.controls, self.controls.shape
        constant_optimizer = create_optimizer(controls.to_single_piece(), FINE_TOLERANCES)
        values = controls.to_single_piece().compute_midpoints()
        for index in [*range(parameter_count)] * min(parameter_count, 2):
            constant = constant_optimizer.minimize_parameter(values, index)
            values = constant.values
        typical_sizes = np.where(values, np.abs(values), (controls.high - controls.low) / 10)
        if parameter_count > 1:
            constant = constant_optimizer.minimize_locally(constant.candidate, typical_sizes)
        if piece_count == 1:
            return constant, constant
        initial = Candidate(constant.values.repeat(piece_count, axis=1))
        # Optimise fewer pieces first, as a cheap initial guess.
        if piece_count > _MAX_DIRECT_PIECE_COUNT:
            coarse_controls = controls._replace(
                at=controls.at[:: (stride := piece_count // _COARSE_PIECE_COUNT)]
            )
            coarse = create_optimizer(coarse_controls, COARSE_TOLERANCES).minimize_locally(
                Candidate(initial.nominal[:, ::stride]), typical_sizes
            )
            upsampled = Candidate(coarse.values.repeat(stride, axis=1)[:, :piece_count].copy())
            if create_optimizer(controls, FAST_TOLERANCES).evaluate(upsampled).cost < constant.cost:
                initial = upsampled
        fast = create_optimizer(controls, FAST_TOLERANCES).minimize_locally(initial, typical_sizes)
        if self.averaging.is_sampled:
            return constant, fast
        fine = create_optimizer(controls, FINE_TOLERANCES)
        checked = fine.evaluate(Candidate(fast.values))
        if fast.is_converged and abs(checked.cost - fast.cost) < _COST_AGREEMENT:
            return constant, fast
        # Near a jump of the cost, the integration error decides on which side a candidate lies.
        with_feedback = fine.evaluate(fast.candidate) if fast.candidate.feedback else checked
        restart = fast.candidate if with_feedback.cost < constant.cost else initial
        return constant, fine.minimize_locally(restart, typical_sizes)

    def _create_theory(self, controls: ControlSpace, values: Floats) -> Theory:
        model = controls.apply_values(self.model, values)
        return Theory(
            model, self.start, self.output_alpha, self.method, None, self.samples, self.seed
        )

    def _compute_curves(
        self, journal: Journal, controls: ControlSpace, evaluated: EvaluatedCandidate
    ) -> Floats:
        """Return the curve and its error, as `[theory]` gives them for the `evaluated` values."""

        def integrate() -> tuple[Floats, Floats]:
            job = self._create_theory(controls, evaluated.values).create_job(range(1))
            result = journal.finish_job(job)
            if result["status"] == "failed":
                raise RuleError(
                    f"at {controls.format_values(evaluated.values)}: {job.get_failure_message()}"
                )
            return result[self.definition.name], result[get_error_name(self.definition.name)]

        return journal.run_part(integrate, evaluated.values).reshape(2, -1)

    def _determine_status(self, best: EvaluatedCandidate, minimum: float, error: float) -> Arrays:
        """Return the datasets that override the result: the status, and fill values on failure.

        `minimum` and `error` come from an independent integration with the `best` values.
        """
        name, end = self.definition.name, f"α = {self.definition.alpha:g}"
        is_on_bound = self.controls.is_on_bound(best.values)
        is_confirmed = (
            abs(minimum - best.objective) <= _MAX_RELATIVE_ERROR * abs(minimum) + 10 * error
        )
        if best.objective == math.inf:
            status, message = "diverged", f"the flow ends early for all values tried, before {end}"
        elif self.definition.is_sampled and not is_confirmed:
            status = "undecided"
            message = f"independent samples give a different {name}; increase optimum.samples"
        elif not (
            is_confirmed
            and (self.definition.is_sampled or error < _MAX_RELATIVE_ERROR * abs(minimum))
        ):
            status = "unresolved"
            message = f"roundoff dominates {name} at {end}; decrease optimum.alpha"
        elif not best.is_converged:
            message = (
                "the optimiser stopped at a nonzero gradient; the result holds its best values"
            )
            return {"status": np.array("not converged"), "message": np.array(message)}
        else:
            return {"status": np.array("on a bound" if is_on_bound.any() else "ok")}
        retained = {
            "at": self.controls.at,
            "minimise": np.array(name),
            "message": np.array(message),
        }
        return self.create_empty_result(status) | retained
