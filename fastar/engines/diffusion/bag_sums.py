"""Sampling of whole bags, one per lane, and their sums of the terms that the flow averages."""

import math
from typing import NamedTuple

import numpy as np

from fastar.compiler.kernel_interface import get_teacher_drift
from fastar.engines.field_distribution import FieldDistributions, get_distribution
from fastar.engines.flow.equation import Averages, FlowEvaluation
from fastar.engines.sampling.batch import (
    SampleBatch,
    SampleSource,
    apply_rule,
    create_sample_batches,
    draw_batch,
    write_all_fields,
)
from fastar.engines.sampling.importance import ImportanceMixture, apply_importance_sampling
from fastar.model import Model
from fastar.numerics.arrays import Floats, Singles
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.jit.intrinsics import prevent_inlining
from fastar.numerics.jit.memory import allocate_aligned, round_up
from fastar.numerics.jit.vector import WIDE_LANES, Vector, to_double, where
from fastar.numerics.jit.views import View, view_chunks, view_wide_lanes
from fastar.numerics.random.variates import UNIFORM_CHUNK_SIZE, fill_normal, fill_uniform


class BagSampler(NamedTuple):
    """A batch of bags from `source`, and scratch arrays for their sums."""

    source: SampleSource
    batch: SampleBatch
    clusters: Floats  # [tile, lane]
    fields: Floats  # [tile, field, lane]; scratch for one cluster
    uniforms: Singles
    normals: Singles
    z: Floats  # [normal, lane]: all standard normal variates of a pattern
    xi: Floats  # [coordinate, lane]: the pattern's projection on one block


def create_bag_sampler(model: Model, source: SampleSource) -> BagSampler:
    """Return a sampler that draws bags of `model` from `source`."""
    batch = create_sample_batches(source, 1).first
    block_count = model.data.block_count
    size = source.coordinate_count
    tile_count, normal_count = len(batch.tiles), block_count * size + model.M
    return BagSampler(
        source,
        batch,
        clusters=allocate_aligned((tile_count, WIDE_LANES)),
        fields=allocate_aligned((tile_count, model.K + model.M, WIDE_LANES)),
        uniforms=allocate_aligned(
            (round_up(tile_count * WIDE_LANES, UNIFORM_CHUNK_SIZE),), np.float32
        ),
        normals=allocate_aligned((max(normal_count, model.K * size) * WIDE_LANES,), np.float32),
        z=allocate_aligned((normal_count, WIDE_LANES)),
        xi=allocate_aligned((size, WIDE_LANES)),
    )


@inline
def list_bag_clusters(
    sampler: BagSampler, distributions: FieldDistributions, cluster: int
) -> range:
    """Return the clusters that may occur in a bag whose first pattern is from `cluster`."""
    if sampler.source.rule.L == 1:
        return range(cluster, cluster + 1)
    return range(0, len(distributions.weights))


@routine
def sample_batch(
    sampler: BagSampler,
    distributions: FieldDistributions,
    cluster: int,
    mixture: ImportanceMixture,
    index: int,
) -> None:
    """Draw batch `index` from `mixture` and apply the rule, which writes its steps to the tiles.

    The first pattern of each bag is from `cluster`.
    """
    prevent_inlining()
    source, batch = sampler.source, sampler.batch
    draw_batch(source, index, batch)
    apply_importance_sampling(mixture, batch)
    write_all_fields(get_distribution(distributions, cluster), batch.xi, batch.tiles)
    sampler.clusters.fill(cluster)
    if len(list_bag_clusters(sampler, distributions, cluster)) > 1:
        _draw_other_clusters(sampler, distributions)
    apply_rule(source.rule, batch.tiles)


@routine
def _draw_other_clusters(sampler: BagSampler, distributions: FieldDistributions) -> None:
    """Assign each pattern but the first of its bag to a random cluster, and update its fields."""
    rule = sampler.source.rule
    tiles = view_wide_lanes(sampler.batch.tiles)
    fields = view_wide_lanes(sampler.fields)
    fill_uniform(sampler.batch.stream, sampler.uniforms)
    clusters, cumulative_weight = view_wide_lanes(sampler.clusters), 0.0
    for cluster, weight in enumerate(distributions.weights):
        write_all_fields(get_distribution(distributions, cluster), sampler.batch.xi, sampler.fields)
        for t in range(len(tiles) if weight else 0):
            if t % rule.L:
                is_earlier = (
                    to_double(view_chunks(sampler.uniforms, WIDE_LANES)[t]) < cumulative_weight
                )
                clusters[t] = tiles[t, rule.rows.cluster] = where(is_earlier, clusters[t], cluster)
                for i in range(fields.shape[1]):
                    tiles[t, i] = where(is_earlier, tiles[t, i], fields[t, i])
        cumulative_weight += weight


@routine
def add_bag_sums(
    sampler: BagSampler,
    evaluation: FlowEvaluation,
    alpha: float,
    cluster: int,
    bag: int,
    sums: Averages,
) -> None:
    """Add the terms of `bag` to `sums`, which are shaped as block averages plus a lane axis."""
    prevent_inlining()
    rule = sampler.source.rule
    distributions = evaluation.distributions
    steps = view_wide_lanes(sums.steps)
    for t in range(bag * rule.L, (bag + 1) * rule.L):
        tile = view_wide_lanes(sampler.batch.tiles)[t]
        for i in range(steps.shape[1]):
            steps[0, i] += tile[rule.rows.f + i]
        if distributions.inputs.is_standard_normal:
            _add_pattern(tile, rule.rows.f, 1.0, view_wide_lanes(sampler.batch.xi)[t], 1.0, 0, sums)
        else:
            fill_normal(sampler.batch.stream, sampler.normals)
            for other in list_bag_clusters(sampler, distributions, cluster):
                _add_pattern_in_blocks(sampler, distributions, other, t, sums)
    delta = get_teacher_drift(rule, alpha)
    if delta:
        _add_teacher_drift(sampler, evaluation, delta, sums.drift)


@inline
def _add_pattern(
    tile: View, step_row: int, mask: Vector, xi: View, variance: float, b: int, sums: Averages
) -> None:
    """Add a pattern's terms in block `b` to `sums`, in the lanes where `mask` is 1.

    `variance` stands for |ξ|²/N, whose fluctuation of order 1/√N adds no noise at this order.
    """
    drift, diffusion = view_wide_lanes(sums.drift)[b], view_wide_lanes(sums.diffusion)[b]
    for k in range(len(drift)):
        F = mask * tile[step_row + k]
        for c in range(len(xi)):
            drift[k, c] += F * xi[c]
        for j in range(len(drift)):
            diffusion[k, j] += variance * F * tile[step_row + j]


@routine
def _add_pattern_in_blocks(
    sampler: BagSampler, distributions: FieldDistributions, cluster: int, t: int, sums: Averages
) -> None:
    """Add the pattern of tile `t` to `sums` in every block, in the lanes from `cluster`."""
    prevent_inlining()
    inputs, z, xi = distributions.inputs, view_wide_lanes(sampler.z), view_wide_lanes(sampler.xi)
    tile, size = view_wide_lanes(sampler.batch.tiles)[t], len(xi)
    mask = where(abs(view_wide_lanes(sampler.clusters)[t] - cluster) < 0.5, 0 * tile[0] + 1, 0.0)
    _draw_conditional_normals(
        sampler, distributions.axes[cluster], view_wide_lanes(sampler.batch.xi)[t]
    )
    for b, share in enumerate(inputs.shares):
        deviation = inputs.deviations[cluster, b]
        for c in range(size):
            xi[c] = deviation * z[b * size + c]
        for m, spike in enumerate(inputs.spikes):
            along = inputs.means[cluster, m] + spike * z[len(inputs.shares) * size + m]
            for c in range(size):
                xi[c] += along * inputs.tracked[b, m, c]
        _add_pattern(tile, sampler.source.rule.rows.f, mask, xi, share * deviation**2, b, sums)


@routine
def _draw_conditional_normals(sampler: BagSampler, axes: Floats, components: View) -> None:
    """Draw `sampler.z`, conditioned on the `components` along `axes` that the rule has seen."""
    z, normal_count = view_wide_lanes(sampler.z), len(sampler.z)
    for i in range(normal_count):
        z[i] = view_chunks(sampler.normals, WIDE_LANES)[i]
    for c in range(len(axes)):
        residual = components[c]
        for i in range(normal_count):
            residual -= axes[c, i] * z[i]
        for i in range(normal_count):
            z[i] += axes[c, i] * residual


@routine
def _add_teacher_drift(
    sampler: BagSampler, evaluation: FlowEvaluation, delta: float, sums: Floats
) -> None:
    """Add teacher drift at rate `delta`: random rotations of teacher axes into student axes."""
    J, drift, frame = evaluation.students.J, view_wide_lanes(sums), sampler.source.frame_size
    (_, K, size), normals = J.shape, view_chunks(sampler.normals, WIDE_LANES)
    for b, share in enumerate(evaluation.distributions.inputs.shares):
        fill_normal(sampler.batch.stream, sampler.normals)
        for c in range(frame):
            for student_axis in range(size - K, size):
                normal = to_double(normals[c * K + size - 1 - student_axis])
                angle = math.sqrt(2 * delta * sampler.source.rule.L / share) * normal
                for k in range(K):
                    drift[b, k, c] += angle * J[b, k, student_axis]
                    drift[b, k, student_axis] -= angle * J[b, k, c]
