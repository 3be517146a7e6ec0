"""The flow in the local coordinates u of one step, its *chart*.

With the Cholesky factorisation F Fᵀ = across₀ at the start of the step,

    along = along₀ + F a          across = across₀ + F E Fᵀ

and u lists a, the lower triangle of E, and the variables' changes divided by their scales. However
small `across` is, the state is then feasible while u is well below 1, the flow is nonlinear over
distances of order 1, and the noise is of order 1/√N.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastar.compiler.kernel_interface import RuleFunctionTable
from fastar.engines.diffusion.propagator import compute_max_norm
from fastar.engines.field_distribution import update_nonzero_distributions
from fastar.engines.flow.averaging.base import STATELESS_EPOCH, Averager, compute_averages
from fastar.engines.flow.equation import FlowEvaluation, add_rate_along_student, apply_flow_equation
from fastar.model import Model
from fastar.model.model import count_overlaps
from fastar.model.state import State
from fastar.model.state.coordinates import factorize_overlaps
from fastar.model.state.state import squared_length, try_factorize_overlaps
from fastar.numerics.arrays import Floats, Integers
from fastar.numerics.cancellation import CancellationFlag
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.jit.intrinsics import prevent_inlining

_ROUNDOFF = 2e-16
# Bounds of a chart's *precision*: the square root of the roundoff of u.
_MIN_PRECISION, _MAX_PRECISION = 1e-7, 1e-3


_FEASIBILITY_MARGIN = 1e4  # `across` may be infeasible by this multiple of its roundoff
_SPHERE_RESTORING_RATE = 0.1  # relative to the flow's fastest rate


class ChartIndices(NamedTuple):
    """The index in u of each entry of a state."""

    along: Integers
    across: Integers
    variables: Integers


class Chart(NamedTuple):
    """The local coordinates around `origin`. `factorize_chart` updates the factors."""

    origin: State
    indices: ChartIndices
    scales: Floats  # of the variables
    shares: Floats  # of the inputs, in each block
    resolution: float  # the averages do not resolve smaller squared angles
    min_Q: float  # a smaller Q counts as 0
    factors: Floats  # F[block]
    inverses: Floats
    regularized: Floats  # scratch, K × K


class LocalFlow(NamedTuple):
    """The data needed to evaluate the flow in `chart`."""

    rule: RuleFunctionTable
    averager: Averager
    cancellation: CancellationFlag  # once set, no rates exist
    evaluation: FlowEvaluation  # at the most recently evaluated state
    chart: Chart
    scalars: Any  # those of the `ReplicaState`
    squared_radii: Floats  # each student's Q on the sphere; else empty
    min_difference_step: float  # of a finite difference


def count_chart_coordinates(model: Model) -> int:
    """Return the length of u for `model`."""
    return count_overlaps(model) + model.variable_count


def create_chart(model: Model, origin: State, scales: Floats, resolution: float) -> Chart:
    """Return a chart that shares the arrays `origin` and `scales` with its caller."""
    K = model.K
    blocks = model.data.block_count
    positions = np.arange(count_chart_coordinates(model))
    along, lower, variables = np.split(positions, [origin.along.size, len(positions) - len(scales)])
    across, (k, j) = np.zeros((blocks, K, K), np.int64), np.tril_indices(K)
    across[:, k, j] = across[:, j, k] = lower.reshape(blocks, -1)
    indices = ChartIndices(along.reshape(origin.along.shape), across, variables)
    min_Q, shares = 1e-60 * float(model.teachers.T.max()), model.data.shares
    (factors, inverses), regularized = np.zeros((2, blocks, K, K)), np.zeros((K, K))
    return Chart(origin, indices, scales, shares, resolution, min_Q, factors, inverses, regularized)


@routine
def compute_across_roundoff(chart: Chart) -> float:
    """Return a bound on the roundoff of `across` at the origin of `chart`."""
    Q = 0.0
    for k in range(len(chart.regularized)):
        Q = max(Q, squared_length(chart.origin, k))
    return (chart.resolution + (_ROUNDOFF / _MAX_PRECISION) ** 2) * Q + chart.min_Q


@routine
def factorize_chart(chart: Chart) -> float:
    """Set the factors of `chart` and their inverses from its origin, and return its precision.

    The diagonal of `across` is increased until u keeps a few digits despite roundoff.
    """
    prevent_inlining()
    regularized = chart.regularized
    across_roundoff = compute_across_roundoff(chart)
    u_roundoff = _MIN_PRECISION**2
    for b, across in enumerate(chart.origin.across):
        factor, inverse = chart.factors[b], chart.inverses[b]
        for k in range(len(regularized)):
            for j in range(k + 1):
                regularized[k, j] = across[k, j]
            regularized[k, k] += (
                across_roundoff * chart.shares[b] + _ROUNDOFF * across[k, k]
            ) / _MAX_PRECISION**2
        factorize_overlaps(regularized[:, :0], regularized, factor)
        for k in range(len(regularized)):
            pivot = factor[k, k] ** 2
            u_roundoff = max(
                u_roundoff, (across_roundoff * chart.shares[b] + _ROUNDOFF * across[k, k]) / pivot
            )
            u_roundoff = max(
                u_roundoff, _ROUNDOFF * math.sqrt(squared_length(chart.origin, k) / pivot)
            )
            for j in range(k + 1):
                entry = 1.0 if j == k else 0.0
                for i in range(j, k):
                    entry -= factor[k, i] * inverse[i, j]
                inverse[k, j] = entry / factor[k, k]
    return min(math.sqrt(u_roundoff), _MAX_PRECISION)


@routine
def set_state_from_chart(chart: Chart, u: Floats, state: State) -> None:
    """Set `state` to the point with the coordinates `u`."""
    origin, indices = chart.origin, chart.indices
    for i, index in enumerate(indices.along.flat):
        state.along.flat[i] = u[index]
    for i, index in enumerate(indices.across.flat):
        state.across.flat[i] = u[index]
    _transform_state(chart.factors, state)
    for i in range(state.along.size):
        state.along.flat[i] += origin.along.flat[i]
    for i in range(state.across.size):
        state.across.flat[i] += origin.across.flat[i]
    for i, index in enumerate(indices.variables):
        state.variables[i] = origin.variables[i] + chart.scales[i] * u[index]


@routine
def transform_rates(chart: Chart, velocity: State, out: Floats) -> None:
    """Set `out` to du/dα for the state's rates `velocity`, which are overwritten."""
    prevent_inlining()
    indices = chart.indices
    _transform_state(chart.inverses, velocity)
    for i, index in enumerate(indices.along.flat):
        out[index] = velocity.along.flat[i]
    for i, index in enumerate(indices.across.flat):
        out[index] = velocity.across.flat[i]
    for i, index in enumerate(indices.variables):
        out[index] = velocity.variables[i] / chart.scales[i]


@inline
def _transform_state(matrices: Floats, state: State) -> None:
    """Set along = F along and across = F across Fᵀ, for lower triangular F = `matrices[block]`."""
    (blocks, K, frame), along, across = state.along.shape, state.along, state.across
    for b in range(blocks):
        for k in range(K - 1, -1, -1):
            for c in range(frame):
                along[b, k, c] = _multiply_row(matrices[b], k, along[b, :, c])
            for j in range(K):
                across[b, k, j] = _multiply_row(matrices[b], k, across[b, :, j])
        for k in range(K):
            for j in range(k, -1, -1):
                across[b, k, j] = across[b, j, k] = _multiply_row(matrices[b], j, across[b, k])


@inline
def _multiply_row(lower: Floats, k: int, vector: Floats) -> float:
    """Return entry `k` of `lower @ vector`, for a lower triangular matrix."""
    total = 0.0
    for j in range(k + 1):
        total += lower[k, j] * vector[j]
    return total


@routine
def set_evaluation_state(flow: LocalFlow, u: Floats) -> bool:
    """Set the state and students of `flow.evaluation` to `u`; return whether that is feasible."""
    prevent_inlining()
    state, students = flow.evaluation.state, flow.evaluation.students
    set_state_from_chart(flow.chart, u, state)
    return try_factorize_overlaps(
        state,
        students,
        _FEASIBILITY_MARGIN * 1e-16,
        _FEASIBILITY_MARGIN * compute_across_roundoff(flow.chart),
    )


@routine
def update_sampling_plan(flow: LocalFlow, alpha: float) -> None:
    """Plan the averager's sampling at `alpha`, for the state of `flow.evaluation`."""
    prevent_inlining()
    update_nonzero_distributions(
        flow.rule, flow.evaluation.distributions, flow.evaluation.students, alpha
    )
    flow.averager.begin_epoch(STATELESS_EPOCH, alpha, flow.evaluation.distributions)


@routine
def compute_chart_rates(flow: LocalFlow, alpha: float, u: Floats, out: Floats) -> bool:
    """Set `out` to du/dα at `alpha` and `u`, and return whether it exists and is finite."""
    prevent_inlining()
    evaluation, scalars = flow.evaluation, flow.scalars[0]
    if flow.cancellation.is_set() or not set_evaluation_state(flow, u):
        return False
    update_nonzero_distributions(flow.rule, evaluation.distributions, evaluation.students, alpha)
    compute_averages(flow.averager, int(scalars.part_count), evaluation)
    apply_flow_equation(flow.rule, evaluation, alpha)
    # The flow conserves any length, so without a restoring term radial errors would accumulate.
    for k, squared_radius in enumerate(flow.squared_radii):
        excess = squared_length(evaluation.state, k) / squared_radius - 1
        add_rate_along_student(
            evaluation, k, k, -_SPHERE_RESTORING_RATE * scalars.stiffness * excess / 2
        )
    transform_rates(flow.chart, evaluation.velocity, out)
    is_finite = True
    for rate in out:
        is_finite &= math.isfinite(rate)
    return is_finite


@routine
def compute_jacobian(
    flow: LocalFlow, slope: Floats, precision: float, scratch: Floats, A: Floats
) -> bool:
    """Set `A` to the Jacobian at the chart's origin, and return whether it exists.

    `slope` holds the rates there, and `scratch` has two rows. The Jacobian's own error is
    subtracted from its diagonal, so that a neutral direction cannot appear unstable.
    """
    prevent_inlining()
    scalars = flow.scalars[0]
    u = scratch[0]
    perturbed_rates = scratch[1]
    across = flow.chart.indices.across
    step = max(precision, flow.min_difference_step)
    for i in range(len(u)):
        # Perturb an off-diagonal entry with its two diagonal ones, so that even a singular `across`
        # stays feasible. The second loop subtracts their columns.
        pair = _find_diagonal_indices(across, i)
        u.fill(0.0)
        u[i] = u[pair[0]] = u[pair[1]] = step
        if not compute_chart_rates(flow, scalars.alpha, u, perturbed_rates):
            return False
        for row in range(len(u)):
            A[row, i] = (perturbed_rates[row] - slope[row]) / step
    for i in range(len(u)):
        pair = _find_diagonal_indices(across, i)
        for row in range(len(u) if pair[0] != i else 0):
            A[row, i] -= A[row, pair[0]] + A[row, pair[1]]
    stiffness = estimate_stiffness(A)
    for i in range(len(u)):
        A[i, i] -= precision * min(compute_max_norm(A[i]), stiffness)
    return True


@routine
def estimate_stiffness(A: Floats) -> float:
    """Return the largest absolute diagonal entry of `A`, an estimate of its fastest rate."""
    max_rate = 0.0
    for i in range(len(A)):
        max_rate = max(max_rate, abs(A[i, i]))
    return max_rate


@routine
def _find_diagonal_indices(across: Integers, i: int) -> tuple[int, int]:
    """Return the indices of the diagonal entries in the row and column of coordinate `i`.

    Return (`i`, `i`) unless it is an off-diagonal entry of `across`.
    """
    for indices in across:
        for k in range(len(indices) if indices[0, 0] <= i <= indices[-1, -1] else 0):
            for j in range(k):
                if indices[k, j] == i:
                    return indices[k, k], indices[j, j]
    return i, i
