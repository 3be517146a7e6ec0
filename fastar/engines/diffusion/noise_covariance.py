"""The covariance of the noise, estimated from bags that are drawn at a state.

The flow equation is linear in its averages. With one bag's sums substituted for them, it gives that
bag's increment of the state. So the noise needs no equation of its own, for any model.
"""

import math
from typing import NamedTuple

import numpy as np

from fastar.compiler import BoundRule
from fastar.engines.diffusion.bag_sums import (
    BagSampler,
    add_bag_sums,
    create_bag_sampler,
    list_bag_clusters,
    sample_batch,
)
from fastar.engines.diffusion.local_flow import Chart, count_chart_coordinates, transform_rates
from fastar.engines.field_distribution import FieldDistributions, get_distribution
from fastar.engines.flow.equation import Averages, FlowEvaluation, apply_flow_equation
from fastar.engines.sampling.batch import create_sample_source, seed_batch, write_batch_context
from fastar.engines.sampling.importance import ImportanceMixture
from fastar.engines.sampling.pilot import PilotRun, plan_error_sampling
from fastar.engines.sampling.plan import (
    JUMP_WIDTH_RATIO,
    JUMPS_ACROSS,
    RARE_OUTPUTS,
    SamplingPlan,
    SamplingTransform,
    compute_mixture,
    create_sampling_plans,
    get_cluster_plan,
)
from fastar.engines.sampling.threshold_scan import find_field_thresholds
from fastar.engines.simulation.kernel_config import KernelConfig
from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.jit.intrinsics import prevent_inlining
from fastar.numerics.jit.memory import allocate_aligned
from fastar.numerics.jit.vector import WIDE_LANES
from fastar.numerics.jit.vector_math import sum_lanes
from fastar.numerics.jit.views import view_wide_lanes
from fastar.numerics.random.streams import StreamPurpose

# Any count n gives an unbiased variance, but the estimate's own variance gives the noise an excess
# kurtosis of about 6/n, here 0.02.
BAGS_PER_CLUSTER = 256


class CovarianceEstimator(NamedTuple):
    """The sampler, sampling plans and scratch arrays of `estimate_covariance_rate`."""

    sampler: BagSampler
    plans: SamplingPlan
    mixture: ImportanceMixture  # storage for the components of all clusters
    # [average, coordinate]: ∂(du/dα)/∂average. The last row holds du/dα for zero averages.
    sensitivities: Floats
    mean: Floats  # of a bag's sums
    flat_sums: Floats  # [average, lane]: a bag's sums minus their mean
    sums: Averages  # views of `flat_sums`
    increments: Floats  # [coordinate, bag, lane], times the root of the importance weight


def create_covariance_estimator(
    bound: BoundRule, averages: Averages, width_ratios: Floats, config: KernelConfig
) -> CovarianceEstimator:
    """Return an estimator for sums shaped as `averages`, whose plans share `width_ratios`."""
    model, size = bound.model, count_chart_coordinates(bound.model)
    source = create_sample_source(
        model,
        bound.get_function_table("step", "bag", width=WIDE_LANES),
        BAGS_PER_CLUSTER,
        config.seed,
        config.cancellation,
    )
    sampler = create_bag_sampler(model, source)
    plans = create_sampling_plans(model, find_field_thresholds(bound, "step", "bag"))
    directions, widths, centres = (
        np.repeat(part, model.data.cluster_count, axis=0) for part in plans.scratch.mixture[:3]
    )
    ends = np.cumsum([part.size for part in averages])
    flat_sums = allocate_aligned((ends[-1], WIDE_LANES))
    parts = zip(np.split(flat_sums, ends[:-1]), averages, strict=True)
    return CovarianceEstimator(
        sampler,
        plans._replace(width_ratios=width_ratios),
        ImportanceMixture(directions, widths, centres, 0.0),
        sensitivities=np.zeros((len(flat_sums) + 1, size)),
        mean=np.zeros(len(flat_sums)),
        flat_sums=flat_sums,
        sums=Averages(*(sums.reshape(*part.shape, WIDE_LANES) for sums, part in parts)),
        increments=allocate_aligned(
            (size, source.batch_count * len(sampler.batch.weights), WIDE_LANES)
        ),
    )


@routine
def plan_covariance_sampling(
    estimator: CovarianceEstimator, distributions: FieldDistributions
) -> None:
    """Plan importance sampling for each cluster, by a pilot run.

    Even if nonzero steps are common, steps that distinguish two students may be rare.
    """
    prevent_inlining()
    for c, weight in enumerate(distributions.weights):
        plan = get_cluster_plan(estimator.plans, c)
        plan.width_ratios.fill(0.0)
        if weight:
            plan_error_sampling(
                PilotRun(
                    estimator.sampler.source,
                    0,
                    get_distribution(distributions, c),
                    plan,
                    estimator.sampler.batch,
                )
            )
            plan.width_ratios[JUMPS_ACROSS] = (
                0.0 if plan.width_ratios[RARE_OUTPUTS] else JUMP_WIDTH_RATIO
            )


@routine
def estimate_covariance_rate(
    estimator: CovarianceEstimator,
    evaluation: FlowEvaluation,
    chart: Chart,
    alpha: float,
    key: tuple[int, int],
    bag_fraction: float,
    out: Floats,
) -> None:
    """Set `out` to N times the covariance per unit of α, at the state of `evaluation`.

    `evaluation` must hold its averages; they and its rates are overwritten. `key` is the replica
    index and the epoch, which seed the bags. Only `bag_fraction` of the bags is drawn.
    """
    prevent_inlining()
    sampler = estimator.sampler
    distributions = evaluation.distributions
    source = estimator.sampler.source
    _compute_sensitivities(estimator, evaluation, chart, alpha)
    out.fill(0.0)
    batch_count = math.ceil(bag_fraction * source.batch_count)
    bags_per_batch = len(sampler.batch.weights)
    for c, weight in enumerate(distributions.weights):
        if not weight:
            continue
        mixture = _combine_mixtures(estimator, distributions, c)
        seed_batch(source, StreamPurpose.PATTERNS, key[0], key[1], c, sampler.batch)
        write_batch_context(source.rule, get_distribution(distributions, c), sampler.batch.tiles)
        for index in range(batch_count):
            if source.cancellation.is_set():
                return
            sample_batch(sampler, distributions, c, mixture, index)
            for bag in range(bags_per_batch):
                for i, mean in enumerate(estimator.mean):
                    view_wide_lanes(estimator.flat_sums)[i] = -mean
                add_bag_sums(sampler, evaluation, alpha, c, bag, estimator.sums)
                _write_increments(estimator, bag, index * bags_per_batch + bag)
        _add_second_moments(
            weight / source.rule.L, estimator.increments, batch_count * bags_per_batch, out
        )


@routine
def _compute_sensitivities(
    estimator: CovarianceEstimator, evaluation: FlowEvaluation, chart: Chart, alpha: float
) -> None:
    """Set the mean and sensitivities of `estimator`, by applying the equation to unit averages."""
    prevent_inlining()
    rule = estimator.sampler.source.rule
    sensitivities = estimator.sensitivities
    count = len(estimator.mean)
    for i in range(count):
        estimator.mean[i] = rule.L * _exchange_average(evaluation.block_averages, i, 0.0)
    apply_flow_equation(rule, evaluation, alpha)
    transform_rates(chart, evaluation.velocity, sensitivities[count])
    for i in range(count):
        _exchange_average(evaluation.block_averages, i, 1.0)
        apply_flow_equation(rule, evaluation, alpha)
        _exchange_average(evaluation.block_averages, i, 0.0)
        transform_rates(chart, evaluation.velocity, sensitivities[i])
        for j in range(sensitivities.shape[1]):
            sensitivities[i, j] -= sensitivities[count, j]


@routine
def _exchange_average(averages: Averages, i: int, new: float) -> float:
    """Set entry `i` of the concatenated `averages` to `new`, and return its old value."""
    drift, diffusion, steps = averages.drift.flat, averages.diffusion.flat, averages.steps.flat
    j = i - averages.drift.size
    k = j - averages.diffusion.size
    if j < 0:
        old, drift[i] = drift[i], new
    elif k < 0:
        old, diffusion[j] = diffusion[j], new
    else:
        old, steps[k] = steps[k], new
    return old


@routine
def _combine_mixtures(
    estimator: CovarianceEstimator, distributions: FieldDistributions, cluster: int
) -> ImportanceMixture:
    """Return a mixture with the components of every cluster that may share a bag with `cluster`."""
    prevent_inlining()
    (directions, widths, centres, _), count, defensive_fraction = estimator.mixture, 0, 1.0
    for c in list_bag_clusters(estimator.sampler, distributions, cluster):
        symmetries, width_ratios, known, thresholds, scratch = get_cluster_plan(estimator.plans, c)
        storage = ImportanceMixture(directions[count:], widths[count:], centres[count:], 0.0)
        plan = SamplingPlan(
            symmetries,
            width_ratios,
            known,
            thresholds,
            SamplingTransform(scratch.reflections, storage),
        )
        mixture = compute_mixture(plan, get_distribution(distributions, c))
        count = count + len(mixture.widths)
        defensive_fraction = min(defensive_fraction, mixture.defensive_fraction)
    return ImportanceMixture(
        directions[:count], widths[:count], centres[:count], defensive_fraction
    )


@inline
def _write_increments(estimator: CovarianceEstimator, bag: int, column: int) -> None:
    """Write the weighted increment of u that `bag` causes to `column` of the increments."""
    sums, increments = view_wide_lanes(estimator.flat_sums), view_wide_lanes(estimator.increments)
    root_weight = math.sqrt(view_wide_lanes(estimator.sampler.batch.weights)[bag])
    for j in range(len(increments)):
        increment = 0 * root_weight
        for i in range(len(sums)):
            if estimator.sensitivities[i, j]:
                increment += estimator.sensitivities[i, j] * sums[i]
        increments[j, column] = root_weight * increment


@routine
def _add_second_moments(weight: float, increments: Floats, column_count: int, out: Floats) -> None:
    """Add `weight` times the mean outer product of the first `column_count` increments to `out`."""
    rows = view_wide_lanes(increments)
    for i in range(len(rows)):
        for j in range(i + 1):
            total = rows[i, 0] * rows[j, 0]
            for column in range(1, column_count):
                total += rows[i, column] * rows[j, column]
            out[i, j] = out[j, i] = out[i, j] + weight * sum_lanes(total) / (
                column_count * WIDE_LANES
            )
