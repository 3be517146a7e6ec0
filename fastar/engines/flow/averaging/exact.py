"""The method `exact`: averages from a rule's closed formulas, or from sums over sign vectors."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np

from fastar.compiler import BoundRule
from fastar.compiler.applicability import (
    MAX_SIGN_FIELDS,
    estimate_orthant_seconds,
    get_unsupported_data_reason,
    lacks_d_averages,
)
from fastar.compiler.bag_sums import TOO_MANY_SUMS_MESSAGE, BagSumCost
from fastar.compiler.kernel_interface import FieldDistribution, RuleFunctionTable, evaluate_formula
from fastar.compiler.tiles import count_step_rows
from fastar.engines.field_distribution import FieldDistributions, get_distribution
from fastar.engines.flow.averaging.base import Averaging, Precision
from fastar.engines.flow.equation import Averages, select_averages
from fastar.model import Model
from fastar.numerics.arrays import Floats
from fastar.numerics.cancellation import CancellationFlag
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.ode.integration import SolverOptions
from fastar.problem import Arrays
from fastar.toolkit import length, overlap

# Relative to its terms, a sum below the first has lost three digits, and one below the second is
# zero within roundoff. See `_correct_radial_drift`.
_CANCELLATION_RATIO, _SUM_ROUNDOFF = 1e-3, 1e-15
# Cost estimates are imprecise, so sign sums replace a rule's formulas only if this much faster.
_MIN_SPEEDUP = 4
_bag_sum_costs: WeakKeyDictionary[Model, BagSumCost] = WeakKeyDictionary()


class FormulaOutput(NamedTuple):
    """The array `buffer` that a formula writes, and views of its sections."""

    buffer: Floats
    response: Floats  # ⟨∂F_k/∂h_i⟩, for the fields h = (x, y)
    diffusion: Floats  # ⟨F_k F_j⟩
    d_means: Floats  # ⟨d⟩


def create_formula_output(model: Model, rule: RuleFunctionTable) -> FormulaOutput:
    """Return a zeroed output for the formulas of `rule` in `model`."""
    K, field_count = model.K, model.K + model.M
    buffer = np.zeros(K * (field_count + K) + count_step_rows(rule.rows) - K)
    response, rest = buffer[: K * field_count].reshape(K, field_count), buffer[K * field_count :]
    return FormulaOutput(buffer, response, rest[: K * K].reshape(K, K), rest[K * K :])


class FormulaAverager(NamedTuple):
    """The `Averager` that calls `rule.averages`."""

    rule: RuleFunctionTable
    output: FormulaOutput
    is_sampled: bool = False
    part_count: int = 1
    stage_part_count: int = 1
    max_explicit_step: float = 1.0

    def begin_epoch(self, epoch: int, alpha: float, distributions: FieldDistributions) -> bool:
        return False

    def compute_cluster_averages(
        self, distributions: FieldDistributions, part_count: int, out: Averages
    ) -> None:
        for c, weight in enumerate(distributions.weights):
            if weight:
                _evaluate_cluster(
                    self.rule,
                    get_distribution(distributions, c),
                    self.output,
                    select_averages(out, c),
                )


@inline
def _evaluate_cluster(
    rule: RuleFunctionTable, distribution: FieldDistribution, output: FormulaOutput, out: Averages
) -> None:
    """Set `out` to the averages under `distribution`, using `output` as scratch."""
    J, B = distribution.J, distribution.B
    nan_if_raised = evaluate_formula(rule.averages, rule, distribution, output.buffer)
    for k in range(len(J)):
        for c in range(J.shape[1]):
            out.drift[k, c] = nan_if_raised
    add_response_drift(output.response, 1.0, J, B, out.drift)
    for k in range(len(J)):
        radial_drift = overlap(out.drift[k], J[k])
        diagonal_term = output.response[k, k] * overlap(J[k], J[k])
        if abs(radial_drift) < _CANCELLATION_RATIO * abs(diagonal_term):
            _correct_radial_drift(output.response[k], J, B, J[k], out.drift[k])
        for j in range(len(J)):
            out.diffusion[k, j] = output.diffusion[k, j]
    for i, d_mean in enumerate(output.d_means):
        out.steps[len(J) + i] = d_mean


@routine
def add_response_drift(
    response: Floats, weight: float, J: Floats, B: Floats, drift: Floats
) -> None:
    """Add to `drift` the one that follows from `response`, times `weight`.

    By Stein's lemma, ⟨F_k ξ⟩ = Σ_i ⟨∂F_k/∂h_i⟩ v_i, where v_i are the rows of `J` and then `B`.
    """
    for k in range(len(J)):
        for i in range(len(J) + len(B)):
            vector = J[i] if i < len(J) else B[i - len(J)]
            for c in range(len(vector)):
                drift[k, c] += weight * response[k, i] * vector[c]


@routine
def _correct_radial_drift(
    response: Floats, J: Floats, B: Floats, student: Floats, drift: Floats
) -> None:
    """Recompute the component of `drift` along `student`, if cancellation has lost it.

    It is Σ_i A_i |v_i| cos θ_i, for the `response` A and the fields' vectors v_i. If the A_i |v_i|
    sum to zero, as for a rule that learns only from errors, the result is of order θ², which the
    cosines do not resolve. It is then computed from 1 − cos θ_i, half the squared distance of the
    unit vectors.
    """
    total = size = 0.0
    for i in range(len(response)):
        term = response[i] * length(J[i] if i < len(J) else B[i - len(J)])
        total, size = total + term, size + abs(term)
    if not abs(total) < _SUM_ROUNDOFF * size:
        return
    radial_drift, norm = 0.0, length(student)
    for i in range(len(response)):
        vector = J[i] if i < len(J) else B[i - len(J)]
        vector_norm = length(vector)
        for c in range(len(vector)):
            radial_drift -= (
                response[i] * vector_norm * (vector[c] / vector_norm - student[c] / norm) ** 2 / 2
            )
    correction = radial_drift - overlap(drift, student) / norm
    for c in range(len(drift)):
        drift[c] += correction * student[c] / norm


class FormulaAveraging(Averaging):
    """Averages from the formulas in the rule's `exact`."""

    name, evaluations_per_log_time = "exact", 60
    # The averages are precise to about the machine epsilon ε.
    precision = Precision(
        default_rtol=1e-8,  # half of the digits, which leaves the others to cancellation
        step_tolerance_factor=1 / 8,  # tuned, so that the error of a curve is about `rtol`
        small_asymmetry=1e-6,  # here ε/asymmetry is within a factor 10 of a step's tolerance
        amplified_asymmetry=1e-5,  # a central difference is most precise near ∛ε
        stencil=((1.0, 0.5, 0.0, 0.0), (-1.0, -0.5, 0.0, 0.0)),  # a central difference
        difference_steps=(1e-7, 1e-5),  # near √ε and ∛ε
        forward_difference_step=1e-7,  # near √ε
        root_tolerance=1e-7,  # near √ε, to which a double root is determined
        min_root_distance=1e-5,  # 100 `root_tolerance`
        rest_tolerance=1e-6,  # 100 `default_rtol`
        min_bracket_width=1e-12,  # also the least `rtol` of the search: 500 ε for one step
        horizons=(1e12, 1e18, 1e24),  # the cost is only proportional to ln α
    )

    @property
    def _exact(self) -> Any:
        return self.model.rule.exact

    def get_unsupported_reason(self) -> str | None:
        if not self._exact:
            return "the rule has no `exact`"
        if lacks_d_averages(self.model.rule):
            return "the rule takes `d`, but its `averages` do not"
        declared = next(filter(None, self._evaluate_on_snapshots(self._exact.obstacle)), None)
        return declared or get_unsupported_data_reason(self.model, "averages")

    def _evaluate_on_snapshots(self, declared: Callable[[Mapping[str, Any]], Any]) -> Iterator[Any]:
        """Yield the value of the function `declared` for the settings of each snapshot."""
        return (declared(snapshot.settings) for snapshot in self.model.snapshots)

    @cached_property
    def seconds_per_evaluation(self) -> float:
        return self._estimate_total_seconds(max(self._evaluate_on_snapshots(self._exact.seconds)))

    def _estimate_total_seconds(self, seconds: float) -> float:
        """Return the time of all clusters: a formula's `seconds` plus the measured overhead."""
        data, field_count = self.model.data, self.model.K + self.model.M
        return data.cluster_count * (seconds + (4e-8 + 1e-8 * data.block_count) * field_count**2)

    @property
    def resolution(self) -> float:
        declared = self._exact.resolution
        return float(max(self._evaluate_on_snapshots(declared)) if callable(declared) else declared)

    @property
    def rule(self) -> RuleFunctionTable:
        return self.bound.get_function_table("averages", "eps_g")

    def get_solver_options(self, rtol: float) -> SolverOptions:
        return SolverOptions(
            implicit_order=6,
            difference_distance=max(1e-5 / rtol, 10.0),
            max_attempts=100_000,
            is_sampled=False,
            max_damped_error=1 / self.precision.step_tolerance_factor,
        )

    def open_averager(
        self, sampling_state: Arrays, threads: int, cancellation: CancellationFlag
    ) -> AbstractContextManager[FormulaAverager]:
        return self._averager_context

    @cached_property
    def _averager_context(self) -> AbstractContextManager[FormulaAverager]:
        return nullcontext(FormulaAverager(self.rule, create_formula_output(self.model, self.rule)))


class SignSumAveraging(FormulaAveraging):
    """Averages as sums over sign vectors, for a rule that declares `signs=True`.

    The sums have the signature of a rule's formulas, and so share their compiled solver.
    """

    @cached_property
    def bound(self) -> BoundRule:
        return BoundRule(self.model, use_sign_sums=True)

    def replace_model(self, model: Model) -> Self:
        _bag_sum_costs[model] = self._bag_sum_cost
        return super().replace_model(model)

    def get_unsupported_reason(self) -> str | None:
        model, formulas = self.model, FormulaAveraging(self.model, self.sample_count, self.seed)
        if self._field_count > MAX_SIGN_FIELDS:
            return f"`signs=True` supports up to K + M = {MAX_SIGN_FIELDS}, not {self._field_count}"
        if model.rule.normals or model.rule.uniforms:
            return "`signs=True` does not support the rule's own random numbers"
        sum_seconds = model.data.cluster_count * self._seconds_without_bag
        if (
            not formulas.get_unsupported_reason()
            and formulas.seconds_per_evaluation < _MIN_SPEEDUP * sum_seconds
        ):
            return "the rule's own formulas are about as fast"
        if (shape := BoundRule(model).shape).tuple_length or "position" in shape.reads:
            return "`signs=True` supports neither p.position nor a tuple that `step` returns"
        if reason := get_unsupported_data_reason(model, "averages", use_sign_sums=True):
            return reason
        return None if self._bag_sum_cost.sum_count else TOO_MANY_SUMS_MESSAGE

    @property
    def seconds_per_evaluation(self) -> float:
        lane_count = max(2**self._field_count, 8) * self._bag_sum_cost.sum_count
        cluster_seconds = (
            self._seconds_without_bag
            + 1e-9 * self.model.K * lane_count
            + self._bag_sum_cost.seconds
        )
        return self.model.data.cluster_count * cluster_seconds

    @property
    def resolution(self) -> float:
        """Where three fields nearly coincide, an orthant probability is known only to 10⁻¹⁶.

        With this value, the error bound of ε_g covers that error wherever it exceeds a millionth.
        """
        return 0.0 if self._field_count == 2 else 1e-26

    @property
    def _field_count(self) -> int:
        return self.model.K + self.model.M

    @property
    def _seconds_without_bag(self) -> float:
        n = self._field_count
        return 1e-6 + estimate_orthant_seconds(n) + n * estimate_orthant_seconds(n - 1)

    @property
    def _bag_sum_cost(self) -> BagSumCost:
        if self.model not in _bag_sum_costs:
            # Not `self.bound`: if cached before a run, it would not share the run's validation.
            _bag_sum_costs[self.model] = BoundRule(self.model).count_bag_sums()
        return _bag_sum_costs[self.model]
