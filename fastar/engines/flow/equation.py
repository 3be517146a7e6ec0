"""The flow equation, from which trajectories, `fastar.flow` and the analyses get their rates.

With the averages `drift` and `diffusion`, the weight decay γ, and ⊥ for the last K coordinates:

    d along/dα = drift − γ along
    d across/dα = drift⊥ J⊥ᵀ + J⊥ drift⊥ᵀ + diffusion − 2γ across

The rule's `d.J`, the teachers' drift and the spherical constraint each add a term.
"""

from typing import NamedTuple, Self

import numpy as np

from fastar.compiler.kernel_interface import RuleFunctionTable, get_decay, get_teacher_drift
from fastar.compiler.tiles import ABSENT, count_step_rows
from fastar.engines.field_distribution import FieldDistributions, create_distributions
from fastar.model import Model
from fastar.model.state import State, Students
from fastar.model.state.coordinates import count_coordinates, total_overlap
from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import inline, routine
from fastar.toolkit import overlap


class Averages(NamedTuple):
    """Means of the steps F = f + g over patterns ξ, with a leading axis of clusters or blocks."""

    drift: Floats  # ⟨F_k ξ_c⟩, for each of the students' coordinates c
    diffusion: Floats  # ⟨F_k F_j⟩
    # ⟨F⟩, which is needed only if the clusters have means, and then ⟨d⟩. Of the block averages, the
    # first block holds the total.
    steps: Floats

    @classmethod
    def zeros(cls, model: Model, rule: RuleFunctionTable, *leading: int) -> Self:
        """Return zeroed averages for `rule` in `model`, with `leading` axes of these sizes."""
        shapes = (
            (model.K, count_coordinates(model)),
            (model.K, model.K),
            (count_step_rows(rule.rows),),
        )
        return cls(*(np.zeros((*leading, *shape)) for shape in shapes))


@inline
def select_averages(averages: Averages, i: int) -> Averages:
    """Return a view of `averages` at index `i` of the leading axis."""
    return Averages(averages.drift[i], averages.diffusion[i], averages.steps[i])


class FlowEvaluation(NamedTuple):
    """A state, and the intermediate results and rates of one evaluation of the flow there."""

    state: State
    students: Students
    distributions: FieldDistributions
    cluster_averages: Averages  # in the coordinates of each cluster's distribution
    block_averages: Averages  # over all clusters; the same arrays for standard normal inputs
    velocity: State  # d state/dα
    stretch_rates: Floats  # scratch: d ln|J_k|/dα without the spherical constraint

    @classmethod
    def zeros(cls, model: Model, rule: RuleFunctionTable) -> Self:
        """Return a zeroed evaluation for `rule` in `model`."""
        data = model.data
        distributions = create_distributions(model, rule, model.teachers.observed_vectors)
        cluster_averages = Averages.zeros(model, rule, data.cluster_count)
        block_averages = (
            cluster_averages
            if data.is_standard_normal
            else Averages.zeros(model, rule, data.block_count)
        )
        state, velocity, students = State.zeros(model), State.zeros(model), Students.zeros(model)
        return cls(
            state,
            students,
            distributions,
            cluster_averages,
            block_averages,
            velocity,
            np.zeros(model.K),
        )


@routine
def mix_clusters(
    distributions: FieldDistributions, cluster_averages: Averages, block_averages: Averages
) -> None:
    """Set `block_averages` to the weighted sum of `cluster_averages`, in block coordinates."""
    block_averages.drift.fill(0.0)
    block_averages.diffusion.fill(0.0)
    block_averages.steps.fill(0.0)
    for c, weight in enumerate(distributions.weights):
        for k in range(cluster_averages.drift.shape[1] if weight else 0):
            _add_cluster_drift(distributions, c, k, cluster_averages, block_averages.drift)
            for b, share in enumerate(distributions.inputs.shares):
                variance = weight * share * distributions.inputs.deviations[c, b] ** 2
                for j in range(cluster_averages.drift.shape[1]):
                    block_averages.diffusion[b, k, j] += (
                        variance * cluster_averages.diffusion[c, k, j]
                    )
        for i in range(cluster_averages.steps.shape[1] if weight else 0):
            block_averages.steps[0, i] += weight * cluster_averages.steps[c, i]


@inline
def _add_cluster_drift(
    distributions: FieldDistributions, c: int, k: int, cluster_averages: Averages, out: Floats
) -> None:
    """Add cluster `c`'s term of ⟨F_k ξ⟩ to `out`, for ξ = √s z + Σ_m (μ_m + √ω_m a_m) B_m."""
    inputs, axes, weight = distributions.inputs, distributions.axes, distributions.weights[c]
    block_count, _, size = out.shape
    for i in range(size):
        drift = weight * cluster_averages.drift[c, k, i]
        for b in range(block_count):
            for a in range(size):
                out[b, k, a] += drift * inputs.deviations[c, b] * axes[c, i, b * size + a]
    for m, spike in enumerate(inputs.spikes):
        along = inputs.means[c, m] * cluster_averages.steps[c, k]
        for i in range(size):
            along += spike * cluster_averages.drift[c, k, i] * axes[c, i, block_count * size + m]
        for b in range(block_count if along else 0):
            for a in range(size):
                out[b, k, a] += weight * along * inputs.tracked[b, m, a]


@routine
def apply_flow_equation(rule: RuleFunctionTable, evaluation: FlowEvaluation, alpha: float) -> None:
    """Set `evaluation.velocity` at `alpha`, from its state, its students and its block averages."""
    (along, across, _), J, rates = evaluation.state, evaluation.students.J, evaluation.velocity
    (drift, diffusion, steps), (block_count, K, size) = evaluation.block_averages, J.shape
    decay, teacher_drift = get_decay(rule, alpha), get_teacher_drift(rule, alpha)
    for b in range(block_count):
        for k in range(K):
            for c in range(along.shape[2]):
                rates.along[b, k, c] = drift[b, k, c] - decay * along[b, k, c]
            for j in range(K):
                drift_k_on_j = drift_j_on_k = 0.0
                for c in range(size - K, size):
                    drift_k_on_j += drift[b, k, c] * J[b, j, c]
                    drift_j_on_k += drift[b, j, c] * J[b, k, c]
                rates.across[b, k, j] = (
                    drift_k_on_j + drift_j_on_k + diffusion[b, k, j] - 2 * decay * across[b, k, j]
                )
    for i in range(len(rates.variables)):
        rates.variables[i] = steps[0, K + i]
    for i in range(K * K if rule.rows.dJ != ABSENT else 0):
        add_rate_along_student(evaluation, i // K, i % K, steps[0, rule.rows.dJ + i])
    if teacher_drift:
        _add_teacher_drift(evaluation, teacher_drift)
    if rule.sphere:
        _project_onto_sphere(evaluation)


@routine
def add_rate_along_student(evaluation: FlowEvaluation, k: int, j: int, rate: float) -> None:
    """Add `rate` × J_j to dJ_k/dα in `evaluation.velocity`."""
    (along, across, _), rates = evaluation.state, evaluation.velocity
    for b in range(len(along)):
        for c in range(along.shape[2]):
            rates.along[b, k, c] += rate * along[b, j, c]
        for i in range(along.shape[1]):
            rates.across[b, k, i] += rate * across[b, j, i]
            rates.across[b, i, k] += rate * across[b, i, j]


@routine
def _add_teacher_drift(evaluation: FlowEvaluation, delta: float) -> None:
    """Add the effect of teachers that drift at the rate `delta`: `along` decays into `across`."""
    along, rates = evaluation.state.along, evaluation.velocity
    for b in range(len(along)):
        for k in range(along.shape[1]):
            for c in range(along.shape[2]):
                rates.along[b, k, c] -= delta * along[b, k, c]
            for j in range(along.shape[1]):
                rates.across[b, k, j] += 2 * delta * overlap(along[b, k], along[b, j])


@routine
def _project_onto_sphere(evaluation: FlowEvaluation) -> None:
    """Remove from `evaluation.velocity` the radial part of each student's motion."""
    stretch_rates = evaluation.stretch_rates
    for k in range(len(stretch_rates)):
        Q = total_overlap(evaluation.students.J, k, k)
        stretch_rates[k] = compute_growth_rate(evaluation, k) / (2 * Q)
    for k in range(len(stretch_rates)):
        add_rate_along_student(evaluation, k, k, -stretch_rates[k])


@inline
def compute_growth_rate(evaluation: FlowEvaluation, k: int) -> float:
    """Return dQ_kk/dα of student `k`, from `evaluation.velocity`."""
    along, rates, total = evaluation.state.along, evaluation.velocity, 0.0
    for b in range(len(along)):
        total += 2 * overlap(along[b, k], rates.along[b, k]) + rates.across[b, k, k]
    return total
