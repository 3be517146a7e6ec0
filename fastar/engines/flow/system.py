"""The flow as the solver sees it: a `System` for the vector y."""

import math
from typing import Any, NamedTuple

from fastar.engines.field_distribution import update_nonzero_distributions
from fastar.engines.flow.asymmetry_floor import apply_floor, has_floor_grown
from fastar.engines.flow.averaging.base import Averager, compute_averages
from fastar.engines.flow.equation import FlowEvaluation, apply_flow_equation, compute_growth_rate
from fastar.engines.flow.error_bound import MAX_RELATIVE_ERROR, SAFETY_FACTOR, compute_eps_g_bound
from fastar.engines.flow.norm import compute_flow_distance
from fastar.engines.flow.state_space import (
    StateSpace,
    decode_students,
    factorize_state,
    project_out_invariants,
    project_to_domain,
    remove_radial_part,
    update_variable_scales,
)
from fastar.model.state.coordinates import total_overlap
from fastar.model.state.divergence import DivergenceThreshold, evaluate_divergence_threshold
from fastar.model.state.packing import (
    NO_BASE,
    SCALE_INDEX,
    compute_max_asymmetry,
    pack_rates,
    rescale_packed_state,
)
from fastar.model.state.state import compute_size
from fastar.numerics.arrays import Floats
from fastar.numerics.cancellation import CancellationFlag
from fastar.numerics.jit.compilation import routine
from fastar.numerics.jit.memory import copy_array
from fastar.numerics.ode.system import CHANGED, HALT, RESCALED, UNCHANGED

_INWARD_MARGIN = 1e4  # for finite differences, in units of the roundoff of `across`
# Step sizes in ln(1 + α). A rule that changes with α gets short steps, to find what it does.
_MAX_STEP, _MAX_TIME_DEPENDENT_STEP = 1.0, 0.1
_MAX_SCALE_MISMATCH = 1.5  # of s from the log of the students' length, which keeps y of order 1
_STABILITY_PERTURBATION = 1e-6  # of `across`, relative to Q: well above roundoff, and still linear


class Flow(NamedTuple):
    """See `System` for the methods."""

    averager: Averager
    cancellation: CancellationFlag  # once set, no rates exist and the solver halts
    space: StateSpace
    evaluation: FlowEvaluation
    ceiling: DivergenceThreshold
    is_autonomous: bool  # at every α
    reads_time: bool  # whether the rule changes with α within the present stage
    asymmetry_floor: Floats  # like y, or empty
    history: Any  # one `DECAY_HISTORY`
    correction: Floats  # at the start of the step, the rates from all parts less those from a few
    scratch: Floats  # like y
    scratch_rates: Floats

    def begin_step(
        self, epoch: int, is_stiff: bool, is_stalled: bool, t: float, y: Floats
    ) -> tuple[int, float]:
        space, settings, students = self.space, self.space.settings[0], self.evaluation.students
        decode_students(space, y, space.state, students)
        settings.Q, settings.is_stiff = space.min_Q, is_stiff
        for k in range(students.J.shape[1]):
            settings.Q = max(settings.Q, total_overlap(students.J, k, k))
        size = compute_size(space.state)
        if self.cancellation.is_set() or not size < evaluate_divergence_threshold(self.ceiling, t):
            return HALT, 0.0
        update_variable_scales(space, t)
        has_changed = project_to_domain(space, y)
        has_changed |= apply_floor(space, self.asymmetry_floor, self.reads_time, t, y)
        s = math.log(settings.Q) / 2
        is_rescaled = abs(y[SCALE_INDEX] - s) > _MAX_SCALE_MISMATCH
        if is_rescaled:
            rescale_packed_state(space.layout, y, s)
        update_nonzero_distributions(space.rule, self.evaluation.distributions, students, t)
        has_changed |= self.averager.begin_epoch(epoch, t, self.evaluation.distributions)
        has_changed |= _choose_settings(self, is_stalled, t, y, s)
        max_step = _MAX_TIME_DEPENDENT_STEP if self.reads_time else _MAX_STEP
        if not is_stiff:
            max_step = min(max_step, self.averager.max_explicit_step)
        return RESCALED if is_rescaled else CHANGED if has_changed else UNCHANGED, max_step

    def compute_first_rates(self, t: float, y: Floats, out: Floats) -> bool:
        """Use all samples. The other stages use few, as a control variate for the change of f."""
        averager, settings = self.averager, self.space.settings[0]
        if not _compute_rates(self, averager.part_count, t, y, out):
            return False
        if settings.stage_parts < averager.part_count:
            settings.start_alpha = t
            if not _compute_rates(self, settings.stage_parts, t, y, self.correction):
                return False
            for i in range(len(y)):
                self.correction[i] = out[i] - self.correction[i]
        return True

    def compute_rates(self, t: float, y: Floats, out: Floats) -> bool:
        averager, settings = self.averager, self.space.settings[0]
        is_in_domain = _compute_rates(self, settings.stage_parts, t, y, out)
        # Explicit steps follow power laws, whose rates fall as 1/α. Implicit ones may be at rest.
        decay = 1.0 if settings.is_stiff else (1 + settings.start_alpha) / (1 + t)
        for i in range(len(y) if settings.stage_parts < averager.part_count else 0):
            out[i] += self.correction[i] * decay
        return is_in_domain

    def get_sampling_error(self, out: Floats) -> None:
        copy_array(self.correction, out)

    def compute_distance(self, y: Floats, other: Floats) -> float:
        return compute_flow_distance(self.space, y, other)

    def move_inward(self, y: Floats, out: Floats) -> None:
        space, settings = self.space, self.space.settings[0]
        roundoff = space.tolerances.resolution + settings.across_roundoff
        margin = _INWARD_MARGIN * roundoff * settings.Q * math.exp(-2 * y[SCALE_INDEX])
        copy_array(y, out)
        for b, indices in enumerate(space.layout.across):
            for k in range(len(indices)):
                out[indices[k, k]] = y[indices[k, k]] + margin * space.shares[b]

    def is_at_boundary(self) -> bool:
        return self.history[0].is_at_floor == 1

    def compute_error_bound(
        self, t: float, y: Floats, state_roundoff: Floats, step_error: float
    ) -> float:
        space, history = self.space, self.history[0]
        if has_floor_grown(space, self.asymmetry_floor, y):
            return math.inf
        remove_radial_part(space, y, state_roundoff)
        # A sampled flow's `step_error` is part of its error bar instead.
        relative = step_error * space.tolerances.relative * (not self.averager.is_sampled)
        bound = compute_eps_g_bound(space, history, t, y, state_roundoff, relative, self.scratch)
        # An autonomous flow that has converged to a perfect student has shown that it is stable.
        may_be_unstable = history.has_always_vanished or not self.is_autonomous
        if history.is_vanishing and may_be_unstable and _is_roundoff_amplified(self, t, y):
            return math.inf
        return bound


@routine
def _choose_settings(flow: Flow, is_stalled: bool, t: float, y: Floats, s: float) -> bool:
    """Choose how the rates are computed in a step from `y`, and return whether that has changed.

    `s` is the logarithm of the students' length.
    """
    space, settings = flow.space, flow.space.settings[0]
    # y[SCALE] is redundant and would make the Jacobian singular, so implicit steps hold it fixed.
    is_fixed = settings.is_stiff == 1 or space.rule.sphere
    tracks_length = not is_fixed and t >= 1 and space.min_Q < settings.Q
    small = space.tolerances.small_asymmetry * math.exp(s - y[SCALE_INDEX])
    amplifies_asymmetry = 0 < compute_max_asymmetry(space.layout, y) < small
    stage_parts = max(flow.averager.stage_part_count, flow.averager.part_count // 2 * is_stalled)
    has_changed = (
        settings.tracks_length != tracks_length
        or settings.amplifies_asymmetry != amplifies_asymmetry
        or settings.stage_parts != stage_parts
    )
    settings.tracks_length, settings.amplifies_asymmetry = tracks_length, amplifies_asymmetry
    settings.stage_parts = stage_parts
    return has_changed


@routine
def _compute_rates(flow: Flow, parts: int, alpha: float, y: Floats, out: Floats) -> bool:
    """Set `out` to dy/dα from so many `parts` of the averages, and return whether it exists."""
    if flow.cancellation.is_set() or not _compute_plain_rates(flow, parts, alpha, y, math.nan, out):
        return False
    if flow.space.settings[0].amplifies_asymmetry:
        return _compute_asymmetry_rates(flow, parts, alpha, y, out)
    return True


@routine
def _evaluate_equation(flow: Flow, parts: int, alpha: float) -> None:
    """Set the velocity of `flow.evaluation`, from its state and its students."""
    evaluation, rule = flow.evaluation, flow.space.rule
    flow.space.settings[0].total_parts += parts
    update_nonzero_distributions(rule, evaluation.distributions, evaluation.students, alpha)
    compute_averages(flow.averager, parts, evaluation)
    if flow.space.settings[0].invariant_count:
        project_out_invariants(flow.space, evaluation.block_averages.drift, False)
        project_out_invariants(flow.space, evaluation.block_averages.diffusion, True)
    apply_flow_equation(rule, evaluation, alpha)


@routine
def _compute_plain_rates(
    flow: Flow, parts: int, alpha: float, y: Floats, ds: float, out: Floats
) -> bool:
    """Set `out` to dy/dα, and return whether it exists. `ds` is the rate of s, or NaN to choose."""
    space, evaluation, settings = flow.space, flow.evaluation, flow.space.settings[0]
    settings.is_infeasible = not decode_students(space, y, evaluation.state, evaluation.students)
    if settings.is_infeasible:
        return False
    _evaluate_equation(flow, parts, alpha)
    if math.isnan(ds):
        rate = size = 0.0
        for k in range(len(evaluation.stretch_rates)):
            rate += compute_growth_rate(evaluation, k)
            size += total_overlap(evaluation.students.J, k, k)
        ds = rate / (2 * size) if settings.tracks_length else 0.0
    pack_rates(space.layout, evaluation.velocity, y, ds, out)
    is_finite = True
    for rate in out:
        is_finite &= math.isfinite(rate)
    if not is_finite:
        settings.non_finite_alpha = math.nextafter(alpha, math.inf)
    return is_finite


@routine
def _compute_asymmetry_rates(flow: Flow, parts: int, alpha: float, y: Floats, out: Floats) -> bool:
    """Replace the rates of a small overlap asymmetry a in `out` by f(a) − f(0).

    Near a plateau, noise or roundoff would dominate f(a). But f(0) = 0 by symmetry, and on the same
    samples most of the error cancels in the difference. Below `amplified_asymmetry`, the difference
    is interpolated from the stencil's points, which are of that size.
    """
    space, base = flow.space, flow.space.layout.base_index
    size, length = compute_max_asymmetry(space.layout, y), math.sqrt(space.settings[0].Q)
    amplified = space.tolerances.amplified_asymmetry * length * math.exp(-y[SCALE_INDEX])
    is_interpolated, u = size < amplified, max(size, 1e-300) / amplified
    for i in range(len(y)):
        out[i] *= base[i] == NO_BASE or not is_interpolated
    for node, linear, quadratic, cubic in space.tolerances.stencil:
        factor, weight = 0.0, -1.0
        if is_interpolated:
            factor, weight = node / u, u * (linear + u * (quadratic + u * cubic))
        for i in range(len(y)):
            flow.scratch[i] = y[i] * (1.0 if base[i] == NO_BASE else factor)
        rates = flow.scratch_rates
        if not _compute_plain_rates(flow, parts, alpha, flow.scratch, out[SCALE_INDEX], rates):
            return False
        for i in range(len(y)):
            out[i] += weight * rates[i] * (base[i] != NO_BASE)
        if not is_interpolated:
            break
    return True


@routine
def _is_roundoff_amplified(flow: Flow, alpha: float, y: Floats) -> bool:
    """Return whether an unresolved error of `across` would outgrow what the flow itself drives.

    It would then become visible at a time that is unknown. Its growth rate is the change of
    d tr(across)/dα under a small perturbation.
    """
    space, state, students = flow.space, flow.evaluation.state, flow.evaluation.students
    settings, (block_count, K, _) = space.settings[0], students.J.shape
    unperturbed = rate = 0.0
    for added in (0.0, _STABILITY_PERTURBATION):
        decode_students(space, y, state, students)
        for b in range(block_count):
            for k in range(K):
                state.across[b, k, k] += added * settings.Q * space.shares[b]
        project_out_invariants(space, state.across, True)
        factorize_state(space, state, students, 0.0, 0.0)
        _evaluate_equation(flow, settings.stage_parts, alpha)
        unperturbed, rate = rate, 0.0
        for b in range(block_count):
            for k in range(K):
                rate += flow.evaluation.velocity.across[b, k, k]
    roundoff = space.tolerances.resolution + settings.across_roundoff
    unresolved = SAFETY_FACTOR * roundoff / MAX_RELATIVE_ERROR
    return (rate - unperturbed) * unresolved / _STABILITY_PERTURBATION > abs(unperturbed)
