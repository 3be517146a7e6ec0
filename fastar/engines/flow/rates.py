"""Evaluates the flow's right-hand side at given states."""

import math
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastar.compiler.kernel_interface import RuleFunctionTable
from fastar.engines.field_distribution import update_nonzero_distributions
from fastar.engines.flow.averaging.base import (
    STATELESS_EPOCH,
    Averager,
    Averaging,
    compute_averages,
    specialize_kernel,
)
from fastar.engines.flow.averaging.selection import choose_averaging
from fastar.engines.flow.equation import FlowEvaluation, apply_flow_equation
from fastar.errors import RuleError, SpecError
from fastar.model import Model
from fastar.model.matrices import parse_gram_matrix, parse_matrix
from fastar.model.state import State
from fastar.model.state.start import build_initial_variables, split_overlaps
from fastar.model.state.state import copy_state, select_state, try_factorize_overlaps
from fastar.numerics.arrays import Floats, Integers
from fastar.numerics.cancellation import CancellationFlag
from fastar.numerics.jit.compilation import compile_entry_point, kernel, routine
from fastar.toolkit import overlap

# Given overlaps count as feasible within roundoff: `across` may be off by a fraction of itself, as
# after nine printed digits, or by 45 ulps of the Q from which it was computed by subtraction.
_RELATIVE_SLACK, _SLACK_PER_Q = 1e-9, 1e-14


class _StateBatch(NamedTuple):
    """The inputs and outputs of `RateEvaluator.evaluate_states`. All have the same first axis."""

    states: State
    alpha: Floats
    epochs: Integers
    velocities: State


class RateEvaluator:
    """Evaluates the rates of one `repeat` of `averaging`. It is not thread-safe.

    An evaluation raises `Cancelled` soon after `cancellation` is set.
    """

    def __init__(
        self,
        averaging: Averaging,
        repeat: int = 0,
        threads: int = 1,
        cancellation: CancellationFlag | None = None,
    ) -> None:
        self.averaging, self._threads, self._rule = averaging, threads, averaging.rule
        self._cancellation = cancellation or CancellationFlag.create()
        self.evaluation = FlowEvaluation.zeros(averaging.model, self._rule)
        self._sampling_state = averaging.create_sampling_state(repeat)
        self._entry: Callable[..., bool] | None = None

    def compile(self) -> None:
        """Compile the kernel of `evaluate_state`, or load it from the cache."""
        with self.averaging.open_averager(self._sampling_state, 1, self._cancellation) as averager:
            self._get_entry(averager)

    def evaluate_state(self, alpha: float) -> bool:
        """Complete `evaluation` from its state at `alpha`. Return whether that state is feasible.

        A sampled flow uses the same samples in every call.
        """
        with self.averaging.open_averager(
            self._sampling_state, self._threads, self._cancellation
        ) as averager:
            entry = self._get_entry(averager)
            is_feasible = entry(
                averager, self._rule, self.evaluation, float(alpha), STATELESS_EPOCH
            )
        self._cancellation.raise_if_set()
        return is_feasible

    def evaluate_states(self, states: State, alpha: Floats, epochs: Integers) -> State:
        """Return the rates at `states`, NaN at infeasible ones. Equal `epochs` share samples."""
        velocities = State.full(self.averaging.model, math.nan, len(alpha))
        batch = _StateBatch(states, alpha, epochs, velocities)
        with self.averaging.open_averager(
            self._sampling_state, self._threads, self._cancellation
        ) as averager:
            compiled = specialize_kernel(_compute_batch_rates, averager)
            compiled(averager, self._rule, self.evaluation, batch, self._cancellation)
        self._cancellation.raise_if_set()
        return velocities

    def _get_entry(self, averager: Averager) -> Callable[..., bool]:
        if self._entry is None:
            compiled = specialize_kernel(_compute_rates, averager)
            self._entry = compile_entry_point(
                compiled, averager, self._rule, self.evaluation, 0.0, STATELESS_EPOCH
            )
        return self._entry


@routine
def _compute_rates(
    averager: Averager,
    rule: RuleFunctionTable,
    evaluation: FlowEvaluation,
    alpha: float,
    epoch: int,
) -> bool:
    """Set the rates at `evaluation.state`, or return False if no vectors have those overlaps."""
    Q = 0.0
    for block in evaluation.state.along:
        for along in block:
            Q = max(Q, overlap(along, along))
    students = evaluation.students
    if not try_factorize_overlaps(evaluation.state, students, _RELATIVE_SLACK, _SLACK_PER_Q * Q):
        return False
    update_nonzero_distributions(rule, evaluation.distributions, students, alpha)
    averager.begin_epoch(epoch, alpha, evaluation.distributions)
    compute_averages(averager, averager.part_count, evaluation)
    apply_flow_equation(rule, evaluation, alpha)
    return True


@routine
def _compute_batch_rates(
    averager: Averager,
    rule: RuleFunctionTable,
    evaluation: FlowEvaluation,
    batch: _StateBatch,
    cancellation: CancellationFlag,
) -> None:
    """Set `batch.velocities` at each feasible state, until `cancellation` is set."""
    for i, alpha in enumerate(batch.alpha):
        if cancellation.is_set():
            return
        copy_state(select_state(batch.states, i), evaluation.state)
        if _compute_rates(averager, rule, evaluation, alpha, batch.epochs[i]):
            copy_state(evaluation.velocity, select_state(batch.velocities, i))


class RightHandSide:
    """The function (Q, R, alpha) → (dQ/dα, dR/dα): the order-parameter ODEs of the papers."""

    def __init__(self, averaging: Averaging, start: Mapping[str, Any], threads: int) -> None:
        self._rates, self._lock = RateEvaluator(averaging, threads=threads), threading.Lock()
        model, shares = averaging.model, np.sqrt(averaging.model.data.teacher_shares)[:, None, None]
        self._start, self._variables = start, build_initial_variables(model, start, "start.")
        self._tracked = shares * model.teachers.tracked_vectors
        self._dual_basis = model.dual_basis / np.where(shares, shares, np.inf)

    def __call__(
        self, Q: ArrayLike, R: ArrayLike, alpha: float = 0.0, **variables: ArrayLike
    ) -> tuple[Floats, ...]:
        """Return dQ/dα, dR/dα and then the rates of the given `variables`, in their order.

        A number for `Q` or `R` is that value on the diagonal. With blocks, give a matrix for each.
        Variables that are not given have their initial values.
        """
        rates, model = self._rates, self._rates.averaging.model
        evaluation, values = rates.evaluation, self._parse_variables(variables)
        Q = self._parse_block_matrices("Q", Q, model.K)
        R = self._parse_block_matrices("R", R, len(model.teachers.T))
        dQ, dR = np.empty(Q.shape), np.empty(R.shape)
        with self._lock:
            evaluation.state.variables[:] = values
            if not (
                _convert_overlaps(Q, R, self._tracked, self._dual_basis, evaluation.state)
                and rates.evaluate_state(float(alpha))
            ):
                # These calls raise a more specific error, if there is one.
                split_overlaps(
                    model, parse_gram_matrix("Q", Q.sum(axis=0), model.K), R.sum(axis=0), "R"
                )
                raise SpecError("Q, R: no vectors have these overlaps")
            if not _convert_rates(evaluation.state, evaluation.velocity, self._tracked, dQ, dR):
                raise RuleError(rates.averaging.bound.explain_failure(evaluation.students, alpha))
            variable_rates = [
                evaluation.velocity.variables[model.variable_slices[name]].copy()
                for name in variables
            ]
        return (dQ, dR, *variable_rates) if len(dQ) > 1 else (dQ[0], dR[0], *variable_rates)

    def _parse_variables(self, variables: Mapping[str, Any]) -> Floats:
        """Return the values of all variables: those in `variables`, and else the initial ones."""
        if not variables:
            return self._variables
        model = self._rates.averaging.model
        if unknown := variables.keys() - model.variable_slices:
            declared = ", ".join(model.variable_slices) or "none"
            raise SpecError(f"{min(unknown)}: the rule has no such variable; it has {declared}")
        return build_initial_variables(model, {**self._start, **variables})

    def _parse_block_matrices(self, key: str, value: Any, columns: int) -> Floats:
        """Return the argument `key`, whose value is `value`, as [block, K, `columns`]."""
        model = self._rates.averaging.model
        if (block_count := model.data.block_count) == 1:
            return np.ascontiguousarray(parse_matrix(key, value, model.K, columns))[None]
        if np.ndim(value) != 3 or len(value) != block_count:
            raise SpecError(
                f"{key}: expected a matrix for each of the {block_count} blocks, "
                f"as in `{key}_block`"
            )
        return np.array(
            [
                parse_matrix(f"{key}[{b}]", matrix, model.K, columns)
                for b, matrix in enumerate(value)
            ]
        )


def create_right_hand_side(
    model: Model,
    start: Mapping[str, Any],
    method: str = "auto",
    samples: int | None = None,
    seed: int = 0,
    threads: int = 1,
) -> RightHandSide:
    """Return the right-hand side of `model`. The table `start` gives the variables' defaults."""
    return RightHandSide(choose_averaging(model, method, samples, seed, "theory"), start, threads)


@kernel
def _convert_overlaps(
    Q: Floats, R: Floats, tracked: Floats, dual_basis: Floats, state: State
) -> bool:
    """Set `state` from `Q` and `R`.

    Return False if `Q` is not symmetric, or `R` contradicts a linear dependence of the teachers
    `tracked`.
    """
    is_consistent = True
    for b in range(len(Q)):
        along, across, overlaps = state.along[b], state.across[b], Q[b]
        for k in range(len(along)):
            for c in range(along.shape[1]):
                along[k, c] = overlap(R[b, k], dual_basis[b, :, c])
            for j in range(k + 1):
                across[k, j] = across[j, k] = overlaps[k, j] - overlap(along[k], along[j])
                slack = 1e-7 * math.sqrt(abs(overlaps[k, k] * overlaps[j, j]))
                is_consistent &= abs(overlaps[k, j] - overlaps[j, k]) <= slack
            for m, teacher in enumerate(tracked[b]):
                slack = 1e-7 * math.sqrt(abs(overlaps[k, k]) * overlap(teacher, teacher))
                is_consistent &= abs(overlap(along[k], teacher) - R[b, k, m]) <= slack
    return is_consistent


@kernel
def _convert_rates(state: State, rates: State, tracked: Floats, dQ: Floats, dR: Floats) -> bool:
    """Set `dQ` and `dR` from `rates` by the product rule. Return whether all rates are finite."""
    is_finite = True
    for rate in rates.variables:
        is_finite &= math.isfinite(rate)
    for b in range(len(dQ)):
        along, along_rates = state.along[b], rates.along[b]
        for k in range(len(along)):
            for j in range(len(along)):
                dQ[b, k, j] = (
                    overlap(along_rates[k], along[j])
                    + overlap(along_rates[j], along[k])
                    + rates.across[b, k, j]
                )
                is_finite &= math.isfinite(dQ[b, k, j])
            for m, teacher in enumerate(tracked[b]):
                dR[b, k, m] = overlap(along_rates[k], teacher)
    return is_finite
