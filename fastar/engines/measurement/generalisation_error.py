"""Generalisation error of given students: exact if the rule allows it, and otherwise sampled.

Sampling uses importance sampling planned by a pilot run, so it also resolves very rare errors.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from fastar.compiler import BoundRule
from fastar.engines.field_distribution import (
    FieldDistributions,
    create_distributions,
    get_distribution,
    update_distributions,
)
from fastar.engines.measurement.exact_error import (
    compute_exact_errors,
    estimate_exact_error_seconds,
    has_exact_error,
)
from fastar.engines.sampling.batch import (
    SampleBatch,
    SampleSource,
    apply_rule_to_batch,
    create_sample_batches,
    create_sample_source,
    seed_batch,
)
from fastar.engines.sampling.pilot import PilotRun, plan_error_sampling
from fastar.engines.sampling.plan import (
    SamplingPlan,
    compute_transform,
    create_sampling_plans,
    draw_transformed_batch,
    get_cluster_plan,
)
from fastar.engines.sampling.threshold_scan import find_field_thresholds
from fastar.model import Model
from fastar.model.state.coordinates import Students, count_coordinates, select_students
from fastar.numerics.arrays import Floats, Integers
from fastar.numerics.cancellation import CancellationFlag
from fastar.numerics.jit.compilation import kernel, routine
from fastar.numerics.jit.vector import WIDE_LANES
from fastar.numerics.jit.vector_math import sum_lanes
from fastar.numerics.jit.views import view_wide_lanes
from fastar.numerics.random.streams import StreamPurpose


def estimate_error_seconds(model: Model, sample_count: int) -> float:
    """Return the estimated time for ε_g of one state, with `sample_count` samples if not exact."""
    if has_exact_error(model):
        return estimate_exact_error_seconds(model)
    return 1e-9 * count_coordinates(model) * sample_count


def compute_generalisation_errors(
    bound: BoundRule,
    students: Students,
    alpha: Floats,
    key: tuple[int, StreamPurpose, ArrayLike],
    sample_count: int,
) -> Floats:
    """Return ε_g of each state, exactly if possible. See `compute_sampled_errors` for arguments."""
    if has_exact_error(bound.model):
        return compute_exact_errors(bound, students, alpha)
    return compute_sampled_errors(bound, students, alpha, key, sample_count)


@routine
def _sample_cluster_error(pilot: PilotRun, purpose: int, cluster: int) -> float:
    """Plan the sampling of `cluster`, and return its importance-weighted mean error."""
    (source, owner, distribution, plan, batch), total = pilot, 0.0
    tiles, weights = view_wide_lanes(batch.tiles), view_wide_lanes(batch.weights)
    plan_error_sampling(pilot)
    transform = compute_transform(plan, distribution)
    seed_batch(source, purpose, owner, cluster, 0, batch)
    for index in range(source.batch_count):
        if source.cancellation.is_set():
            break
        draw_transformed_batch(source, transform, index, batch)
        apply_rule_to_batch(source, distribution, batch)
        for t in range(len(tiles)):
            total += weights[t] * tiles[t, source.rule.rows.f]
    return sum_lanes(total) / (source.batch_count * len(tiles) * WIDE_LANES)


@kernel
def _fill_sampled_errors(
    source: SampleSource,
    purpose: int,
    owners: Integers,
    students: Students,
    alpha: Floats,
    distributions: FieldDistributions,
    plans: SamplingPlan,
    batch: SampleBatch,
    out: Floats,
) -> None:
    for i in range(len(out)):
        if math.isnan(students.J[i, 0, 0, 0]):  # the run ended before this state
            continue
        update_distributions(source.rule, distributions, select_students(students, i), alpha[i])
        out[i] = 0.0
        for c, weight in enumerate(distributions.weights):
            if weight:
                pilot = PilotRun(
                    source,
                    owners[i],
                    get_distribution(distributions, c),
                    get_cluster_plan(plans, c),
                    batch,
                )
                out[i] += weight * _sample_cluster_error(pilot, purpose, c)


def compute_sampled_errors(
    bound: BoundRule,
    students: Students,
    alpha: Floats,
    key: tuple[int, StreamPurpose, ArrayLike],
    sample_count: int,
    cancellation: CancellationFlag | None = None,
) -> Floats:
    """Return ε_g of each state in `students` from `sample_count` samples, or NaN if it is missing.

    `key` is (seed, purpose, owner), and selects the random stream. States with the same owner use
    common random numbers, so that a curve of them is smooth. `students` may have any shape, against
    which `alpha` and the owner broadcast. Raise `Cancelled` if `cancellation` is set.
    """
    (seed, purpose, owner), shape, model = key, students.shape, bound.model
    source = create_sample_source(
        model, bound.get_function_table("error", width=WIDE_LANES), sample_count, seed, cancellation
    )
    owners, alphas = (np.broadcast_to(a, shape).flatten() for a in (np.asarray(owner), alpha))
    states, out = students.flatten(), np.full(len(alphas), np.nan)
    scratch = (
        create_distributions(model, source.rule, model.teachers.true_vectors),
        create_sampling_plans(model, find_field_thresholds(bound, "error")),
        create_sample_batches(source, 1).first,
    )
    _fill_sampled_errors(
        source, int(purpose), owners.astype(np.int64), states, alphas, *scratch, out
    )
    source.cancellation.raise_if_set()
    return out.reshape(shape)
