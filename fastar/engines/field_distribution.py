"""The joint distribution of the students' and the teachers' fields in each cluster.

The fields are linear in a pattern's standard normal variates: one for each coordinate of each
block, and one for each spike. They depend on only K + M orthonormal combinations z of these, the
`axes`, however many blocks there are. So in each cluster the fields are (J, B) z + means, and the
code that averages over them needs no knowledge of blocks or spikes.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fastar.compiler.kernel_interface import (
    FieldDistribution,
    RuleFunctionTable,
    write_cluster_weights,
    write_context,
    write_overlaps,
)
from fastar.model import Model
from fastar.model.matrices import factorize_gram_matrix, pseudo_inverse
from fastar.model.state.coordinates import (
    Students,
    ensure_nonzero_lengths,
    pad_teachers,
    split_into_blocks,
)
from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import inline, kernel, routine
from fastar.numerics.jit.memory import copy_array
from fastar.toolkit import length, overlap

# A residual of Gram–Schmidt orthogonalisation below this fraction of the field's length is zero.
_RESIDUAL_ROUNDOFF = 4e-16


class InputStatistics(NamedTuple):
    """The table `[data]`, as kernels read it."""

    is_standard_normal: bool  # whether the inputs are standard normal
    deviations: Floats  # √s[cluster, block]
    means: Floats  # μ[cluster, teacher]
    spikes: Floats  # √ω[teacher]
    shares: Floats  # φ[block]
    tracked: Floats  # the tracked teachers, [block, teacher, coordinate]


class FieldDistributions(NamedTuple):
    """The `FieldDistribution` of every cluster. All but `inputs` are indexed by the cluster."""

    inputs: InputStatistics
    weights: Floats  # the clusters' probabilities
    J: Floats  # [cluster, student, axis]
    B: Floats  # [cluster, teacher, axis]
    means: Floats  # [cluster, field], with the students' fields first
    lanes: Floats  # [cluster, row]: one lane of a tile, with the context written
    axes: Floats  # [cluster, axis, variate]: the blocks' coordinates, and then the spikes


@lru_cache(maxsize=8)
def _get_input_statistics(model: Model) -> InputStatistics:
    data = model.data
    tracked = split_into_blocks(pad_teachers(model.teachers.tracked_vectors, model), model)
    deviations, spikes = np.sqrt(data.variances), np.sqrt(data.spikes)
    return InputStatistics(
        data.is_standard_normal, deviations, data.means, spikes, data.shares, tracked
    )


def create_distributions(
    model: Model, rule: RuleFunctionTable, teachers: Floats
) -> FieldDistributions:
    """Return distributions for the vectors `teachers`. `update_distributions` adds the students."""
    data, inputs, B = model.data, _get_input_statistics(model), pad_teachers(teachers, model)[None]
    cluster_count, (_, M, size), T = data.cluster_count, B.shape, model.teachers.T
    means = np.zeros((cluster_count, model.K + M))
    axes = np.zeros((cluster_count, size, data.block_count * size + M))
    if not data.is_standard_normal:
        B, means[:, model.K :] = np.zeros((cluster_count, M, size)), data.means @ T
        for c, deviations in enumerate(inputs.deviations):
            fields = np.hstack([*(deviations[:, None, None] * inputs.tracked), T * inputs.spikes])
            covariance = fields @ fields.T
            B[c, :, :M] = root = factorize_gram_matrix(covariance)
            axes[c, :M] = root.T @ pseudo_inverse(covariance) @ fields
    J, lanes = np.zeros((cluster_count, model.K, size)), np.zeros((cluster_count, rule.rows.total))
    return FieldDistributions(inputs, np.zeros(cluster_count), J, B, means, lanes, axes)


@inline
def get_distribution(distributions: FieldDistributions, cluster: int) -> FieldDistribution:
    """Return a view of the distribution of `cluster`."""
    return FieldDistribution(
        distributions.J[cluster],
        distributions.B[cluster],
        distributions.means[cluster],
        distributions.lanes[cluster],
    )


@routine
def update_distributions(
    rule: RuleFunctionTable, distributions: FieldDistributions, students: Students, alpha: float
) -> None:
    """Set the weights, the context and the students' fields of `distributions` at `alpha`."""
    rows, J, tracked = rule.rows, students.J, distributions.inputs.tracked
    write_cluster_weights(rule, alpha, distributions.weights)
    for c in range(len(distributions.weights)):
        write_context(rows, distributions.lanes[c], alpha, 0, c, students.variables)
        for b in range(len(J)):
            write_overlaps(rows, distributions.lanes[c], b, J[b], J[b], tracked[b], overlap, ())
        if distributions.inputs.is_standard_normal:
            copy_array(J, distributions.J)
        else:
            _orthogonalize_student_fields(distributions, c, J)


@routine
def update_nonzero_distributions(
    rule: RuleFunctionTable, distributions: FieldDistributions, students: Students, alpha: float
) -> None:
    """Do `update_distributions`, but give zero-length students a minute length, in place."""
    ensure_nonzero_lengths(students.J)
    update_distributions(rule, distributions, students, alpha)
    ensure_nonzero_lengths(
        distributions.J[: 0 if distributions.inputs.is_standard_normal else len(distributions.J)]
    )


@kernel
def update_distributions_from_python(
    rule: RuleFunctionTable, distributions: FieldDistributions, students: Students, alpha: float
) -> None:
    """Do `update_distributions`, as a kernel that Python can call."""
    update_distributions(rule, distributions, students, alpha)


@routine
def _orthogonalize_student_fields(
    distributions: FieldDistributions, cluster: int, J: Floats
) -> None:
    """Set the axes, coordinates and means of the students `J` in `cluster`, by Gram–Schmidt.

    Each student adds one axis. It is zero if the student's field depends only on the earlier axes.
    """
    axes, (K, size) = distributions.axes[cluster], J.shape[1:]
    for k in range(K):
        new_axis, coordinates = size - K + k, distributions.J[cluster, k]
        field = axes[new_axis]
        distributions.means[cluster, k] = _write_field_coefficients(
            distributions.inputs, cluster, J, k, field
        )
        field_length = length(field)
        coordinates.fill(0.0)
        for _ in range(2):  # near a teacher, the residual of one pass is mostly roundoff
            for i in range(new_axis):
                component = overlap(axes[i], field)
                coordinates[i] += component
                for a in range(len(field)):
                    field[a] -= component * axes[i, a]
        residual_length = length(field)
        is_independent = residual_length > _RESIDUAL_ROUNDOFF * field_length
        coordinates[new_axis], scale = (
            residual_length * is_independent,
            1 / residual_length if is_independent else 0.0,
        )
        for a in range(len(field)):
            field[a] *= scale


@inline
def _write_field_coefficients(
    inputs: InputStatistics, cluster: int, J: Floats, k: int, field: Floats
) -> float:
    """Set `field` to the coefficient of each normal variate in x_k, and return the mean of x_k."""
    (block_count, _, size), mean = J.shape, 0.0
    for b in range(block_count):
        for c in range(size):
            field[b * size + c] = inputs.deviations[cluster, b] * J[b, k, c]
    for m in range(len(inputs.spikes)):
        R = 0.0
        for b in range(block_count):
            R += overlap(inputs.tracked[b, m], J[b, k])
        field[block_count * size + m], mean = (
            inputs.spikes[m] * R,
            mean + inputs.means[cluster, m] * R,
        )
    return mean
