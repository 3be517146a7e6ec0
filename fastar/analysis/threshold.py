"""The table `[threshold]`: the parameter value at which the flow's asymptotic behaviour changes."""

import math
from functools import partial

import numpy as np

from fastar.analysis.base import ADVANCE_SECONDS, Analysis, Journal
from fastar.analysis.basis import choose_basis
from fastar.analysis.bisection import UNKNOWN_OUTCOME, Bracket, find_bracket
from fastar.analysis.fold import FoldSearch
from fastar.analysis.subspace_flow import (
    SubspaceFlow,
    compile_subspace_kernels,
    estimate_search_seconds,
)
from fastar.engines.flow import Theory
from fastar.engines.flow.averaging.base import Averaging
from fastar.engines.flow.averaging.selection import choose_averaging, select_most_general_model
from fastar.engines.flow.observables import measure_observable
from fastar.engines.flow.trajectory import Trajectory
from fastar.engines.status import DIVERGED, FAILED, OK
from fastar.errors import RuleError, SpecError
from fastar.model import Model
from fastar.model.parameter_refs import ParameterRef, replace_parameters
from fastar.model.state import Start, State, Students
from fastar.model.state.start import build_start_from_state
from fastar.numerics.arrays import Floats
from fastar.problem import Arrays, CostEstimate, ResultField

# For each kind, the labels of the outcomes 0 and 1.
_OUTCOME_LABELS = {
    "learning": ("trapped", "escapes"),
    "error": ("error above the level", "error below the level"),
    "fold": ("no stable fixed point", "a stable fixed point"),
}
_SPHERE_OUTCOME_LABELS = _OUTCOME_LABELS | {"learning": ("loses the teachers", "keeps an overlap")}


_OUTPUT_FRACTIONS = np.array([1e-3, 0.01, 0.1, 1])  # of the horizon: three decades
_BALLISTIC_EXPONENT = 1.5  # Q grows as α² under a constant drift, and as α under diffusion


class Threshold(Analysis):
    """Bisects `parameter` within `between`, to find where the outcome of `kind` changes."""

    expected_part_count, default_sample_count = 22, 2**13

    def __init__(
        self,
        model: Model,
        start: Start,
        parameter: ParameterRef,
        between: tuple[float, float],
        kind: str = "learning",
        alpha: float | None = None,
        eps_g: float | None = None,
        subspace: str | None = None,
        tolerance: float = 1e-5,
        seed: int = 0,
        method: str = "auto",
        samples: int | None = None,
    ) -> None:
        ends = [replace_parameters(model, {parameter: value}) for value in between]
        super().__init__(
            select_most_general_model(ends, method, "threshold"), method, samples, seed, "threshold"
        )
        precision = self.averaging.precision
        self.start, self.parameter, self.kind = start, parameter, kind
        self.between = min(between), max(between)
        self.tolerance = max(tolerance, precision.min_bracket_width)
        self.horizons, self.eps_g = (alpha,) if alpha else precision.horizons, eps_g or 0.0
        self.rtol = min(
            precision.default_rtol, max(self.tolerance / 10, precision.min_bracket_width)
        )
        if kind == "error" and (alpha is None or eps_g is None):
            raise SpecError("threshold: kind = 'error' needs both `alpha` and `eps_g`")
        if kind == "fold":
            middle = replace_parameters(model, {parameter: sum(between) / 2})
            self.basis = choose_basis([middle, *ends], start, subspace, "threshold.subspace")

    def get_fields(self) -> dict[str, ResultField]:
        numbers = dict.fromkeys(("value", "lower", "upper"), ResultField(()))
        return numbers | dict.fromkeys(("below", "above", "status"), ResultField((), str))

    def estimate_cost(self) -> CostEstimate:
        if self.kind == "fold":
            seconds = 4 * self.repeat_count * estimate_search_seconds(self.averaging, self.basis)
            return CostEstimate(seconds, 2**20, 1)
        per_trajectory = self._create_theory().estimate_cost()
        return per_trajectory._replace(
            seconds=per_trajectory.seconds * (3 - math.log2(self.tolerance))
        )

    def compile_kernels(self) -> None:
        if self.kind == "fold":
            compile_subspace_kernels(self.averaging, self.basis)
        else:
            self._create_theory().compile_kernels()

    def solve(self, journal: Journal) -> Arrays:
        brackets: list[Bracket] = []
        for repeat in range(self.repeat_count):
            classify = partial(self._classify_value, journal, repeat)
            if self.kind == "fold":
                fold_search = FoldSearch(partial(self._create_flow, journal, repeat), classify)
                brackets.append(fold_search.find_fold(*self.between, self.tolerance))
            else:
                guess = (brackets[0].lower + brackets[0].upper) / 2 if brackets else math.nan
                brackets.append(find_bracket(classify, *self.between, self.tolerance, guess))
        return _combine_brackets(
            brackets, (_SPHERE_OUTCOME_LABELS if self.model.sphere else _OUTCOME_LABELS)[self.kind]
        )

    def _create_theory(self) -> Theory:
        samples = self.averaging.sample_count * self.repeat_count
        return Theory(
            self.model, self.start, np.array(self.horizons[:1]), self.method, samples=samples
        )

    def _create_averaging(self, value: float) -> Averaging:
        model = replace_parameters(self.model, {self.parameter: value})
        return choose_averaging(
            model, self.method, self.averaging.sample_count, self.seed, self.table
        )

    def _create_flow(self, journal: Journal, repeat: int, value: float) -> SubspaceFlow:
        return SubspaceFlow(self._create_averaging(value), self.basis, journal, repeat)

    def _classify_value(
        self, journal: Journal, repeat: int, value: float, state: State | None = None
    ) -> float:
        """Return the outcome at `value` from `state` or the start, trying each horizon in turn."""
        start = self.start if state is None else build_start_from_state(self.model, state)
        for horizon in self.horizons:
            (outcome,) = journal.run_part(
                partial(self._classify_trajectory, journal, repeat, value, start, horizon)
            )
            if not math.isnan(outcome):
                break
        return outcome

    def _classify_trajectory(
        self, journal: Journal, repeat: int, value: float, start: Start, horizon: float
    ) -> float:
        """Integrate to `horizon`; return 1 if the students learn, 0 if not, or `UNKNOWN_OUTCOME`.

        For the kind "error", learning means that ε_g ends below the level.
        """
        averaging, alpha = self._create_averaging(value), horizon * _OUTPUT_FRACTIONS
        # ε_g need not be accurate: its error bound must only exclude the level.
        trajectory = Trajectory(
            averaging,
            start,
            alpha,
            self.rtol,
            repeat,
            needs_eps_g=False,
            cancellation=journal.cancellation,
        )
        while trajectory.is_running:
            trajectory.advance(ADVANCE_SECONDS, journal.threads)
        if trajectory.status == FAILED and (rule_error := trajectory.find_rule_error()):
            raise RuleError(f"at {self.parameter} = {value:g}: {rule_error}")
        if trajectory.status == DIVERGED and (self.kind == "error" or not self.model.sphere):
            return self.kind != "error"
        if trajectory.status != OK:
            return UNKNOWN_OUTCOME
        students = trajectory.get_students(slice(None))
        if self.kind != "error":
            classify = _classify_overlap if self.model.sphere else _classify_escape
            return classify(students, start, averaging.precision.rest_tolerance)
        eps_g, _ = measure_observable(
            averaging, students.select(-1), alpha[-1], repeat, None, journal.cancellation
        )
        is_resolved = abs(eps_g - self.eps_g) > trajectory.error_bounds[-1]
        return float(eps_g < self.eps_g) if is_resolved else UNKNOWN_OUTCOME


def _combine_brackets(brackets: list[Bracket], labels: tuple[str, str]) -> Arrays:
    """Return the result, whose bracket encloses the `brackets` of all repeats."""
    statuses, lower, upper, below, above = (np.array(a) for a in zip(*brackets, strict=True))
    # Ignore an interval of unknown outcomes that is shorter than the spread of the repeats.
    statuses = np.where(upper - lower < np.ptp(lower + upper) / 2, "ok", statuses)
    is_unanimous = len(set(zip(statuses.tolist(), map(repr, below), strict=True))) == 1
    status = statuses[0] if is_unanimous else "undecided"

    def get_label(outcomes: Floats) -> np.ndarray:
        return np.array(labels[int(outcomes[0])] if np.ptp(outcomes) == 0 else "")

    return {
        "value": np.array((lower + upper).mean() / 2 if status == "ok" else np.nan),
        "lower": np.array(lower.min()),
        "upper": np.array(upper.max()),
        "below": get_label(below),
        "above": get_label(above),
        "status": np.array(status),
    }


def _classify_escape(students: Students, start: Start, rest_tolerance: float) -> float:
    """Return 1 if Q grows as a power law, 0 if `students` converge, else `UNKNOWN_OUTCOME`.

    `students` holds the states at `_OUTPUT_FRACTIONS` of the horizon.
    """
    if _has_converged(students, start, rest_tolerance):
        return 0.0
    # The exponent of Q in each decade. It is constant for a power law, but not during a transient.
    first, second, third = np.diff(np.log10(np.square(students.J).sum(axis=(1, 2, 3)) + 1e-300))
    is_power_law = min(second, third) > 0.3 and abs(third / second - 1) < 0.2
    is_slowing = third < _BALLISTIC_EXPONENT and second - third > max(
        first - second, rest_tolerance
    )
    return 1.0 if is_power_law and not is_slowing else UNKNOWN_OUTCOME


def _classify_overlap(students: Students, start: Start, rest_tolerance: float) -> float:
    """Return 1 if an overlap with the teachers persists, 0 if all decay, else `UNKNOWN_OUTCOME`.

    This replaces `_classify_escape` on the sphere.
    """
    along = students.J[..., : -len(start.Q)] / np.sqrt(start.Q.diagonal())[:, None]
    *_, previous, last = np.abs(along).max(axis=(1, 2, 3))
    if last <= rest_tolerance:
        return 0.0 if last <= max(previous, rest_tolerance / 10) else UNKNOWN_OUTCOME
    return (
        1.0
        if last > 2 * rest_tolerance and last > (1 - rest_tolerance) * previous
        else UNKNOWN_OUTCOME
    )


def _has_converged(students: Students, start: Start, rest_tolerance: float) -> bool:
    """Return whether the weights and all variables of `students` are stationary."""
    J, variables = students.concatenate_blocks(), students.variables
    length = np.sqrt(max(np.square(J[-1]).sum(), 1e-24 * start.Q.trace()))
    initial_scales = np.where(start.state.variables, np.abs(start.state.variables), 1.0)
    paths = [
        (J, length),
        *zip(variables.T, np.maximum(np.abs(variables[-1]), initial_scales), strict=True),
    ]
    return all(_is_stationary(path, scale, rest_tolerance) for path, scale in paths)


def _is_stationary(path: Floats, scale: float, rest_tolerance: float) -> bool:
    """Return whether `path` changes by at most `rest_tolerance * scale` in its last two decades."""
    _, previous, last = np.abs(np.diff(path, axis=0)).reshape(3, -1).max(axis=1)
    # A slow transient also moves little, but ten times more in each decade.
    return bool(
        previous + last <= rest_tolerance * scale and (last < 9 * previous or last <= 1e-14 * scale)
    )
