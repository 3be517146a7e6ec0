"""Minimisation of an `Objective` with SciPy's optimisers."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, OptimizeResult, minimize, minimize_scalar

from fastar.analysis.bisection import list_scan_values
from fastar.analysis.optimum.linearization import LqrFeedback
from fastar.analysis.optimum.objective import Candidate, Objective
from fastar.numerics.arrays import Floats

MAX_ROUNDS, MAX_ITERATIONS = 100, 50
_DIVERGED_COST = 1e4  # the cost of a trajectory that ends early
_COST_JUMP = 1.0  # a larger increase within a line search is a discontinuity
_MAX_COST_JUMPS = 8  # per round, after which the optimiser adds feedback
_MAX_SCALE_DRIFT = 4.0  # a round ends when its scaling is off by this factor


class NegativeObjective(Exception):
    """The objective has been negative, so it has no logarithm. `args[0]` is its typical size."""


class _LineSearchFailure(Exception):
    """Ends a round whose line searches repeatedly hit jumps of the cost."""


class EvaluatedCandidate(NamedTuple):
    """A candidate with its objective and its cost."""

    candidate: Candidate
    values: Floats  # after feedback
    objective: float
    cost: float
    is_converged: bool = True


class Optimizer:
    """Minimises the *cost*: ln(objective), or asinh(objective / `linear_scale`) if that is set."""

    def __init__(self, objective: Objective, linear_scale: float = 0.0) -> None:
        self._objective = objective
        self._linear_scale = linear_scale
        self._journal = objective.journal
        self._low, self._high = objective.controls.low, objective.controls.high
        self._cache: dict[tuple[str, int, bytes], Floats] = {}
        self._round_count = self._jump_count = 0

    def minimize_locally(self, candidate: Candidate, typical_sizes: Floats) -> EvaluatedCandidate:
        """Return the local minimum reached from `candidate`, by rounds of L-BFGS-B.

        With several pieces, feedback is added once the cost jumps repeatedly or the descent stalls.
        """
        # New feedback may raise the cost a little, and recovering that is no improvement.
        min_cost = math.inf
        for _ in range(MAX_ROUNDS):
            self._round_count += 1
            min_cost = min(min_cost, self.evaluate(candidate).cost)
            result = self._run_round(candidate, typical_sizes)
            has_feedback = bool(candidate.feedback)
            needs_feedback = candidate.nominal.shape[1] > 1 and (
                has_feedback or self._jump_count >= _MAX_COST_JUMPS
            )
            if min_cost - result.cost < self._objective.tolerances.min_improvement:
                if result.is_converged or has_feedback or candidate.nominal.shape[1] == 1:
                    return result
                needs_feedback = True
            min_cost = min(min_cost, result.cost)
            candidate = (
                self._attach_feedback(result.candidate, typical_sizes)
                if needs_feedback
                else result.candidate
            )
        return result._replace(is_converged=False)

    def _attach_feedback(self, candidate: Candidate, typical_sizes: Floats) -> Candidate:
        """Return a candidate with the trajectory of `candidate`, and feedback designed for it."""
        design = partial(self._objective.design_feedback, candidate, typical_sizes)
        shape = candidate.nominal.shape
        if not len(entry := self._journal.run_part(design, candidate.nominal)):
            return candidate
        values, rest = np.split(entry, [candidate.nominal.size])
        return Candidate(values.reshape(shape), LqrFeedback.from_flat(rest, shape))

    def minimize_parameter(self, values: Floats, index: int) -> EvaluatedCandidate:
        """Optimise the constant in row `index` of `values`, by a grid scan and Brent's method."""
        low = self._low[index, 0]
        high = self._high[index, 0]
        tolerance = self._objective.tolerances.scalar_tolerance

        def replace_value(value: float) -> Floats:
            return np.where(np.arange(len(values))[:, None] == index, value, values)

        def compute_cost(value: float) -> float:
            return self.evaluate(Candidate(replace_value(value))).cost

        grid = sorted({low, values[index, 0], high, *list_scan_values(low, high, 9)})
        best = int(np.argmin(list(map(compute_cost, grid))))
        if best in (0, len(grid) - 1):  # the minimum may lie just inside the bound
            end, neighbour = grid[best], grid[best - 1 if best else 1]
            grid = sorted(
                {*grid, *(end + (neighbour - end) * np.geomspace(30 * tolerance, 0.3, 3))}
            )
            best = int(np.argmin(list(map(compute_cost, grid))))
        value, bracket = grid[best], tuple(grid[best - 1 : best + 2])
        if len(bracket) == 3 and compute_cost(value) < compute_cost(bracket[2]):
            scale = max(map(abs, bracket))  # SciPy's tolerance has an absolute part
            result = minimize_scalar(
                lambda x: compute_cost(min(max(x * scale, low), high)),
                tuple(np.divide(bracket, scale)),
                options={"xtol": tolerance},
            )
            value = min(value, min(max(result.x * scale, low), high), key=compute_cost)
        return self.evaluate(Candidate(replace_value(value)))

    def _run_round(self, first: Candidate, typical_sizes: Floats) -> EvaluatedCandidate:
        """Run L-BFGS-B from `first`, scaled to unit curvature, and return the best candidate."""
        start = first.nominal
        low = self._low
        high = self._high
        min_improvement = self._objective.tolerances.min_improvement
        scales, predicted_gains = self._compute_scaling(first, typical_sizes)
        best, self._jump_count = self.evaluate(first), 0
        initial_cost = current_cost = best.cost

        def to_candidate(x: Floats) -> Candidate:
            nominal, margin = start + scales * x.reshape(start.shape), 1e-12 * scales
            nominal = np.where(
                nominal < low + margin, low, np.where(nominal > high - margin, high, nominal)
            )
            return first._replace(nominal=nominal) if x.any() else first

        def compute_cost_and_gradient(x: Floats) -> tuple[float, Floats]:
            nonlocal best
            evaluated = self.evaluate(candidate := to_candidate(x))
            if evaluated.cost < current_cost + _COST_JUMP:
                best = min(best, evaluated, key=lambda result: result.cost)
                gradient = self._compute_cost_derivatives(candidate, typical_sizes)[0] * scales
                return evaluated.cost - initial_cost, gradient.ravel()
            if (jump_count := self._jump_count + 1) > _MAX_COST_JUMPS and start.shape[1] > 1:
                raise _LineSearchFailure
            # Report a small increase: the true one would make the line search backtrack too far.
            self._jump_count = jump_count
            return current_cost + min_improvement - initial_cost, np.zeros(len(x))

        def check_scaling(intermediate_result: OptimizeResult) -> None:
            nonlocal current_cost
            current_cost = initial_cost + intermediate_result.fun
            new_scales, gains = self._compute_scaling(
                to_candidate(intermediate_result.x), typical_sizes
            )
            is_stale = np.abs(np.log(new_scales / scales)) > np.log(_MAX_SCALE_DRIFT)
            if gains[is_stale].sum() > gains.sum() / 2:
                raise StopIteration

        with suppress(_LineSearchFailure):
            minimize(
                compute_cost_and_gradient,
                np.zeros(start.size),
                method="L-BFGS-B",
                jac=True,
                bounds=Bounds(((low - start) / scales).ravel(), ((high - start) / scales).ravel()),
                callback=check_scaling,
                options={
                    "maxiter": MAX_ITERATIONS,
                    "maxcor": MAX_ITERATIONS,
                    "ftol": min_improvement / 10,
                    "gtol": 0,
                },
            )
        return best._replace(is_converged=bool(predicted_gains.sum() < 1e3 * min_improvement))

    def _compute_scaling(
        self, candidate: Candidate, typical_sizes: Floats
    ) -> tuple[Floats, Floats]:
        """Return each value's scale for unit curvature of the cost, and its predicted improvement.

        Where the rates are linear in a value, the gradient's terms are assumed proportional to it.
        If they all drive it away from 0, the minimum may be much further away, so the scale is
        larger.
        """
        gradient, terms, curvature = self._compute_cost_derivatives(candidate, typical_sizes)
        nominal = candidate.nominal
        span, tolerances = self._high - self._low, self._objective.tolerances
        min_fraction, min_improvement = tolerances.min_value_fraction, tolerances.min_improvement
        sizes = np.maximum(np.abs(nominal), min_fraction**2 * typical_sizes)
        outward_fraction = np.where(gradient * nominal > 0, 0.0, np.abs(gradient)) / (
            terms + 1e-300
        )
        distances = sizes * (span / sizes) ** (outward_fraction.clip(max=1) / 2)
        min_curvature = min_improvement / span**2 + 0 * nominal
        scales = np.max([np.abs(curvature), terms / distances, min_curvature], axis=0) ** -0.5
        newton_values = (nominal - scales**2 * gradient).clip(self._low, self._high)
        return scales, gradient * (nominal - newton_values) / 2

    def evaluate(self, candidate: Candidate) -> EvaluatedCandidate:
        """Return the objective and the cost of `candidate`. May raise `NegativeObjective`."""
        value, error_bound, *values = self._compute_cached(
            "value", candidate, self._objective.compute_value
        )
        if value == math.inf:
            cost = _DIVERGED_COST
        elif self._linear_scale:
            cost = math.asinh(value / self._linear_scale)
        elif value < -error_bound:
            magnitudes = [abs(entry[0]) for key, entry in self._cache.items() if key[0] == "value"]
            raise NegativeObjective(
                max(-value, np.median([size for size in magnitudes if size < math.inf]))
            )
        else:
            cost = math.log(max(value, error_bound, 1e-300))
        return EvaluatedCandidate(
            candidate, np.reshape(values, candidate.nominal.shape), value, cost
        )

    def _compute_cost_derivatives(self, candidate: Candidate, typical_sizes: Floats) -> Floats:
        """Return the derivatives of the cost; 0 where the objective is infinite or unresolved."""
        value, error_bound = self._compute_cached(
            "value", candidate, self._objective.compute_value
        )[:2]
        shape = candidate.nominal.shape
        if value == math.inf or not (self._linear_scale or value > error_bound):
            return np.zeros((3, *shape))
        derivatives = self._compute_cached(
            "derivatives",
            candidate,
            partial(self._objective.compute_derivatives, typical_sizes=typical_sizes),
        )
        return np.nan_to_num(derivatives).reshape(3, *shape) / math.hypot(value, self._linear_scale)

    def _compute_cached(
        self, kind: str, candidate: Candidate, compute: Callable[[Candidate], Floats]
    ) -> Floats:
        """Return `compute(candidate)` as a journal part, cached under `kind`."""
        key = kind, self._round_count if candidate.feedback else 0, candidate.nominal.tobytes()
        if key not in self._cache:
            self._cache[key] = self._journal.run_part(
                partial(compute, candidate),
                candidate.nominal,
                continues_previous=kind == "derivatives",
            )
        return self._cache[key]
