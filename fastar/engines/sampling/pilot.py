"""Chooses a sampling plan from trial runs of the rule on a few bags, which enter no average.

A trial measures a nonnegative size s for each of its n bags. It returns Σ s, and the
*active fraction* (Σ s)²/(n Σ s²), which is the fraction of bags with s ≠ 0 if those sizes are
equal. All trials use the same points.

Every plan gives an unbiased mean, so the constants here affect only variance and cost. Those
without a derivation are tuned. `test_variance_reduction` measures what a plan gains.
"""

import math
from typing import NamedTuple

from fastar.compiler.kernel_interface import FieldDistribution, RuleFunctionTable
from fastar.engines.sampling.antithetic import (
    NOT_REFLECTED,
    REFLECTED_ACROSS,
    REFLECTED_ALONG,
    compute_permutation_order,
    count_label,
    permute_axes,
    reflect_axes,
)
from fastar.engines.sampling.batch import (
    PILOT_BAG_COUNT,
    SampleBatch,
    SampleSource,
    apply_rule,
    apply_rule_to_batch,
    draw_batch,
    seed_batch,
    write_batch_context,
    write_fields,
)
from fastar.engines.sampling.importance import ImportanceMixture, apply_importance_sampling
from fastar.engines.sampling.plan import (
    JUMP_WIDTH_RATIO,
    JUMPS_ACROSS,
    JUMPS_ALONG,
    MAX_WIDTH,
    MIN_WIDTH,
    RARE_OUTPUTS,
    SamplingPlan,
    compute_mixture,
    compute_nearest_angle,
)
from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.jit.vector import WIDE_LANES
from fastar.numerics.jit.vector_math import sum_lanes
from fastar.numerics.jit.views import view_wide_lanes
from fastar.numerics.random.streams import StreamPurpose
from fastar.toolkit import length

# A state is nearly symmetric if a symmetry moves its students by less than this fraction of their
# length. Antithetic samples reduce the noise of the asymmetry's rate in proportion to that
# fraction, at the cost of one evaluation each.
NEAR_SYMMETRY_DISTANCE = 0.05
# The same for the reflection across the teachers' frame, which doubles the cost. It is worthwhile
# at a larger distance if outputs are rare.
_NEAR_FRAME_DISTANCE, _NEAR_FRAME_DISTANCE_IF_RARE = 0.03, 0.35
_MAX_PERMUTATION_ORDER = 64  # bounds the cost: each bag is evaluated this many times
_MAX_PILOT_PATTERNS = 16 * PILOT_BAG_COUNT  # bounds the cost of long bags, down to one batch
# At an active fraction p, the outputs' relative variance is 1/p. Importance sampling raises p to
# about `_TARGET_FRACTION`, which from this p gains a factor 5.
_RARE_FRACTION = 0.06
# The active fraction to aim at, relative to its limit for small widths. Too small a width misses
# outputs, which costs more than too large a one.
_TARGET_FRACTION = 0.3
# Sampling at a width w raises the difference between antithetic samples by about 1/w if the rule
# jumps, and leaves it of the same order if the rule is smooth. This factor separates the two cases.
_JUMP_GROWTH = 4.0
_INVARIANCE_TOLERANCE = 1e-9  # relative: allows antithetic samples to lose seven digits to roundoff

# The quantity that a trial measures:
_OUTPUTS = 0  # the outputs, less the control variate
_CHANGE_ACROSS = 1  # their change under the reflection across the teachers' frame
_CHANGE_ALONG = 2  # their change under the reflection and the permutation within that frame
_CHANGE_OF_TEACHERS = 3  # the same, if only the teachers' fields are transformed


class PilotRun(NamedTuple):
    """The arguments of a pilot run in one cluster."""

    source: SampleSource
    owner: int  # selects the random stream
    distribution: FieldDistribution
    plan: SamplingPlan  # the output
    batch: SampleBatch


@routine
def plan_error_sampling(pilot: PilotRun) -> None:
    """Set `pilot.plan` to use importance sampling if the outputs are rare, and else not."""
    source = pilot.source
    write_batch_context(source.rule, pilot.distribution, pilot.batch.tiles)
    pilot.plan.width_ratios.fill(0.0)
    if _run_trial(pilot, _OUTPUTS, RARE_OUTPUTS, 0.0)[1] < _RARE_FRACTION:
        pilot.plan.width_ratios[RARE_OUTPUTS] = _choose_rare_width_ratio(pilot)


@routine
def plan_step_sampling(pilot: PilotRun, may_permute: bool) -> None:
    """Set the control variate, the symmetries and the width ratios of `pilot.plan`.

    The teachers' axes are permuted only if `may_permute`.
    """
    source, plan = pilot.source, pilot.plan
    write_batch_context(source.rule, pilot.distribution, pilot.batch.tiles)
    plan.width_ratios.fill(0.0)
    if source.rule.known:
        plan.known_coefficient[0] = _fit_known_coefficient(pilot)
    output_size, active_fraction = _run_trial(pilot, _OUTPUTS, RARE_OUTPUTS, 0.0)
    _find_symmetries(pilot, may_permute, output_size)
    (orbit, reflection), K = plan.symmetries, len(pilot.distribution.J)
    has_frame_symmetry = (
        count_label(reflection, REFLECTED_ALONG) > 0 or compute_permutation_order(orbit) > 1
    )
    has_jump_along = has_frame_symmetry and _has_jump(pilot, _CHANGE_ALONG, JUMPS_ALONG)
    is_rare = active_fraction < _RARE_FRACTION
    max_distance = _NEAR_FRAME_DISTANCE_IF_RARE if is_rare else _NEAR_FRAME_DISTANCE
    # The reflection would move patterns out of the narrow region of a jump within the frame.
    reflects_across = not has_jump_along
    for student in pilot.distribution.J:
        reflects_across &= length(student[-K:]) < max_distance * length(student)
    reflection[-K:] = REFLECTED_ACROSS if reflects_across else NOT_REFLECTED
    rare_ratio = _choose_rare_width_ratio(pilot) if is_rare else 0.0
    has_jump_across = reflects_across and _has_jump(pilot, _CHANGE_ACROSS, JUMPS_ACROSS)
    if has_jump_across and 0.25 <= rare_ratio <= 4:  # one width serves both reasons
        rare_ratio, has_jump_across = JUMP_WIDTH_RATIO, False
    plan.width_ratios[RARE_OUTPUTS] = rare_ratio
    plan.width_ratios[JUMPS_ACROSS] = JUMP_WIDTH_RATIO * has_jump_across
    plan.width_ratios[JUMPS_ALONG] = JUMP_WIDTH_RATIO * has_jump_along


@routine
def compute_axis_asymmetry(J: Floats, c: int, other: int) -> float:
    """Return the largest difference of a student's coordinates `c` and `other`, over its length.

    If `other` is `c`, the difference is from 0.
    """
    largest = 0.0
    for student in J:
        difference = student[c] - (student[other] if other != c else 0.0)
        largest = max(largest, abs(difference) / length(student))
    return largest


@routine
def _find_symmetries(pilot: PilotRun, may_permute: bool, output_size: float) -> None:
    """Set the symmetries of `pilot.plan` within the teachers' frame.

    They must leave the state nearly unchanged and the rule invariant, or they would not reduce the
    variance. `output_size` is Σ s of the outputs.
    """
    J, frame_size = pilot.distribution.J, pilot.source.frame_size
    orbit, reflection = pilot.plan.symmetries
    # Try to reflect all axes at once on which the students are near 0, and else add one at a time.
    for c in range(len(orbit)):
        orbit[c] = c
        is_near_zero = c < frame_size and compute_axis_asymmetry(J, c, c) < NEAR_SYMMETRY_DISTANCE
        reflection[c] = REFLECTED_ALONG if is_near_zero else NOT_REFLECTED
    if count_label(reflection, REFLECTED_ALONG) and not _is_rule_invariant(pilot, output_size):
        reflection.fill(NOT_REFLECTED)
        for c in range(frame_size):
            reflection[c] = REFLECTED_ALONG
            if not (
                compute_axis_asymmetry(J, c, c) < NEAR_SYMMETRY_DISTANCE
                and _is_rule_invariant(pilot, output_size)
            ):
                reflection[c] = NOT_REFLECTED
    # Add each axis to the first cycle that accepts it.
    for c in range(frame_size if may_permute else 0):
        for first in range(c):
            is_compatible = orbit[first] == first and reflection[first] == reflection[c]
            if (
                is_compatible
                and orbit[c] == c
                and compute_axis_asymmetry(J, c, first) < NEAR_SYMMETRY_DISTANCE
            ):
                orbit[c] = first
                is_affordable = compute_permutation_order(orbit) <= _MAX_PERMUTATION_ORDER
                if not (is_affordable and _is_rule_invariant(pilot, output_size)):
                    orbit[c] = c


@inline
def _is_rule_invariant(pilot: PilotRun, output_size: float) -> bool:
    """Return whether the outputs stay equal if the plan's symmetries act on the teachers alone."""
    change = _run_trial(pilot, _CHANGE_OF_TEACHERS, RARE_OUTPUTS, 0.0)[0]
    return change <= _INVARIANCE_TOLERANCE * output_size


@inline
def _has_jump(pilot: PilotRun, quantity: int, reason: int) -> bool:
    """Return whether the change `quantity` is concentrated near the thresholds, as at a jump."""
    standard_size = _run_trial(pilot, quantity, reason, 0.0)[0]
    concentrated_size = _run_trial(pilot, quantity, reason, JUMP_WIDTH_RATIO)[0]
    return concentrated_size > _JUMP_GROWTH * standard_size


@routine
def _choose_rare_width_ratio(pilot: PilotRun) -> float:
    """Return a width ratio at which nonzero outputs are common, or 0 if there is none.

    It is a power of two, so that nearby states mostly have the same plan.
    """
    smallest, largest = 1.0, MIN_WIDTH
    for student in pilot.distribution.J:
        theta = max(compute_nearest_angle(student, pilot.distribution.B), MIN_WIDTH)
        smallest, largest = min(smallest, theta), max(largest, theta)
    ratio = 2.0 ** math.floor(math.log2(MAX_WIDTH / 2 / smallest))
    while ratio * largest > MIN_WIDTH:
        active_fraction = _run_trial(pilot, _OUTPUTS, RARE_OUTPUTS, ratio)[1]
        if active_fraction > _RARE_FRACTION:
            limit = max(_run_trial(pilot, _OUTPUTS, RARE_OUTPUTS, ratio / 16)[1], active_fraction)
            return ratio * 2.0 ** round(math.log2(active_fraction / (_TARGET_FRACTION * limit)))
        # The active fraction is proportional to 1/ratio, so a smaller one allows a larger step.
        ratio /= 16 if active_fraction == 0 else 4 if active_fraction < _RARE_FRACTION / 3 else 2
    return 0.0


@routine
def _run_trial(pilot: PilotRun, quantity: int, reason: int, ratio: float) -> tuple[float, float]:
    """Return Σ s and the active fraction of `quantity`, without importance weights.

    Bags are drawn from the components for `reason` at the width `ratio`, or are standard normal if
    that is 0. `d` has other units than the students' steps, so it is left out of Σ s, and can only
    lower the active fraction.
    """
    source, owner, distribution, plan, batch = pilot
    rule, tiles = source.rule, view_wide_lanes(batch.tiles)
    saved_outputs = view_wide_lanes(batch.saved_outputs)
    K, batch_count = min(len(distribution.J), source.output_count), _count_pilot_batches(pilot)
    plan.width_ratios[reason] = ratio
    directions, widths, centres, _ = compute_mixture(plan, distribution)
    plan.width_ratios[reason] = 0.0
    step_sums = d_sums = (0.0, 0.0)
    seed_batch(source, StreamPurpose.PILOT, owner, 0, 0, batch)
    for index in range(batch_count):
        if source.cancellation.is_set():
            break
        draw_batch(source, index, batch)
        apply_importance_sampling(ImportanceMixture(directions, widths, centres, 0.0), batch)
        apply_rule_to_batch(source, distribution, batch)
        for t in range(len(tiles)):
            for k in range(source.output_count):
                known = plan.known_coefficient[0] * tiles[t, rule.rows.known + k] if k < K else 0.0
                saved_outputs[t, k] = known if quantity == _OUTPUTS else tiles[t, rule.rows.f + k]
        if quantity != _OUTPUTS:
            _apply_rule_to_antithetic(pilot, quantity)
        step_sums = _accumulate_differences(rule, batch, 0, K, step_sums)
        d_sums = _accumulate_differences(rule, batch, K, source.output_count, d_sums)
    active_count = step_sums[0] ** 2 / step_sums[1] if step_sums[1] else 0.0
    if d_sums[1]:
        active_count = min(active_count, d_sums[0] ** 2 / d_sums[1])
    return step_sums[0], active_count / (batch_count * len(batch.weights) * WIDE_LANES)


@routine
def _accumulate_differences(
    rule: RuleFunctionTable, batch: SampleBatch, first: int, last: int, sums: tuple[float, float]
) -> tuple[float, float]:
    """Return `sums`, which are Σ s and Σ s², with the bags of `batch` added.

    A bag's s is the absolute difference of its outputs `first` to `last` − 1 from the saved
    outputs.
    """
    tiles, saved_outputs, (total, squares) = (
        view_wide_lanes(batch.tiles),
        view_wide_lanes(batch.saved_outputs),
        sums,
    )
    for bag in range(0, len(tiles), rule.L):
        size = 0.0
        for t in range(bag, bag + rule.L):
            for k in range(first, last):
                size += abs(tiles[t, rule.rows.f + k] - saved_outputs[t, k])
        total, squares = total + sum_lanes(size), squares + sum_lanes(size * size)
    return total, squares


@inline
def _apply_rule_to_antithetic(pilot: PilotRun, quantity: int) -> None:
    """Transform the patterns of `pilot.batch` as `quantity` requires, and apply the rule again."""
    source, _, distribution, plan, batch = pilot
    kind = REFLECTED_ACROSS if quantity == _CHANGE_ACROSS else REFLECTED_ALONG
    reflect_axes(plan.symmetries.reflection, kind, batch.xi)
    if quantity != _CHANGE_ACROSS:
        permute_axes(plan.symmetries.orbit, batch.xi)
    if quantity != _CHANGE_OF_TEACHERS:
        write_fields(distribution.J, distribution.means, batch.xi, 0, batch.tiles)
    write_fields(distribution.B, distribution.means, batch.xi, len(distribution.J), batch.tiles)
    apply_rule(source.rule, batch.tiles)


@routine
def _fit_known_coefficient(pilot: PilotRun) -> float:
    """Return the least-squares coefficient of the steps on the rule's known term."""
    source, owner, distribution, _, batch = pilot
    rows, tiles, products, squares = source.rule.rows, view_wide_lanes(batch.tiles), 0.0, 0.0
    seed_batch(source, StreamPurpose.PILOT, owner, 0, 0, batch)
    for index in range(4 * _count_pilot_batches(pilot)):
        if source.cancellation.is_set():
            break
        draw_batch(source, index, batch)
        apply_rule_to_batch(source, distribution, batch)
        for t in range(len(tiles)):
            for k in range(len(distribution.J)):
                known = tiles[t, rows.known + k]
                products += sum_lanes(known * tiles[t, rows.f + k])
                squares += sum_lanes(known * known)
    return products / squares if squares > 0 else 1.0


@inline
def _count_pilot_batches(pilot: PilotRun) -> int:
    bags = min(PILOT_BAG_COUNT, _MAX_PILOT_PATTERNS // pilot.source.rule.L)
    return max(bags // (len(pilot.batch.weights) * WIDE_LANES), 1)
