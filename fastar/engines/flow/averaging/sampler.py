"""The sampling loop: sums a rule's steps over the batches of each part, and reduces the parts."""

from typing import NamedTuple

from fastar.compiler.kernel_interface import RuleFunctionTable
from fastar.engines.field_distribution import FieldDistributions, get_distribution
from fastar.engines.flow.equation import Averages, select_averages
from fastar.engines.sampling.antithetic import (
    advance_antithetic_sample,
    count_antithetic_samples,
    remove_asymmetric_roundoff,
)
from fastar.engines.sampling.bag_means import apply_rule_in_mixed_bags, sum_over_bag_permutations
from fastar.engines.sampling.batch import (
    BAG_PERMUTATION_COUNT,
    SampleBatch,
    SampleSource,
    apply_rule,
    count_batches,
    seed_batch,
    write_all_fields,
    write_batch_context,
)
from fastar.engines.sampling.plan import (
    SamplingPlan,
    SamplingTransform,
    compute_transform,
    draw_transformed_batch,
    get_cluster_plan,
)
from fastar.numerics.arrays import Floats, Integers
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.jit.memory import PerThread
from fastar.numerics.jit.parallel import run_in_parallel
from fastar.numerics.jit.vector import WIDE_LANES, Vector
from fastar.numerics.jit.vector_math import fold_lanes, sum_lanes
from fastar.numerics.jit.views import view_lanes, view_wide_lanes
from fastar.numerics.random.streams import StreamPurpose
from fastar.numerics.random.variates import fill_uniform

_MAX_PARTS = 128  # and so the largest number of threads that one average can use
_MIN_PATTERNS_PER_PART = 1024  # amortises seeding two streams and summing the lanes


class Sampler(NamedTuple):
    """The samples, plans and accumulators of one repeat."""

    source: SampleSource
    repeat: int
    epoch: Integers  # one number, which selects the samples
    plans: SamplingPlan  # of all clusters
    batches: PerThread
    sums: Averages  # [cluster, part], not yet divided by the number of patterns
    first_mean_index: int  # of the steps whose means are needed; centred inputs need no ⟨F⟩


def count_parts(bag_count: int, L: int) -> int:
    """Return the number of parts for `bag_count` bags of `L` patterns, whatever the threads.

    It is a power of two, so that the first few parts are a stratified set of their own.
    """
    limit = max(
        min(bag_count * L // _MIN_PATTERNS_PER_PART, count_batches(bag_count, L), _MAX_PARTS), 2
    )
    return 2 ** (limit.bit_length() - 1)


@routine
def sample_parts(
    sampler: Sampler, distributions: FieldDistributions, cluster: int, part_count: int
) -> None:
    """Set the sums of the first `part_count` parts of `cluster`, or return early if cancelled."""
    transform = compute_transform(
        get_cluster_plan(sampler.plans, cluster), get_distribution(distributions, cluster)
    )
    arguments = sampler, transform, distributions, cluster
    run_in_parallel(_sample_part, arguments, part_count, sampler.batches)


@routine
def reduce_parts(sampler: Sampler, J: Floats, cluster: int, part_count: int, out: Averages) -> None:
    """Set `out` to the means over the first `part_count` parts of `cluster`, for the students `J`.

    The caller must add the mean of the control variate to the drift.
    """
    sums = select_averages(sampler.sums, cluster)
    symmetries = get_cluster_plan(sampler.plans, cluster).symmetries
    batch_count = part_count * sampler.source.batch_count // len(sums.drift)
    pattern_count = batch_count * len(sampler.batches.first.tiles) * WIDE_LANES
    count = pattern_count * count_antithetic_samples(symmetries)
    _compute_mean(sums.drift[:part_count], count, out.drift)
    _compute_mean(sums.diffusion[:part_count], count, out.diffusion)
    _compute_mean(sums.steps[:part_count], count, out.steps)
    remove_asymmetric_roundoff(symmetries, J, out.drift, out.diffusion)


@routine
def _compute_mean(sums: Floats, count: int, out: Floats) -> None:
    """Set `out` to the sum of `sums` along its first axis, in order, divided by `count`."""
    for i in range(out.size):
        total = 0.0
        for part in range(len(sums)):
            total += sums.flat[part * out.size + i]
        out.flat[i] = total / count


@routine
def _sample_part(
    sampler: Sampler,
    transform: SamplingTransform,
    distributions: FieldDistributions,
    cluster: int,
    part: int,
    batch: SampleBatch,
) -> None:
    """Set `sampler.sums[cluster, part]`, using `batch` as scratch."""
    source, rule, part_count = sampler.source, sampler.source.rule, sampler.sums.drift.shape[1]
    plan = get_cluster_plan(sampler.plans, cluster)
    distribution = get_distribution(distributions, cluster)
    # Each cluster has its own scramble, so that the clusters' errors are independent.
    owner = sampler.repeat + (cluster << 32)
    seed_batch(source, StreamPurpose.FLOW, owner, sampler.epoch[0], part, batch)
    write_batch_context(rule, distribution, batch.tiles)
    batch.moment_sums.fill(0.0)
    batch.step_sums.fill(0.0)
    antithetic_count = count_antithetic_samples(plan.symmetries)
    has_bags = rule.bag != 0 and rule.L > 1
    mixes_clusters = has_bags and len(distributions.weights) > 1
    permutes_bags = has_bags and not mixes_clusters and not len(transform.mixture.widths)
    for index in range(
        part * source.batch_count // part_count, (part + 1) * source.batch_count // part_count
    ):
        draw_transformed_batch(source, transform, index, batch)
        if mixes_clusters:
            fill_uniform(batch.stream, batch.cluster_uniforms)
        for antithetic_index in range(antithetic_count):
            if source.cancellation.is_set():
                return
            if antithetic_index:
                advance_antithetic_sample(plan.symmetries, antithetic_index - 1, batch.xi)
            if mixes_clusters:
                apply_rule_in_mixed_bags(rule, distributions, cluster, batch)
            else:
                write_all_fields(distribution, batch.xi, batch.tiles)
                if permutes_bags:
                    sum_over_bag_permutations(rule, batch)
                apply_rule(rule, batch.tiles)
            _accumulate_batch(
                rule, plan.known_coefficient[0], permutes_bags, sampler.first_mean_index, batch
            )
    _reduce_lanes(batch, select_averages(select_averages(sampler.sums, cluster), part))


@inline
def _accumulate_batch(
    rule: RuleFunctionTable,
    known_coefficient: float,
    permutes_bags: bool,
    first_mean_index: int,
    batch: SampleBatch,
) -> None:
    """Add the weighted terms of the diffusion, the drift and the mean steps to the sums of `batch`.

    Only the drift has a control variate. The diffusion uses only the original bags.
    """
    rows, tiles, xi = rule.rows, view_wide_lanes(batch.tiles), view_wide_lanes(batch.xi)
    sums, step_sums = view_lanes(batch.moment_sums), view_lanes(batch.step_sums)
    coordinate_count = xi.shape[1]
    for bag in range(len(batch.weights)):
        weight = view_wide_lanes(batch.weights)[bag]
        for t in range(bag * rule.L, (bag + 1) * rule.L):
            for k in range(len(sums)):
                for j in range(k + 1):
                    sums[k, coordinate_count + j] += fold_lanes(
                        weight * tiles[t, rows.f + k] * tiles[t, rows.f + j]
                    )
                F = weight * (
                    _compute_mean_step(rule, permutes_bags, batch, t, k)
                    - known_coefficient * tiles[t, rows.known + k]
                )
                for c in range(coordinate_count):
                    sums[k, c] += fold_lanes(F * xi[t, c])
            for i in range(first_mean_index, len(step_sums)):
                step_sums[i] += fold_lanes(
                    weight * _compute_mean_step(rule, permutes_bags, batch, t, i)
                )


@inline
def _compute_mean_step(
    rule: RuleFunctionTable, permutes_bags: bool, batch: SampleBatch, t: int, i: int
) -> Vector:
    """Return step `i` of tile `t`. If `permutes_bags`, its g is the mean over all its bags."""
    tiles = view_wide_lanes(batch.tiles)
    step = tiles[t, rule.rows.f + i]
    if permutes_bags:
        excess = (
            view_wide_lanes(batch.saved_outputs)[t, i]
            - BAG_PERMUTATION_COUNT * tiles[t, rule.rows.g + i]
        )
        step += excess * (1 / (BAG_PERMUTATION_COUNT + 1))
    return step


@inline
def _reduce_lanes(batch: SampleBatch, out: Averages) -> None:
    """Set `out` to the accumulators of `batch`, summed over the lanes."""
    sums, (K, coordinate_count) = view_lanes(batch.moment_sums), out.drift.shape
    for k in range(K):
        for c in range(coordinate_count):
            out.drift[k, c] = sum_lanes(sums[k, c])
        for j in range(k + 1):
            out.diffusion[k, j] = out.diffusion[j, k] = sum_lanes(sums[k, coordinate_count + j])
    for i in range(len(out.steps)):
        out.steps[i] = sum_lanes(view_lanes(batch.step_sums)[i])
