"""The sampling plan, and the transform of the patterns that it gives at a state.

A pilot run makes the plan's discrete choices, and is repeated only occasionally. The transform is
computed from the plan for every evaluation, and is continuous in the state.
"""

import math
from typing import NamedTuple

import numpy as np

from fastar.compiler.kernel_interface import FieldDistribution
from fastar.engines.sampling.alignment import (
    MAX_ALIGNED_STUDENTS,
    apply_reflections,
    compute_reflections,
)
from fastar.engines.sampling.antithetic import AxisSymmetries, symmetrise_vector
from fastar.engines.sampling.batch import SampleBatch, SampleSource, draw_batch
from fastar.engines.sampling.importance import ImportanceMixture, apply_importance_sampling
from fastar.model import Model
from fastar.model.state.coordinates import count_coordinates
from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import routine
from fastar.toolkit import angle, length

# The reasons for importance sampling of the students' fields: the outputs are rarely nonzero; they
# jump between a pattern and its reflection across the teachers' frame; they jump between a pattern
# and its antithetic samples within that frame.
RARE_OUTPUTS, JUMPS_ACROSS, JUMPS_ALONG = IMPORTANCE_REASONS = range(3)
_REASON_COUNT = len(IMPORTANCE_REASONS)
# The range of a component's width. No angle below a few machine epsilons is resolved, and the
# density ratio is singular at a width of 1.
MIN_WIDTH, MAX_WIDTH = 1e-15, 0.7
# The width ratio for a jump. `test_variance_reduction` shows that it is near the optimum.
JUMP_WIDTH_RATIO = 1.5
# The bound on a component's centre. Normal variates end at 6.66, and the density ratio peaks at
# exp(7²/(2 − 2 MAX_WIDTH²)) = e⁴⁸, which the floor e⁻⁶⁴ of its Gaussian factor still cancels.
_MAX_CENTRE = 7.0
# The defensive fraction bounds every weight by its reciprocal (Hesterberg, Technometrics 37, 1995).
# It is smaller if outputs are rare, since defensive bags then contribute little.
_DEFENSIVE_FRACTION, _DEFENSIVE_FRACTION_IF_RARE = 0.5, 0.25


class SamplingTransform(NamedTuple):
    """The alignment and the importance sampling that a plan gives at one state."""

    reflections: Floats  # see `alignment`
    mixture: ImportanceMixture


class SamplingPlan(NamedTuple):
    """The variance reduction for one cluster.

    In the plans of all clusters, the first three fields have a further leading axis for the
    cluster.
    """

    symmetries: AxisSymmetries
    width_ratios: Floats  # [reason]: the width divided by an angle, or 0; see `compute_mixture`
    known_coefficient: Floats  # one number: the multiple of the known term to subtract
    thresholds: Floats  # see `threshold_scan`
    scratch: SamplingTransform


def create_sampling_plans(
    model: Model, thresholds: Floats, use_alignment: bool = True
) -> SamplingPlan:
    """Return plans for all clusters of `model`, with no antithetic or importance sampling yet."""
    K, coordinate_count, cluster_count = model.K, count_coordinates(model), model.data.cluster_count
    orbit = np.tile(np.arange(coordinate_count), (cluster_count, 1))
    max_directions = _REASON_COUNT * K
    mixture = ImportanceMixture(
        np.zeros((max_directions, coordinate_count)),
        np.zeros(max_directions),
        np.zeros((max_directions, len(thresholds))),
        0.0,
    )
    scratch = SamplingTransform(
        np.zeros((min(K, MAX_ALIGNED_STUDENTS) * use_alignment, coordinate_count)), mixture
    )
    width_ratios = np.zeros((cluster_count, _REASON_COUNT))
    known_coefficient = np.ones((cluster_count, 1))
    return SamplingPlan(
        AxisSymmetries(orbit, np.zeros_like(orbit)),
        width_ratios,
        known_coefficient,
        thresholds,
        scratch,
    )


@routine
def get_cluster_plan(plans: SamplingPlan, cluster: int) -> SamplingPlan:
    """Return a view of the plan of `cluster` in `plans`."""
    orbit, reflection = plans.symmetries
    return SamplingPlan(
        AxisSymmetries(orbit[cluster], reflection[cluster]),
        plans.width_ratios[cluster],
        plans.known_coefficient[cluster],
        plans.thresholds,
        plans.scratch,
    )


@routine
def compute_nearest_angle(student: Floats, B: Floats) -> float:
    """Return the least angle between `student` and any of the teachers `B` or their negatives."""
    nearest = math.pi / 2
    for teacher in B:
        theta = angle(student, teacher)
        nearest = min(nearest, theta, math.pi - theta)
    return nearest


@routine
def compute_mixture(plan: SamplingPlan, distribution: FieldDistribution) -> ImportanceMixture:
    """Return the mixture of `plan` at `distribution`, as a view of `plan.scratch`.

    It has a direction for each student and each reason with a nonzero width ratio. The direction is
    the symmetrised student, so all antithetic samples of a bag have the same weight. The width is
    the ratio times the student's angle to its nearest teacher, or for `JUMPS_ALONG` to that
    direction. So the same points produce errors however small the angle is.
    """
    directions, widths, centres, _ = plan.scratch.mixture
    J, B, count = distribution.J, distribution.B, 0
    for reason, ratio in enumerate(plan.width_ratios):
        for k in range(len(J) if ratio else 0):
            direction = directions[count]
            symmetrise_vector(plan.symmetries, J[k], direction)
            norm = length(direction)
            if norm > 0:
                scale = (
                    angle(J[k], direction)
                    if reason == JUMPS_ALONG
                    else compute_nearest_angle(J[k], B)
                )
                for c in range(len(direction)):
                    direction[c] /= norm
                widths[count] = min(max(ratio * scale, MIN_WIDTH), MAX_WIDTH)
                for i, threshold in enumerate(plan.thresholds):
                    centres[count, i] = min(
                        max(threshold - distribution.means[k] / norm, -_MAX_CENTRE), _MAX_CENTRE
                    )
                count += 1
    defensive_fraction = (
        _DEFENSIVE_FRACTION_IF_RARE if plan.width_ratios[RARE_OUTPUTS] else _DEFENSIVE_FRACTION
    )
    return ImportanceMixture(
        directions[:count], widths[:count], centres[:count], defensive_fraction
    )


@routine
def compute_transform(plan: SamplingPlan, distribution: FieldDistribution) -> SamplingTransform:
    """Return the transform of `plan` at `distribution`, as a view of `plan.scratch`."""
    mixture = compute_mixture(plan, distribution)
    reflections = plan.scratch.reflections
    J = distribution.J
    for k in range(len(reflections)):
        symmetrise_vector(plan.symmetries, J[k], reflections[k])
    compute_reflections(reflections, J.shape[1] - len(J))
    return SamplingTransform(reflections, mixture)


@routine
def draw_transformed_batch(
    source: SampleSource, transform: SamplingTransform, index: int, batch: SampleBatch
) -> None:
    """Draw batch `index` of `source` into `batch`, and apply `transform` to it."""
    draw_batch(source, index, batch)
    apply_reflections(transform.reflections, batch.xi)
    apply_importance_sampling(transform.mixture, batch)
